"""Starts a Triton kernel. For tensors on the meta device it only notes the launch, so that it can be compiled ahead."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Launch:
    kernel: Any
    arguments: tuple[Any, ...]
    options: dict[str, Any]

    def compile(self) -> None:
        """For the current card, into Triton's cache."""
        self.kernel.run(*self.arguments, grid=(1,), warmup=True, **self.options)


_noted: ContextVar[list[Launch] | None] = ContextVar("noted", default=None)


def launch(kernel: Any, grid: tuple[int, ...], *arguments: Any, **options: Any) -> None:
    """`kernel[grid](*arguments, **options)`."""
    if not any(getattr(argument, "is_meta", False) for argument in arguments[:4]):
        kernel[grid](*arguments, **options)
    elif (noted := _noted.get()) is not None:
        noted.append(Launch(kernel, arguments, options))


@contextmanager
def noting_launches() -> Iterator[list[Launch]]:
    """Collects this thread's launches on the meta device."""
    noted: list[Launch] = []
    token = _noted.set(noted)
    try:
        yield noted
    finally:
        _noted.reset(token)

"""Starts a Triton kernel. For tensors on the meta device it only notes the launch, so that it can be compiled ahead."""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Launch:
    """One call of a kernel, noted in place of being made."""

    kernel: Any
    arguments: tuple[Any, ...]
    options: dict[str, Any]

    @property
    def variant(self) -> Hashable:
        """Equal for launches that Triton serves with the same binary."""
        return self.kernel.fn, _specialization(self.arguments), tuple(self.options.items())

    def compile(self) -> Any:
        """For the current card, into Triton's cache."""
        return self.kernel.run(*self.arguments, grid=(1,), warmup=True, **self.options)


_listener: ContextVar[Callable[[Launch], None] | None] = ContextVar("launch listener", default=None)


def launch(kernel: Any, grid: tuple[int, ...], *arguments: Any, **options: Any) -> None:
    """`kernel[grid](*arguments, **options)`."""
    if not any(getattr(argument, "is_meta", False) for argument in arguments[:4]):
        kernel[grid](*arguments, **options)
    elif note := _listener.get():
        note(Launch(kernel, arguments, options))


@contextmanager
def noting_launches(note: Callable[[Launch], None]) -> Iterator[None]:
    """Hands on this thread's launches on the meta device."""
    token = _listener.set(note)
    try:
        yield
    finally:
        _listener.reset(token)


def _specialization(argument: Any) -> Hashable:
    if isinstance(argument, tuple):
        return tuple(map(_specialization, argument))
    if isinstance(argument, int):
        return argument == 1, argument % 16 == 0
    return str(getattr(argument, "dtype", type(argument)))

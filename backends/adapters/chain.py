"""A job of several steps, which is itself a `Task`: planned whole, resumed as a whole, and encoded once."""

import os
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from backends.adapters.contract import Download, Output
from backends.adapters.phases import specs_of
from backends.adapters.request import Request
from backends.adapters.step_folder import Record, StepFolder
from backends.adapters.steps import FinalEncode, MadeClip, Media, Step, StepRun, run_step
from backends.engine.planning.demand import PhaseDemand
from backends.errors import PlanOutdated
from backends.files import digest, make_folder

if TYPE_CHECKING:
    from torch import Tensor

    from backends.engine.runtime import Run

SCOPE_MARK = "/"
"""Between a step's scope and its phase's own name, as in "shot 2/decode"."""


@dataclass(frozen=True)
class Link:
    """A step in its chain."""

    step: Step
    scope: str = ""
    """Tells its phases and notices from those of other steps of its kind. A scoped step's side files are dropped."""
    cached_in: Callable[[str, str], Path] | None = None
    """From the quantization and the dtype, to a folder that outlasts the job and that only this result is given."""

    @property
    def prefix(self) -> str:
        return f"{self.scope}{SCOPE_MARK}" if self.scope else ""

    def is_cached(self, quantization: str, dtype: str) -> bool:
        """Whether an earlier run has made its clip."""
        return bool(self.cached_in and StepFolder(self.cached_in(quantization, dtype)).record())


@dataclass(frozen=True)
class Chain:
    request: Request
    links: tuple[Link, ...]
    video_format: str | None
    source: MadeClip | None = None
    """What the first step is given as the clip before it."""
    own_notices: Sequence[str] = ()

    @property
    def media(self) -> Media:
        return self.links[-1].step.media

    @property
    def notices(self) -> Sequence[str]:
        return [*self.own_notices, *self._merged([link.step.notices for link in self.links])]

    @property
    def downloads(self) -> Sequence[Download]:
        return list(dict.fromkeys(download for link in self.links for download in link.step.downloads))

    def require_tools(self) -> None:
        """Refuses the job if any step lacks a tool."""
        for link in self.links:
            link.step.require_tools()

    def weights_key(self) -> str:
        """Identifies every step's weights."""
        return digest([link.step.weights_key() for link in self.links])

    def lossy(self, quantization: str) -> Sequence[str]:
        """What any step loses, each once."""
        return list(dict.fromkeys(entry for link in self.links for entry in link.step.lossy(quantization)))

    def demands(self, quantization: str, dtype: str) -> Sequence[PhaseDemand]:
        """The phases of every step that is not cached. Steps with the same weights share them on the card."""
        demands = []
        cached = set()
        for link in self.links:
            if link.is_cached(quantization, dtype):
                continue
            weights = link.step.weights_key()
            for spec in specs_of(link.step.phases(quantization, dtype)):
                if spec.estimate and not (spec.caches and spec.caches in cached):
                    cached.add(spec.caches)
                    holder = f"{weights}{SCOPE_MARK}{spec.estimate.holder}"
                    demands.append(replace(spec.estimate, name=link.prefix + spec.estimate.name, shares=holder))
        return demands

    def run(self, run: "Run", out: Path, scratch: Path) -> Output:
        """Runs the steps that are not finished. Only the last one encodes."""
        *leading, last = self.links
        clips = [self.source] if self.source else []
        finished: list[tuple[Link, StepFolder, Record]] = []
        for number, link in enumerate(leading):
            folder, record = _finish(link, run, scratch / f"step-{number}", clips)
            clips.append(folder.clip(link.step.media, record))
            finished.append((link, folder, record))
        sink = FinalEncode(out, self.video_format, self.media.fps, self.request.tag)
        work = scratch / f"step-{len(leading)}"
        make_folder(work)
        with _scoped(run, last):
            output = run_step(last.step, StepRun(run, sink, out, work, clips))

        files = list(output.files)
        facts: dict[str, Any] = {}
        for link, folder, record in finished:
            if not link.scope:
                _copy_new(folder.out, out)
                files += [out / name for name in record.files if out / name not in files]
                facts |= record.facts_for(out)
        notices = self._merged([*(record.notices for *_, record in finished), output.notices])
        return Output(files, lambda: _latents(finished) | dict(output.latents()), notices, facts | dict(output.facts))

    def _merged(self, notices: Sequence[Sequence[str]]) -> list[str]:
        """Each once, from a list for each link. One that holds for only some of the scoped steps names them."""
        scopes: dict[str, list[str]] = {}
        for link, own in zip(self.links, notices, strict=True):
            for notice in dict.fromkeys(own):
                scopes.setdefault(notice, []).append(link.scope)
        scoped = sum(bool(link.scope) for link in self.links)
        return [
            f"{', '.join(where).capitalize()}: {notice}" if all(where) and len(where) < scoped else notice
            for notice, where in scopes.items()
        ]


def extended(task: Step | Chain, steps: Sequence[Step], request: Request, video_format: str | None) -> Chain:
    """The task's clip goes on through `steps`. `request` is the whole job's, with its defaults filled in."""
    chain = task if isinstance(task, Chain) else Chain(request, (Link(task),), video_format)
    return replace(chain, request=request, links=(*chain.links, *map(Link, steps)), video_format=video_format)


def _finish(link: Link, run: "Run", work: Path, earlier: Sequence[MadeClip]) -> tuple[StepFolder, Record]:
    """Runs a step, unless its clip is there already."""
    plan = run.plan
    folder = StepFolder(link.cached_in(plan.quantization, plan.dtype) if link.cached_in else work / "clip", work)
    if record := folder.record():
        os.utime(folder.path)  # A cache drops first what has gone unused for longest.
        return folder, record.model_copy(update={"facts": record.facts | {"kept": True}}) if link.scope else record
    if link.cached_in and not any(phase.name.startswith(link.prefix) for phase in plan.phases):
        raise PlanOutdated(f"The kept frames of {link.scope} are gone. Run the job again.")
    make_folder(work)
    make_folder(folder.out)
    with _scoped(run, link):
        output = run_step(link.step, StepRun(run, folder, folder.out, work, tuple(earlier)))
    return folder, folder.close(output)


@contextmanager
def _scoped(run: "Run", link: Link) -> Iterator[None]:
    run.scope = link.prefix
    try:
        yield
    finally:
        run.scope = ""


def _copy_new(folder: Path, out: Path) -> None:
    """A later step's file of the same name stays. Nothing is moved, because the job may yet be interrupted."""
    for source in folder.iterdir():
        if not (out / source.name).exists():
            (shutil.copytree if source.is_dir() else shutil.copyfile)(source, out / source.name)


def _latents(finished: Sequence[tuple[Link, StepFolder, Record]]) -> dict[str, "Tensor"]:
    from backends.engine.savepoint import load_tensors  # Imports torch.

    return {
        link.prefix + name: tensor
        for link, folder, _ in finished
        for name, tensor in (load_tensors(folder.latents_file) or {}).items()
    }

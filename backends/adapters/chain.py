"""A job of several steps, which is itself a `Task`: planned whole, resumed as a whole, and encoded once."""

import os
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from backends.adapters.contract import Download, Output
from backends.adapters.phases import specs_of
from backends.adapters.request import Request
from backends.adapters.step_folder import Record, StepFolder
from backends.adapters.steps import FinalEncode, MadeClip, Media, Step, StepRun, run_step
from backends.engine.devices.ram import release_freed_memory
from backends.engine.planning.demand import PhaseDemand
from backends.errors import PlanOutdated
from backends.files import digest, make_folder, trim_folder
from backends.units import GIB

if TYPE_CHECKING:
    from torch import Tensor

    from backends.engine.runtime import Run

SCOPE_MARK = "/"
"""Between a step's scope and its phase's own name, as in "shot 2/decode"."""
CACHE_FOLDER = "shots"
CACHE_BYTES = 8 * GIB


@dataclass(frozen=True)
class Link:
    """A step in its chain."""

    step: Step
    scope: str = ""
    """Tells its phases and notices from those of other steps of its kind. A scoped step's side files are dropped."""
    key: str | None = None
    """Identifies all that shapes its clip, which is then kept in the cache for later jobs."""
    continues: bool = False
    """Whether it starts from the last frames of the link before."""

    @property
    def prefix(self) -> str:
        """Of its phases' names."""
        return f"{self.scope}{SCOPE_MARK}" if self.scope else ""


@dataclass(frozen=True)
class _Finished:
    link: Link
    folder: StepFolder
    record: Record


@dataclass(frozen=True)
class Chain:
    """Steps in the order that they run."""

    request: Request
    links: tuple[Link, ...]
    video_format: str | None
    source: MadeClip | None = None
    """What the first step is given as the clip before it."""
    own_notices: Sequence[str] = ()
    cache: Path | None = None

    @property
    def media(self) -> Media:
        """What the last step makes."""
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
        planned_caches = set()
        record = None
        for link in self.links:
            entry = self._cache_entry(link, record, quantization, dtype)
            record = StepFolder(entry).record() if entry else None
            if record:
                continue
            weights = link.step.weights_key()
            for spec in specs_of(link.step.phases(quantization, dtype)):
                if spec.estimate and not (spec.caches and spec.caches in planned_caches):
                    planned_caches.add(spec.caches)
                    holder = f"{weights}{SCOPE_MARK}{spec.estimate.holder}"
                    demands.append(replace(spec.estimate, name=link.prefix + spec.estimate.name, shares=holder))
        return demands

    def run(self, run: "Run", out: Path, scratch: Path) -> Output:
        """Runs the steps that are not finished. Only the last one encodes."""
        *leading, last = self.links
        finished: list[_Finished] = []
        for link in leading:
            finished.append(self._finish(link, run, scratch, finished))
        sink = FinalEncode(out, self.video_format, self.media.fps, self.request.tag)
        work = _work_folder(scratch, finished)
        with _scoped(run, last):
            output = run_step(last.step, StepRun(run, sink, out, work, self._clips(finished)))

        files = list(output.files)
        facts: dict[str, Any] = {}
        for done in finished:
            if not done.link.scope:
                _copy_new(done.folder.out, out)
                files += [out / name for name in done.record.files if out / name not in files]
                facts |= done.record.facts_for(out)
        notices = self._merged([*(done.record.notices for done in finished), output.notices])
        return Output(files, lambda: _latents(finished) | dict(output.latents()), notices, facts | dict(output.facts))

    def _clips(self, finished: Sequence[_Finished]) -> list[MadeClip]:
        clips = [done.folder.clip(done.link.step.media, done.record) for done in finished]
        return [self.source, *clips] if self.source else clips

    def _cache_entry(self, link: Link, before: Record | None, quantization: str, dtype: str) -> Path | None:
        """A clip that is made again may end otherwise, if only by rounding. What went on from it is then not found."""
        if not (self.cache and link.key) or (link.continues and before is None):
            return None
        ending = before.ending if before and link.continues else None
        return self.cache / CACHE_FOLDER / digest(link.key, quantization, dtype, ending)

    def _finish(self, link: Link, run: "Run", scratch: Path, earlier: Sequence[_Finished]) -> _Finished:
        """Runs a step, unless an interrupted run or an earlier job has left its clip."""
        plan = run.plan
        work = _work_folder(scratch, earlier)
        folder = StepFolder(work / "clip", work)
        entry = self._cache_entry(link, earlier[-1].record if earlier else None, plan.quantization, plan.dtype)
        record = folder.record()
        if entry and (cached := StepFolder(entry).record()):
            os.utime(entry)  # The cache drops first what has gone unused for longest.
            if record:
                return _Finished(link, folder, record)
            kept = cached.model_copy(update={"facts": cached.facts | {"kept": True}})
            return _Finished(link, StepFolder(entry), kept)
        if record is None:
            if link.key and not any(phase.name.startswith(link.prefix) for phase in plan.phases):
                raise PlanOutdated(f"The kept frames of {link.scope} are gone. Run the job again.")
            make_folder(folder.out)
            with _scoped(run, link):
                output = run_step(link.step, StepRun(run, folder, folder.out, work, self._clips(earlier)))
            record = folder.close(output)
        if entry:
            folder.copy_to(entry, record)
            trim_folder(entry.parent, CACHE_BYTES, keep=[entry, *(done.folder.path for done in earlier)])
        return _Finished(link, folder, record)

    def _merged(self, notices: Sequence[Sequence[str]]) -> list[str]:
        """Each once, from a list for each link. One that holds for only some of the scoped steps names them."""
        scopes: dict[str, list[str]] = {}
        for link, own in zip(self.links, notices, strict=True):
            for notice in dict.fromkeys(own):
                scopes.setdefault(notice, []).append(link.scope)
        scoped = [link.scope for link in self.links if link.scope]
        return [
            f"{_listed(where, scoped)}: {notice}" if all(where) and len(where) < len(scoped) else notice
            for notice, where in scopes.items()
        ]


def extended(task: Step | Chain, steps: Sequence[Step], request: Request, video_format: str | None) -> Chain:
    """The task's clip goes on through `steps`. `request` is the whole job's, with its defaults filled in."""
    chain = task if isinstance(task, Chain) else Chain(request, (Link(task),), video_format)
    return replace(chain, request=request, links=(*chain.links, *map(Link, steps)), video_format=video_format)


def _work_folder(scratch: Path, earlier: Sequence[_Finished]) -> Path:
    """The next step's. Its name changes with the clips before it, so that it never resumes into a mixture."""
    folder = scratch / f"step-{len(earlier)}-{digest([done.record.ending for done in earlier])[:8]}"
    make_folder(folder)
    return folder


def _listed(scopes: Sequence[str], all_scopes: Sequence[str]) -> str:
    first = all_scopes.index(scopes[0])
    is_run = len(scopes) > 2 and scopes == all_scopes[first : first + len(scopes)]
    return (f"{scopes[0]} to {scopes[-1]}" if is_run else ", ".join(scopes)).capitalize()


@contextmanager
def _scoped(run: "Run", link: Link) -> Iterator[None]:
    """Each step starts with what those before it have freed. A shot keeps their pinned pages, to fill them again."""
    if link.scope:
        release_freed_memory()
    else:
        run.tidy()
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


def _latents(finished: Sequence[_Finished]) -> dict[str, "Tensor"]:
    from backends.engine.savepoint import load_tensors  # Imports torch.

    return {
        done.link.prefix + name: tensor
        for done in finished
        for name, tensor in (load_tensors(done.folder.latents_file) or {}).items()
    }

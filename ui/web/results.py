"""A job as the page shows it: a card in a list, or all of it on a stage."""

import json
from contextlib import suppress
from pathlib import Path

from backends.adapters import ADAPTERS, MODELS, adapter_for
from backends.adapters.contract import FollowUp, Result
from backends.adapters.description import described
from backends.errors import BadInput
from backends.files import read_text
from backends.jobs.queue.database import Job
from backends.jobs.queue.history import files_of, kind_of
from backends.jobs.queue.search import tab_of
from backends.jobs.queue.studio import Studio
from backends.media.sound import SOUND_SUFFIXES
from backends.units import MIB, clock_time
from ui.web.forms.offers import all_fields
from ui.web.forms.state import Json
from ui.web.forms.words import Words
from ui.wording import media_text, time_text

TITLE_CHARACTERS = 300
SCORE_FILE = "score.abc"
ACTIONS_FILE = "actions.json"
FOLLOW_UPS = [follow_up for adapter in ADAPTERS for follow_up in adapter.follow_ups]


def found(studio: Studio, number: int) -> Job:
    """Refuses a job that is gone."""
    if job := studio.queue.get(number):
        return job
    raise BadInput(f"Job {number} has been deleted.")


def card(studio: Studio, job: Job) -> Json:
    """From the database alone."""
    model = str(job.request.get("model"))
    kind = kind_of(job)
    has_picture = job.result is not None and kind not in ("sound", "score")
    seconds = (job.result or {}).get("audio_seconds")
    return {
        "id": job.id,
        "status": "cancelling" if job.cancel_asked and not job.finished else job.status,
        "tab": tab_of(job.request),
        "kind": kind,
        "title": job.title[:TITLE_CHARACTERS],
        "model": MODELS.get(model, model),
        "label": job.memo.label,
        "group": job.memo.group,
        "groupSize": job.memo.group_size,
        "finished": job.finished,
        "isFavourite": job.is_favourite,
        "length": clock_time(round(seconds)) if seconds else "",
        "time": time_text(job.memo.seconds) if job.memo.seconds else "",
        "thumbnail": f"job/{job.id}/thumbnail?{job.finished}" if has_picture else None,
        "error": Words(model, studio.home.root).of(job.error) if job.error else None,
    }


def detail(studio: Studio, job: Job) -> Json:
    """With its files, its figures and what can be made of it."""
    shown = card(studio, job)
    if job.result is None:
        return shown | {"outputs": [], "facts": [], "notes": [], "followUps": [], "seed": job.request.get("seed")}
    words = Words(job.request["model"], studio.home.root)
    outputs = studio.history.outputs(job)
    files = [_output(job, index, path, words) for index, path in enumerate(outputs) if files_of(path)]
    if job.result.get("midi"):
        files.append({"label": "Score", "kind": "file", "format": "MIDI", "download": f"job/{job.id}/midi"})
    return shown | {
        "outputs": files,
        "isMissing": not files_of(outputs[0]),
        "facts": _facts(job),
        "notes": words.notes(job.result["warnings"], job.result["lossy"]),
        "folder": "" if studio.is_remote else str(studio.home.output_of(job.id)),
        "followUps": _follow_ups(studio, job),
        "seed": job.full_request.get("seed") if _takes_seed(job) else None,
        "lyrics": job.request.get("lyrics"),
        "canContinue": bool(job.result.get("take")),
        "score": text_of(outputs, SCORE_FILE),
        "actions": _actions(outputs),
    }


def sequel(studio: Studio, job: Job, follow_up: FollowUp, preset: Json) -> Json | None:
    """The fields of the job that a follow-up makes of this one. None if it cannot."""
    kind = kind_of(job)
    outputs = studio.history.outputs(job)
    if kind in ("score", "controls") or not outputs or not outputs[0].exists():
        return None
    return follow_up.request(Result(job.full_request, outputs[0], kind, job.prompt, preset))  # type: ignore[arg-type]


def _follow_ups(studio: Studio, job: Job) -> list[Json]:
    """Of several with one label, that of the job's own family is offered."""
    own = adapter_for(job.request["model"]).follow_ups
    offered: dict[str, int] = {}
    for index, each in enumerate(FOLLOW_UPS):
        if (each.label not in offered or each in own) and sequel(studio, job, each, {}):
            offered[each.label] = index
    return [{"index": index, "label": label} for label, index in offered.items()]


def text_of(outputs: list[Path], name: str) -> str | None:
    """What the output of that name holds, if it can be read."""
    for path in outputs:
        with suppress(BadInput):
            if path.name == name:
                return read_text(path, 4 * MIB)
    return None


def _takes_seed(job: Job) -> bool:
    return described(all_fields(job.request["model"]), "seed")[0].widget != "hidden"


def _actions(outputs: list[Path]) -> list[Json] | None:
    """Each column as a series, but for those that are always 0."""
    with suppress(ValueError, KeyError, TypeError):
        table = json.loads(text_of(outputs, ACTIONS_FILE) or "")
        columns = zip(table["columns"], zip(*table["actions"], strict=True), strict=True)
        series = [{"name": name, "values": values} for name, values in columns]
        return [each for each in series if any(each["values"])] or series
    return None


def _output(job: Job, index: int, path: Path, words: Words) -> Json:
    is_still = path.suffix == ".png" or (path.is_dir() and len(files_of(path)) == 1)
    is_clip = path.suffix == ".mp4" or path.is_dir()
    kind = "image" if is_still else "video" if is_clip else "sound" if path.suffix in SOUND_SUFFIXES else "file"
    return {
        "index": index,
        "label": words.output(path.stem) if index or kind_of(job) == "controls" else "Result",
        "kind": kind,
        "format": "PNG frames" if path.is_dir() else path.suffix[1:].upper(),
        "play": f"job/{job.id}/play/{index}?{job.finished}",
        "download": f"job/{job.id}/download/{index}",
    }


def _facts(job: Job) -> list[str]:
    result = job.result or {}
    request = job.full_request
    made = {name: result[name] for name in ("width", "height", "frames") if isinstance(result.get(name), int)}
    facts = media_text(request | made | job.memo.media | (result.get("finished") or {}))
    if seconds := result.get("audio_seconds"):
        facts.append(clock_time(round(seconds)))
    if _takes_seed(job):
        facts.append(f"seed {request['seed']}")
    plan = result["plan"]
    facts.append(f"made in {time_text(sum(result['seconds'].values()))} (predicted {time_text(plan['seconds'])})")
    if peak := result.get("peak_vram_gib"):
        facts.append(f"peak {peak:.1f} GiB (predicted {plan['peak_vram_gib']:.1f})")
    return facts

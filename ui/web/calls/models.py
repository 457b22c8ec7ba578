"""What is on disk: the models' editions, the user's folders with their LoRAs, the guardrail and the token."""

from backends.adapters import MODELS
from backends.errors import BadInput
from backends.jobs import guardrail_setup
from backends.jobs.queue.studio import Studio
from backends.store import hub, hub_cache
from backends.store.catalogue import Entry
from backends.store.inventory import LoraEntry
from backends.store.user_presets import TABS
from backends.units import size_text
from ui.web.forms.offers import offers_of
from ui.web.forms.state import Json
from ui.web.forms.verdict import GUARDRAIL
from ui.web.forms.words import Words
from ui.wording import on_disk_text, progress_text


def catalogue(studio: Studio) -> Json:
    """All that the Models tab shows."""
    library = studio.library
    disk = "The disk for downloads" if studio.is_remote else f"Downloads go to {hub_cache.root()}, which"
    answer: Json = {"models": [], "folders": [], "loras": [], "unusable": []}
    try:
        inventory = library.inventory()
        folders = library.store.folders()
        answer["models"] = sorted((_model(studio, model) for model in MODELS), key=lambda each: not each["editions"])
        answer["folders"] = [{"path": str(path), "facts": _count(len(files))} for path, files in folders.items()]
        answer["loras"] = list(map(_lora, inventory.loras()))
        answer["unusable"] = [{"name": file.name, "reason": file.reason} for file in inventory.unusable()]
    except BadInput as error:
        answer["problem"] = str(error)
    return answer | {
        "disk": f"{disk} has {size_text(hub_cache.free_bytes())} free.",
        "guardrail": _guardrail(studio),
        "hasToken": hub.has_token(),
        "tokensAddress": f"{hub.SITE}/settings/tokens",
    }


def weight_files(studio: Studio, name: str, model: str) -> list[Json]:
    """The added folders' files that a model can take for the field of that name."""
    inventory = studio.library.inventory()
    return [
        {"name": file.name, "path": str(file.path), "otherHalf": inventory.other_half(file.path)}
        | {"facts": " · ".join(filter(None, (file.title, file.encoding, size_text(file.nbytes))))}
        for file in inventory.of_kind(name, model) or inventory.of_kind(name.removesuffix("_2"), model)
    ]


def download_model(studio: Studio, model: str, edition: str) -> None:
    """Starts a download, which goes on whatever the browser does."""
    studio.library.download(model, edition)


def cancel_download(studio: Studio, name: str) -> None:
    """What has arrived is kept, so that it can be resumed."""
    studio.library.downloads.cancel(name)


def remove_model(studio: Studio, model: str, edition: str) -> str:
    """Deletes an edition's downloads."""
    deleted = studio.library.remove(model, edition)
    return f"Deleted {size_text(deleted)}." if deleted else "Nothing was deleted: another model needs these files."


def add_folder(studio: Studio, folder: str) -> str:
    """Its weights are used where they lie."""
    added = studio.library.add_folder(folder)
    return " ".join([f"Found {_count(len(added.files))}.", *added.notices])


def forget_folder(studio: Studio, folder: str) -> str:
    """Stops using an added folder."""
    studio.library.forget_folder(folder)
    return "That folder is no longer used. Nothing in it was deleted."


def rescan(studio: Studio) -> str:
    """Looks through the added folders again."""
    studio.library.rescan()
    return f"Found {_count(sum(map(len, studio.library.store.folders().values())))}."


def save_token(studio: Studio, token: str) -> str:
    """It is checked with the hub first."""
    studio.library.save_token(token)
    return "The token is saved."


def install_guardrail(studio: Studio) -> None:
    """It runs pip, so only someone at this machine may."""
    if studio.is_remote:
        raise BadInput("A shared page cannot install the guardrail. Ask the host to.")
    studio.library.downloads.start(GUARDRAIL, guardrail_setup.install)


def download_progress(studio: Studio) -> list[Json]:
    """Of each download that has not ended."""
    return [
        {"name": fetch.model, "fraction": fetch.latest.fraction if fetch.latest else 0}
        | {"text": progress_text(fetch.latest) if fetch.latest else "Waiting"}
        for fetch in studio.library.downloads.unfinished()
    ]


def _model(studio: Studio, model: str) -> Json:
    editions = studio.library.editions(model)
    needs_nothing = not editions[0].downloads
    whole = next((each for each in editions if not each.missing), None)
    entry = whole or studio.library.entry(model)
    is_on_disk = not entry.missing
    summary = "Built in" if needs_nothing else "On disk" if is_on_disk else f"{size_text(entry.missing_bytes)} to get"
    offers = (offer for tab in TABS for offer in offers_of(tab) if offer.model == model)
    return {
        "model": model,
        "label": MODELS[model],
        "purpose": next(offers).purpose,
        "licence": Words(model, studio.home.root).of(editions[0].licence),
        "isOnDisk": is_on_disk,
        "summary": summary,
        "editions": [] if needs_nothing else [_edition(studio, each, len(editions) == 1) for each in editions],
        "page": None if needs_nothing else f"{hub.SITE}/{editions[0].downloads[0].repo}",
        "error": None if whole else _last_error(studio, model),
    }


def _edition(studio: Studio, entry: Entry, is_only_one: bool) -> Json:
    return {
        "name": entry.quantization,
        "label": "Its weights" if is_only_one else entry.edition,
        "facts": f"{size_text(entry.total_bytes)} · {on_disk_text(entry)}",
        "action": ("Resume" if entry.begun_bytes else "Download") if entry.missing else None,
        "canRemove": bool(entry.cached_bytes) and not studio.is_remote,
    }


def _lora(entry: LoraEntry) -> Json:
    kind = "a pair" if len(entry.files) > 1 else ""
    return {
        "name": entry.name,
        "items": [{"path": str(file.path)} for file in entry.files],
        "models": entry.models,
        "facts": " · ".join(filter(None, (entry.title, entry.encoding, kind, size_text(entry.nbytes)))),
        "note": entry.note,
        "triggerWords": entry.trigger_words,
        "picture": entry.picture,
    }


def _guardrail(studio: Studio) -> Json:
    state = guardrail_setup.state()
    summary = "Ready" if state.is_ready else "Weights missing" if state.is_installed else "Not installed"
    error = None if state.is_ready else _last_error(studio, GUARDRAIL)
    return {"isReady": state.is_ready, "summary": summary, "terms": guardrail_setup.TERMS_URL, "error": error}


def _last_error(studio: Studio, name: str) -> str | None:
    fetch = studio.library.downloads.of(name)
    return Words("", studio.home.root).of(fetch.error) if fetch and fetch.error else None


def _count(files: int) -> str:
    return "1 weight file" if files == 1 else f"{files:,} weight files"


CALLS = (
    catalogue,
    weight_files,
    download_model,
    cancel_download,
    remove_model,
    add_folder,
    forget_folder,
    rescan,
    save_token,
    install_guardrail,
)

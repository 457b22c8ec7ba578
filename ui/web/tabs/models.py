"""The Models tab: the catalogue, its downloads, the folders that are used in place, and the hub's token."""

from collections.abc import Callable, Iterator
from functools import wraps
from typing import Any

import gradio as gr

from backends.adapters import MODELS
from backends.errors import BadInput
from backends.jobs.library import Library
from backends.jobs.queue.database import Job, Queue
from backends.store import hub, hub_cache
from backends.store.catalogue import Entry
from ui.web import markup
from ui.web.events import QUIET
from ui.web.tabs.tab import Shared, Wiring
from ui.wording import on_disk_text, progress_text

# The listing's buttons are plain HTML: each Gradio component makes every event on the page slower.
ON_CLICK = """element.addEventListener("click", ({target: {dataset: {action, name, question}}}) => {
    if (action && (!question || confirm(question))) trigger("click", {action, name});
});"""
GATED_STEPS = (
    "Sign in on huggingface.co, open the repository that the model's card links to, and accept its terms.",
    "Make a token that can read, and give it below or as the variable HF_TOKEN.",
    "Press Download again.",
)


class _DownloadStatus:
    def __init__(self, library: Library) -> None:
        self._downloads = library.downloads
        self.html = gr.HTML(js_on_load=ON_CLICK, elem_id="downloads")

    def connect(self, wiring: Wiring) -> None:
        def cancel(event: gr.EventData) -> None:
            self._downloads.cancel(str(event.name))

        self.html.click(cancel, trigger_mode="multiple", **QUIET)

    def refresh(self, queue: Queue, current: Job | None) -> dict[Any, str]:
        cards = (
            markup.card(
                markup.spread(markup.heading(MODELS[fetch.model]), markup.action("Cancel", "cancel", fetch.model)),
                markup.line(progress_text(fetch.latest) if fetch.latest else "Waiting", quiet=True),
                markup.meter("Download", fetch.latest.fraction if fetch.latest else 0),
            )
            for fetch in self._downloads.unfinished()
        )
        return {self.html: "".join(cards)}


class ModelsTab:
    label = "Models"

    def __init__(self, shared: Shared) -> None:
        self._shared, self._library = shared, shared.studio.library
        is_local = not self._library.is_remote
        self.status = _DownloadStatus(self._library)
        self._listing = gr.HTML(js_on_load=ON_CLICK, elem_id="catalogue")
        self._message = gr.HTML(elem_id="models-message")
        with gr.Row(visible=is_local, elem_classes="entry"):
            hint = "Such as ComfyUI's models folder"
            self._folder = gr.Textbox(label="Add a folder", placeholder=hint, max_lines=1, scale=4, elem_id="folder")
            self._add = gr.Button("Add", size="md", scale=0, min_width=120)
        with gr.Accordion("Gated models", open=False):
            link = markup.link(f"{hub.SITE}/settings/tokens", "Your tokens on huggingface.co")
            remote = markup.line("A shared page cannot set the token. Do that on the host.", quiet=True)
            gr.HTML(markup.card(markup.bullets(GATED_STEPS, "ol"), link if is_local else remote))
            with gr.Row(visible=is_local, elem_classes="entry"):
                self._token = gr.Textbox(
                    label="Hugging Face token", type="password", max_lines=1, scale=4, elem_id="token",
                    info="It is checked with the hub, and kept where Hugging Face's own tools keep it.",
                )  # fmt: skip
                self._save_token = gr.Button("Save token", size="md", scale=0, min_width=120)

    def connect(self, wiring: Wiring) -> None:
        library, settings, pickers = self._library, wiring.settings, self._shared.pickers
        method = settings.choices["quantization"]
        outputs = [self._listing, self._message, *pickers.kinds]

        def refusing(handle: Callable[..., dict[Any, Any]]) -> Callable[..., dict[Any, Any]]:
            @wraps(handle)
            def call(*arguments: Any) -> dict[Any, Any]:
                try:
                    return handle(*arguments)
                except BadInput as error:
                    return {self._message: markup.refusal(error)}

            return call

        def changed(said: str, quantization: str) -> dict[Any, Any]:
            updates = {self._message: markup.line(said), self._listing: self._html(quantization)}
            return updates | pickers.refresh(library.store.folders())

        @refusing
        def clicked(quantization: str, event: gr.EventData) -> dict[Any, Any]:
            if event.action == "download":  # The listing follows the download by itself.
                library.download(str(event.name), quantization)
                return {self._message: ""}
            return changed(self._act(event.action, str(event.name), quantization), quantization)

        @refusing
        def add(quantization: str, folder: str | None) -> dict[Any, Any]:
            return changed(f"Found {_count(len(library.add_folder(folder or '').files))}.", quantization) | {
                self._folder: ""
            }

        @refusing
        def save_token(token: str | None) -> dict[Any, Any]:
            library.save_token(token or "")
            return {self._message: markup.line("The token is saved."), self._token: ""}

        self._listing.click(clicked, method, outputs, trigger_mode="multiple", **QUIET)
        gr.on([self._add.click, self._folder.submit], add, [method, self._folder], [*outputs, self._folder], **QUIET)
        saving = [self._save_token.click, self._token.submit]
        gr.on(saving, save_token, self._token, [self._message, self._token], **QUIET)
        wiring.follow(self._html, [method], [self._listing])

    def _act(self, action: str, name: str, quantization: str) -> str:
        if action == "remove":
            return f"Deleted {self._library.remove(name, quantization) / 1e9:.1f} GB."
        if action == "forget":
            self._library.forget_folder(name)
            return "That folder is no longer used. Nothing in it was deleted."
        self._library.store.rescan()
        return f"Found {_count(sum(map(len, self._library.store.folders().values())))}."

    def _html(self, quantization: str) -> str:
        try:
            cards = "".join(map(self._card, self._library.entries(quantization)))
            folders = markup.card(*self._folders())
        except BadInput as error:
            return markup.refusal(error)
        where = "The disk for downloads" if self._library.is_remote else str(hub_cache.root())
        facts = f"Sizes are for quantization {quantization}. {where} has {hub_cache.free_bytes() / 1e9:.0f} GB free."
        return f"{markup.line(facts, quiet=True)}{markup.grid(cards)}{folders}"

    def _card(self, entry: Entry) -> str:
        fetch, buttons = self._library.downloads.of(entry.model), []
        is_fetching = fetch is not None and not fetch.ended.is_set()
        if entry.missing and not is_fetching:
            buttons.append(markup.action("Resume" if entry.begun_bytes else "Download", "download", entry.model))
        if entry.cached_bytes and not is_fetching and not self._library.is_remote:
            question = f"Delete the downloaded files of {entry.label}?"
            buttons.append(markup.action("Remove", "remove", entry.model, question))
        repos = dict.fromkeys(download.repo for download in entry.downloads)
        size = f"{entry.total_bytes / 1e9:.1f} GB · " * bool(entry.downloads)
        error = fetch.error if fetch and entry.missing else None
        return markup.card(
            markup.heading(entry.label),
            markup.line(f"{size}{'downloading' if is_fetching else on_disk_text(entry)}"),
            markup.line(f"Licence: {entry.licence}", quiet=True),
            *(markup.link(f"{hub.SITE}/{repo}", repo) for repo in repos),
            markup.line(f"{error}{' See Gated models, below.' * isinstance(error, hub.Gated)}") if error else "",
            markup.spread(*buttons),
            tone="bad" if error else "" if entry.missing else "good",
        )

    def _folders(self) -> Iterator[str]:
        folders = self._library.store.folders()
        yield markup.spread(markup.heading("Your folders"), markup.action("Rescan", "rescan", "") * bool(folders))
        yield markup.line("Their weights stand in for downloads, and fill the tabs' lists of files and LoRAs.", True)
        for folder, files in folders.items():
            forget = "" if self._library.is_remote else markup.action("Stop using", "forget", str(folder))
            yield markup.spread(markup.line(f"{folder} · {_count(len(files))}"), forget)


def _count(files: int) -> str:
    return f"{files:,} weight file{'s' * (files != 1)}"

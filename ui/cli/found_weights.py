"""What `models` prints about the added folders."""

from collections.abc import Sequence

from backends.store.examination import Listed
from backends.store.inventory import Inventory
from backends.store.model_store import Addition

HEADINGS = {
    "checkpoint": 'Whole models, for "checkpoint"',
    "transformer": 'Transformers, for "files"',
    "text_encoder": 'Text encoders, for "files"',
    "vae": 'VAEs, for "files"',
}


def print_addition(addition: Addition) -> None:
    """The folders that were added, and those that were named and could not be."""
    for folder, files in addition.folders.items():
        print(f"{folder}: {len(files)} weight files, which are used in place.", flush=True)
    for notice in addition.notices:
        print(notice)


def print_inventory(inventory: Inventory) -> None:
    """Every file under its first use, pairs together, and then what cannot be used."""
    usable = {file.path: file for file in inventory.files if file.kinds and "lora" not in file.kinds}
    for kind in dict.fromkeys((*HEADINGS, *(file.kinds[0] for file in usable.values()))):
        lines = []
        for file in inventory.of_kind(kind):
            other = inventory.other_half(file.path)
            if file.kinds[0] == kind and (other is None or file.expert == "high"):
                lines += _lines([file, usable[other]] if other else [file])
        _section(HEADINGS.get(kind, f'For "{kind}"'), lines)

    lines = []
    for lora in inventory.loras():
        lines += _lines(lora.files)
        if lora.trigger_words:
            lines.append(f"  trigger words: {', '.join(lora.trigger_words)}")
    _section('LoRAs, for "loras"', lines)
    _section("Not usable", [line for file in inventory.unusable() for line in (file.reason, f"  {file.path}")])


def _lines(files: Sequence[Listed]) -> list[str]:
    gigabytes = sum(file.nbytes for file in files) / 1e9
    heading = f"{files[0].title}{', a pair' if len(files) == 2 else ''}: {files[0].encoding}, {gigabytes:.1f} GB"
    return [heading, *(f"  {file.path}{f' ({file.expert})' if file.expert else ''}" for file in files)]


def _section(heading: str, lines: Sequence[str]) -> None:
    if lines:
        print(f"\n{heading}:")
        print("\n".join(f"  {line}" for line in lines))

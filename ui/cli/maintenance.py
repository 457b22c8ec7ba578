"""The commands `models`, `guardrail` and `doctor`."""

import argparse
import os
from pathlib import Path

from backends.adapters import MODELS
from backends.adapters.request import nearest
from backends.engine.planning.options import MemoryOptions
from backends.engine.progress import Listener
from backends.errors import BadInput, JobFailed
from backends.jobs import guardrail_setup
from backends.jobs.doctor import examine
from backends.store.catalogue import Catalogue
from backends.store.home import Home
from backends.store.inventory import inventory_of
from backends.store.model_store import ModelStore
from ui.cli.found_weights import print_addition, print_inventory
from ui.wording import on_disk_text


def models(arguments: argparse.Namespace, options: MemoryOptions, home: Home, listener: Listener) -> None:
    """Carries out the action, and then lists what is on disk."""
    catalogue = Catalogue(home, options.wanted_quantization)
    store = ModelStore(home.models)
    name = getattr(arguments, "name", "")
    model = name.strip().lower()
    folder = Path(os.path.abspath(os.path.expanduser(name)))
    if arguments.action == "add":
        print_addition(store.add_with_notices(folder))
    elif arguments.action == "download":
        catalogue.download(model, listener)
    elif arguments.action == "remove":
        if model in MODELS and not catalogue.entry(model).downloads:
            raise BadInput(f"{model} comes with Shoehorn, so there is no download to delete.")
        if model in MODELS:
            print(f"Deleted {catalogue.remove(model) / 1e9:.1f} GB from the Hugging Face cache.")
        elif store.remove(folder):
            print(f"{folder} is no longer used. Nothing in it was deleted.")
        else:
            raise BadInput(f"{name} is neither a model nor an added folder. {nearest(name, MODELS)}")
    else:
        store.rescan()
    print(f"{'model':<20}{'size':>9}  {'state':<22}licence")
    for entry in catalogue.entries():
        print(f"{entry.model:<20}{entry.total_bytes / 1e9:>6.1f} GB  {on_disk_text(entry):<22}{entry.licence}")
    for added, files in store.folders().items():
        print(f"added: {added} ({len(files)} weight files)")
    if arguments.action in ("add", "list", None):
        print_inventory(inventory_of(home))


def guardrail(listener: Listener) -> None:
    """Installs its package and downloads its weights."""
    guardrail_setup.install(listener)
    print("The guardrail is ready.")


def doctor(options: MemoryOptions, home: Home) -> None:
    """Prints each finding with its fix, and fails if jobs need one of those."""
    problems = []
    for finding in examine(home, options.device):
        print(f"{'!!' if finding.is_problem else '':<3}{finding.subject:<11}{finding.state}", flush=True)
        if finding.fix:
            print(f"{'':<14}{finding.fix}")
        if finding.is_problem:
            problems.append(finding.subject)
    if problems:
        raise JobFailed(f"Something is wrong with: {', '.join(problems)}. The fixes are above.")

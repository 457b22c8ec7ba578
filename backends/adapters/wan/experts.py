"""Checks that two transformers are a high-noise and a low-noise expert, or one that serves as both."""

import re
from dataclasses import replace
from pathlib import Path
from typing import Literal

from backends.adapters.components.component import Component
from backends.adapters.components.file_names import NamedExpert, named_expert
from backends.adapters.wan.config import TransformerConfig
from backends.errors import BadInput

LEVELS: dict[str, Literal["high", "low"]] = {"transformer": "high", "transformer_2": "low"}
Experts = dict[str, Component[TransformerConfig]]


def check_experts(experts: Experts) -> list[str]:
    """Refuses a pair that is swapped or of one kind. Returns what the user should know of the others."""
    paths = {name: expert.file.path for name, expert in experts.items() if expert.file}
    if len(paths) == 2 and paths["transformer"] == paths["transformer_2"]:
        return [f"{paths['transformer'].name} runs every step, in place of both experts."]
    misplaced = {
        name: named
        for name, path in paths.items()
        if (named := named_expert(path)) and named.expert not in (LEVELS[name], "both")
    }
    if len(experts) == 2:
        _refuse_misplaced(paths, misplaced)
    samples = {name: _sample(experts[name]) for name in paths}
    if blank := [paths[name].name for name, sample in samples.items() if not any(map(any, sample))]:
        return [f"{name} holds zeros in place of weights. Its download may not have finished." for name in blank]
    if len(paths) == 2 and samples["transformer"] == samples["transformer_2"]:
        raise BadInput(
            f'{paths["transformer"]} and {paths["transformer_2"]} hold the same expert. "files.transformer" must be '
            'the high-noise one and "files.transformer_2" the low-noise one. To run one transformer for every step, '
            "name the same file in both.",
            field="files.transformer_2",
        )
    return [
        f'{paths[name].name} has "{named.word}" in its name, but runs as the {LEVELS[name]}-noise expert.'
        for name, named in misplaced.items()
    ]


def _refuse_misplaced(paths: dict[str, Path], misplaced: dict[str, NamedExpert]) -> None:
    if len(misplaced) == 2:
        raise BadInput(
            f'{paths["transformer"]} and {paths["transformer_2"]} are swapped: "files.transformer" is the high-noise '
            'expert and "files.transformer_2" the low-noise one.',
            field="files.transformer",
        )
    for name, named in misplaced.items():
        if len(named.word) > 1:  # A lone letter is too little to refuse a file for.
            raise BadInput(
                f'{paths[name]} is a {named.expert}-noise expert by its name, but "files.{name}" must be the '
                f"{LEVELS[name]}-noise one. Name one of each, or the same file in both to run it for every step.",
                field=f"files.{name}",
            )


def _sample(expert: Component[TransformerConfig]) -> list[bytes]:
    """The first bytes of matrices at both ends, which no two differently trained experts share."""
    last = expert.config.layers - 1
    chosen = [weight.data for name, weight in expert.weights.items() if re.match(rf"blocks\.(0|{last})\.", name)]
    return [replace(data, shape=(min(data.count, 256),)).read_bytes() for data in chosen]

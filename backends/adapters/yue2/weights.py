"""YuE2's weights as its phases take them: each half's layers, and each stage's rows of the token tables."""

from dataclasses import dataclass

from backends.adapters.yue2.config import ACOUSTIC_HALF, HEAD, TOKEN_HALF, TOKEN_TABLE, TransformerConfig
from backends.adapters.yue2.protocol import VOCABULARIES
from backends.engine.decoding.side_updates import held_for_decoding
from backends.engine.weights.stored import Weight, Weights, paths_of
from backends.files import digest, fingerprint


@dataclass(frozen=True)
class Model:
    """The transformer."""

    config: TransformerConfig
    weights: Weights
    """The checkpoint's, and "head.abc" and "head.semantic"."""

    @classmethod
    def of(cls, config: TransformerConfig, weights: Weights) -> "Model":
        """From the checkpoint's weights."""
        heads = {f"head.{stage}": _rows(weights[HEAD], stage) for stage in VOCABULARIES}
        return cls(config, {**weights, **heads})

    def replacing(self, parts: dict[str, dict[str, Weight]]) -> "Model":
        """With the parts that `quantizable` gave in another encoding."""
        replaced = {name: weight for part in parts.values() for name, weight in part.items()}
        return Model(self.config, {**self.weights, **replaced})

    def quantizable(self, method: str, with_acoustic_half: bool) -> dict[str, dict[str, Weight]]:
        """Four bits are too coarse for the heads, and with the layers in NF4 there is room for them whole."""
        halves = {"token half": TOKEN_HALF} | ({"acoustic half": ACOUSTIC_HALF} if with_acoustic_half else {})
        names = {part: self._names(half) for part, half in halves.items()}
        names["token half"] += [f"head.{stage}" for stage in VOCABULARIES if method != "nf4"]
        return {part: {name: self.weights[name] for name in names[part]} for part in names}

    def blocks(self, half: int, type_name: str) -> list[dict[str, Weight]]:
        """One for each layer, with its weights named by their roles."""
        hold = held_for_decoding if half == TOKEN_HALF else Weight.held_as
        return [
            {f"{role}.weight": hold(self.weights[name], type_name) for role, name in layer.items()}
            for layer in self.config.block_names(half)
        ]

    def head(self, stage: str, type_name: str) -> dict[str, Weight]:
        """The rows that score the stage's tokens."""
        return {"head.weight": self.weights[f"head.{stage}"].held_as(type_name)}

    def table(self, stage: str, type_name: str) -> Weight:
        """The embeddings of the stage's tokens."""
        return _rows(self.weights[TOKEN_TABLE], stage).held_as(type_name)

    def files_key(self) -> str:
        """Identifies the checkpoint's files, without any LoRA."""
        return fingerprint(paths_of({name: weight.bare() for name, weight in self.weights.items()}))

    def updates_key(self, half: int) -> list[str]:
        """Identifies one half's LoRAs as they are applied, for the end of a key. It is empty if there are none."""
        tokens = set(self._names(TOKEN_HALF))
        updated = {
            name: weight
            for name, weight in self.weights.items()
            if (weight.low_ranks or weight.deltas) and (name in tokens) == (half == TOKEN_HALF)
        }
        updates = {name: repr((weight.low_ranks, weight.deltas)) for name, weight in updated.items()}
        return [digest(fingerprint(paths_of(updated)), updates)] if updated else []

    def _names(self, half: int) -> list[str]:
        return [name for layer in self.config.block_names(half) for name in layer.values()]


def _rows(table: Weight, stage: str) -> Weight:
    ids = VOCABULARIES[stage].ids
    return table.rows(ids.start, len(ids))

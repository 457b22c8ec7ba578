"""YuE2's weights as its phases take them: each half's layers, and each stage's rows of the token tables."""

from dataclasses import dataclass

from backends.adapters.yue2.config import ACOUSTIC_HALF, HEAD, TOKEN_HALF, TOKEN_TABLE, TransformerConfig
from backends.adapters.yue2.protocol import VOCABULARIES
from backends.engine.weights.stored import Weight, Weights


@dataclass(frozen=True)
class Model:
    config: TransformerConfig
    weights: Weights
    """The checkpoint's, and "head.abc" and "head.semantic"."""

    @classmethod
    def of(cls, config: TransformerConfig, weights: Weights) -> "Model":
        heads = {f"head.{stage}": _rows(weights[HEAD], stage) for stage in VOCABULARIES}
        return cls(config, {**weights, **heads})

    def replacing(self, parts: dict[str, dict[str, Weight]]) -> "Model":
        replaced = {name: weight for part in parts.values() for name, weight in part.items()}
        return Model(self.config, {**self.weights, **replaced})

    def quantizable(self, method: str, with_acoustic_half: bool) -> dict[str, dict[str, Weight]]:
        """Four bits are too coarse for the heads, and with the layers in NF4 there is room for them whole."""
        halves = {"token half": TOKEN_HALF} | ({"acoustic half": ACOUSTIC_HALF} if with_acoustic_half else {})
        names = {
            part: [name for layer in self.config.block_names(half) for name in layer.values()]
            for part, half in halves.items()
        }
        names["token half"] += [f"head.{stage}" for stage in VOCABULARIES if method != "nf4"]
        return {part: {name: self.weights[name] for name in names[part]} for part in names}

    def blocks(self, half: int, type_name: str) -> list[dict[str, Weight]]:
        return [
            {f"{role}.weight": self.weights[name].held_as(type_name) for role, name in layer.items()}
            for layer in self.config.block_names(half)
        ]

    def head(self, stage: str, type_name: str) -> dict[str, Weight]:
        return {"head.weight": self.weights[f"head.{stage}"].held_as(type_name)}

    def table(self, stage: str, type_name: str) -> Weight:
        return _rows(self.weights[TOKEN_TABLE], stage).held_as(type_name)


def _rows(table: Weight, stage: str) -> Weight:
    ids = VOCABULARIES[stage].ids
    return table.rows(ids.start, len(ids))

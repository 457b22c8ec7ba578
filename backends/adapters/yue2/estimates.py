"""The memory, arithmetic and memory traffic of YuE2's phases, counted from the loops in `writer` and `acoustics`."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from backends.adapters.components.qwen_config import (
    QUERY_CHUNKS,
    expansion_bytes,
    layer_work,
    lean_layer_bytes,
    roundable_layer,
)
from backends.adapters.yue2.config import ACOUSTIC_HALF, TOKEN_HALF
from backends.adapters.yue2.protocol import VOCABULARIES
from backends.adapters.yue2.weights import Model
from backends.engine.audio_vae.config import AudioVaeConfig, sound_estimate
from backends.engine.decoding.side_updates import has_side_work, is_merged_for_each_token
from backends.engine.kernels.limits import CAUSAL_QUERIES, SLICE_VALUES
from backends.engine.planning.demand import PhaseDemand, Setup
from backends.engine.planning.work import Work
from backends.engine.weights.costs import expansion_work, low_rank_work, merging_bytes, source_of
from backends.engine.weights.layout import held_bytes
from backends.engine.weights.stored import Weights, bytes_of

READING_TOKENS = 512
"""A prompt is read this many tokens at a time under any budget, as another size would round differently."""
SPAN_TOKENS = 256
"""The plain attention's view of the cache grows by this many rows at a time."""
SOLVER_CHUNKS = (1 << 15, 4608, 3072, 1536, 512, 128)
LAUNCHES_PER_LAYER = 9
PLAIN_LAUNCHES_PER_LAYER = 11
PLAIN_LAUNCHES_PER_BRANCH = 26
"""Further ones in plain torch, which attends branch by branch."""
SIDE_LAUNCHES = 2
"""For a matrix that leaves the fused kernel, and again for each of its updates."""
UNPACKING_BYTES_PER_VALUE = 0.5
"""The fused kernels' time to unpack a weight, or to use it for a second branch, as traffic."""
PLAIN_BYTES_PER_VALUE = {"int8": 5, "fp8": 5, "nf4": 24}
"""What plain torch moves to use one packed weight, or one value of an 8-bit cache."""


def span_rows(prompt_tokens: int, written: int) -> int:
    """Rows that hold a branch once it has written so many tokens. No limit enters, so none can change a result."""
    return prompt_tokens + 1 + -(prompt_tokens + 1) % 16 + written + -written % SPAN_TOKENS


@dataclass(frozen=True)
class Sizes:
    """The estimates of one job's phases."""

    model: Model
    type_name: str
    has_8_bit_cache: bool
    records_solver: bool = False

    def writing(self, name: str, stage: str, prompts: Sequence[int], most: int, opening: int = 0) -> PhaseDemand:
        """For branches with prompts of these lengths. The first `opening` of the tokens are read, not written."""
        config = self.model.config
        blocks = self.model.blocks(TOKEN_HALF, self.type_name)
        head = self.model.head(stage, self.type_name)
        choices = len(VOCABULARIES[stage].ids)
        rows = [span_rows(prompt, most) for prompt in prompts]
        steps = most - opening

        lean = 96 * choices + max(rows) * (4 * config.head_dim + 16 * config.num_attention_heads)
        step = lean
        if self.has_8_bit_cache:
            step += self._bytes(2 * max(rows) * config.kv_dim)
        widest = self._widest(blocks)
        if any(weight.packing or is_merged_for_each_token(weight) for weight in widest.values()):
            step += expansion_bytes(widest, self.type_name, 2) + self._bytes(SLICE_VALUES)
        if any(map(is_merged_for_each_token, widest.values())):
            step += merging_bytes(widest.values())
            lean = step
        reading = self._reading_bytes(max(prompts) + opening, widest)

        work = self._step_work([*blocks, head], len(prompts), sum(prompts) + len(prompts) * (opening + most) // 2)
        work = sum((self._reading_work(prompt + opening) for prompt in prompts), work * steps)
        setups = []
        for table_bytes in (self._bytes(choices * config.hidden_size), 0):
            tables = held_bytes(head) + table_bytes  # They are loaded after the prompts are read.
            setups.append(
                Setup(
                    max(step, reading - tables),
                    {"small_step": 1, "table_on_card": int(table_bytes > 0)},
                    ram_bytes=2 * self._cache_bytes(prompts[0]),
                    sweeps=steps + 1,
                    exact_bytes=self._cache_bytes(sum(rows)) + tables,
                    lean_bytes=max(lean, reading - tables),
                    work=work + Work(round_trips=0 if table_bytes else steps),
                )
            )
        return self._token_half(name, setups, is_token_by_token=True)

    def conditioning(self, tokens: int, chunks: int) -> PhaseDemand:
        """Reading so many tokens for each chunk."""
        reading = self._reading_bytes(tokens, self._widest(self.model.blocks(TOKEN_HALF, self.type_name)))
        setup = Setup(reading, exact_bytes=self._cache_bytes(tokens), work=self._reading_work(tokens) * chunks)
        return self._token_half("condition", [setup], is_token_by_token=False)

    def solving(self, cache_rows: int, prefix: int, frames: int, passes: int) -> PhaseDemand:
        """For a chunk of so many frames, beside the token half's cache."""
        config = self.model.config
        blocks = self.model.blocks(ACOUSTIC_HALF, self.type_name)
        widest = self._widest(blocks)
        rows = frames + 2
        keys = prefix + 2 * frames + 3
        steady = self._bytes((2 * rows + passes) * config.hidden_size + 2 * keys * config.kv_dim)
        steady += 4 * rows * (config.head_dim + 6 * config.latent_dim) + merging_bytes(widest.values())
        updating = expansion_work(widest.values()) + low_rank_work(widest.values(), rows, self._bytes(1))
        groups = config.num_attention_heads // config.num_key_value_heads
        setups = tuple(
            Setup(
                steady
                + self._bytes(min(chunk, rows) * config.values_per_token())
                + expansion_bytes(widest, self.type_name, rows, groups * rows * keys),
                {"chunk_tokens": chunk} | ({"small_step": 1} if self.records_solver else {}),
                ram_bytes=32 * frames * config.latent_dim,
                sweeps=passes,
                slowdown=1 + 128 / min(chunk, rows),
                exact_bytes=self._cache_bytes(cache_rows),
                lean_bytes=steady
                + lean_layer_bytes(config, widest, self.type_name, min(QUERY_CHUNKS * chunk, rows), min(chunk, rows)),
                work=(layer_work(config, self.type_name, rows, prefix + rows, chunk) + updating)
                * (passes * len(blocks)),
                roundable=roundable_layer(config, widest, self.type_name, keys, min(chunk, rows)),
            )
            for chunk in SOLVER_CHUNKS
        )
        return PhaseDemand("solve", setups, tuple(map(held_bytes, blocks)), source=source_of(*blocks))

    def decoding(self, vae: AudioVaeConfig, frames: int) -> PhaseDemand:
        """With half a layer to spare. Beside both halves, an H200 reserved a third of one more than is counted."""
        estimate = sound_estimate("sound", vae, frames)
        spare = held_bytes(self.model.blocks(ACOUSTIC_HALF, self.type_name)[0]) // 2
        return replace(estimate, setups=tuple(replace(setup, exact_bytes=spare) for setup in estimate.setups))

    def _step_work(self, blocks: Sequence[Weights], branches: int, cache_rows: int) -> Work:
        """One token, which reads every weight and the cache once."""
        weights = [weight for block in blocks for weight in block.values()]
        layers = self.model.config.num_hidden_layers
        attended = self._cache_bytes(cache_rows)
        plain_attended = attended * (PLAIN_BYTES_PER_VALUE["int8"] if self.has_8_bit_cache else 1)
        extras = sum(weight.count * (bool(weight.packing) + branches - 1) for weight in weights)
        side_launches = sum(
            SIDE_LAUNCHES * (1 + len(weight.low_ranks) + len(weight.deltas))
            for weight in filter(has_side_work, weights)
        )
        merging = expansion_work(weight.merged() for weight in filter(is_merged_for_each_token, weights))
        return merging + Work(
            traffic=sum(map(held_bytes, blocks)) + attended + UNPACKING_BYTES_PER_VALUE * extras,
            plain_traffic=sum(map(_plain_traffic, blocks)) + plain_attended,
            launches=layers * LAUNCHES_PER_LAYER + side_launches,
            plain_launches=layers * (PLAIN_LAUNCHES_PER_LAYER + branches * PLAIN_LAUNCHES_PER_BRANCH),
        )

    @staticmethod
    def _widest(blocks: Sequence[Weights]) -> Weights:
        """A LoRA may leave some layers out."""
        return max(blocks, key=held_bytes)

    def _token_half(self, name: str, setups: Sequence[Setup], is_token_by_token: bool) -> PhaseDemand:
        blocks = self.model.blocks(TOKEN_HALF, self.type_name)
        sizes = tuple(map(held_bytes, blocks)), 0, source_of(*blocks)
        return PhaseDemand(name, tuple(setups), *sizes, shares="token half", is_token_by_token=is_token_by_token)

    def _reading_work(self, tokens: int) -> Work:
        config = self.model.config
        return layer_work(config, self.type_name, tokens, tokens, READING_TOKENS) * config.num_hidden_layers

    def _reading_bytes(self, tokens: int, block: Weights) -> int:
        config = self.model.config
        dequantized_cache = 2 * config.kv_dim if self.has_8_bit_cache else 0
        values = tokens * (2 * config.hidden_size + 2 * CAUSAL_QUERIES + dequantized_cache)
        values += min(tokens, READING_TOKENS) * (config.values_per_token() + 10 * config.kv_dim)
        # A looked-up row takes at least the alignment of a layout.
        return (
            self._bytes(values)
            + tokens * (256 + 4 * config.head_dim)
            + expansion_bytes(block, self.type_name, READING_TOKENS)
            + merging_bytes(block.values())
        )

    def _cache_bytes(self, rows: int) -> int:
        config = self.model.config
        entry = config.head_dim + 4 if self.has_8_bit_cache else self._bytes(config.head_dim)
        return 2 * config.num_hidden_layers * rows * config.num_key_value_heads * entry

    def _bytes(self, values: int) -> int:
        return bytes_of(self.type_name, values)


def _plain_traffic(weights: Weights) -> int:
    return sum(
        weight.count * PLAIN_BYTES_PER_VALUE.get(weight.packing, 24) if weight.packing else weight.data.held_bytes
        for weight in weights.values()
    )

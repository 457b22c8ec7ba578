"""Transfer's transformer with its controlnets. All of them are stacks of the same block."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from backends.adapters.components.qwen_layer import rotary_table
from backends.adapters.transfer.config import LATENT_CHANNELS, PATCH, TEXT_TOKENS, TransformerConfig
from backends.adapters.transfer.weights import MAIN, Nets
from backends.engine.embeddings import timestep_embedding
from backends.engine.kernels.attention.sdpa import attend
from backends.engine.kernels.headroom import stream_eps, to_stream_
from backends.engine.layers import Layer, Operand
from backends.engine.runtime import Phase
from backends.engine.streaming.block import Block
from backends.engine.streaming.store import BlockStore
from backends.engine.video_attention import Site
from backends.engine.weights.host import TYPE_NAMES
from backends.engine.weights.stored import Weights

EPS = 1e-6
ROPE_THETA = 10000.0
GIVEN = 0
NOISY = 1
"""The rows of a step's times."""
Branch = Callable[[Operand, slice], Operand]
"""From a part's normed tokens to the input of the layer whose result is added to them."""


@dataclass(frozen=True)
class Context:
    """What one net has made of the prompts and the style image."""

    texts: Sequence[Tensor]
    styles: Sequence[Tensor]
    """For each branch. A single token if there is no image, and nothing for a net that takes none."""


@dataclass(frozen=True)
class Conditions:
    grid: tuple[int, int, int]
    given_frames: int
    """Latent frames at the start that come from the chunk before."""
    times: Sequence[tuple[float, float]]
    """For each step, the time of the given frames and of the others."""
    controls: Mapping[str, Tensor]
    """Each control's latents. One that is missing here does not run."""
    strengths: Mapping[str, Tensor]
    """Each control's weight for each token."""
    qk_eps: float = EPS
    """Of the norms of queries and keys."""


def project_contexts(
    phase: Phase, nets: Nets, prompts: Sequence[Tensor], styles: Sequence[Tensor]
) -> dict[str, Context]:
    """On the host. The prompts shrink a hundredfold, so one projection serves every chunk."""
    features = styles or [torch.zeros(1, nets.config.img_context_dim_in) for _ in prompts]

    def project(weights: Weights, name: str, inputs: Sequence[Tensor]) -> list[Tensor]:
        linear = phase.linear(weights, name, phase.dtype)
        return [F.gelu(linear(each.to(phase.device.torch, phase.dtype))).cpu() for each in inputs]

    return {
        net: Context(
            project(weights, "crossattn_proj.0", prompts),
            project(weights, "img_context_proj.0", features) if nets.attends_to_image else [],
        )
        for net, weights in nets.weights.items()
    }


@contextmanager
def load_network(
    phase: Phase, nets: Nets, contexts: Mapping[str, Context], conditions: Conditions, has_style: bool
) -> Iterator["Network"]:
    """The nets set up for one chunk, with their blocks placed as the plan says."""
    network = Network(phase, nets, contexts, conditions)
    with phase.blocks(nets.blocks(TYPE_NAMES[phase.dtype], has_style)) as network.store:
        yield network


def rehearse_pass(phase: Phase, nets: Nets, grid: tuple[int, int, int], branches: int, has_style: bool) -> None:
    """For `PhaseDemand.rehearse`."""
    config = nets.config
    latents = torch.empty(LATENT_CHANNELS, grid[0], grid[1] * PATCH, grid[2] * PATCH)
    prompts = [torch.empty(TEXT_TOKENS, config.crossattn_proj_in_channels, dtype=phase.dtype)] * branches
    styles = [torch.empty(config.img_context_num_tokens, config.img_context_dim_in)] * branches if has_style else []
    controls = {name: latents for name in nets.weights if name != MAIN}
    conditions = Conditions(grid, 0, [(0.5, 0.5)], controls, dict.fromkeys(controls, torch.ones(math.prod(grid))))
    with load_network(phase, nets, project_contexts(phase, nets, prompts, styles), conditions, has_style) as network:
        network.predict(latents, 0, phase.report, is_last=True)


def _rotary(config: TransformerConfig, grid: tuple[int, int, int]) -> Tensor:
    side = config.attention_head_dim // 6 * 2
    axis_dims = config.attention_head_dim - 2 * side, side, side
    positions = torch.cartesian_prod(*(torch.arange(length, dtype=torch.float32) for length in grid))  # [tokens, 3]
    angles = []
    for axis, (dim, scale) in enumerate(zip(axis_dims, config.rope_scale, strict=True)):
        theta = ROPE_THETA * scale ** (dim / (dim - 2))
        angles.append(positions[:, axis, None] * (1.0 / theta ** (torch.arange(0, dim, 2) / dim)))
    return rotary_table(torch.cat(angles, dim=1))


def _norm_of(modulation: Tensor, x: Tensor) -> tuple[Tensor, Tensor, float]:
    """Its scale, shift and epsilon."""
    return modulation[1], modulation[0], stream_eps(EPS, x.dtype)


class _Net:
    """A net's own small weights, with its time embeddings for every step."""

    def __init__(self, phase: Phase, weights: Weights, context: Context, embeddings: Tensor, is_main: bool) -> None:
        device = phase.device.torch
        inputs = (LATENT_CHANNELS + 1) * PATCH**2
        self.texts = [text.to(device) for text in context.texts]
        self.styles = [style.to(device) for style in context.styles]
        hidden = F.silu(phase.linear(weights, "time_embed.t_embedder.linear_1", torch.float32)(embeddings))
        self.offsets = phase.linear(weights, "time_embed.t_embedder.linear_2", torch.float32)(hidden)
        self.times = F.silu(
            F.rms_norm(embeddings, embeddings.shape[1:], phase.tensor(weights["time_embed.norm.weight"]), EPS)
        )
        # Every input channel but the latents and the mark of the given frames is zero.
        embed = phase.tensor(weights["patch_embed.proj.weight"], phase.dtype)
        base = embed if is_main else phase.tensor(weights["patch_embed_base.proj.weight"], phase.dtype)
        self.embed_latents = base[:, :inputs].clone()
        self.embed_control = torch.cat([embed[:, : inputs - PATCH**2], embed[:, -2 * PATCH**2 : -(PATCH**2)]], dim=1)


class Network:
    store: BlockStore

    def __init__(self, phase: Phase, nets: Nets, contexts: Mapping[str, Context], conditions: Conditions) -> None:
        self._phase = phase
        self._config = nets.config
        self._order = nets.order()
        self._conditions = conditions
        device = phase.device.torch
        main = nets.weights[MAIN]
        self._backend = phase.attention_backend(nets.config.attention_head_dim)
        frames, rows, columns = conditions.grid
        grids = [(conditions.given_frames, rows, columns), (frames - conditions.given_frames, rows, columns)]
        self._attention = phase.video_attention(nets.config.attention_head_dim, grids)
        embeddings = timestep_embedding(torch.tensor(conditions.times).flatten(), nets.config.hidden_size).to(device)
        self._nets = {
            name: _Net(phase, nets.weights[name], contexts[name], embeddings, name == MAIN)
            for name in (MAIN, *conditions.controls)
        }
        hidden = phase.linear(main, "norm_out.linear_1", torch.float32)(self._nets[MAIN].times)
        self._last_modulation = phase.linear(main, "norm_out.linear_2", torch.float32)(hidden)
        self._last_modulation += self._nets[MAIN].offsets[:, : 2 * nets.config.hidden_size]
        self._leave = phase.linear(main, "proj_out", phase.dtype)
        self._rotary = self._attention.arranged(_rotary(nets.config, conditions.grid).to(device))
        self._controls = {name: self._patches(latents) for name, latents in conditions.controls.items()}
        self._strengths = {
            name: self._attention.arranged(conditions.strengths[name].to(device, phase.dtype)[:, None])
            for name in self._controls
        }
        given = math.prod(grids[0])
        size = phase.settings["chunk_tokens"]
        # Each part with the row of its time.
        self._parts = [(part, GIVEN) for part in self._attention.chunks(0, given, size)]
        self._parts += [(part, NOISY) for part in self._attention.chunks(given, len(self._rotary), size)]

    def predict(
        self, latents: Tensor, step: int, report: Callable[[float], None], is_last: bool, is_guided: bool = True
    ) -> list[Tensor]:
        """Each guidance branch's velocity, on the host in float32."""
        patches = self._patches(latents)
        times = slice(2 * step, 2 * step + 2)
        branches = len(self._nets[MAIN].texts) if is_guided else 1
        velocities = []
        for branch in range(branches):
            states = {name: to_stream_(patches @ net.embed_latents.T) for name, net in self._nets.items()}
            memory = patches.new_empty(2, *states[MAIN].shape)
            layers_run = dict.fromkeys(states, 0)
            for (name, _), (done, block) in zip(
                self._order, self.store.sweep(is_last and branch == branches - 1), strict=True
            ):
                if name in states:
                    self._run_block(block, name, states, memory, step, branch, layers_run[name])
                    layers_run[name] += 1
                report((branch + done) / branches)
            del memory
            velocities.append(self._velocity(states.pop(MAIN), times))
            del states
        return velocities

    def _patches(self, latents: Tensor) -> Tensor:
        """[tokens, (channels + the mark of given frames) * patch area]."""
        frames, rows, columns = self._conditions.grid
        marked = F.pad(latents.to(self._phase.device.torch).to(self._phase.dtype), (0, 0, 0, 0, 0, 0, 0, 1))
        marked[-1, : self._conditions.given_frames] = 1
        patches = marked.view(-1, frames, rows, PATCH, columns, PATCH).permute(1, 2, 4, 0, 3, 5)
        return self._attention.arranged(patches.flatten(3).flatten(0, 2))

    def _run_block(
        self, block: Block, name: str, states: Mapping[str, Tensor], memory: Tensor, step: int, branch: int, layer: int
    ) -> None:
        times = slice(2 * step, 2 * step + 2)
        net = self._nets[name]
        x = states[name]
        dtype = self._phase.dtype

        def modulation(norm: str) -> Tensor:
            """[time, (shift, scale, gate), hidden size]."""
            hidden = block.linear(f"{norm}.linear_1", torch.float32)(net.times[times])
            rows = block.linear(f"{norm}.linear_2", torch.float32)(hidden).add_(net.offsets[times]).view(2, 3, -1)
            rows[:, 1] += 1
            return rows

        if block.has("before_proj"):
            before = block.linear("before_proj", dtype).into_stream()
            for part, _ in self._parts:
                before.add_to(x[part], self._controls[name][part] @ net.embed_control.T)
        self._self_attention(block, x, memory, modulation("norm1"), layer, self._conditions.times[step][NOISY])
        style = net.styles[branch] if net.styles else None
        self._update(x, modulation("norm2"), *self._cross_attention(block, net.texts[branch], style))
        self._update(x, modulation("norm3"), *self._feed_forward(block))
        if name != MAIN:
            after = block.linear("after_proj", dtype).within_stream()
            for part, _ in self._parts:
                states[MAIN][part].addcmul_(after(x[part]), self._strengths[name][part])

    def _update(self, x: Tensor, modulation: Tensor, branch: Branch, last: Layer) -> None:
        layers = self._phase.layers
        for part, row in self._parts:
            hidden = branch(layers.norm_modulate(x[part], *_norm_of(modulation[row], x)), part)
            layers.add_gated_(x[part], last, hidden, modulation[row, 2])
            del hidden

    def _self_attention(
        self, block: Block, x: Tensor, memory: Tensor, modulation: Tensor, layer: int, noise: float
    ) -> None:
        kernels = self._phase.kernels
        layers = self._phase.layers
        eps = self._conditions.qk_eps
        keys, values = memory
        to_q, to_k, to_v = (layers.linear(block, f"attn1.to_{name}") for name in "qkv")
        norm_q, norm_k = (block.tensor(f"attn1.norm_{name}.weight", layers.dtype) for name in "qk")
        for part, row in self._parts:
            normed = layers.norm_modulate(x[part], *_norm_of(modulation[row], x))
            kernels.head_rotate_(to_k(normed, out=keys[part]), norm_k, eps, self._rotary[part])
            to_v(normed, out=values[part])
        del normed

        def queries(normed: Operand, rows: slice | Tensor) -> Tensor:
            return kernels.head_rotate_(to_q(normed), norm_q, eps, self._rotary[rows])

        def queries_at(rows: Tensor) -> Tensor:
            return queries(layers.norm_modulate(x[rows], *_norm_of(modulation[NOISY], x)), rows)

        attend_to_all = self._attention.over(
            keys, values, self._config.num_attention_heads, Site(layer, noise, queries_at)
        )

        def branch(normed: Operand, part: slice) -> Tensor:
            return attend_to_all(queries(normed, part), part)

        self._update(x, modulation, branch, layers.linear(block, "attn1.to_out.0", into_stream=True))

    def _cross_attention(self, block: Block, text: Tensor, style: Tensor | None) -> tuple[Branch, Layer]:
        kernels = self._phase.kernels
        layers = self._phase.layers
        dtype = self._phase.dtype

        def attention_to(tokens: Tensor, names: Sequence[str], eps: float) -> Callable[[Operand], Tensor]:
            to_q = layers.linear(block, f"attn2.{names[0]}")
            to_k, to_v = (block.linear(f"attn2.{name}", dtype) for name in names[1:3])
            norm_q, norm_k = (block.tensor(f"attn2.{name}.weight", dtype) for name in names[3:])
            memory = kernels.head_rotate_(to_k(tokens), norm_k, eps), to_v(tokens)
            heads = self._config.num_attention_heads
            return lambda normed: attend(self._backend, kernels.head_rotate_(to_q(normed), norm_q, eps), *memory, heads)

        to_text = attention_to(text, ("to_q", "to_k", "to_v", "norm_q", "norm_k"), self._conditions.qk_eps)
        to_out = layers.linear(block, "attn2.to_out.0", into_stream=True)
        if style is None:
            return lambda normed, _: to_text(normed), to_out
        if block.has("attn2.q_img"):
            to_style = attention_to(style, ("q_img", "k_img", "v_img", "q_img_norm", "k_img_norm"), EPS)
            return lambda normed, _: to_text(normed).add_(to_style(normed)), to_out
        constant = block.linear("attn2.v_img", dtype)(style)
        return lambda normed, _: to_text(normed).add_(constant), to_out

    def _feed_forward(self, block: Block) -> tuple[Branch, Layer]:
        layers = self._phase.layers
        up = layers.linear(block, "ff.net.0.proj")
        down = layers.linear(block, "ff.net.2", into_stream=True)
        return lambda normed, _: layers.gelu_(up(normed), "none"), down

    def _velocity(self, x: Tensor, times: slice) -> Tensor:
        frames, rows, columns = self._conditions.grid
        modulation = self._last_modulation[times].view(2, 2, -1).clone()
        modulation[:, 1] += 1
        norm = self._phase.kernels.norm_modulate
        patches = torch.cat([self._leave(norm(x[part], *_norm_of(modulation[row], x))) for part, row in self._parts])
        cells = (
            self._attention.restored(patches).view(frames, rows, columns, PATCH, PATCH, -1).permute(5, 0, 1, 3, 2, 4)
        )
        return self._phase.device.to_host(cells.reshape(LATENT_CHANNELS, frames, rows * PATCH, -1).float())

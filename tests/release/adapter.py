"""A model family as someone would have written it for the release. Never bring it up to date."""

from contextlib import contextmanager
from dataclasses import dataclass
from unittest import mock

import torch
from PIL import Image

import backends.adapters
from backends.adapters.contract import Adapter, Output
from backends.adapters.request import FilePath, Request
from backends.adapters.video import passes_of
from backends.engine.planning.demand import PhaseDemand, Setup
from backends.engine.planning.quick import Roundable
from backends.engine.planning.work import Work
from backends.engine.schedule import make_schedule
from backends.engine.solver import Solver
from backends.engine.weights.stored import StoredTensor, Weight
from backends.errors import BadInput

SIDE = 16
LAYERS = 3
LAYER_BYTES = 2 * SIDE * SIDE
REQUEST = {"model": "plaid", "weights": "plaid.safetensors", "seed": 4}


class PlaidRequest(Request):
    weights: FilePath
    steps: int = 4


@dataclass(frozen=True)
class PlaidTask:
    request: PlaidRequest
    blocks: list
    notices = ("Plaid is only a pattern.",)
    downloads = ()

    def require_tools(self):
        pass

    def weights_key(self):
        return str(self.request.weights)

    def lossy(self, quantization):
        return []

    def demands(self, quantization, dtype):
        work = Work(products=2 * SIDE**3 * LAYERS, launches=LAYERS) * self.request.steps
        roundable = Roundable(values=SIDE**2, expanded_bytes=0, head_width=SIDE, key_heads=1, rows=(SIDE, SIDE))
        setup = Setup(4096, {"chunk": SIDE}, sweeps=self.request.steps, work=work, roundable=roundable)
        return [PhaseDemand("denoise", (setup,), (LAYER_BYTES,) * LAYERS)]

    def run(self, run, out, scratch):
        schedule = make_schedule("unipc", self.request.steps, 3.0)
        passes = passes_of(self.request.model_copy(update={"model": "starter"}), schedule, [1])
        noise = torch.randn(SIDE, SIDE, generator=torch.Generator().manual_seed(self.request.seed))
        solver = Solver(schedule, noise, passes)
        notices = solver.keep_in(scratch)
        with run.phase("denoise") as phase, phase.blocks(self.blocks) as store:
            state = torch.empty(phase.settings["chunk"], SIDE, dtype=phase.dtype, device=phase.device.torch)

            def layer(number, block):
                state.copy_(block.linear("mix", phase.dtype)(state).tanh())

            with phase.repeating(store, layer) as repeated:

                def predict(latents, step, report, is_last, is_guided):
                    state.copy_(latents)
                    repeated(report, is_last)
                    return [state.float().cpu().clone()]

                solver.advance(phase, range(self.request.steps), predict, 1.0, lambda estimate: None)
        Image.fromarray((solver.latents.sigmoid() * 255).byte().numpy()).save(out / "plaid.png")
        return Output([out / "plaid.png"], lambda: {"latents": solver.latents}, notices, {"threads": SIDE})


def prepare(request, context):
    start = request.weights.stat().st_size - LAYERS * LAYER_BYTES
    if start < 0:
        raise BadInput("These are not Plaid's weights.")
    shape = (SIDE, SIDE)
    stored = (StoredTensor(request.weights, start + layer * LAYER_BYTES, "F16", shape) for layer in range(LAYERS))
    return PlaidTask(request, [{"mix.weight": Weight(shape, tensor)} for tensor in stored])


ADAPTER = Adapter({"plaid": "Plaid"}, PlaidRequest, prepare, "CC0", lambda model, picture: {"model": model})


@contextmanager
def registered():
    with (
        mock.patch.object(backends.adapters, "ADAPTERS", (*backends.adapters.ADAPTERS, ADAPTER)),
        mock.patch.dict(backends.adapters.MODELS, ADAPTER.models),
    ):
        yield

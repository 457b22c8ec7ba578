"""A Transfer job from top to bottom."""

from pathlib import Path

from torch import Tensor

from backends.adapters.components import guardrail
from backends.adapters.contract import Output
from backends.adapters.transfer.chunks import Chunks
from backends.adapters.transfer.finishing import export_signals, finish
from backends.adapters.transfer.preparation import make_signals, style_features
from backends.adapters.transfer.signals import CACHE_BYTES
from backends.adapters.transfer.task import TransferTask
from backends.adapters.transfer.text_encoder import embed_prompts
from backends.engine.prompt_cache import read_prompts
from backends.engine.runtime import Phase, Run
from backends.files import trim_folder


def generate(task: TransferTask, run: Run, out: Path, scratch: Path) -> Output:
    if task.is_guarded:
        with run.phase("check_text"):
            guardrail.check_text(task.request.prompt, task.guardrail_double)
    notices, facts = make_signals(task, run), {"frames": len(task.source.picks)}
    trim_folder(task.cache / "controls", CACHE_BYTES, keep=[signal.folder for signal in task.signals.all()])
    if task.request.stage == "controls":
        with run.phase("finish") as phase:
            return Output(export_signals(task, out, phase.report), dict, notices, facts)

    chunks, count = Chunks(task, run, scratch), len(task.starts)
    if done := chunks.finished():
        notices.append(f"Resumed after chunk {done} of {count}.")
    if done < count:
        style = style_features(task, run)
        nets = task.nets.replacing(run.quantized(task.nets.quantizable()))
        notices += chunks.make(nets, _read_prompts(task, run), style)
    with run.phase("finish") as phase:
        files = finish(task, chunks.frames(), out, phase.report)
    return Output(files, chunks.latents, notices, facts | {"chunks": count} | task.passes.facts(count))


def _read_prompts(task: TransferTask, run: Run) -> list[Tensor]:
    text = task.components.text_encoder

    def compute(phase: Phase, prompts: list[list[int]]) -> list[dict[str, Tensor]]:
        return [{"embedding": each} for each in embed_prompts(phase, text.config, text.weights, prompts)]

    entries = read_prompts(run, task.token_ids, lambda ids: task.text_path(ids, run.plan.dtype), compute)
    return [entry["embedding"] for entry in entries]

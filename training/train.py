"""Trains the starter model and scores it: python -m training.train --out FOLDER"""

import argparse
import json
import time
from dataclasses import fields
from pathlib import Path

import torch
from diffusers import AutoencoderKLWan, WanPipeline
from torch import Tensor

from backends.adapters.wan.variants import STARTER
from backends.engine.devices.device import Device, open_device
from training import folder, stages
from training.batched_vae import BatchedVae
from training.loop import Budget, cast
from training.scenes import FRAMES, SCENES, SIDE, TRAINED, Painter
from training.scorer import Pixels, exam, score

BUDGETS = {
    "vae": Budget(steps=3500, seconds=100.0, batch=12, rate=2e-3),
    "denoiser": Budget(steps=6410, seconds=250.0, batch=192, rate=5e-3),
}


def parse(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--out", type=Path, required=True, help="the diffusers folder; scores are written beside it")
    parser.add_argument("--vae", type=Path, help="an earlier run's folder, whose VAE is used as it is")
    parser.add_argument("--seed", type=int, default=0, help="of the weights and the data")
    parser.add_argument("--device", help="cuda:0, cpu, ...")
    parser.add_argument("--clips", type=int, default=32768, help="how many the denoiser learns from")
    parser.add_argument("--noise-centre", type=float, default=1.3, help="the mean logit of its noise levels")
    parser.add_argument("--prompts", type=int, default=100, help="how many to score; 0 for none")
    parser.add_argument("--guidance", type=float, nargs="+", default=[folder.RECIPE["guidance"]], help="to score at")
    for stage, budget in BUDGETS.items():
        for name, value in vars(budget).items():
            parser.add_argument(f"--{stage}-{name}", type=type(value), default=value, help=f"the stage's {name}")
    return parser.parse_args(argv)


def main(argv: list[str] | None = None) -> None:
    arguments = parse(argv)
    started = time.monotonic()
    out = arguments.out.absolute()
    device = open_device(arguments.device)
    out.mkdir(parents=True, exist_ok=True)
    budgets = {
        stage: Budget(*(getattr(arguments, f"{stage}_{field.name}") for field in fields(Budget))) for stage in BUDGETS
    }
    report: dict[str, dict[str, str]] = {}

    def say(text: str) -> None:
        print(f"[{time.monotonic() - started:.0f} s] {text}", flush=True)

    def mark(name: str, clips: list[Pixels]) -> None:
        report[name] = score(exam(len(clips)), clips, out.with_name(f"{out.name}-{name}.png"))
        say(f"{name}: {report[name]}")
        out.with_name(f"{out.name}-scores.json").write_text(json.dumps(report, indent=2) + "\n", "utf-8")

    def painter(stream: int) -> Painter:
        """Each stage has its own random numbers, so that reusing a VAE changes nothing else."""
        return Painter(TRAINED, torch.Generator(device.torch).manual_seed(2 * arguments.seed + stream))

    torch.manual_seed(arguments.seed)
    vae = folder.new_vae()
    text_encoder = folder.new_text_encoder()
    transformer = folder.new_transformer()
    if arguments.vae:
        vae = AutoencoderKLWan.from_pretrained(arguments.vae / "vae", local_files_only=True)
    for network in (vae, text_encoder, transformer):
        network.to(device.torch)
    if not arguments.vae:
        stages.train_vae(vae, painter(0), budgets["vae"], device)
    vae.half().save_pretrained(out / "vae")  # At once, so that it outlives a failure of the next stage.
    vae.float()

    source = painter(1)
    clips = stages.encode_clips(vae, source, arguments.clips, device)
    say(f"encoded {arguments.clips} clips; the latents' spread is {float(clips[0].std()):.2f}")
    stages.train_denoiser(text_encoder, transformer, clips, source, budgets["denoiser"], arguments.noise_centre, device)
    folder.save_folder(out, vae, text_encoder, transformer)
    say(f"saved {sum(path.stat().st_size for path in out.rglob('*.*')) / 1e6:.2f} MB in {out}")

    if arguments.prompts:
        pipeline = WanPipeline.from_pretrained(out, dtype=torch.float32).to(device.torch)
        pipeline.set_progress_bar_config(disable=True)
        mark("vae", _reconstructions(pipeline.vae, arguments.prompts, device))
        for guidance in arguments.guidance:
            mark(f"guidance-{guidance:g}", _samples(pipeline, arguments.prompts, guidance))


@torch.no_grad()
def _reconstructions(vae: AutoencoderKLWan, count: int, device: Device) -> list[Pixels]:
    scenes = torch.tensor([SCENES.index(scene) for scene in exam(count)], device=device.torch)
    network = BatchedVae(STARTER.vae, cast(vae, device))
    clips = Painter(SCENES, torch.Generator(device.torch).manual_seed(0)).clips(scenes)
    return _pixels(network.decode(network.encode(clips)).float() / 2 + 0.5)


def _samples(pipeline: WanPipeline, count: int, guidance: float) -> list[Pixels]:
    """All the prompts as one batch, through the reference pipeline."""
    clips = pipeline(
        [scene.prompt for scene in exam(count)],
        [""] * count,
        height=SIDE,
        width=SIDE,
        num_frames=FRAMES,
        num_inference_steps=folder.RECIPE["steps"],
        guidance_scale=guidance,
        output_type="pt",
        generator=[torch.Generator("cpu").manual_seed(seed) for seed in range(count)],
    ).frames
    return _pixels(clips.movedim(2, 4))


def _pixels(clips: Tensor) -> list[Pixels]:
    return list((clips.clamp(0, 1) * 255).round().to(torch.uint8).cpu().numpy())


if __name__ == "__main__":
    main()

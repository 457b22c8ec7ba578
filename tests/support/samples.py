"""A small job for each family that goes through as many of its phases as one job can, and faults to put into it."""

import hashlib
from pathlib import Path

import torch

from tests.support.cosmos import COSMOS
from tests.support.jobs import I2V, SMALL
from tests.support.transfer import moving_blocks, save_frames, transfer_request
from tests.support.yue2 import song_request

FAMILIES = ("wan", "cosmos", "transfer", "song")
SHORTAGES = (
    lambda: torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB."),
    lambda: RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"),
    lambda: RuntimeError("level_zero backend failed with error: 39 (UR_RESULT_ERROR_OUT_OF_DEVICE_MEMORY)"),
    MemoryError,
    lambda: RuntimeError("cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED"),
    lambda: torch.empty(1 << 60, dtype=torch.uint8),
)
"""Each returns or raises an error that means that memory ran out."""


def sample_requests(folder, wan, cosmos, transfer, song, picture):
    """From each family's checkpoint. Wan's is the one for image to video."""
    video = save_frames(folder / "footage", moving_blocks(9, (32, 16)))
    clip = SMALL | {"width": 32, "height": 32, "frames": 5, "steps": 3, "image": picture}
    return {
        "wan": clip | {"model": I2V, "checkpoint": str(wan), "steps": 4, "shift": 5, "guidance_2": 1},
        "cosmos": clip | {"model": COSMOS, "checkpoint": str(cosmos), "guardrail": False, "sound": True},
        "transfer": transfer_request(transfer, video, width=32, height=16, chunk_frames=5, overlap=1),
        "song": song_request(song, cfg_scale=1.5, semantic_sampling={"max_tokens": 10}, format="wav"),
    }


def contents(out: Path, result):
    """A hash of each file that a job made."""
    paths = (out / name for name in result["outputs"])
    files = sorted(file for path in paths for file in (path.iterdir() if path.is_dir() else [path]))
    return {file.relative_to(out).as_posix(): hashlib.sha256(file.read_bytes()).hexdigest() for file in files}

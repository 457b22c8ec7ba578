"""A small job for each family that goes through as many of its phases as one job can."""

import hashlib
from pathlib import Path

from safetensors.torch import load_file

from tests.support.cosmos import COSMOS
from tests.support.jobs import I2V, SMALL
from tests.support.transfer import moving_blocks, save_frames, transfer_request
from tests.support.yue2 import song_request

FAMILIES = ("wan", "cosmos", "transfer", "song")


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


def transformer_tensors(request):
    """Those of a sample's checkpoint, in float32."""
    folder = Path(request["checkpoint"], "" if "lyrics" in request else "transformer")
    return {name: each.float() for path in folder.glob("*.safetensors") for name, each in load_file(path).items()}

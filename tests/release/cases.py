"""The requests, command lines and names that were frozen. Paths start from the folder `given`."""

FIVE_B = "wan22-ti2v-5b"
T2V = "wan22-t2v-a14b"
I2V = "wan22-i2v-a14b"
COSMOS = "cosmos3-nano"
TRANSFER = "cosmos-transfer25"
YUE2 = "yue2-3b"


def clip(model, **fields):
    request = {"model": model, "checkpoint": f"./models/{model}", "prompt": "a red fox 猫", "negative_prompt": "blur"}
    return request | {"width": 32, "height": 32, "frames": 5, "steps": 3, "seed": 7, "format": "png"} | fields


def cosmos(**fields):
    """The recipe `official` has been corrected since."""
    return clip(COSMOS, recipe="diffusers", guardrail=False) | fields


def transfer(**fields):
    """Its style image and its network for several controls have been corrected since."""
    request = clip(TRANSFER, checkpoint=f"./models/{TRANSFER}/general", video="footage", recipe="diffusers")
    del request["frames"]
    return request | {"height": 16, "chunk_frames": 5, "steps": 2} | fields


def song(**fields):
    config = {"abc": {"min_tokens": 3, "max_tokens": 4}, "semantic": {"min_tokens": 4, "max_tokens": 5}, "ode_steps": 3}
    request = {"checkpoint": f"./models/{YUE2}/YuE2-3B", "style": "folk", "lyrics": "[Verse]\nla 星", "seed": 3}
    return request | {"config": config, "format": "mp3"} | fields


PAIR = [{"path": "loras/one.safetensors", "expert": "high"}, {"path": "loras/two.safetensors", "expert": "low"}]
FINISHED = {
    "starter": {"model": "starter", "prompt": "a red circle moving left", "steps": 4, "seed": 1, "frames": 5},
    "5b-image": clip(FIVE_B, frames=1),
    "5b-from-picture": clip(FIVE_B, image="first.png", recipe="diffusers", shift=3, format="h265"),
    "5b-skipping": clip(FIVE_B, steps=16, frames=1, speed="fastest"),
    "a14b-lightning": clip(T2V, recipe="lightning", steps=4, lightning_loras=False, loras=PAIR),
    "a14b-first-last": clip(I2V, image="first.png", last_image="last.png", guidance=2, guidance_2=1, fps=12),
    "5b-int8": clip(FIVE_B, frames=1),
    "cosmos-sound": cosmos(image="first.png", sound=True, format="h264"),
    "cosmos-continued": cosmos(video="clip.mp4", frames=9),
    "transfer-chunks": transfer(overlap=1, controls={"edge": {"threshold": "low"}}),
    "transfer-masked": transfer(max_frames=5, recipe="official", controls={"vis": {"weight": 0.6, "mask": "mask.png"}}),
    "song": song(format="flac"),
    "song-guided": song(cot="off", cfg_scale=1.5, kv_cache="int8"),
}
MEMORY = {"5b-int8": {"quantization": "int8"}}

UNFINISHED = {
    "wan": clip(I2V, image="first.png", seed=None, loras=[{"path": "loras/one.safetensors", "strength": 0.5}]),
    "cosmos": cosmos(image="first.png", sound=True),
    "transfer": transfer(overlap=1, steps=3, guidance=0),
    "song": song(),
}
CACHED = {name: (fields, {}) for name, fields in UNFINISHED.items()}
CACHED |= {"quantized": (FINISHED["5b-int8"], MEMORY["5b-int8"]), "whole-song": (song(seed=4, cot="off"), {})}
"""Requests and memory options that the home's caches have work for."""
BATCH = [
    clip(FIVE_B, name="plain", frames=1, seed=None),
    clip(T2V, name="with-loras", frames=1, loras=PAIR),
    cosmos(name="cosmos", image="first.png"),
    transfer(name="transfer", max_frames=5),
    song(id="song"),
]

FULL_SIZE = {
    "5b": {"model": FIVE_B, "prompt": "a fox"},
    "a14b": {"model": T2V, "prompt": "a fox"},
    "lightning": {"model": I2V, "prompt": "a fox", "image": "first.png", "recipe": "lightning", "speed": "fast"},
    "cosmos": {"model": COSMOS, "prompt": "a fox", "negative_prompt": "blur", "sound": True},
    "transfer": {"model": TRANSFER, "prompt": "a fox", "video": "clip.mp4"},
    "distilled": {"model": TRANSFER, "prompt": "a fox", "video": "clip.mp4", "recipe": "distilled"},
    "nvidia-spec": {"name": "car", "prompt": "a car", "video_path": "clip.mp4", "edge": {"control_weight": 1.0}},
    "upstream-song": {"id": "one", "tags": "folk", "lyrics": "[Verse]\nla", "lang": "en"},
}

_MEMORY_FLAGS = "--preset 8GB --offload stream --quantization nf4 --budget 5.5 --ram-budget 12 --device cpu"
_SONG_FLAGS = "--config c.json --cot off --cfg-scale 2 --kv-cache int8 --offload-ar"
COMMAND_LINES = [
    f"--port 7000 --no-browser --listen --share --auth me:word --demo --home h {_MEMORY_FLAGS} --dtype float32",
    f"run r.json --out o --save-latents {_MEMORY_FLAGS}",
    f"--budget 3 run r.json --out o {_SONG_FLAGS}",
    f"plan r.json --json {_SONG_FLAGS}",
    f"batch r.jsonl --out o --template t.json --ray {_MEMORY_FLAGS}",
    "batch clips --out o --ray auto",
    f"compare r.json --out o --json {_MEMORY_FLAGS}",
    "compare r.json",
    "models",
    "models list --home h",
    "models download yue2-3b --quantization nf4",
    "models add folder",
    "models remove folder",
    "doctor --device cpu",
    "test -k one -x",
]

NAMES = {
    "adapters": ["parse_request"],
    "adapters.contract": ["Adapter", "Task"],
    "adapters.request": ["Request"],
    "adapters.video": ["passes_of"],
    "errors": ["BadInput", "JobFailed", "DeadEnd", "PlanOutdated", "Cancelled"],
    "engine.planning.demand": ["PhaseDemand", "Setup"],
    "engine.planning.work": ["Work"],
    "engine.planning.speeds": ["Speeds"],
    "engine.planning.quick": ["Roundable", "Quick"],
    "engine.planning.planner": ["make_plan"],
    "engine.planning.options": ["MemoryOptions"],
    "engine.progress": ["Progress"],
    "engine.solver": ["Solver"],
    "engine.weights.stored": ["Weight"],
    "engine.streaming.repeat": ["RepeatedPass"],
    "jobs.runner": ["Runner"],
    "jobs.home": ["Home"],
    "jobs.planning": ["prepare", "plan_task", "read_request"],
}
"""By their module under `backends`."""

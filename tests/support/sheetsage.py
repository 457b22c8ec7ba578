"""A SheetSage2 of random weights, a recording for it, and token rows as a trained one would write them."""

import math

import numpy as np
from safetensors.numpy import save_file

from backends.adapters.yue2.sheetsage.config import FEATURES, SAMPLE_RATE, SheetSageConfig
from backends.adapters.yue2.sheetsage.vocabulary import END, IDS, kinds_after

RANDOM = SheetSageConfig((128, 16, 64), (1, 2, 1), encoder_layers=1, decoder_size=128, decoder_layers=2, max_tokens=48)


def write_random_sheetsage(path, config=RANDOM):
    """NumPy's legacy generator promises the same values in every version."""
    generator = np.random.RandomState(0)
    weights = {}
    for name, shape in sorted(config.shapes().items()):
        noise = generator.standard_normal(shape)
        is_gain = len(shape) == 1 and name.endswith(".weight")
        weights[name] = 1 + 0.2 * noise if is_gain else noise * (math.prod(shape[1:]) if shape[1:] else 25) ** -0.5
    weights[f"{FEATURES}spectrogram.window"] = np.hanning(2048)
    weights[f"{FEATURES}mel_scale.fb"] = np.abs(weights[f"{FEATURES}mel_scale.fb"]) ** 4
    weights[f"{FEATURES}mel_std"] += 30
    weights["output_projection.weight"][IDS["stamp"].start : IDS["stamp"].stop] *= 0.6  # Or it writes little else.
    weights["output_projection.weight"][IDS["shift"].start : IDS["shift"].stop] *= 1.2
    save_file({name: values.astype(np.float32) for name, values in weights.items()}, path)
    return path


def chirp(seconds):
    """With a little noise, so that no mel band is empty."""
    time = np.arange(round(seconds * SAMPLE_RATE)) / SAMPLE_RATE
    noise = np.random.RandomState(1).standard_normal(len(time))
    return (0.3 * np.sin(2 * np.pi * (200 + 40 * time) * time) + 0.02 * noise).astype(np.float32)


def improvised(opening, stop_seconds, seed):
    """Random well-formed events after `opening`, at an unsteady pace, up to a time stamp at `stop_seconds`."""
    generator = np.random.RandomState(seed)
    tokens = list(opening)
    stamp = max((token - IDS["stamp"].start for token in tokens if token in IDS["stamp"]), default=0)
    while True:
        steps = generator.randint(1, 30)
        stamp += steps * generator.randint(10, 15)
        tokens.append(IDS["shift"][steps])
        if stamp >= 100 * stop_seconds:
            return [*tokens, IDS["stamp"][min(stamp, 29_999)], END]
        if generator.rand() < 0.7:
            tokens.append(IDS["stamp"][stamp])
        for kind in ("meter", "eighth", "section", "key", "chord", "pitch", "length", "pitch"):
            is_needed = tokens[-1] in IDS["meter"] or (kind == "pitch" and tokens[-1] in IDS["shift"])
            if kind in kinds_after(tokens) and (is_needed or generator.rand() < 0.4):
                tokens.append(IDS[kind][generator.randint(8 if kind == "length" else len(IDS[kind]))])

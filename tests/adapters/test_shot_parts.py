"""What every family's films share: the colour hold, joined sound and the offer of shots."""

import random
import wave

import numpy as np
import pytest

from backends.adapters.video.clip import as_shots
from backends.adapters.video.colour import ColourHold, statistics_of
from backends.media.joined_sound import RATE, join_sounds
from backends.media.sound import Sound

PICTURE = np.random.default_rng(0).normal((110, 120, 130), 25, (48, 48, 3))


def as_frame(values):
    return values.round().clip(0, 255).astype(np.uint8)


def drifting_shot(given, shift):
    """A round trip that loses contrast and tints, and then a slow change."""
    remade = (given - 128.0) * 0.97 + 128 + np.array([1.5, 0, -1])
    return [as_frame(remade + shift * moment) for moment in np.linspace(0, 1, 41)]


def test_drift_does_not_add_up_over_ten_shots():
    loose = held = as_frame(PICTURE)
    for _ in range(10):
        loose = drifting_shot(loose, 3)[-1]
        remade, *frames = drifting_shot(held, 3)
        *_, held = map(ColourHold(held, remade), frames)
    assert np.abs(statistics_of(loose) - statistics_of(as_frame(PICTURE))).max() > 30
    assert np.abs(statistics_of(held) - statistics_of(as_frame(PICTURE))).max() < 4


def test_a_change_that_is_meant_is_kept_and_stays_smooth():
    given = as_frame(PICTURE)
    remade, *frames = drifting_shot(given, -60)
    means = np.array([given.mean(), *(frame.mean() for frame in map(ColourHold(given, remade), frames))])
    assert means[-1] - means[0] == pytest.approx(-60, abs=1)
    assert np.diff(means).min() > -3
    assert np.diff(means).max() <= 0


def test_joined_sound_stays_in_step(tmp_path):
    with wave.open(str(tmp_path / "a.wav"), "wb") as file:
        file.setparams((1, 2, 16_000, 0, "NONE", ""))
        file.writeframes(np.repeat(np.array([4000, -4000], np.int16), 8000).tobytes())
    parts = [(Sound(tmp_path / "a.wav"), 1 / 3), (None, 1 / 3), (Sound(tmp_path / "a.wav", start=0.75), 1 / 3)]
    with wave.open(str(join_sounds(parts, tmp_path / "joined.wav"))) as file:
        left = np.frombuffer(file.readframes(2 * RATE), np.int16)[::2].astype(int)
    assert len(left) == RATE
    assert np.sign(left[[round(at * RATE) for at in (0.3, 0.5, 0.7, 0.95)]]).tolist() == [1, 0, -1, 0]
    assert np.abs(np.diff(left[: round(0.9 * RATE)])).max() < 100


def test_offered_shots_are_as_few_as_can_cover_the_length():
    draw = random.Random(0)
    for _ in range(500):
        longest = 4 * draw.randint(4, 75) + 1
        carried = draw.choice((1, 5))
        frames = draw.randint(longest + 1, 4093)
        offer = as_shots(frames, longest, carried)
        count = len(offer["shots"])
        assert offer["frames"] % 4 == 1
        assert offer["frames"] <= longest
        assert carried + (count - 1) * (longest - carried) < frames <= carried + count * (offer["frames"] - carried)

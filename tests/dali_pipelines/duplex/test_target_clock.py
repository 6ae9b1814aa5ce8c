"""A custom `target_audio` stays under its tokens, whatever Lhotse has done to the cut."""

import numpy as np
import pytest
from lhotse.utils import fastcopy

from dali_pipelines import DataError
from tests.support.duplex import levels, levels_under, make_cut, recording, rows

RATE = 16000
TURNS = [(("user", "agent")[n % 2], 2.4 * n + 0.8, 1.6, str(10 + n)) for n in range(7)]


def spoken(seconds):
    audio = np.zeros(round(seconds * RATE), np.float32)
    for _, start, duration, text in TURNS[1::2]:
        audio[round(start * RATE) : round((start + duration) * RATE)] = int(text) / 100
    return audio


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("targets")


@pytest.fixture(scope="module")
def cut(folder):
    target = recording(folder / "whole.wav", spoken(20))
    return make_cut(folder / "user.wav", np.full(20 * RATE, 0.1), TURNS, target_audio=target)


def having(cut, path, audio, rate=RATE, **custom):
    target = recording(path, audio)
    return fastcopy(cut, custom={"target_audio": target.resample(rate), **custom})


def late(cut):
    return cut.truncate(offset=0.8)


FORMS = {
    "mixed": lambda cut, path: cut.mix(make_cut(path, np.full(RATE, 0.1), []), snr=10),
    "padded": lambda cut, path: late(cut).pad(40),
    "padded in front": lambda cut, path: late(cut).pad(32, direction="left"),
    "appended": lambda cut, path: late(cut).append(late(cut)),
    "short, padded": lambda cut, path: having(cut, path, spoken(14.4)).pad(24),
    "short, resampled": lambda cut, path: having(cut, path, spoken(14.4), 8000),
    "its own, resampled": lambda cut, path: having(late(cut), path, spoken(20)[12800:], 8000),
    "its own, a little late": lambda cut, path: having(
        cut.truncate(offset=0.4), path, spoken(20)[6400:]
    ),
    "short, said to be aligned": lambda cut, path: having(
        late(cut), path, spoken(16), target_audio_unaligned=False
    ),
    "short, said to be its own": lambda cut, path: having(
        late(cut), path, spoken(16)[12800:], target_audio_unaligned=True
    ),
}


@pytest.mark.parametrize("window", [None, 6])
@pytest.mark.parametrize("form", FORMS)
def test_every_agent_turn_is_heard_under_its_tokens(cut, tmp_path, form, window):
    changed, heard = FORMS[form](cut, tmp_path / "a.wav"), []
    for row in rows([changed], target_sample_rate=RATE, window=window):
        found, expected = levels(row["target_audio"].numpy(), RATE), levels_under(row["target"])
        # A window's frames are not the cut's, so the frame at each end of a turn may differ.
        differing = sum(a != b for a, b in zip(found, expected, strict=False))
        assert differing <= (2 * len(row["target_texts"].split()) if window else 0)
        heard += row["target_texts"].split()
    assert heard == [turn.text for turn in changed.supervisions if turn.speaker == "agent"]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda cut, path: cut.perturb_speed(1.1), "same change of speed"),
        (
            lambda cut, path: having(late(cut), path, spoken(16)),
            "with the recording or with the cut",
        ),
        (lambda cut, path: late(cut).move_to_memory(), "forgets where it began"),
    ],
)
def test_a_target_whose_clock_is_not_known_is_a_bad_sample(cut, tmp_path, change, cause):
    with pytest.raises(DataError, match=cause):
        rows([change(cut, tmp_path / "a.wav")], target_sample_rate=RATE)

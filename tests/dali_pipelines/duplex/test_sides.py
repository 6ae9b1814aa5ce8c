"""Each role's own audio, with no option given, against the samples that were written."""

import json

import numpy as np
import pytest
from lhotse import AudioSource, CutSet, MonoCut

from dali_pipelines import DataError, from_config
from tests.support.duplex import Numbers, make_cut, recording, rows

RATE = 16000
AUDIO = np.random.default_rng(0).integers(-9999, 9999, (3 * RATE, 3)) / 32768


def call(path, user, agent, channels=2):
    """`user` and `agent` are each one's channels, or None for one who says nothing."""
    sides = [(who, own) for who, own in (("user", user), ("agent", agent)) if own is not None]
    cut = make_cut(path, AUDIO[:, :channels], [(who, 0.2, 1, "10") for who, _ in sides])
    for turn, (_, own) in zip(cut.supervisions, sides, strict=True):
        turn.channel = own
    return cut


def sides_of(data, **options):
    found = rows(data, target_sample_rate=RATE, **options)[-1]
    return np.stack([found["audio"], found["target_audio"].numpy()], axis=1)


def as_shar(cut, folder):
    (folder / "shar").mkdir()
    CutSet.from_cuts([cut]).to_shar(folder / "shar", {"recording": "flac"})
    return folder / "shar"


def as_mono(cut):
    return MonoCut(cut.id, 0, 3, 0, cut.supervisions, recording=cut.recording)


FORMS = {
    "plain": lambda cut, folder: [cut],
    "shar": as_shar,
    "in memory": lambda cut, folder: [cut.move_to_memory(audio_format="wav")],
    "transformed": lambda cut, folder: [cut.perturb_volume(1.0)],
    "padded": lambda cut, folder: [cut.pad(4)],
    "a mono cut": lambda cut, folder: [as_mono(cut)],
    "a padded mono cut": lambda cut, folder: [as_mono(cut).pad(4)],
}


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("form", FORMS)
def test_each_role_gets_its_channel(tmp_path, form):
    got = sides_of(FORMS[form](call(tmp_path / "a.wav", 1, 0), tmp_path))
    assert np.array_equal(got[: 3 * RATE], AUDIO[:, [1, 0]]) and not got[3 * RATE :].any()


def test_appended_calls_may_have_their_roles_either_way_round(tmp_path):
    cut = call(tmp_path / "a.wav", 1, 0).append(call(tmp_path / "b.wav", 0, 1))
    assert np.array_equal(sides_of([cut]), np.concatenate([AUDIO[:, [1, 0]], AUDIO[:, :2]]))


def test_noise_that_lhotse_mixes_in_reaches_the_user_alone(tmp_path):
    noise = make_cut(tmp_path / "noise.wav", AUDIO[:, 2], [])
    user, agent = sides_of([call(tmp_path / "a.wav", 0, 1).mix(noise, snr=20)]).T
    assert np.abs(user - AUDIO[:, 0] - 0.1 * AUDIO[:, 2]).max() < 1e-3
    assert np.array_equal(agent, AUDIO[:, 1])


@pytest.mark.parametrize(("user", "agent"), [(1, None), (None, 0)])
def test_a_role_that_says_nothing_gets_the_other_channel(tmp_path, user, agent):
    cuts = [call(tmp_path / "a.wav", 0, 1), call(tmp_path / "b.wav", user, agent)]
    assert np.array_equal(sides_of(cuts), AUDIO[:, [1, 0]])


def test_a_pause_in_a_call_has_a_silent_agent(tmp_path):
    cuts = [call(tmp_path / "a.wav", 0, 1), call(tmp_path / "b.wav", None, None)]
    assert not sides_of(cuts)[:, 1].any()


@pytest.mark.parametrize(
    ("user", "agent", "options", "averaged"),
    [
        ([0, 2], 1, {}, [0, 2]),
        ([0, 1], [1, 2], {}, [0, 1, 2]),
        (0, 0, {}, [0, 1, 2]),
        (0, 1, {"channel": "average"}, [0, 1, 2]),
        (0, 1, {"channel": 2}, [2]),
        (2, 1, {"input_roles": lambda cut: "USER"}, [2]),
    ],
)
def test_channels_are_averaged_only_if_shared_or_asked_for(
    tmp_path, user, agent, options, averaged
):
    (row,) = rows([call(tmp_path / "a.wav", user, agent, 3)], **options)
    assert np.abs(row["audio"] - AUDIO[:, averaged].mean(1)).max() < 1e-6


@pytest.mark.parametrize("spelled", [float, str])
def test_channels_as_other_tools_write_them(tmp_path, spelled):
    raw = call(tmp_path / "a.wav", spelled(1), spelled(0)).to_dict()
    raw["channel"] = raw["recording"]["sources"][0]["channels"] = [spelled(0), spelled(1)]
    (path := tmp_path / "cuts.jsonl").write_text(good := json.dumps(raw))
    assert np.array_equal(sides_of(path), AUDIO[:, [1, 0]])
    raw["supervisions"][0]["channel"] = "B"
    path.write_text(f"{good}\n{json.dumps(raw)}")
    with pytest.raises(DataError, match="has the channel 'B'"):
        rows(path)


def test_a_custom_target_stays_the_agents_audio(tmp_path):
    cut = call(tmp_path / "a.wav", 1, 0)
    cut.target_audio = recording(tmp_path / "agent.wav", AUDIO[:, 2])
    assert np.array_equal(sides_of([cut]), AUDIO[:, [1, 2]])


def test_a_config_needs_no_option_either(tmp_path):
    CutSet.from_cuts([call(tmp_path / "a.wav", 1, 0)]).to_file(path := str(tmp_path / "c.jsonl"))
    for keys, channels in ({}, [1]), ({"channel_selector": "average"}, [0, 1]):
        (batch,) = from_config({"cuts_path": path, **keys}, tokenizer=Numbers(), device="cpu")
        assert np.allclose(batch["audio_data"]["source_audio"][0], AUDIO[:, channels].mean(1))


def in_two_files(cut, folder, lengths):
    files = [recording(folder / f"{n}.wav", AUDIO[:size, n]) for n, size in enumerate(lengths)]
    cut.recording.sources = [
        AudioSource("file", [n], file.sources[0].source) for n, file in enumerate(files)
    ]
    return cut


@pytest.mark.parametrize("lengths", [(48000, 43000), (43000, 48000)])
def test_a_shorter_file_does_not_cut_the_other_channel(tmp_path, lengths):
    cut = in_two_files(call(tmp_path / "a.wav", 0, 0), tmp_path, lengths)
    assert np.abs(rows([cut])[0]["audio"] - cut.load_audio().mean(0)).max() < 1e-6


@pytest.mark.parametrize("short", [0, 1])
def test_a_roles_file_may_stop_after_its_last_turn_but_not_before(tmp_path, short):
    cut, lengths, expected = call(tmp_path / "a.wav", 0, 1), [48000, 48000], AUDIO[:, :2].copy()
    lengths[short], expected[20000:, short] = 20000, 0
    assert np.array_equal(sides_of([in_two_files(cut, tmp_path, lengths)]), expected)
    lengths[short] = 8000
    with pytest.raises(DataError, match="holds 0.5 s of the 1.2 s"):
        sides_of([in_two_files(cut, tmp_path, lengths)])


def test_a_pause_may_lie_past_the_end_of_one_roles_file(tmp_path):
    def pause(lengths):
        cut = in_two_files(call(tmp_path / "a.wav", 0, 1), tmp_path, lengths)
        return rows([cut.truncate(duration=1.2), cut.truncate(offset=2)])[1]["audio"]

    assert np.abs(pause([48000, 20000]) - AUDIO[32000:, 0] / 2).max() < 1e-6
    with pytest.raises(DataError, match="holds 0 s of the 1 s"):
        pause([20000, 20000])

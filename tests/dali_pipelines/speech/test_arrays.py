"""Lhotse's arrays and features as fields, on both loaders of speech.

Codes are their own frame numbers, and audio is its own time, so each shows where it came from.
"""

import json
import pickle

import numpy as np
import pytest
import torch
from lhotse import CutSet, Fbank, fastcopy
from lhotse.features.io import get_writer
from lhotse.shar import ArrayTarWriter

from dali_pipelines import DataError
from tests.support.cli import command
from tests.support.duplex import EOS, loader_of, make_cut, recording, rows
from tests.support.speech import ramp, speech_loader, utterances

FRAME = 0.08


def coded(folder, seconds, turns=None, storage="numpy_files", name="a", frame=FRAME, axis=0):
    """Its `codes` have two codebooks: the frame's number, and that plus 10,000."""
    cut = make_cut(folder / f"{name}.wav", ramp(seconds), turns, subtype="FLOAT")
    codes = np.arange(round(seconds / frame))[:, None] + np.array([0, 10000])
    codes = codes.astype("f4" if "lilcom" in storage else "i2")
    with get_writer(storage)(folder / f"{name}-codes") as writer:
        cut.codes = writer.store_array(name, codes.T if axis else codes, frame, axis)
    return cut


def talking(seconds):
    """The agent speaks for 4 s, and the user for 1 s before and after it."""
    pattern = [("user", 0.3, 1, "10"), ("agent", 1.5, 4, "20 " * 40), ("user", 6, 1, "11")]
    return [(who, 8 * n + at, *rest) for n in range(seconds // 8) for who, at, *rest in pattern]


def assert_under_audio(codes, audio, frame=FRAME, rate=16000):
    """The audio at the middle of each code's place in the sample is from that code's frame."""
    assert len(codes) == int(len(audio) / rate / frame + 0.5 + 1e-6) > 0
    middles = np.minimum(
        np.round((np.arange(len(codes)) + 0.5) * frame * rate).astype(int), len(audio) - 1
    )
    late = np.asarray(audio)[middles] * 1000 / frame - np.asarray(codes)
    assert late.min() > -1e-2 and late.max() < 1 + 1e-2


def both_loaders(data, name, **options):
    """The field of each sample without its padding, from each loader."""
    for found in rows(data, fields=[name], **options), utterances(data, fields=[name], **options):
        yield [each[name][: each.get(f"{name}_lens")].numpy() for each in found]


@pytest.mark.parametrize(
    "storage",
    [
        "numpy_files",
        "lilcom_files",
        "lilcom_chunky",
        "numpy_hdf5",
        "lilcom_hdf5",
        "chunked_lilcom_hdf5",
    ],
)
def test_each_storage_gives_what_lhotse_loads(tmp_path, storage):
    whole = coded(tmp_path, 48, talking(48), storage)
    cuts = CutSet.from_cuts(
        whole.truncate(offset=at, duration=n) for at, n in [(0, 8), (32.1, 15.5), (8, 7.31)]
    )
    cuts.to_file(tmp_path / "cuts.jsonl")
    for found in both_loaders(tmp_path / "cuts.jsonl", "codes", batch_size=3):
        for got, cut in zip(found, cuts, strict=True):
            np.testing.assert_array_equal(got, cut.load_codes(), strict=True)


@pytest.mark.parametrize("compression", ["numpy", "lilcom"])
def test_memory_and_shar_with_features_and_a_plain_array(tmp_path, compression):
    whole = coded(tmp_path, 16, talking(16), "lilcom_files").attach_tensor(
        "voice", np.ones((2, 3), "f4")
    )
    with get_writer("numpy_files")(tmp_path / "fbank") as writer:
        whole = whole.compute_and_store_features(Fbank(), writer)
    cuts = CutSet.from_cuts([whole.truncate(offset=8, duration=7.5), whole.truncate(duration=8)])
    in_memory = CutSet.from_cuts(cut.move_to_memory() for cut in cuts)
    (shar := tmp_path / "shar").mkdir()
    cuts.to_shar(
        shar, {"recording": "wav", **dict.fromkeys(["codes", "features", "voice"], compression)}
    )
    for data, oracle in (cuts, cuts), (in_memory, in_memory), (shar, CutSet.from_shar(in_dir=shar)):
        for name in "codes", "features", "voice":
            wanted = [getattr(cut, f"load_{name}")() for cut in oracle]
            for found in both_loaders(data, name, batch_size=2):
                for got, right in zip(found, wanted, strict=True):
                    np.testing.assert_array_equal(got, right)


def test_a_field_added_to_a_finished_shar_and_no_audio(tmp_path):
    cut = coded(tmp_path, 8, talking(8))
    (shar := tmp_path / "shar").mkdir()
    CutSet.from_cuts([fastcopy(cut, custom=None)]).to_shar(shar, {"recording": "wav"})
    with ArrayTarWriter(f"{shar}/codes.%06d.tar") as writer:
        writer.write(cut.id, cut.load_codes(), cut.codes)
    (shar / "recording.000000.tar").write_bytes(b"no tar")
    bare = CutSet.from_cuts([fastcopy(cut, recording=None)])
    for data in shar, bare:
        (talk,) = loader_of(data, fields=["codes"], audio=False)
        (said,) = speech_loader(data, fields=["codes"], audio=False)
        for batch in talk["audio_data"], said:
            assert np.array_equal(batch["codes"][0], cut.load_codes())
            assert not [key for key in batch if "audio" in key]
        assert talk["audio_data"]["target_tokens"][0].tolist() == rows([cut])[0]["target"]
    with pytest.raises(DataError, match="has no recording: audio=False"):
        utterances(bare, fields=["codes"])
    for settings in ["audio=false"], ["audio=false", "return_dict=true"]:
        given = [word for each in [*settings, "fields=[codes]"] for word in ("--set", each)]
        assert not command("check", shar, *given, "--json")["problems"]
        assert command("preview", shar, *given, "-o", tmp_path / "p.html", "--json")["samples"] == 1


@pytest.mark.parametrize("rehearse", [False, True])
def test_time_keeps_its_axis_and_is_padded_as_asked(tmp_path, rehearse):
    whole = coded(tmp_path, 16, talking(16), axis=1)
    cuts = [whole.truncate(offset=8, duration=8), whole.truncate(duration=5.6)]
    loader = speech_loader(cuts, fields=["codes"], pad={"codes": -1}, batch_size=2)
    loader._rehearse = rehearse
    (batch,) = loader
    assert batch["codes"].shape == (2, 2, 100) and batch["codes_lens"].tolist() == [100, 70]
    assert batch["codes"][:, 0].tolist() == [list(range(100, 200)), [*range(70), *[-1] * 30]]
    assert batch["codes"].is_contiguous() and loader.sample(1)["codes"].shape == (2, 70)


def test_padded_and_joined_cuts(tmp_path):
    one, other = coded(tmp_path, 8, talking(8)), coded(tmp_path, 8, talking(8), name="b")
    padded = one.pad(9.6, direction="both", pad_value_dict={"codes": -7})
    for found in both_loaders([padded, one.append(other)], "codes"):
        np.testing.assert_array_equal(found[0], padded.load_codes())
        assert found[1][:, 0].tolist() == 2 * list(range(100))
    with pytest.raises(DataError, match="its codes is in several tracks"):
        rows([one.mix(other, offset_other_by=1)], fields=["codes"])


@pytest.mark.parametrize("frame", [FRAME, 0.02, 1 / 75])
def test_codes_stay_under_their_audio_through_windows_interruptions_and_a_resume(tmp_path, frame):
    CutSet.from_cuts([coded(tmp_path, 160, talking(160), frame=frame)]).to_file(
        tmp_path / "c.jsonl"
    )
    options = {"fields": ["codes"], "window": 20, "train": True, "even_steps": False}
    options |= {"cfg": {"early_interruption_prob": 0.7}, "worker_type": "thread"}

    def checked(batch):
        data = batch["audio_data"]
        assert_under_audio(data["codes"][0, :, 0], data["source_audio"][0], frame)
        return data["sample_id"][0], data["codes"].tolist()

    with loader_of(tmp_path / "c.jsonl", **options) as loader:
        whole = list(map(checked, loader))
        assert loader.stats.augmented["interruption"] >= 3
        assert sum((np.diff(np.array(codes)[0, :, 0]) > 1).any() for _, codes in whole) >= 3
        loader.set_epoch(0)
        for _ in zip(range(3), loader, strict=False):
            pass
        state = json.loads(json.dumps(loader.state_dict()))
    for rank in 0, 1:
        with loader_of(tmp_path / "c.jsonl", global_rank=rank, world_size=2, **options) as resumed:
            resumed.load_state_dict(state)
            assert list(map(checked, resumed)) == whole[3 + rank :: 2]


def test_the_agents_codes_follow_the_agents_audio(tmp_path):
    cut = coded(tmp_path, 8, talking(8))
    cut.target_codes, cut.target_audio = (
        cut.codes,
        recording(tmp_path / "t.wav", ramp(8), subtype="FLOAT"),
    )
    options = {"target_sample_rate": 16000, "train": True, "cfg": {"early_interruption_prob": 1}}
    for found in rows([cut] * 5, fields=["codes", "target_codes"], **options):
        codes, audio = found["target_codes"][:, 0], found["target_audio"]
        stop = found["target"].index(EOS)
        assert len(codes) == len(found["target"]) < 100 and codes[:stop].tolist() == list(
            range(stop)
        )
        assert not torch.equal(found["codes"], found["target_codes"])
        heard = np.flatnonzero(audio[640::1280])
        assert len(heard) >= len(codes) - 1
        assert (audio[640::1280] * 1000 / FRAME).floor()[heard].tolist() == codes[heard].tolist()


def test_codes_follow_a_cut_that_is_widened_for_a_turn(tmp_path):
    whole = coded(tmp_path, 16, [("user", 1, 1, "10"), ("agent", 6.5, 5, "20 21")])
    found = rows(whole.cut_into_windows(8), fields=["codes"])
    assert found[1]["codes"][0, 0] == 81 and found[1]["target_texts"] == "20 21"
    assert_under_audio(found[1]["codes"][:, 0], found[1]["audio"])


def test_arrays_that_cannot_be_lined_up_are_errors(tmp_path):
    cut = coded(tmp_path, 16, talking(16))
    late = cut.truncate(offset=8)
    wrong = {
        "ends 8 s before the cut": fastcopy(
            cut, custom={"codes": fastcopy(cut.codes, frame_shift=0.04)}
        ),
        "begins 3 s after the cut": fastcopy(cut, custom={"codes": fastcopy(cut.codes, start=3)}),
        "speed was changed": cut.perturb_speed(1.1),
        "forgets where the cut began": late.move_to_memory(load_custom=False),
    }
    for cause, each in wrong.items():
        with pytest.raises(DataError, match=f"{each.id}.*{cause}"):
            rows([each], fields=["codes"])
    with pytest.raises(ValueError, match="speed=.*'codes'"):
        speech_loader([cut], fields=["codes"], speed=[0.9], train=True)
    with pytest.raises(ValueError, match="roles are to be exchanged"):
        loader_of([cut], fields=["codes"], aug_by_swap_role=True, train=True)
    (stored,) = tmp_path.glob("a-codes/*/a.npy")
    for content, cause in (
        (stored.read_bytes()[:300], "cut off"),
        (b"junk" * 9, "not a NumPy array"),
    ):
        stored.write_bytes(content)
        with pytest.raises(DataError, match=rf"a.npy \(the codes of cut .*{cause}"):
            rows([cut], fields=["codes"])


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def test_no_array_runs_code(tmp_path):
    cut, sprung = coded(tmp_path, 8, talking(8)), tmp_path / "sprung"
    stored = cut.codes.array
    np.save(next(tmp_path.glob("a-codes/*/a.npy")), np.array([Trap(sprung)]), allow_pickle=True)
    for array in [
        stored,
        fastcopy(stored, storage_type="memory_raw", storage_key=pickle.dumps(Trap(sprung))),
        fastcopy(stored, storage_type="kaldiio", storage_path=f"touch {sprung} |"),
    ]:
        with pytest.raises(DataError, match="object array|no plain NumPy array|kaldiio"):
            rows([fastcopy(cut, custom={"codes": array})], fields=["codes"])
    assert not sprung.exists()

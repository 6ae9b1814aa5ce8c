"""`SpeechLoader` on each form of data, against libsndfile, SentencePiece and Lhotse."""

import json
from pathlib import Path

import numpy as np
import pandas
import pytest
import sentencepiece
import soundfile
import soxr
import torch
from lhotse import CutSet, Recording, SupervisionSegment

from dali_pipelines import DataError, Source, SpeechLoader
from tests.support.duplex import Numbers, make_cut, speechlike, two_channel_cut
from tests.support.kinds import write_tar
from tests.support.speech import ramp, speech_loader, utterance, utterances
from tests.support.video import write_manifest

TEXTS = ["10 11", "12", "13 14 15"]


@pytest.fixture
def three(tmp_path):
    return [
        utterance(tmp_path / "clips" / f"{n}.flac", speechlike(1 + n / 4, seed=n), text=text)
        for n, text in enumerate(TEXTS)
    ]


def cuts_of(rows):
    return CutSet.from_cuts(
        make_cut(path, soundfile.read(path)[0], [(f"id{n}", 0, row["duration"], row["text"])])
        for n, (row, path) in enumerate((row, Path(row["audio_filepath"])) for row in rows)
    )


def test_the_batch_is_nemos(three, bpe, tmp_path):
    rows = [row | {"text": "red blue " * n} for n, row in enumerate(three)]
    options = {"batch_size": 3, "train": False, "device": "cpu", "return_sample_id": True}
    loader = SpeechLoader(write_manifest(tmp_path / "m.json", rows), tokenizer=bpe, **options)
    ((audio, audio_lens, tokens, token_lens, ids),) = loader
    assert [each.dtype for each in (audio, audio_lens, tokens, token_lens, ids)] == [
        torch.float32, torch.int64, torch.int64, torch.int64, torch.int32,
    ]  # fmt: skip
    model = sentencepiece.SentencePieceProcessor(str(bpe))
    for n, row in enumerate(rows):
        wanted = soundfile.read(row["audio_filepath"], dtype="float32")[0]
        assert (
            np.array_equal(audio[n, : audio_lens[n]], wanted) and not audio[n, len(wanted) :].any()
        )
        assert tokens[n, : token_lens[n]].tolist() == model.encode(
            row["text"], add_bos=True, add_eos=True
        )
        assert loader.get_manifest_sample(ids[n]) == row


def forms(rows, folder):
    content = {f"{n}.flac": Path(row["audio_filepath"]).read_bytes() for n, row in enumerate(rows)}
    named = [row | {"audio_filepath": name} for row, name in zip(rows, content, strict=True)]
    yield "dicts", rows, {}
    yield "frame", pandas.DataFrame(rows), {}
    pandas.DataFrame(rows).to_parquet(folder / "m.parquet")
    yield "parquet", folder / "m.parquet", {}
    lines = [
        "client_id\tpath\tsentence",
        *(f"x\t{r['audio_filepath']}\t{r['text']}" for r in named),
    ]
    (folder / "voice.tsv").write_text("\n".join(lines))
    yield "Common Voice", folder / "voice.tsv", {"root": folder / "clips", "text_field": "sentence"}
    tar = write_tar(folder / "audio_0.tar", content)
    tarred = write_manifest(folder / "tarred.json", [row | {"shard_id": 0} for row in named])
    yield "tarred", tarred, {"tar_filepaths": tar}
    texts = {f"{n}.txt": text.encode() for n, text in enumerate(TEXTS)}
    shard = write_tar(folder / "wds.tar", dict(sorted((content | texts).items())))
    yield "WebDataset", shard, {"max_duration": 5}
    for name, text in texts.items():
        (folder / "clips" / name).write_bytes(text)
    yield "folder", folder / "clips", {}
    yield "CutSet", (cuts := cuts_of(rows)), {}
    cuts.to_file(folder / "cuts.jsonl.gz")
    yield "cuts", folder / "cuts.jsonl.gz", {}
    (folder / "shar").mkdir()
    cuts.to_shar(folder / "shar", {"recording": "flac"}, shard_size=2)
    yield "Shar", folder / "shar", {}
    yield "both", [Source(rows[:1]), Source(cuts.subset(last=2))], {}


def test_every_form_gives_the_same_samples(three, tmp_path):
    wanted = [soundfile.read(row["audio_filepath"], dtype="float32")[0] for row in three]
    for name, data, options in forms(three, tmp_path):
        found = utterances(data, batch_size=2, **options)
        assert [each["text"] for each in found] == TEXTS, name
        assert [" ".join(map(str, each["tokens"])) for each in found] == TEXTS, name
        assert all(np.array_equal(e["audio"], w) for e, w in zip(found, wanted, strict=True)), name


def test_segments_rates_and_channels(tmp_path):
    stereo = np.stack([ramp(3, 8000), -3 * ramp(3, 8000)], 1)
    row = utterance(tmp_path / "a.wav", stereo, 8000) | {"offset": 1.25, "duration": 0.5}
    for channel, factor in ("average", -1), (0, 1), (1, -3):
        (found,) = utterances([row], sample_rate=8000, channel=channel)
        np.testing.assert_allclose(found["audio"], factor * ramp(3, 8000)[10000:14000], rtol=1e-5)
    (found,) = utterances([row], channel=0)
    np.testing.assert_array_equal(
        found["audio"], soxr.resample(stereo[10000:14000, 0], 8000, 16000)
    )
    with pytest.raises(DataError, match=r"a.wav \(row 0\): has 2 channels"):
        utterances([row], channel=2)


def test_a_file_may_end_a_little_early_but_not_much(tmp_path):
    row = utterance(tmp_path / "a.wav", ramp(2))
    assert len(utterances([row | {"duration": 2.3}])[0]["audio"]) == 32000
    for wrong, cause in ({"duration": 3}, "holds 2 s of the 3 s"), ({"offset": 5}, "holds 0 s"):
        with pytest.raises(DataError, match=f"a.wav.*{cause}"):
            utterances([row | wrong])


def test_rows_marked_skipme_are_left_out(three, tmp_path):
    rows = [row | {"_skipme": mark} for row, mark in zip(three, ("", "too noisy", 0), strict=True)]
    rows[2]["audio_filepath"] = "gone.wav"
    loader = speech_loader(write_manifest(tmp_path / "m.json", rows))
    assert len(loader) == 2
    with pytest.raises(DataError, match="m.json line 3"):
        list(loader)


def test_training_without_any_transcript_is_refused(three):
    rows = [{"audio_filepath": row["audio_filepath"], "sentence": row["text"]} for row in three]
    with pytest.raises(DataError, match="no row has a transcript.*sentence"):
        speech_loader(rows, train=True, on_error="skip")
    with pytest.raises(DataError, match="no cut has a supervision with text"):
        speech_loader(cuts_of(three).drop_supervisions(), train=True)
    assert len(utterances(rows)) == len(utterances(rows, train=True, tokenizer=None)) == 3


def test_speed_changes_length_and_pitch_within_the_budget(tmp_path):
    tone = np.sin(2 * np.pi * 1000 * np.arange(16000) / 16000).astype("f4") / 2
    row, seen = utterance(tmp_path / "a.wav", tone), set()
    cut = make_cut(tmp_path / "b.wav", tone, [("a", 0, 1, "10")])
    data = [Source([row] * 20), Source([cut] * 20)]
    loader = speech_loader(
        data, speed=(0.9, 1.0, 1.1), max_batch_duration=5, train=True, return_dict=True
    )
    for batch in loader:
        assert batch["audio"].numel() <= 5 * 16000
        for audio, length, number in zip(
            batch["audio"], batch["audio_lens"], batch["sample_id"], strict=True
        ):
            hertz = np.abs(np.fft.rfft(audio[:length], 16000)).argmax()
            assert length == pytest.approx(16000 * 1000 / hertz, abs=1)
            seen.add((int(number) // 20, int(hertz)))
    assert seen == {(source, hertz) for source in (0, 1) for hertz in (900, 1000, 1100)}
    assert 0 < loader.stats.augmented["speed"] < 40
    assert {len(each["audio"]) for each in utterances(data, speed=(0.9, 1.1))} == {16000}
    with pytest.raises(ValueError, match="speed was 0.9"):
        speech_loader(data, max_batch_duration=5, train=True).load_state_dict(loader.state_dict())


def test_a_cut_gives_all_its_speakers_in_order_and_its_fields(tmp_path):
    turns = [(1, 2, 1, "30"), (0, 0, 1, "10"), (1, 1, 1, "20")]
    cut = two_channel_cut(tmp_path / "a.wav", 3, turns)
    cut.custom = {"task": "asr", "answer": "77"}
    cut.supervisions[0].custom = {"age": 41}
    (found,) = utterances([cut], fields=["id", "speaker", "age", "task"])
    assert (found["text"], found["id"], found["task"]) == ("10 20 30", cut.id, "asr")
    assert (found["speaker"], found["age"]) == ("id1", 41)
    np.testing.assert_allclose(found["audio"], cut.load_audio().mean(0), atol=1e-7)
    assert [utterances([cut], channel=n)[0]["text"] for n in (0, 1)] == ["10", "20 30"]
    assert utterances([cut], text_field="answer")[0]["tokens"].tolist() == [77]
    assert speech_loader([cut]).get_manifest_sample(0) == {
        "id": cut.id,
        "duration": 3,
        "text": "10 20 30",
    }


def test_each_supervision_takes_the_tokenizer_of_its_language(tmp_path):
    cut = make_cut(tmp_path / "a.wav", speechlike(2), [])
    cut.supervisions = [
        SupervisionSegment(lang, cut.id, n, 1, text="7", language=lang)
        for n, lang in enumerate(["de", "en"])
    ]
    numbers = Numbers()
    numbers.vocab_size = 100
    assert utterances([cut], tokenizer={"en": numbers, "de": numbers})[0]["tokens"].tolist() == [
        107,
        7,
    ]


def test_a_supervision_across_two_cuts_comes_whole_and_once(tmp_path):
    whole = make_cut(
        tmp_path / "a.wav", speechlike(8), [("a", 0.5, 1, "10 11"), ("a", 2, 3, "12 13")]
    )
    first, second = utterances(whole.cut_into_windows(4))
    assert (first["text"], second["text"]) == ("10 11 12 13", "")
    assert len(first["audio"]) >= 5 * 16000 and not second["audio"][:16000].any()
    with pytest.warns(UserWarning, match="2 words.*trim_to_supervisions"):
        assert utterances(whole.cut_into_windows(4), max_duration=4)[0]["text"] == "10 11"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"speed": ()}, "speed="),
        ({"speed": (0, 1)}, "speed=0"),
        ({"speed": "0.9,1.1"}, "a list of factors"),
        ({"features": "whisper"}, "a LogMel"),
        ({"spec_augment": True}, "without features"),
        ({"audio": False, "speed": [1.1]}, "without audio"),
        ({"fields": ["a"], "return_dict": False}, "return_dict"),
        ({"fields": ["audio_lens"]}, "makes itself"),
        ({"audio_cfg": {"use_noise": True}}, "use_noise_aug"),
        ({"channel": "left"}, "channel="),
        ({"cache_decoded": True}, "cache_decoded"),
    ],
)
def test_options_that_do_not_fit_are_refused(three, options, message):
    with pytest.raises(ValueError, match=message):
        speech_loader(three, **options)


def test_librispeech_as_a_manifest_and_as_cuts(real_data, tmp_path):
    folder = real_data / "librispeech"
    said = dict(
        line.split(" ", 1) for line in (folder / "237-134500.trans.txt").read_text().splitlines()
    )
    paths, rows, cuts = sorted(folder.glob("*.flac")), [], []
    for path in paths:
        cuts.append(cut := Recording.from_file(path).to_cut())
        cut.supervisions = [
            SupervisionSegment(cut.id, cut.id, 0, cut.duration, text=said[path.stem], speaker="237")
        ]
        rows.append(
            {"audio_filepath": str(path), "duration": cut.duration, "text": said[path.stem]}
        )
    (manifest := tmp_path / "m.json").write_text("\n".join(map(json.dumps, rows)))
    for data in manifest, CutSet.from_cuts(cuts):
        for found, cut in zip(utterances(data, batch_size=5), cuts, strict=True):
            assert found["text"] == cut.supervisions[0].text
            np.testing.assert_array_equal(found["audio"], cut.load_audio()[0])

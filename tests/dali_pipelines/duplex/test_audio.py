"""Every form of cut and audio file, against Lhotse and the samples that were written."""

import json
import os
import struct

import av
import numpy as np
import pytest
from lhotse import AudioSource, CutSet, Recording
from scipy import signal

from dali_pipelines import DataError
from tests.support.compare import epoch
from tests.support.duplex import BOS, loader_of, make_cut, recording, rows, speechlike


def test_cut_types_equal_lhotse(tmp_path):
    mono = make_cut(tmp_path / "mono.flac", speechlike(3))
    pair = np.stack([speechlike(2, seed=1), speechlike(2, seed=2)], 1)
    stereo = make_cut(tmp_path / "stereo.wav", pair)
    split = make_cut(tmp_path / "split.wav", pair)
    paths = [recording(tmp_path / f"{n}.wav", pair[:, n]).sources[0].source for n in range(2)]
    split.recording.sources = [AudioSource("file", [n], path) for n, path in enumerate(paths)]
    piped = make_cut(tmp_path / "piped.wav", speechlike(1))
    piped.recording.sources = [AudioSource("command", [0], f"cat {tmp_path}/piped.wav")]
    cuts = [
        mono,
        mono.truncate(offset=0.1, duration=1.23456),
        make_cut(tmp_path / "deep.wav", speechlike(1), subtype="PCM_24"),
        make_cut(tmp_path / "float.wav", speechlike(1), subtype="FLOAT"),
        stereo,
        stereo.with_channels(1),
        split,
        piped,
        mono.move_to_memory(),
        mono.perturb_volume(0.5),
        mono.pad(4, direction="left"),
        mono.mix(stereo.with_channels(0), offset_other_by=2, snr=5),
    ]
    got = rows(cuts, batch_size=4, allow_commands=True)
    for row, cut in zip(got, cuts, strict=True):
        np.testing.assert_allclose(row["audio"], cut.load_audio().mean(0), atol=1e-6)
        assert not row["source_audio"][len(row["audio"]) :].any()
    assert got[-2]["source"].index(BOS) == 13
    np.testing.assert_array_equal(rows([stereo], channel=1)[0]["audio"], stereo.load_audio()[1])
    with pytest.raises(DataError, match="cut stereo.*2 channels"):
        rows([stereo], channel=2)


def conversations(folder):
    turns = [(("user", "agent")[n % 2], n / 2, 0.4, str(10 + n)) for n in range(6)]
    cuts = [
        make_cut(folder / f"c.{n}.wav", speechlike(4, seed=n), turns, task="t") for n in range(5)
    ]
    for n, cut in enumerate(cuts):
        cut.target_audio = recording(folder / f"t{n}.wav", speechlike(4, 22050, n + 9), 22050)
    return CutSet.from_cuts(c.truncate(offset=0.2, duration=3, preserve_id=True) for c in cuts)


def test_every_input_form_gives_the_same_batches(tmp_path):
    cuts = conversations(tmp_path)
    options = {"train": True, "batch_size": 3, "aug_by_swap_role": True}
    expected = epoch(loader_of(cuts, **options))
    assert sum(len(batch["audio_data"]["sample_id"]) for batch in expected) == 10
    for name in "c.jsonl", "c.jsonl.gz", "c.json":
        cuts.to_file(tmp_path / name)
        assert epoch(loader_of(tmp_path / name, **options)) == expected
    assert epoch(loader_of(CutSet.from_jsonl_lazy(tmp_path / "c.jsonl"), **options)) == expected
    (shar := tmp_path / "shar").mkdir()
    cuts.to_shar(
        shar, fields={"recording": "flac", "target_audio": "wav", "task": "jsonl"}, shard_size=2
    )
    assert epoch(loader_of(shar, **options)) == expected
    rehearsal = loader_of(shar, **options)
    rehearsal._rehearse = True
    assert epoch(rehearsal) == expected
    with pytest.raises(DataError, match="give the Shar folder"):
        epoch(loader_of(shar / "cuts.000000.jsonl.gz"))
    with pytest.raises(ValueError, match="repeats for ever"):
        loader_of(cuts.repeat().filter(bool))


def test_a_cut_off_shar_loses_only_its_last_cuts(tmp_path):
    (shar := tmp_path / "shar").mkdir()
    conversations(tmp_path).to_shar(shar, fields={"recording": "wav"}, shard_size=3)
    os.truncate(shar / "recording.000000.tar", 150_000)
    loader = loader_of(shar, on_error="skip")
    assert [b["audio_data"]["sample_id"] for b in loader] == [["c.0"], ["c.3"], ["c.4"]]
    assert all(
        "recording.000000.tar" in str(e) and "cut off" in str(e) for e in loader.stats.skipped
    )


def test_resampling_does_not_alias(tmp_path):
    def level(hertz):
        tone = 0.5 * np.sin(2 * np.pi * hertz * np.arange(48000) / 48000)
        (row,) = rows([make_cut(tmp_path / "a.wav", tone, rate=48000, subtype="FLOAT")])
        assert len(row["audio"]) == 16000
        return 20 * np.log10(row["audio"][800:-800].std() / tone.std())

    assert level(10_000) < -60
    assert abs(level(3000)) < 0.1


def declared(path, seconds, rate=16000):
    cut = make_cut(path.with_name("template.wav"), np.zeros(160))
    source = AudioSource("file", [0], str(path))
    cut.recording = Recording("r", [source], rate, round(seconds * rate), seconds)
    cut.id, cut.duration = "the-cut", seconds
    return cut


def encode(path, codec, audio, rate):
    with av.open(str(path), "w") as container:
        stream = container.add_stream(codec, rate, layout="mono")
        frame = av.AudioFrame.from_ndarray(audio[None], "fltp", "mono")
        frame.rate, frame.pts = rate, 0
        container.mux(stream.encode(frame) + stream.encode())
    return path


@pytest.mark.parametrize("off", [-300, 300])
@pytest.mark.parametrize(
    ("name", "codec", "rate"),
    [
        ("a.mp3", "libmp3lame", 44100),
        ("a.opus", "libopus", 48000),
        ("a.m4a", "aac", 22050),
        ("a.webm", "libopus", 48000),
    ],
)
def test_lossy_files_load_at_the_declared_length(tmp_path, name, codec, rate, off):
    cut = declared(encode(tmp_path / name, codec, speechlike(6, rate), rate), 6 + off / rate, rate)
    whole, late = rows([cut, cut.truncate(offset=4, duration=1, keep_excessive_supervisions=True)])
    assert (len(whole["audio"]), len(late["audio"])) == (round(cut.duration * 16000), 16000)
    for got, wanted in (whole["audio"], speechlike(6)), (late["audio"], speechlike(6)[64000:80000]):
        assert abs(signal.correlate(got, wanted).argmax() - len(wanted) + 1) <= 2


@pytest.mark.parametrize("size", [0, 0xFFFFFFFF, 0x7FFFF000])
@pytest.mark.parametrize("subtype", ["PCM_16", "PCM_24"])
def test_wav_written_to_a_pipe(tmp_path, size, subtype):
    cut = make_cut(path := tmp_path / "a.wav", speechlike(1), subtype=subtype)
    expected, data = cut.load_audio()[0], bytearray(path.read_bytes())
    for place in 4, data.index(b"data") + 4:
        struct.pack_into("<I", data, place, size)
    path.write_bytes(data)
    np.testing.assert_array_equal(rows([cut])[0]["audio"], expected)


@pytest.mark.parametrize(
    "kind", ["short", "long", "missing", "empty", "text", "half", "nan", "mixed"]
)
def test_a_bad_cut_is_a_data_error_with_its_id(tmp_path, kind):
    path = tmp_path / ("a.wav" if kind == "nan" else "a.flac")
    if kind == "nan":
        recording(path, np.full(32000, np.nan), subtype="FLOAT")
    elif kind in ("empty", "text"):
        path.write_text("hello" * 50 * (kind == "text"))
    elif kind not in ("missing", "mixed"):
        recording(path, speechlike({"short": 1.4, "long": 2.6, "half": 2}[kind]))
    if kind == "half":
        os.truncate(path, path.stat().st_size // 2)
    bad = declared(path, 2)
    cuts = [
        make_cut(tmp_path / "good.wav", speechlike(1)),
        bad.pad(3, preserve_id=True) if kind == "mixed" else bad,
    ]
    with pytest.raises(DataError, match="cut the-cut"):
        rows(cuts)
    assert [row["sample_id"] for row in rows(cuts, on_error="skip", batch_size=2)] == ["good"]


@pytest.mark.parametrize(
    "change",
    [
        {"duration": -1},
        {"duration": None},
        {"recording": None},
        {"supervisions": [{}]},
        {"supervisions": 5},
        {"channel": 3},
        {"type": "Other"},
        {"custom": {"system_prompt": "\ud800"}},
    ],
)
def test_a_broken_line_names_its_file_line_and_cut(tmp_path, change):
    good = make_cut(tmp_path / "a.wav", speechlike(1)).to_dict()
    (path := tmp_path / "cuts.jsonl").write_text(f"{json.dumps(good)}\n{json.dumps(good | change)}")
    with pytest.raises(DataError, match=r"cuts.jsonl \(cut a, line 2\)"):
        rows(path)
    assert len(rows(path, on_error="skip")) == 1


@pytest.mark.parametrize("codec", ["pcm_u8", "pcm_s16le", "pcm_s32le", "pcm_f64le", "alac"])
def test_sample_formats_that_only_ffmpeg_reads(tmp_path, codec):
    pair = np.stack([speechlike(1), speechlike(1, seed=1)])
    with av.open(path := tmp_path / "a.mka", "w") as file:
        stream = file.add_stream(codec, 16000, layout="stereo")
        frame = av.AudioFrame.from_ndarray(pair, "fltp", "stereo")
        frame.sample_rate = 16000
        file.mux(stream.encode(frame) + stream.encode())
    (row,) = rows([declared(path, 1)])
    assert np.abs(row["audio"] - pair.mean(0)).max() < (0.01 if codec == "pcm_u8" else 1e-4)

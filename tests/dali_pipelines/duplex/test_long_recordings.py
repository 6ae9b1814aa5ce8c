"""What a late cut costs, counted in bytes read and packets decoded; and cuts that are too long."""

import errno
import json
import os
import re
import tarfile
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from lhotse import CutSet

from dali_pipelines import DataError
from dali_pipelines.common.cuts import ConvertedSource
from python_ops.cuts.lhotse.conversions import SpeechRows
from python_ops.media.audio import stream
from python_ops.media.audio.packet_decoder import PacketDecoder
from python_ops.storage import cache
from python_ops.storage.extents import LocalExtent
from tests.support.audio import cuts_manifest, encoded, load_spans, remuxed, straight, voice
from tests.support.duplex import loader_of, make_cut, rows, speechlike

RATE = 8000


@pytest.fixture
def decoded(monkeypatch):
    """Grows by one for each packet that this process decodes."""
    packets, decode = [], PacketDecoder.decode
    monkeypatch.setattr(PacketDecoder, "decode", lambda *args: packets.append(1) or decode(*args))
    return packets


def bytes_read():
    return int(re.search(r"rchar: (\d+)", Path("/proc/self/io").read_text())[1])


def mp3(seconds=15, seed=0):
    return encoded(voice(seconds, RATE, seed), RATE, "libmp3lame", "mp3", bit_rate=16000)


@pytest.mark.parametrize(
    ("codec", "container", "options", "muxer"),
    [
        ("libmp3lame", "mp3", {}, {}),
        ("libopus", "webm", {"frame_duration": "60"}, {"live": "1"}),
        ("aac", "adts", {"aac_coder": "fast"}, {}),
    ],
)
def test_a_late_cut_is_as_little_work_as_an_early_one(
    tmp_path, decoded, codec, container, options, muxer
):
    part = encoded(voice(5, RATE), RATE, codec, "matroska", 40000, **options)
    (path := tmp_path / "long").write_bytes(remuxed(part, container, repeats=40, muxer=muxer))
    manifest = cuts_manifest(path, RATE, 200 * RATE, [(0, 3 * RATE), (190 * RATE, 3 * RATE)])
    with loader_of(manifest) as first_run:
        first_run.sample(0)
        alone = len(decoded)
        first_run.sample(1)
    work = []
    with loader_of(manifest) as later_run:
        for cut in 0, 1, 1:  # The first late cut also reads the index from the cache.
            before = len(decoded), bytes_read()
            later_run.sample(cut)
            work.append((len(decoded) - before[0], bytes_read() - before[1]))
    (early_packets, early_bytes), (late_packets, _), (_, late_bytes) = work
    assert 0 < late_packets <= 1.5 * early_packets < len(decoded) / 20
    assert alone == early_packets  # An early cut needs no index, and makes none.
    assert late_bytes <= 2 * early_bytes < path.stat().st_size


def test_a_rewritten_file_or_a_torn_index_gives_a_fresh_index(tmp_path, private_cache):
    for seed in range(3):
        if seed < 2:
            whole, _ = straight(data := mp3(13 + 2 * seed, seed))
            (path := tmp_path / "a.mp3").write_bytes(data)
        else:
            for entry in private_cache.rglob("audio-index-*"):
                os.truncate(entry, entry.stat().st_size // 2)
        (got,) = load_spans(path, RATE, len(whole), [(len(whole) - RATE, RATE)])
        np.testing.assert_array_equal(got, whole[-RATE:])


@pytest.mark.parametrize("full", ["cache", "disk"])
def test_an_index_that_cannot_be_kept_is_made_only_once(tmp_path, decoded, monkeypatch, full):
    def no_space(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    whole, _ = straight(data := mp3())
    (path := tmp_path / "a.mp3").write_bytes(data)
    manifest = cuts_manifest(path, RATE, len(whole), [(12 * RATE, RATE), (13 * RATE, RATE)])
    limit = 1 if full == "cache" else 2**30
    with loader_of(manifest, source_sample_rate=RATE, cache_max_bytes=limit) as loader:
        if full == "disk":
            monkeypatch.setattr(cache, "_filled", no_space)
            with pytest.warns(UserWarning, match="audio indexes.*cache_dir.*No space"):
                loader.sample(0)
        else:
            loader.sample(0)
        decoded.clear()
        got = loader.sample(1)["source_audio"]
    np.testing.assert_array_equal(got, whole[13 * RATE : 14 * RATE])
    assert 0 < len(decoded) * 576 < 2 * RATE


def test_a_codec_that_cannot_seek_is_kept_decoded_or_warns(tmp_path, decoded):
    whole, _ = straight(data := encoded(voice(15, RATE), RATE, "adpcm_yamaha", "wav"))
    (path := tmp_path / "a.wav").write_bytes(data)
    asked = path, RATE, len(whole), [(13 * RATE, RATE)]
    with pytest.warns(UserWarning, match="decoded from the start"):
        found = load_spans(*asked, cache_max_bytes=100_000)
    found += load_spans(*asked)
    decoded.clear()
    found += load_spans(*asked)
    assert not decoded
    np.testing.assert_array_equal(found, [whole[13 * RATE : 14 * RATE]] * 3)


def test_a_read_that_fails_is_not_remembered_as_the_end_of_the_file(tmp_path, monkeypatch):
    whole, _ = straight(data := mp3(40))
    (path := tmp_path / "a.mp3").write_bytes(data)
    manifest = cuts_manifest(path, RATE, len(whole), [(35 * RATE, RATE)])
    pread = os.pread

    def failing(descriptor, size, offset):
        if 60_000 < offset < 70_000:
            raise OSError(errno.EIO, "Input/output error")
        return pread(descriptor, size, offset)

    with loader_of(manifest, source_sample_rate=RATE) as loader:
        with monkeypatch.context() as patch, pytest.raises(OSError, match="cannot be read"):
            # As for a remote file, FFmpeg then reads through Python.
            patch.setattr(stream, "LocalExtent", type("Other", (LocalExtent,), {}))
            patch.setattr(os, "pread", failing)
            loader.sample(0)
        got = loader.sample(0)["source_audio"]
    np.testing.assert_array_equal(got, whole[35 * RATE : 36 * RATE])


def test_late_cuts_of_tar_members(tmp_path):
    sound = voice(13, RATE)
    files = {
        "a.mp3": mp3(13),
        "b.mp3": mp3(13, seed=1),
        "c.mka": encoded(sound, RATE, "alac", "matroska"),
        "d.ogg": encoded(sound, RATE, "VORBIS", "OGG"),
        "e.flac": encoded(sound, RATE, "flac", "flac"),
        "f.wav": encoded(sound, RATE, "pcm_mulaw", "wav"),
    }
    with tarfile.open(tmp_path / "a.tar", "w") as shard:
        for name, data in files.items():
            (tmp_path / name).write_bytes(data)
            shard.add(tmp_path / name, name)
            os.remove(tmp_path / name)
    lines = [{"audio_filepath": name, "offset": 11, "duration": 1, "text": "7"} for name in files]
    (manifest := tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, lines)))
    source = ConvertedSource(manifest, tar_filepaths=tmp_path / "a.tar", conversion=SpeechRows())
    for row, data in zip(rows(source, source_sample_rate=RATE), files.values(), strict=True):
        np.testing.assert_array_equal(row["audio"], straight(data)[0][11 * RATE : 12 * RATE])


@pytest.mark.parametrize("kind", ["plain", "transformed", "mixed", "recording too"])
def test_a_duration_in_milliseconds_is_refused_before_memory_is_taken(tmp_path, kind):
    good = make_cut(tmp_path / "good.wav", speechlike(1))
    bad = make_cut(tmp_path / "bad.flac", speechlike(8))
    bad = bad.perturb_volume(0.5, affix_id=False) if kind == "transformed" else bad
    bad.duration = 8000
    if kind == "mixed":
        bad = bad.pad(8001, preserve_id=True)
    elif kind == "recording too":
        bad.recording.duration = 8000
    cuts = CutSet.from_cuts([bad, good])
    cause = "holds 8 s of the 8000 s" if kind == "recording too" else "8000 s.*declares 8 s"
    with loader_of(cuts) as loader:
        tracemalloc.start()
        try:
            with pytest.raises(DataError, match=f"cut bad.*{cause}"):
                loader.sample(0)
            assert tracemalloc.get_traced_memory()[1] < 20 * 2**20  # The audio would take 488 MiB.
        finally:
            tracemalloc.stop()
    assert [row["sample_id"] for row in rows(cuts, on_error="skip", batch_size=2)] == ["good"]

"""A cut is that stretch of a straight decode, whatever the codec, the container and the header."""

import io
import struct
import zlib

import numpy as np
import pytest
import soundfile
from lhotse import AudioSource, MonoCut, Recording

from dali_pipelines import DataError
from tests.support.audio import (
    assert_cuts_equal,
    encoded,
    load_spans,
    remuxed,
    straight,
    voice,
)
from tests.support.duplex import make_cut, rows, speechlike

SECONDS = 13  # Cuts in the first 10 s need no seek.
SETTLED = 5e-5  # what is left of a decoder's state after the pre-roll
NOISE = 0.02  # what a decoder makes up at random; a shift by one sample is many times more
EXACT_AAC = {"aac_pns": "0", "aac_coder": "fast"}
QUICK_OPUS = {"compression_level": "0"}
VBR = {"compression_level": 0.8, "bitrate_mode": "VARIABLE"}

# codec, container, rate, tolerance, the encoder's options
PAIRS = [
    ("libmp3lame", "mp3", 32000, 0, {"bit_rate": 64000, "compression_level": "9"}),
    ("libmp3lame", "mp3", 24000, 0, {"bit_rate": 8000, "muxer": {"write_xing": "0"}}),
    ("MPEG_LAYER_III", "MP3", 24000, 0, VBR),
    ("libmp3lame", "wav", 8000, 0, {}),
    ("libmp3lame", "avi", 8000, 0, {}),
    ("libmp3lame", "matroska", 8000, 0, {}),
    ("mp2", "mpeg", 16000, 2e-4, {"bit_rate": 32000}),
    ("aac", "adts", 8000, 0, EXACT_AAC),
    ("aac", "ipod", 8000, 0, EXACT_AAC),
    ("aac", "mpegts", 8000, 0, EXACT_AAC),
    ("aac", "matroska", 8000, 0, EXACT_AAC),
    ("aac", "flv", 8000, 0, EXACT_AAC),
    ("aac", "mp4", 16000, NOISE, {"aac_coder": "fast"}),
    ("libopus", "ogg", 16000, SETTLED, QUICK_OPUS | {"bit_rate": 10000, "application": "voip"}),
    ("libopus", "webm", 24000, SETTLED, QUICK_OPUS),
    ("libopus", "mp4", 16000, SETTLED, QUICK_OPUS),
    ("VORBIS", "OGG", 16000, 0, {}),
    ("ac3", "ac3", 32000, NOISE, {}),
    ("eac3", "matroska", 32000, NOISE, {}),
    ("wmav2", "asf", 16000, NOISE, {"bit_rate": 32000}),
    ("flac", "flac", 8000, 0, {}),
    ("flac", "ogg", 8000, 0, {}),
    ("PCM_24", "FLAC", 8000, 0, {}),
    ("alac", "ipod", 8000, 0, {}),
    ("alac", "caf", 8000, 0, {}),
    ("wavpack", "wv", 8000, 0, {}),
    ("adpcm_ms", "wav", 8000, 0, {}),
    ("adpcm_ima_wav", "wav", 8000, 0, {}),
    ("adpcm_yamaha", "wav", 8000, 0, {}),
    ("adpcm_ima_qt", "aiff", 8000, 0, {}),
    ("GSM610", "WAV", 8000, SETTLED, {}),
    ("g722", "wav", 16000, SETTLED, {}),
    ("pcm_mulaw", "wav", 8000, 0, {}),
    ("pcm_u8", "wav", 8000, 0, {}),
    ("pcm_s24le", "wav", 8000, 0, {}),
    ("pcm_s16be", "aiff", 8000, 0, {}),
    ("pcm_s16le", "caf", 8000, 0, {}),
    ("pcm_alaw", "au", 8000, 0, {}),
    ("PCM_16", "NIST", 8000, 0, {}),
    ("ULAW", "NIST", 8000, 0, {}),
]


@pytest.fixture(autouse=True)
def nothing_is_printed(capfd):
    yield
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize("pair", PAIRS, ids=lambda pair: "-".join(map(str, pair[:3])))
def test_random_cuts_equal_a_straight_decode(tmp_path, pair):
    codec, container, rate, atol, options = pair
    seed = zlib.crc32(repr(pair).encode())
    data = encoded(voice(SECONDS, rate), rate, codec, container, **options)
    whole, rate = straight(data)
    assert abs(len(whole) / rate - SECONDS) < 0.6 and np.abs(np.diff(whole)).max() > 3 * atol
    assert_cuts_equal(tmp_path / "audio", data, whole, rate, atol, seed)


def test_a_codec_that_only_libsndfile_has(tmp_path):
    data = encoded(voice(SECONDS, 8000), 8000, "G721_32", "WAV")
    whole = soundfile.read(io.BytesIO(data), 8000 * SECONDS, dtype="float32")[0]
    assert_cuts_equal(tmp_path / "a.wav", data, whole, 8000)


LHOTSE_STEPS = {
    "padded": lambda cut: cut.pad(cut.duration + 0.5),
    "mixed": lambda cut: cut.mix(cut.truncate(offset=0.1), offset_other_by=0.2),
    "quieter": lambda cut: cut.perturb_volume(0.5),
    "resampled": lambda cut: cut.resample(16000).resample(8000),
}


@pytest.mark.parametrize("step", LHOTSE_STEPS)
def test_cuts_that_lhotse_mixes_or_transforms_are_as_right(tmp_path, step):
    """The oracle is Lhotse itself, on a WAV of the straight decode. At so low a bit rate a frame
    begins far back in those before it, which libsndfile's seek does not read."""
    data = encoded(voice(SECONDS, 24000), 24000, "libmp3lame", "mp3", bit_rate=8000)
    (path := tmp_path / "a.mp3").write_bytes(data)
    whole, rate = straight(data)
    plain = make_cut(tmp_path / "straight.wav", whole, rate=rate, subtype="FLOAT")
    source = AudioSource("file", [0], str(path))
    lossy = Recording("r", [source], rate, len(whole), len(whole) / rate).to_cut()
    cuts, wanted = [], []
    for start in np.linspace(0.5, SECONDS - 1, 12).round(2).tolist():
        cut, twin = (each.truncate(offset=start, duration=0.5) for each in (lossy, plain))
        cut.supervisions = plain.supervisions
        cuts.append(LHOTSE_STEPS[step](cut))
        wanted.append(LHOTSE_STEPS[step](twin).load_audio()[0])
    for row, audio in zip(
        rows(cuts, source_sample_rate=cuts[0].sampling_rate), wanted, strict=True
    ):
        np.testing.assert_allclose(row["audio"], audio, rtol=0, atol=1e-6)


def test_lhotse_gets_opus_at_the_rate_that_its_recording_declares(tmp_path):
    """FFmpeg gives 48 kHz whatever was encoded."""
    sound = np.stack([speechlike(2), speechlike(2, seed=1)])
    (path := tmp_path / "a.ogg").write_bytes(encoded(sound, 16000, "libopus", "ogg", 128000))
    recording = Recording("r", [AudioSource("file", [0, 1], str(path))], 16000, 32000, 2.0)
    turns = make_cut(tmp_path / "turns.wav", sound[0]).supervisions
    cut = MonoCut("c", 0.5, 1.0, 1, turns, recording=recording).perturb_volume(0.5)
    (row,) = rows([cut])
    assert np.std(row["audio"] - 0.5 * sound[1, 8000:24000]) < 0.1 * np.std(sound[1])


def test_a_bad_file_in_a_padded_cut_is_named(tmp_path):
    cut = make_cut(path := tmp_path / "gone.wav", voice(1, 16000)).pad(2, preserve_id=True)
    path.unlink()
    with pytest.raises(DataError, match="No such file") as caught:
        rows([cut])
    assert (caught.value.path, caught.value.location) == (str(path), "cut gone")


def id3_with_picture():
    """Its bytes look like MP3 frames here and there, as those of any large picture do."""
    picture = b"\0image/jpeg\0\3\0" + np.random.default_rng(0).bytes(60_000)
    frame = b"APIC" + struct.pack(">IH", len(picture), 0) + picture
    return b"ID3\3\0\0" + bytes(len(frame) >> 7 * n & 127 for n in (3, 2, 1, 0)) + frame


def part(codec, container, seed=0, seconds=6, rate=8000, **options):
    return encoded(voice(seconds, rate, seed), rate, codec, container, **options)


def twice(*coding, **options):
    """Two files end to end, which meet at about 11 s."""
    return part(*coding, seconds=11, **options) + part(*coding, seed=1, seconds=3, **options)


def tagged_mp3(seed):
    bare = part("libmp3lame", "mp3", seed, 11 - 8 * seed, muxer={"id3v2_version": "0"})
    return id3_with_picture() + bare + b"TAG" + bytes(125)


ODD_FILES = {
    "joined MP3": lambda: twice("MPEG_LAYER_III", "MP3", **VBR),
    "joined MP3 with pictures": lambda: tagged_mp3(0) + tagged_mp3(1),
    "MP3 that starts inside a frame": lambda: part("libmp3lame", "mp3", seconds=14)[1001:],
    "joined ADTS": lambda: twice("aac", "adts", **EXACT_AAC),
    "joined TS": lambda: twice("aac", "mpegts", **EXACT_AAC),
    "M4A with a gap in its timestamps": lambda: remuxed(
        part("aac", "ipod", seconds=14, **EXACT_AAC), "ipod", keep=lambda at: not 3 < at < 3.5
    ),
    "chained Opus": lambda: twice("libopus", "ogg", **QUICK_OPUS),
    "chained Vorbis": lambda: twice("VORBIS", "OGG"),
    "Vorbis in WebM without cues": lambda: remuxed(
        part("VORBIS", "OGG", seconds=13), "webm", muxer={"live": "1"}
    ),
    "FLAC without its start": lambda: remuxed(
        part("flac", "flac", seconds=16), "flac", keep=lambda at: at > 3
    ),
    "FLAC without its end": lambda: remuxed(
        part("flac", "flac", seconds=16), "flac", keep=lambda at: at < 13
    ),
    "FLAC whose frame numbers restart": lambda: remuxed(part("flac", "flac"), "flac", repeats=3),
    "joined FLAC": lambda: part("flac", "flac", seconds=7) + part("flac", "flac", 1, seconds=7),
}


@pytest.mark.parametrize("kind", ODD_FILES)
def test_joined_and_trimmed_files_go_by_one_clock(tmp_path, kind):
    whole, rate = straight(data := ODD_FILES[kind]())
    assert len(whole) > 12.5 * rate
    across = [(rate * 21 // 2, rate), (6 * rate, 2 * rate)]
    assert_cuts_equal(tmp_path / "audio", data, whole, rate, SETTLED, more=across)


def test_each_link_of_an_ogg_has_its_own_codebooks(tmp_path):
    links = [part("VORBIS", "OGG", n, 11 - 8 * n, compression_level=n) for n in (0, 1)]
    first, second = (straight(link)[0] for link in links)
    (path := tmp_path / "a.ogg").write_bytes(b"".join(links))
    early, late = load_spans(path, 8000, 14 * 8000, [(0, 14 * 8000), (12 * 8000, 8000)])
    np.testing.assert_array_equal(early[: len(first) - 512], first[:-512])
    np.testing.assert_array_equal(early[12 * 8000 : 13 * 8000], late)
    # Some versions of FFmpeg put up to a block of samples between the links.
    assert any(np.array_equal(late, second[8000 - gap :][:8000]) for gap in range(1024))


@pytest.mark.parametrize("seconds", [0, 5, 12.9, 13.1, 40])
def test_flac_whose_header_has_another_length(tmp_path, seconds):
    whole, rate = straight(data := part("flac", "flac", seconds=SECONDS))
    wrong = data[:22] + round(seconds * rate).to_bytes(4, "big") + data[26:]
    assert_cuts_equal(tmp_path / "a.flac", wrong, whole, rate)


@pytest.mark.parametrize("share", [0.25, 3])
@pytest.mark.parametrize("codec", ["pcm_s16le", "pcm_s24le", "pcm_mulaw", "adpcm_ms"])
def test_wav_whose_header_has_another_length(tmp_path, codec, share):
    whole, rate = straight(data := part(codec, "wav", seconds=SECONDS))
    wrong, start = bytearray(data), data.index(b"data") + 8
    size = int((len(data) - start) * share) // 3072 * 3072
    struct.pack_into("<I", wrong, 4, start + size - 8)
    struct.pack_into("<I", wrong, start - 4, size)
    assert_cuts_equal(tmp_path / "a.wav", wrong, whole, rate)


@pytest.mark.parametrize("trailer", [b"cue \x90\1\0\0" + b"x" * 400, b"TAG" + b"x" * 125])
def test_what_follows_the_samples_of_a_wav_is_not_sound(tmp_path, trailer):
    whole, rate = straight(data := part("pcm_s16le", "wav", seconds=1))
    (path := tmp_path / "a.wav").write_bytes(data + trailer)
    (got,) = load_spans(path, rate, rate + 300, [(0, rate + 300)])
    np.testing.assert_array_equal(got, np.pad(whole, (0, 300)))


def test_damage_fails_the_cuts_that_it_would_move(tmp_path):
    data = bytearray(part("libmp3lame", "mp3", seconds=16, bit_rate=16000))
    whole, rate = straight(data)
    data[len(data) * 13 // 16 : len(data) * 14 // 16] = b"\x55" * (len(data) // 16)
    (path := tmp_path / "a.mp3").write_bytes(data)
    (before,) = load_spans(path, rate, len(whole), [(11 * rate, rate)])
    np.testing.assert_array_equal(before, whole[11 * rate : 12 * rate])
    for span in (0, 15 * rate), (12 * rate, 2 * rate), (14 * rate, rate // 2):
        with pytest.raises(DataError, match="a.mp3.*damaged"):
            load_spans(path, rate, len(whole), [span])


def test_damage_in_flac_of_unknown_length_is_never_passed_over(tmp_path):
    data = part("flac", "flac", seconds=4)
    data = data[:22] + bytes(4) + data[26:]
    for place in range(len(data) // 3, len(data) * 2 // 3, 2500):
        (path := tmp_path / "a.flac").write_bytes(data[:place] + bytes(64) + data[place + 64 :])
        with pytest.raises(DataError, match="damaged"):
            load_spans(path, 8000, 32000, [(0, 30000)])


def sphere(coding):
    fields = "channel_count -i 1\nsample_count -i 8000\nsample_rate -i 8000\nsample_n_bytes -i 1\n"
    header = f"NIST_1A\n   1024\n{fields}sample_coding -s{len(coding)} {coding}\nend_head\n"
    return header.encode().ljust(1024) + b"ajkg\2" + bytes(range(256)) * 20


def renamed(codec, container, *names):
    data = part(codec, container, seconds=1)
    for old, new in names:
        assert old in data
        data = data.replace(old, new)
    return data


UNSUPPORTED = {
    "ulaw,embedded-shorten-v2.00.*sph2pipe": lambda: sphere("ulaw,embedded-shorten-v2.00"),
    "WAV with the codec 0x7A21": lambda: renamed(
        "adpcm_ms", "wav", (b"fmt 2\0\0\0\2\0", b"fmt 2\0\0\0\x21\x7a")
    ),
    "MP4 with the codec zzzz": lambda: renamed("alac", "ipod", (b"alac", b"zzzz")),
    "Matroska with the codec A_ZZZZ": lambda: renamed("flac", "matroska", (b"A_FLAC", b"A_ZZZZ")),
    "CAF with the codec zzzz": lambda: renamed("pcm_mulaw", "caf", (b"ulaw", b"zzzz")),
    "AIFF with the codec zzzz": lambda: renamed("pcm_mulaw", "aiff", (b"ulaw", b"zzzz")),
    "MIDI": lambda: b"MThd\0\0\0\6\0\0\0\1\0\x60MTrk\0\0\0\4\0\xff\x2f\0",
    "unknown format that starts with b'WHAT": lambda: b"WHAT" + bytes(range(200)),
    "SILK": lambda: b"#!SILK_V3" + bytes(range(200)),
}


@pytest.mark.parametrize("name", UNSUPPORTED)
def test_what_cannot_be_decoded_is_named_and_not_called_damaged(tmp_path, name):
    (path := tmp_path / "audio").write_bytes(UNSUPPORTED[name]())
    with pytest.raises(DataError, match=name) as caught:
        load_spans(path, 8000, 8000, [(0, 8000)])
    assert "unsupported" in caught.value.cause and "damaged" not in caught.value.cause

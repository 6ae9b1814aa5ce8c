"""The sound of a sample is that of its frames."""

import subprocess
import sys
import tarfile

import av
import numpy as np
import pytest
import soundfile
import soxr

from dali_pipelines import DataError, VideoTextLoader
from python_ops.media.audio.track import read_track
from python_ops.storage.extents import MemoryExtent
from tests.support.audio import encoded, straight
from tests.support.servers import serve
from tests.support.sound import FPS, copy_from, heard_at, joined, noise, write_film
from tests.support.video import loader_of, numbers, row, write_video

RATE = 16000
MPEG2 = {"sound": "mp2", "rate": 44100, "video": "mpeg2video", "bit_rate": 128000}
OPUS = {"sound": "libopus", "rate": 48000, "video": "libvpx-vp9"}


def sounding(folder, rows, **options):
    return loader_of(folder, rows, audio=True, return_dict=True, **{"num_workers": 1, **options})


def samples(folder, rows, **options):
    with sounding(folder, rows, **options) as loader:
        return [loader.sample(index) for index in range(len(rows))]


def sounds(folder, rows, **options):
    return [sample["audio"] for sample in samples(folder, rows, **options)]


def assert_in_step(sample, rate=RATE):
    """Each half of the sound comes from the time that is painted in the frames."""
    shown, audio = numbers(sample["video"]), sample["audio"]
    assert len(audio) == len(shown) * rate // FPS
    for first in 0, len(audio) // 2:
        wanted = shown[0] / FPS + first / rate
        found = heard_at(audio[first:][: len(audio) // 2], wanted, rate)
        assert found == pytest.approx(wanted, abs=0.001)


def refusal(folder, path, duration, offset=0, **fields):
    with pytest.raises(DataError) as caught:
        sounds(folder, [row(path, duration, offset, **fields)])
    return caught.value


@pytest.fixture(scope="module")
def film(tmp_path_factory):
    return write_film(tmp_path_factory.mktemp("film") / "film.mp4")


FILMS = {
    "edit list.mp4": {},
    "no edit list.mp4": {"muxer": {"use_editlist": "0"}},
    "fragments.mp4": {"muxer": {"movflags": "frag_keyframe+empty_moov"}},
    "video late.mp4": {"frames": (0.8, 6.8), "heard": (0, 7)},
    "sound late.mov": {"heard": (0.064, 6)},
    "aac.mkv": {"rate": 44100, "frames": (0.4, 6.4), "heard": (0.113, 7)},
    "vorbis.mkv": {"sound": "vorbis", "rate": 44100},
    "opus.webm": OPUS,
    "live.webm": {**OPUS, "muxer": {"live": "1"}},
    "clock at 8 s.ts": {"clock": 8},
    "b-frames.mpg": MPEG2,
    "b-frames.avi": {"sound": "pcm_s16le", "video": "mpeg4"},
    "mp3.flv": {"sound": "libmp3lame", "rate": 22050},
}


@pytest.mark.parametrize("name", FILMS)
def test_the_sound_is_that_of_the_frames_with_or_without_a_seek(name, tmp_path):
    path = write_film(tmp_path / name, **FILMS[name])
    rows = [row(path, 5.8), row(path, 0.8, 0.13), row(path, 0.8, 2.2), row(path, 1, 4.72)]
    whole, *cuts = samples(tmp_path, rows)
    # AAC fills some bands with noise from a generator that runs on from the start.
    tolerance = 2e-4 if FILMS[name].get("sound", "aac") != "aac" else 2e-3
    for cut in cuts:
        assert_in_step(cut)
        first = (numbers(cut["video"])[0] - numbers(whole["video"])[0]) * RATE // FPS
        wanted = whole["audio"][first:][: len(cut["audio"])]
        np.testing.assert_allclose(cut["audio"], wanted, rtol=0, atol=tolerance)


def test_a_file_trimmed_by_stream_copy(film, tmp_path):
    path = copy_from(film, tmp_path / "trimmed.mp4", 1.32)
    first, late = samples(tmp_path, [row(path, 1), row(path, 1, 3.4)])
    assert numbers(first["video"])[0] == 33
    assert_in_step(first)
    assert_in_step(late)


@pytest.mark.parametrize("rate", [8000, 22050, 44100])
def test_it_is_a_slice_of_the_whole_track_resampled(rate, tmp_path):
    """Timestamps rounded to milliseconds make no clicks, and the row's ends no ripples."""
    path = write_film(tmp_path / "a.mkv", "pcm_s16le", 44100, frames=(0, 5))
    (audio,) = sounds(tmp_path, [row(path, 0.6, 4.04)], sample_rate=rate)
    whole = soxr.resample(straight(path.read_bytes())[0], 44100, rate)
    first = round(4.04 * rate)
    np.testing.assert_allclose(audio, whole[first : first + round(0.6 * rate)], rtol=0, atol=1e-6)


@pytest.mark.parametrize(
    ("suffix", "options", "second"),
    [
        ("ts", {}, {"clock": -2}),
        ("ts", {}, {"clock": 60, "rate": 22050}),
        ("ts", {"heard": (0, 2.3)}, {"clock": -1, "heard": (1.6, 4)}),
        ("mpg", MPEG2, {"clock": -2}),
    ],
    ids=["restarts", "leaps to another rate", "sound overhangs", "program stream"],
)
def test_joined_files(suffix, options, second, tmp_path):
    parts = [{"frames": (0, 2)}, {"frames": (2, 4), **second}]
    parts.append({"frames": (4, 6), "heard": (4, 6), "clock": -4})
    paths = [write_film(tmp_path / f"{n}.{suffix}", **options | p) for n, p in enumerate(parts)]
    path = joined(tmp_path / f"all.{suffix}", paths)
    for sample in samples(tmp_path, [row(path, 1, offset) for offset in (1, 1.52, 2, 3.52, 4.8)]):
        assert_in_step(sample)


@pytest.mark.parametrize("suffix", ["mp4", "mkv", "ts"])
def test_a_gap_is_silence_and_moves_nothing(suffix, tmp_path):
    # Else this muxer would hide the gap inside a block, which has one timestamp.
    muxer = {"pes_payload_size": "0"} if suffix == "ts" else {}
    path = write_film(tmp_path / f"a.{suffix}", keep=lambda _, t: not 3.5 < t < 4.5, muxer=muxer)
    across, inside = sounds(tmp_path, [row(path, 2.4, 3), row(path, 0.4, 3.8)])
    assert heard_at(across[: RATE // 2], 3) == pytest.approx(3, abs=0.001)
    assert heard_at(across[-RATE // 2 :], 4.9) == pytest.approx(4.9, abs=0.001)
    assert not across[round(0.7 * RATE) : round(1.4 * RATE)].any() and not inside.any()
    assert "has no sound from 3.720 s to 4.320 s" in refusal(tmp_path, path, 0.6, 3.72).cause


@pytest.mark.parametrize("fault", ["jitter", "slip"])
def test_timestamps_that_waver_make_no_clicks(fault, tmp_path):
    rng = np.random.default_rng(0)

    def restamp(packet, seconds):
        late = rng.integers(-4, 5) if fault == "jitter" else 15 * (1.3 < seconds < 1.5)
        packet.pts = packet.dts = packet.pts + 48 * int(late) * (seconds > 0.1)
        return True

    path = write_film(tmp_path / "a.webm", **OPUS, frames=(0, 3), keep=restamp)
    (audio,) = sounds(tmp_path, [row(path, 1, 1)])
    whole = soxr.resample(straight(path.read_bytes())[0], 48000, RATE)
    np.testing.assert_allclose(audio, whole[RATE : 2 * RATE], rtol=0, atol=1e-4)


class Counted(MemoryExtent):
    bytes_read = 0

    def read(self, offset, size):
        self.bytes_read += size
        return super().read(offset, size)


@pytest.mark.parametrize("suffix", ["mov", "mkv", "avi"])
def test_a_late_row_reads_little_of_the_file(suffix, tmp_path):
    path = write_film(tmp_path / f"a.{suffix}", "pcm_s16le", 48000, video="mpeg4", frames=(0, 30))
    extent = Counted(path.read_bytes())
    (run,) = read_track(extent, 28, 29, 0, 2**30).runs
    assert heard_at(run.samples, run.start, 48000) == pytest.approx(run.start, abs=0.001)
    assert run.start <= 28 and run.end >= 29 and extent.bytes_read < extent.size / 3


def test_sampled_frames_get_the_sound_of_their_window(film, tmp_path):
    rows = [row(film, 5, 0.4)] * 3
    drawn = samples(tmp_path, rows, train=True, fps=12.5, num_frames=10)
    assert len({numbers(sample["video"])[0] for sample in drawn}) > 1
    for sample in drawn:
        shown = numbers(sample["video"])[0] / FPS
        assert len(sample["audio"]) == 0.8 * RATE
        assert -0.001 <= heard_at(sample["audio"], shown) - shown < 1 / FPS + 0.001


@pytest.mark.parametrize("codec", [("PCM_16", "WAV"), ("MPEG_LAYER_III", "MP3")], ids=str)
def test_an_audio_file_takes_the_place_of_the_track(codec, tmp_path):
    video = write_film(tmp_path / "a.ts", frames=(0, 13), heard=(0, 0.1), clock=5)
    (path := tmp_path / "sound").write_bytes(encoded(noise(22050)[: 13 * 22050], 22050, *codec))
    rows = [row(video, 1, offset, audio_filepath=path) for offset in (0, 11.48)]
    # With silence before it, as soxr's first two samples are otherwise a little off.
    whole = soxr.resample(np.pad(straight(path.read_bytes())[0], 22050), 22050, RATE)[RATE:]
    for sample, offset in zip(samples(tmp_path, rows), (0, 11.48), strict=True):
        assert_in_step(sample)
        wanted = whole[round(offset * RATE) :][:RATE]
        np.testing.assert_allclose(sample["audio"], wanted, rtol=0, atol=1e-5)


def test_half_a_second_may_be_missing_at_either_end_and_no_more(tmp_path):
    path = write_film(tmp_path / "a.mkv", "pcm_s16le", frames=(0, 9), heard=(1, 2))
    (audio,) = sounds(tmp_path, [row(path, 1.96, 0.52)])
    edge = round(0.48 * RATE)
    assert not audio[:edge].any() and not audio[-edge:].any()
    np.testing.assert_allclose(audio[edge:-edge], noise(RATE)[RATE : 2 * RATE], rtol=0, atol=1e-4)
    assert "sound starts at 1.000 s" in refusal(tmp_path, path, 1, 0.48).cause
    assert "sound ends at 2.000 s" in refusal(tmp_path, path, 1, 1.52).cause
    assert "sound ends at 2.000 s" in refusal(tmp_path, path, 0.04, 8).cause


def test_errors_name_the_file_at_fault(film, tmp_path):
    mute = write_video(tmp_path / "mute.mp4")
    error = refusal(tmp_path, mute, 1)
    assert error.path == str(mute) and "no audio track" in error.cause
    soundfile.write(tmp_path / "short.wav", noise(RATE)[:RATE], RATE)
    soundfile.write(tmp_path / "blank.wav", noise(RATE)[:0], RATE)
    soundfile.write(tmp_path / "nan.wav", np.full(9 * RATE, np.nan), RATE, "FLOAT")
    causes = {"short": "ends at 1.000 s", "blank": "no samples", "nan": "NaN", "gone": "No such"}
    for name, cause in causes.items():
        error = refusal(tmp_path, film, 0.2, 2, audio_filepath=f"{name}.wav")
        assert error.path.endswith(f"{name}.wav") and "line 1" in error.location
        assert cause in error.cause


def test_damage_fails_only_the_rows_that_hold_it(tmp_path):
    def spoil(packet, seconds):
        if 1.5 < seconds < 1.6 or 3.2 < seconds < 5.2:
            packet.update(b"\x5a" * packet.size)
        return True

    path = write_film(tmp_path / "a.mp4", keep=spoil)
    assert "damaged audio track: at 1.5" in refusal(tmp_path, path, 1, 1).cause
    assert "damaged audio track: at 4.9" in refusal(tmp_path, path, 1, 5).cause
    for sample in samples(tmp_path, [row(path, 1), row(path, 1, 2)]):
        assert_in_step(sample)


def test_bytes_lost_from_a_transport_stream_are_damage(tmp_path):
    path = write_film(tmp_path / "a.ts", **MPEG2, frames=(0, 3))
    with av.open(str(path)) as file:
        place = next(p.pos for p in file.demux(audio=0) if p.pos and p.pts > 1.5 * 90000)
        pid = file.streams.audio[0].id
    blocks = np.frombuffer(path.read_bytes(), np.uint8).reshape(-1, 188)
    later = (blocks[:, 2] == pid % 256) & (np.arange(len(blocks)) > place // 188)
    path.write_bytes(np.delete(blocks, np.flatnonzero(later)[:5], 0).tobytes())
    assert "damaged audio track" in refusal(tmp_path, path, 2, 0.4).cause


@pytest.mark.parametrize(("own_rate", "rate"), [(16000, 96000), (96000, 16000)])
def test_max_sample_bytes_bounds_the_sound(own_rate, rate, tmp_path):
    path = write_film(tmp_path / "a.mkv", "pcm_s16le", own_rate, frames=(0, 1))
    with pytest.raises(DataError, match="would decode to .* max_sample_bytes is 200000"):
        sounds(tmp_path, [row(path, 1)], sample_rate=rate, max_sample_bytes=200_000)


@pytest.fixture
def every_stage(tmp_path):
    for name, length in ("noise", 8000), ("echo", 200):
        (tmp_path / name).mkdir()
        sound = np.random.default_rng(1).normal(0, 0.1, length)
        soundfile.write(tmp_path / name / "a.wav", sound, RATE)
    return {
        "use_noise_aug": True, "noise_aug_path": tmp_path / "noise", "noise_prob": 1,
        "use_room_ir_aug": True, "roomir_aug_path": tmp_path / "echo", "roomir_prob": 1,
        "use_mic_ir_aug": True, "micir_aug_path": tmp_path / "echo", "micir_prob": 1,
        "use_codec_aug": True, "codec_prob": 1, "codec_settings": {"a": "-ar 8k -c:a pcm_mulaw"},
    }  # fmt: skip


def test_noise_is_added_at_the_ratio_asked_for_in_training_only(film, every_stage, tmp_path):
    cfg = {key: value for key, value in every_stage.items() if "noise" in key}
    cfg |= {"noise_min_snr": 10, "noise_max_snr": 10, "noise_prob_scale_user": 0}
    clean, validated, noisy = (
        sounds(tmp_path, [row(film, 1)], **options)[0]
        for options in ({}, {"audio_cfg": cfg}, {"audio_cfg": cfg, "train": True})
    )
    np.testing.assert_array_equal(validated, clean)
    assert np.square(clean).sum() / np.square(noisy - clean).sum() == pytest.approx(10, rel=0.01)


def test_every_stage_runs_and_is_counted(film, every_stage, tmp_path):
    with sounding(tmp_path, [row(film, 1)], train=True, audio_cfg=every_stage) as loader:
        (batch,) = loader
        assert loader.stats.augmented == {"noise": 1, "room": 1, "mic": 1, "codec": 1}
    assert batch["audio"].shape == (1, RATE)


def test_worker_processes_give_the_same_batch_from_a_remote_shard(film, every_stage, tmp_path):
    with tarfile.open(tmp_path / "shard.tar", "w") as shard:
        shard.add(film, "film.mp4")
    cfg = {key: value for key, value in every_stage.items() if "codec" in key}
    options = {"train": True, "shuffle": False, "batch_size": 2, "audio_cfg": cfg}
    with sounding(tmp_path, [row(film, 1, 4), row(film, 0.4)], **options) as loader:
        (local,) = loader
    assert local["audio_lens"].tolist() == [16000, 6400] and not local["audio"][1, 6400:].any()
    with serve(tmp_path) as server:
        options |= {"tar_filepaths": f"{server.url}/shard.tar", "worker_type": "process"}
        with sounding(tmp_path, [row("film.mp4", 1, 4), row("film.mp4", 0.4)], **options) as loader:
            (remote,) = loader
    assert remote["audio"].equal(local["audio"])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"audio": True, "return_dict": False}, "return_dict=False .* with audio=True"),
        ({"sample_rate": 8000}, "sample_rate=8000 .* unless audio=True"),
        ({"audio_cfg": {}}, "audio_cfg={} .* unless audio=True"),
        ({"audio": "yes"}, "audio='yes'"),
        ({"audio": True, "sample_rate": 0}, "sample_rate=0"),
        ({"audio": True, "audio_cfg": ["noise"]}, "audio_cfg=.* a mapping"),
        ({"audio": True, "audio_cfg": {"noise_probs": 1}}, "was 'noise_prob' meant"),
        ({"audio": True, "audio_cfg": {"xyz": 1}, "train": False}, "'xyz': it takes"),
    ],
)
def test_options_that_would_have_no_effect_are_refused(options, message, film):
    with pytest.raises(ValueError, match=message):
        VideoTextLoader([row(film, 1)], **{"return_dict": True, "device": "cpu", **options})


def test_a_worker_without_sound_imports_no_audio_library():
    program = "import sys, python_ops.video.dataset; print(*sys.modules)"
    loaded = set(subprocess.check_output([sys.executable, "-c", program], text=True).split())
    assert "av" in loaded and not loaded & {"scipy", "lhotse", "soundfile", "miniaudio", "soxr"}


def test_grid_alone_and_joined(real_data, tmp_path):
    """Both of its streams start at timestamp 0, and its sound ends 22 ms before its frames."""
    paths = sorted((real_data / "grid").glob("*.mpg"))[:3]
    path = joined(tmp_path / "all.mpg", paths)
    rows = [row(paths[0], 3), row(paths[1], 1, 1.2), row(path, 1, 4.2), row(path, 1, 6)]
    for audio, number, offset in zip(
        sounds(tmp_path, rows), (0, 1, 1, 2), (0, 1.2, 1.2, 0), strict=True
    ):
        own = np.pad(straight(paths[number].read_bytes())[0], (0, 4410))
        wanted = soxr.resample(own, 44100, RATE)[round(offset * RATE) :][: len(audio)]
        np.testing.assert_allclose(audio, wanted, rtol=0, atol=2e-4)


def test_a_real_mp4_with_two_tracks(real_data, tmp_path):
    path = real_data / "video" / "nasa_13013.mp4"
    with av.open(str(path)) as file:  # Both are marked as default. The first is at 8 kHz.
        whole = np.concatenate([frame.to_ndarray().mean(0) for frame in file.decode(audio=0)])
    whole = soxr.resample(whole, 8000, RATE)
    (audio,) = sounds(tmp_path, [row(path, 0.2, 8.008)])
    wanted = whole[round(8.008 * RATE) :][: len(audio)]
    assert np.square(audio - wanted).sum() < 0.01 * np.square(wanted).sum()

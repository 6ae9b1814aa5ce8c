import os
import shutil
from functools import partial

import numpy as np
import pytest
import soundfile
from scipy import signal

from dali_pipelines import DataError
from python_ops.augment import acoustics, bank
from python_ops.augment.acoustics import gated_power
from python_ops.augment.codecs import DEFAULT_SETTINGS
from python_ops.cuts import audio as duplex_audio
from python_ops.duplex.tokens import tokenizing
from python_ops.samples.worker_state import is_worker_process
from tests.support.compare import epoch
from tests.support.duplex import BOS, EOS, loader_of, make_cut, placed, recording, rows, speechlike

HOP = 1280
TRAIN = {"train": True, "shuffle": False}


@pytest.fixture(scope="module")
def sounds(tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("sounds"), np.random.default_rng(0)
    for name, rate, seconds in ("a/short.wav", 8000, 0.3), ("b/c/long.flac", 48000, 9):
        recording(folder / "noise" / name, rng.normal(0, 0.1, round(rate * seconds)), rate)
    response = rng.normal(0, 0.01, 9000) * np.exp(-np.arange(9000) / 2000)
    response[:700], response[700] = 0, 0.5
    recording(folder / "rooms" / "room.wav", np.stack([response, response[::-1]], 1), 32000)
    return folder


def noise(sounds, **changes):
    cfg = {"use_noise_aug": True, "noise_aug_path": sounds / "noise", "noise_prob": 1}
    return cfg | {"noise_prob_scale_user": 0} | changes


def response(sounds, name, **changes):
    cfg = {f"use_{name}_ir_aug": True, f"{name}ir_aug_path": sounds / "rooms", f"{name}ir_prob": 1}
    return cfg | changes


def decibels(a, b):
    return 10 * np.log10(np.mean(np.square(a)) / np.mean(np.square(b)))


def lag(got, wanted):
    return abs(signal.correlate(got, wanted).argmax() - len(wanted) + 1)


@pytest.mark.parametrize("measured", [0, 0.25])
@pytest.mark.parametrize("snr", [0, 20, 45])
def test_the_snr_asked_for_is_obtained_on_the_shortest_row(tmp_path, sounds, snr, measured):
    cuts = [make_cut(tmp_path / f"{n}.wav", speechlike(n)) for n in (8, 0.7)] * 4
    cfg = noise(
        sounds,
        noise_min_snr=snr,
        noise_max_snr=snr,
        snr_measure_dur=measured,
        noise_prob_low_pass=0.5,
    )
    clean, stop = cuts[1].load_audio()[0], round(16000 * measured) or None
    short = rows(cuts, cfg=cfg, batch_size=2, **TRAIN)[1::2]
    for row in short:
        assert decibels(clean[:stop], (row["audio"] - clean)[:stop]) == pytest.approx(snr, abs=0.5)
        assert not row["source_audio"][len(clean) :].any()
    assert len({row["audio"].tobytes() for row in short}) > 1
    alone = rows(cuts, cfg=cfg, **TRAIN)[1::2]
    assert all(np.array_equal(a["audio"], b["audio"]) for a, b in zip(alone, short, strict=True))


def test_noise_options(tmp_path, sounds, monkeypatch):
    monkeypatch.setattr(bank, "MAX_BYTES", 1)
    cut = make_cut(tmp_path / "a.wav", speechlike(2))
    clean = cut.load_audio()[0]

    def augmented(**changes):
        return rows([cut], cfg=noise(sounds, **changes), **TRAIN)[0]["audio"]

    hertz, density = signal.welch(augmented(noise_prob_low_pass=1) - clean, 16000)
    assert density[hertz > 2500].max() < density[hertz < 800].mean() / 1000
    scale = {"noise_prob_scale_user": 1, "noise_min_snr": 50}
    bounds = "noise_prob_scale_user_min_snr", "noise_prob_scale_user_max_snr"
    assert decibels(clean, augmented(**scale, **dict.fromkeys(bounds, 12))) == pytest.approx(
        12, abs=0.1
    )
    assert np.abs(augmented(**scale, **dict.fromkeys(bounds, -40))).max() == 1


@pytest.mark.parametrize("loudness", [True, False])
@pytest.mark.parametrize("name", ["room", "mic"])
def test_a_response_keeps_timing_and_level(tmp_path, sounds, name, loudness):
    cut = make_cut(tmp_path / "a.wav", speechlike(5))
    cfg = response(sounds, name, **{f"{name}ir_use_loudness_norm": loudness})
    wet, dry = rows([cut], cfg=cfg, **TRAIN)[0]["audio"], cut.load_audio()[0]
    assert lag(wet, dry) <= 32 and decibels(dry, wet - dry) < 15
    level = (lambda x: gated_power(x, 16000)) if loudness else np.var
    assert level(wet) == pytest.approx(level(dry), rel=0.01)


@pytest.mark.parametrize("rate", [16000, 48000])
def test_loudness_of_the_standards_reference_tone(rate):
    tone = np.sin(2 * np.pi * 997 * np.arange(20 * rate) / rate).astype(np.float32)
    with_pause = np.concatenate([tone, tone / 100])
    for audio in tone, with_pause:
        assert 10 * np.log10(gated_power(audio, rate)) - 0.691 == pytest.approx(-3.01, abs=0.1)


def test_loudness_follows_the_standards_filter():
    shelf = [1.53512486, -2.69169619, 1.19839281, 1, -1.69065929, 0.73248077]
    high_pass = [1, -2, 1, 1, -1.99004745, 0.99007225]
    noise = np.random.default_rng(0).normal(0, 0.1, 480_000)
    for band in (50, 150), (300, 900), (3000, 9000):
        audio = signal.sosfilt(signal.butter(4, band, "bandpass", fs=48000, output="sos"), noise)
        wanted = np.mean(signal.sosfilt([shelf, high_pass], audio) ** 2)
        assert gated_power(audio.astype(np.float32), 48000) == pytest.approx(wanted, rel=0.03)


@pytest.mark.parametrize(
    "flags",
    [
        *DEFAULT_SETTINGS.values(),
        ["-ar", 8000, "-ac", "1", "-f", "mulaw"],
        "-c:a aac -ac 2 -b:a 24k",
    ],
)
def test_a_codec_keeps_length_and_timing(tmp_path, flags):
    cut = make_cut(tmp_path / "a.wav", speechlike(2.013))
    cfg = {"use_codec_aug": True, "codec_prob": 1, "codec_settings": {"only": flags}}
    coded, clean = rows([cut], cfg=cfg, **TRAIN)[0]["audio"], cut.load_audio()[0]
    assert len(coded) == len(clean) and lag(coded, clean) <= 32
    assert abs(decibels(coded, clean)) < 3 and decibels(clean, coded - clean) < 60


def test_real_speech_stays_in_place_after_every_codec_and_real_rooms(tmp_path, real_data):
    speech, _ = soundfile.read(real_data / "librispeech" / "237-134500-0003.flac")
    cut = make_cut(tmp_path / "a.wav", np.pad(speech, 32000))
    speech = cut.load_audio()[0]
    for name, flags in DEFAULT_SETTINGS.items():
        cfg = {"use_codec_aug": True, "codec_prob": 1, "codec_settings": {name: flags}}
        assert lag(rows([cut], cfg=cfg, **TRAIN)[0]["audio"], speech) <= 32, name
    for name in "rir_real_8ch.wav", "rir_sim_1ch.wav":
        (tmp_path / name / "rooms").mkdir(parents=True)
        (tmp_path / name / "rooms" / name).symlink_to(real_data / "audio" / name)
        wet = rows([cut], cfg=response(tmp_path / name, "room"), **TRAIN)[0]["audio"]
        # Plain correlation follows the voice's pitch into the echoes; division finds the arrivals.
        arrivals = np.abs(np.fft.irfft(np.fft.rfft(wet) / np.fft.rfft(speech)))
        assert min(arrivals.argmax(), len(arrivals) - arrivals.argmax()) <= 32, name


def test_which_samples_are_augmented(tmp_path, sounds):
    tasks = ["s2s_duplex", "asr", "s2s_duplex_overlap_as_s2s_duplex"]
    cuts = [make_cut(tmp_path / "a.wav", speechlike(1), task=task) for task in tasks]
    cfg = (
        noise(sounds, use_codec_aug=True, codec_prob=1)
        | response(sounds, "room")
        | response(sounds, "mic")
    )

    def changed(**options):
        got = {row["task"]: row["audio"] for row in rows(cuts, **options)}
        return [not np.array_equal(got[task], cuts[0].load_audio()[0]) for task in tasks]

    assert changed(cfg=cfg, **TRAIN) == [True, False, False]
    assert changed(cfg=cfg | {"force_use_noise_augmentation": True}, **TRAIN) == [True] * 3
    assert changed(cfg=cfg) == [False] * 3
    loader = loader_of(cuts[:1] * 60, cfg=noise(sounds, noise_prob=0.5), batch_size=60, **TRAIN)
    list(loader)
    assert 15 < loader.stats.augmented["noise"] < 45


def only_in_workers(step, *arguments):
    assert is_worker_process()
    return step(*arguments)


def test_worker_processes_do_the_work_and_give_the_same(tmp_path, sounds, bpe, monkeypatch):
    turns = [
        ("user", 0, 1, "<|0|> red <|3|> <|5|> left <|9|>"),
        ("agent", 1, 3, "blue " * 20),
        ("user", 4, 1, "green"),
    ]
    audio = np.stack([speechlike(7, 22050, seed) for seed in range(2)], 1)
    cuts = [
        make_cut(tmp_path / name, audio, turns, 22050, system_prompt="up")
        for name in ("a.wav", "b.flac", "c.ogg")
    ]
    cfg = noise(sounds, early_interruption_prob=0.5, timestamp_unit=0.03) | response(sounds, "room")
    options = {"cfg": cfg, "model_cfg": {"predict_user_text": True}, "channel": 1, **TRAIN}
    options |= {"tokenizer": shutil.copy(bpe, tmp_path), "batch_size": 4, "num_workers": 3}
    options["input_roles"] = np.array(["user"])
    threads, processes = (
        loader_of(cuts * 4, worker_type=kind, **options) for kind in ("thread", "process")
    )
    os.remove(options["tokenizer"])
    expected = epoch(threads)
    threads.close()
    steps = (tokenizing, "strip_marks"), (duplex_audio, "read_audio"), (acoustics, "_convolve")
    for module, name in steps:
        monkeypatch.setattr(module, name, partial(only_in_workers, getattr(module, name)))
    assert epoch(processes) == expected
    assert processes.stats.augmented == threads.stats.augmented
    assert 0 < processes.stats.augmented["interruption"] < 12


def test_bad_settings_fail_on_construction(tmp_path, sounds):
    cuts = [make_cut(tmp_path / "a.wav", speechlike(1))]
    (tmp_path / "junk").mkdir()
    (tmp_path / "junk" / "x.wav").write_text("junk")
    codec = {"use_codec_aug": True, "codec_prob": 1}
    for cfg, message in [
        (noise(sounds, noise_aug_path=None), "noise_aug_path"),
        (noise(sounds, noise_aug_path=tmp_path / "gone"), "noise_aug_path"),
        (noise(sounds, noise_aug_path=tmp_path / "junk"), "x.wav"),
        (noise(sounds, noise_prob=2), "noise_prob"),
        (noise(sounds, noise_min_snr=60), "noise_max_snr"),
        (codec | {"codec_settings": {"x": "-c:a nothing"}}, "codec_settings"),
        (codec | {"codec_settings": {"x": "-c:a g722 -af volume=2"}}, "codec_settings"),
    ]:
        with pytest.raises(ValueError, match=message):
            loader_of(cuts, cfg=cfg, **TRAIN)
    with pytest.warns(UserWarning, match="roomir_prob is 0"):
        loader_of(cuts, cfg=response(sounds, "room", roomir_prob=0), **TRAIN)


def stepped(turns, speaker, seconds, rate=16000):
    """Audio that holds, during each turn of a speaker, its first token / 1000."""
    audio = np.zeros(round(seconds * rate), np.float32)
    for who, start, length, text in turns:
        if who == speaker:
            audio[round(start * rate) : round((start + length) * rate)] = (
                int(text.split()[0]) / 1000
            )
    return audio


def spans(channel):
    starts = [frame for frame, token in enumerate(channel) if token == BOS]
    ends = [frame for frame, token in enumerate(channel) if token == EOS] + [len(channel)]
    return [(start, min(end for end in ends if end > start)) for start in starts]


def assert_audio_sits_under_tokens(row):
    expected = np.zeros(len(row["source"]))
    for start, end in spans(row["source"]):
        expected[start:end] = row["source"][start + 1] / 1000
    np.testing.assert_allclose(row["audio"][HOP // 2 :: HOP], expected, atol=1e-3)


def random_turns(rng, count):
    turns, frame = [], int(rng.integers(5))
    for n in range(count):
        frames = int(rng.integers(4, 40))
        words = " ".join(str(50 * (n + 1) + k) for k in range(rng.integers(1, frames)))
        turns.append((("user", "agent")[n % 2], frame * 0.08, frames * 0.08, words))
        frame += frames + int(rng.integers(-1, 6))
    return turns, (frame + 3) * 0.08


def test_an_interruption_damages_no_other_turn(tmp_path):
    rng, cuts, overlap = np.random.default_rng(0), [], 5
    for n in range(60):
        turns, seconds = random_turns(rng, int(rng.integers(2, 8)))
        cuts.append(make_cut(tmp_path / f"{n}.wav", stepped(turns, "user", seconds), turns))
    cfg = {"early_interruption_prob": 1, "early_interruption_overlap_tokens": overlap}
    interrupted = 0
    for before, after in zip(rows(cuts), rows(cuts, cfg=cfg, batch_size=7, **TRAIN), strict=True):
        assert_audio_sits_under_tokens(after)
        shift = len(before["source"]) - len(after["source"])
        assert len(after["target"]) == len(after["source"]) == len(after["audio"]) / HOP
        assert list(placed(after["source"]).values()) == list(placed(before["source"]).values())
        if not shift:
            assert after["target"] == before["target"]
            continue
        interrupted += 1
        old, new = spans(before["target"]), spans(after["target"])
        turn = next(n for n in range(len(old)) if old[n] != new[n])
        end = new[turn][1]
        assert after["source"][end - overlap] == BOS and end < old[turn][1]
        assert after["target"][: end + 1] == [*before["target"][:end], EOS]
        later = {f - shift: t for f, t in placed(before["target"]).items() if f > old[turn][1]}
        assert {f: t for f, t in placed(after["target"]).items() if f > end} == later
    assert 30 < interrupted < 60


def test_role_swap(tmp_path):
    turns, seconds = random_turns(np.random.default_rng(1), 6)
    shifted = [(who, start + 2, length, text) for who, start, length, text in turns]
    target = recording(
        tmp_path / "t.wav", stepped(shifted, "agent", seconds + 2, 24000) + 0.0005, 24000
    )
    cut = make_cut(
        tmp_path / "a.wav", stepped(shifted, "user", seconds + 2), shifted, target_audio=target
    )
    cut = cut.truncate(offset=2, preserve_id=True)
    original, other = rows([cut], aug_by_swap_role=True, **TRAIN)
    assert (original["sample_id"], other["sample_id"]) == ("a", "a_swapped")
    assert_audio_sits_under_tokens(other)
    assert [other["source"][start + 1] for start, _ in spans(other["source"])] == [100, 200]
    assert [other["target"][start + 1] for start, _ in spans(other["target"])] == [150, 250]
    assert len(other["audio"]) == round((turns[4][1] + turns[4][2] - turns[1][1]) * 16000)
    assert not other["audio"][spans(other["source"])[-1][1] * HOP :].any()
    assert len(rows([cut], aug_by_swap_role=True)) == 1
    cut.total_turns = 7
    assert len(rows([cut], aug_by_swap_role=True, **TRAIN)) == 1
    cut.custom = None
    with pytest.raises(DataError, match="cut a.*no target_audio"):
        rows([cut], aug_by_swap_role=True, **TRAIN)

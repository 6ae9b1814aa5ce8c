"""Log-mel features on the host and in the DALI graph, against Transformers and torch."""

import numpy as np
import pytest
import soundfile
import soxr
import torch
from transformers import WhisperFeatureExtractor
from transformers.audio_utils import mel_filter_bank

from dali_pipelines import DataError, LogMel
from tests.support.audio import voice
from tests.support.speech import speech_loader, utterance, utterances

ROUTES = pytest.mark.parametrize("rehearse", [False, True], ids=["host", "graph"])


@pytest.fixture(scope="module")
def rows(tmp_path_factory):
    folder, lengths = tmp_path_factory.mktemp("said"), (16000, 7013, 23999)
    return [utterance(folder / f"{n}.wav", voice(2, 16000, n)[:n]) for n in lengths]


def as_nemo(audio, mels=80, rate=16000):
    """NeMo's recipe, from torch's STFT and Transformers' filters."""
    signal, width, hop = torch.from_numpy(audio).double(), rate // 40, rate // 100
    signal = torch.cat([signal[:1], signal[1:] - 0.97 * signal[:-1]])
    size, window = 512 * rate // 16000, torch.hann_window(width, False, dtype=torch.float64)
    spectrum = torch.stft(
        signal, size, hop, width, window, pad_mode="constant", return_complex=True
    )
    filters = mel_filter_bank(size // 2 + 1, mels, 0, rate / 2, rate, "slaney", "slaney")
    logs = np.log(filters.T @ spectrum.abs().square().numpy()[:, :-1] + 2**-24)
    return (logs - logs.mean(1, keepdims=True)) / (logs.std(1, ddof=1, keepdims=True) + 1e-5)


@ROUTES
@pytest.mark.parametrize("mels", [80, 128])
def test_whispers_are_those_of_its_extractor(rows, rehearse, mels, tmp_path):
    rows = [*rows, utterance(tmp_path / "full.wav", np.tile(voice(2, 16000), 15))]
    extractor = WhisperFeatureExtractor(mels)
    for found in utterances(rows, rehearse, features=LogMel.whisper(mels=mels), batch_size=4):
        wanted = extractor(found["audio"], sampling_rate=16000, return_attention_mask=True)
        np.testing.assert_allclose(found["features"], wanted.input_features[0], atol=1e-3)
        assert found["feature_lens"] == wanted.attention_mask.sum()


@ROUTES
@pytest.mark.parametrize(("mels", "rate"), [(80, 16000), (64, 8000)])
def test_nemos_follow_its_recipe_and_are_padded_with_0(rows, rehearse, mels, rate):
    options = {"features": LogMel.nemo(mels=mels, sample_rate=rate), "sample_rate": rate}
    for found in utterances(rows, rehearse, batch_size=3, **options):
        wanted, length = as_nemo(found["audio"], mels, rate), found["feature_lens"]
        np.testing.assert_allclose(found["features"][:, :length], wanted, atol=2e-3)
        assert not found["features"][:, length:].any()


@ROUTES
def test_on_librispeech(real_data, rehearse):
    paths, extractor = (
        sorted((real_data / "librispeech").glob("*.flac"))[:8],
        WhisperFeatureExtractor(),
    )
    both = (utterances(paths, rehearse, features=f) for f in (LogMel.nemo(), LogMel.whisper()))
    for path, nemo, whisper in zip(paths, *both, strict=True):
        audio = soundfile.read(path, dtype="float32")[0]
        assert np.abs(nemo["features"].numpy() - as_nemo(audio)).mean() < 1e-4
        wanted = extractor(audio, sampling_rate=16000).input_features[0]
        assert np.abs(whisper["features"].numpy() - wanted).mean() < 1e-4


@ROUTES
@pytest.mark.parametrize("features", [LogMel.nemo(), LogMel.whisper(pad_seconds=2), LogMel()])
def test_a_sample_depends_on_neither_padding_nor_neighbours(rows, rehearse, features):
    options = {"features": features, "spec_augment": True, "augment": True}
    alone, together = (utterances(rows, rehearse, batch_size=n, **options) for n in (1, 3))
    for one, other in zip(alone, together, strict=True):
        assert torch.equal(one["features"], other["features"][:, : one["features"].shape[1]])


@pytest.mark.parametrize(
    "features",
    [
        LogMel.nemo(),
        LogMel.whisper(pad_seconds=3),
        LogMel(window_seconds=401 / 16000, high_hz=7600, low_hz=20),
    ],
)
def test_the_graph_agrees_with_the_host_on_silence_telephone_speech_and_a_short_file(
    tmp_path, features
):
    narrow = soxr.resample(soxr.resample(5 * voice(2, 16000), 16000, 8000), 8000, 16000)
    for number, audio in enumerate([np.zeros(9000, "f4"), narrow, voice(2, 16000)[:401]]):
        rows = [utterance(tmp_path / f"{number}.wav", audio)]
        (host,), (graph,) = (utterances(rows, route, features=features) for route in (False, True))
        assert (host["features"] - graph["features"]).abs().mean() < 1e-3  # NaN fails too.


@ROUTES
def test_masks_are_whole_bands_and_frames_drawn_for_each_sample_in_training(rows, rehearse):
    masks = {"freq_masks": 1, "freq_width": 20, "time_masks": 1, "time_width": 0.3}
    options = {"features": LogMel.whisper(pad_seconds=4), "spec_augment": masks, "batch_size": 12}
    plain, *others = utterances(rows[:1] * 12, rehearse, **options)
    assert plain["features"].all() and torch.equal(plain["features"], others[0]["features"])
    drawn = set()
    for found in utterances(rows[:1] * 12, rehearse, train=True, **options):
        is_masked = found["features"] == 0
        bands, frames = is_masked.all(1), is_masked.all(0)
        assert torch.equal(found["features"], plain["features"] * ~(bands[:, None] | frames))
        assert bands.sum() <= 20 and frames.sum() <= 30 and not frames[100:].any()
        drawn.add((int(bands.sum()), int(frames.sum()), int(frames.int().argmax())))
    assert len(drawn) == 12


@pytest.mark.gpu
@pytest.mark.parametrize("features", [LogMel.nemo(), LogMel.whisper(), LogMel()])
def test_the_gpu_agrees_with_the_host(rows, features):
    options = {"features": features, "spec_augment": True, "train": True, "batch_size": 3}
    (ours,), (theirs,) = (speech_loader(rows, device=d, **options) for d in ("cuda", "cpu"))
    assert ours["features"].is_cuda
    assert (ours["features"].cpu() - theirs["features"]).abs().mean() < 1e-4


def test_in_a_tuple_for_collate_fn_and_after_map(rows):
    options = {"features": LogMel.nemo(), "batch_size": 3, "worker_type": "thread"}
    (batch,) = speech_loader(rows, **options)
    ((features, lengths, tokens, _),) = speech_loader(rows, return_dict=False, **options)
    assert torch.equal(features, batch["features"]) and lengths.tolist() == [100, 43, 149]
    assert torch.equal(tokens, batch["tokens"])
    (samples,) = speech_loader(rows, collate_fn=list, **options)
    np.testing.assert_array_equal(samples[1]["features"], features[1, :, :43])
    (halved,) = speech_loader(rows, map=lambda s, _: s | {"audio": s["audio"][::2]}, **options)
    assert halved["feature_lens"].tolist() == [50, 21, 75]


def test_audio_is_never_cut_to_fit(rows):
    short = LogMel.whisper(pad_seconds=1)
    with pytest.raises(ValueError, match=r"23999.wav.*lasts 1.49994 s.*max_duration=1"):
        speech_loader(rows, features=short)
    with pytest.raises(ValueError, match="23999.wav.*max_duration=1"):  # It has no duration.
        utterances([rows[2]["audio_filepath"]], features=short, on_error="skip")
    found = utterances(rows[:1] * 9, features=short, speed=(0.9, 1, 1.1), train=True)
    assert {len(each["audio"]) for each in found} == {16000, 14545}
    with pytest.raises(DataError, match="has 160 samples, but features need 400"):
        utterances([rows[0] | {"duration": 0.01}], features=LogMel.nemo())


@pytest.mark.parametrize(
    "settings",
    [{"mels": 0}, {"fft_size": 256}, {"high_hz": 9000}, {"hop_seconds": 10}, {"normalize": "all"},
     {"normalize": "per_feature", "pad_seconds": 30}],
)  # fmt: skip
def test_settings_are_checked(settings):
    with pytest.raises(ValueError, match=list(settings)[-1]):
        LogMel(**settings)


def test_the_rate_and_the_masks_are_checked(rows):
    with pytest.raises(ValueError, match="sample_rate=8000.*16000"):
        speech_loader(rows, features=LogMel.whisper(), sample_rate=8000)
    for wrong in {"rect_masks": 5}, {"time_width": 1.5}, {"freq_masks": -1}, "yes":
        with pytest.raises(ValueError, match="is not allowed"):
            speech_loader(rows, features=LogMel(), spec_augment=wrong)

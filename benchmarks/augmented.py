"""Whether a loader has augmented its audio as asked.

Two loaders draw differently, so each is compared with the clean files instead of with the other.
"""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from benchmarks import copies, harness
from benchmarks.data import RATE
from benchmarks.harness import Contender

_SNR_DB = 15
_NOISE_ALONE = {"use_room_ir_aug": False, "noise_prob_scale_user": 0, "noise_prob_low_pass": 0}
_NOISE_ALONE |= {"noise_min_snr": _SNR_DB, "noise_max_snr": _SNR_DB}
_TELEPHONE = {"codec_settings": {"telephone": ["-ar", "8000", "-c:a", "pcm_mulaw", "-f", "wav"]}}
_EXCERPT = 8 * RATE


def check(contender: Contender) -> None:
    """On the first batch, with the settings that are timed and with one stage pinned down."""
    cfg = contender.options.get("cfg", {})
    if cfg.get("use_room_ir_aug"):
        rooms = [_read(path) for path in Path(cfg["roomir_aug_path"]).iterdir()]
        for clean, audio in _rows(contender, {}):
            check_room(clean, audio, rooms)
        for clean, audio in _rows(contender, _NOISE_ALONE):
            check_noise(clean, audio)
    if cfg.get("use_codec_aug"):
        for clean, audio in _rows(contender, {}):
            check_codec(clean, audio)
        for clean, audio in _rows(contender, _TELEPHONE):
            check_telephone(clean, audio)


def check_room(clean: np.ndarray, audio: np.ndarray, rooms: list[np.ndarray]) -> None:
    clean, audio = clean[:_EXCERPT], audio[:_EXCERPT]
    size = 2 * _EXCERPT
    spectrum = np.fft.rfft(clean, size)
    wet = (np.fft.irfft(spectrum * np.fft.rfft(room, size))[:_EXCERPT] for room in rooms)
    dry, best = _likeness(clean, audio), max(_likeness(each, audio) for each in wet)
    assert dry < 0.8 < best, f"correlates {dry:.2f} with the speech, and {best:.2f} in any room"


def check_noise(clean: np.ndarray, audio: np.ndarray) -> None:
    """NeMo counts a row's padding as speech, and padding is up to half of a row."""
    found = _decibels(clean, audio - clean)
    assert _SNR_DB - 0.5 < found < _SNR_DB + 3.5, f"has an SNR of {found:.1f} dB, not {_SNR_DB}"


def check_codec(clean: np.ndarray, audio: np.ndarray) -> None:
    """A codec may delay the sound, and at a low rate keeps its loudness but not its waveform."""
    assert _decibels(clean, audio - clean) < 60, "has been through no lossy codec"
    found = _likeness(_loudness(clean), _loudness(audio))
    assert found > 0.9, f"has a loudness that correlates only {found:.2f} with that of the speech"


def check_telephone(clean: np.ndarray, audio: np.ndarray) -> None:
    assert (found := _likeness(clean, audio)) > 0.9, f"correlates only {found:.2f} with the speech"
    high = np.fft.rfftfreq(len(clean), 1 / RATE) > 4400
    found = _decibels(np.fft.rfft(clean)[high], np.fft.rfft(audio)[high])
    assert found > 20, f"is only {found:.0f} dB weaker above the band of an 8 kHz codec"


def _rows(contender: Contender, more: dict) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Each clean file, and its row of the batch."""
    found = harness.outputs(contender.having(cfg=contender.options["cfg"] | more), 1, whole=True)
    rows = found["source_audio 1"].reshape(found["shape of source_audio 1"])
    files = copies.originals("duplex", contender.options["folder"])
    for clean, row in zip(map(_read, files[: len(rows)]), rows, strict=True):
        yield clean, row[: len(clean)]


def _read(path: Path) -> np.ndarray:
    import soundfile

    return soundfile.read(path)[0]


def _decibels(first: np.ndarray, second: np.ndarray) -> float:
    return 20 * np.log10(np.linalg.norm(first) / (np.linalg.norm(second) + 1e-12))


def _likeness(first: np.ndarray, second: np.ndarray) -> float:
    """Their correlation at the best delay."""
    first, second = first - first.mean(), second - second.mean()
    size = 1 << (len(first) + RATE).bit_length()
    products = np.fft.irfft(np.fft.rfft(first, size) * np.fft.rfft(second, size).conj())
    return np.abs(products).max() / (np.linalg.norm(first) * np.linalg.norm(second) + 1e-12)


def _loudness(audio: np.ndarray) -> np.ndarray:
    """Over each 20 ms."""
    sums = np.cumsum(audio.astype(float) ** 2)
    return np.sqrt(sums[320:] - sums[:-320])

"""Log-mel features: their settings, and how the host computes them."""

import math
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, Literal

import numpy as np

from dali_pipelines.engine.signatures import suggests_options
from python_ops import arguments
from python_ops.speech.dataset import Lengths

NEMO_FLOOR, NEMO_LEAST_SPREAD = 2.0**-24, 1e-5
WHISPER_FLOOR, WHISPER_DECADES = 1e-10, 8.0
_MOST_FFT_SIZE = 2**15
_FRAMES_AT_ONCE = 256
"""All at once would take fresh memory, whose page faults cost more than the FFT."""


@suggests_options
@dataclass(frozen=True, kw_only=True)
class LogMel:
    """Settings for `SpeechLoader(features=...)`. `whisper()` and `nemo()` give those models'.

    Frame t is centred on sample `t * hop`. The window is Hann's, and the mel scale Slaney's.

    Args:
        mels: The number of mel bands.
        sample_rate: The loader's, which it must equal.
        window_seconds: The length of a frame's window.
        hop_seconds: The time between two frames.
        fft_size: None is the least power of two that holds the window.
        low_hz: Where the lowest band begins.
        high_hz: Where the highest ends. None is half the sample rate.
        preemphasis: The share of each sample's predecessor that is subtracted from it.
        periodic_window: False gives a symmetric one.
        reflect: Whether the audio is mirrored beyond its ends. Otherwise it is silent there.
        normalize: None gives natural logarithms. "per_feature" then brings each band of a sample
            to mean 0 and deviation 1. "whisper" keeps the top 80 dB, scaled to about -1 to 1.
        pad_seconds: Pad every sample with silence to this length. A longer one is an error.
    """

    mels: int = 80
    sample_rate: int = 16000
    window_seconds: float = 0.025
    hop_seconds: float = 0.01
    fft_size: int | None = None
    low_hz: float = 0.0
    high_hz: float | None = None
    preemphasis: float = 0.0
    periodic_window: bool = True
    reflect: bool = True
    normalize: Literal["per_feature", "whisper"] | None = None
    pad_seconds: float | None = None

    @classmethod
    def whisper(cls, **changes: Any) -> "LogMel":
        """As `WhisperFeatureExtractor`: 3000 frames for every sample. large-v3 has `mels=128`."""
        own: dict[str, Any] = {"fft_size": 400, "normalize": "whisper", "pad_seconds": 30}
        return cls(**own | changes)

    @classmethod
    def nemo(cls, **changes: Any) -> "LogMel":
        """As the preprocessor of NeMo's Conformer and FastConformer recipes, without dither."""
        own: dict[str, Any] = {"preemphasis": 0.97, "periodic_window": False, "reflect": False}
        own["normalize"] = "per_feature"
        return cls(**own | changes)

    def __post_init__(self) -> None:
        keep = partial(object.__setattr__, self)
        keep("sample_rate", rate := arguments.integer("sample_rate", self.sample_rate, 1))
        for name, least in ("window_seconds", 4), ("hop_seconds", 1):
            most = _MOST_FFT_SIZE / rate
            keep(name, arguments.number(name, getattr(self, name), least / rate, most))
        size = 2 ** (self.window - 1).bit_length() if self.fft_size is None else self.fft_size
        keep("fft_size", arguments.integer("fft_size", size, self.window, _MOST_FFT_SIZE))
        keep("mels", arguments.integer("mels", self.mels, 1, size // 2))
        high = rate / 2 if self.high_hz is None else self.high_hz
        keep("high_hz", arguments.number("high_hz", high, 1, rate / 2))
        keep("low_hz", arguments.number("low_hz", self.low_hz, 0, high - 1))
        keep("preemphasis", arguments.number("preemphasis", self.preemphasis, 0, 1))
        for name in "periodic_window", "reflect":
            keep(name, arguments.flag(name, getattr(self, name)))
        if self.normalize is not None:
            arguments.choice("normalize", self.normalize, ("per_feature", "whisper"))
        if self.pad_seconds is not None:
            shortest = 2 * max(self.window_seconds, self.hop_seconds)
            keep("pad_seconds", arguments.number("pad_seconds", self.pad_seconds, shortest, 3600))
            if self.normalize == "per_feature":
                allowed = "None with normalize='per_feature', in which the silence would count"
                arguments.refuse("pad_seconds", self.pad_seconds, allowed)

    @property
    def window(self) -> int:
        """In samples, as are `hop` and `padded`."""
        return round(self.window_seconds * self.sample_rate)

    @property
    def hop(self) -> int:
        return round(self.hop_seconds * self.sample_rate)

    @property
    def padded(self) -> int | None:
        return None if self.pad_seconds is None else round(self.pad_seconds * self.sample_rate)


def lengths_of(settings: LogMel) -> Lengths:
    """A deviation takes two frames."""
    if settings.padded:
        return Lengths(1, settings.padded)
    return Lengths(max(2 * settings.hop, settings.window))


def frame_counts(settings: LogMel, samples: int) -> tuple[int, int]:
    """The frames that hold audio, as NeMo or Whisper's attention mask counts them, and all."""
    if not settings.padded:
        return samples // settings.hop, samples // settings.hop
    total = settings.padded // settings.hop
    return min(total, -(-samples // settings.hop)), total


@cache
def hann(settings: LogMel) -> np.ndarray:
    return np.hanning(settings.window + settings.periodic_window)[: settings.window].astype("f4")


def log_mel(settings: LogMel, audio: np.ndarray, out: np.ndarray) -> None:
    """Fill (mels, frames) with the features of float32 `audio`."""
    import scipy.fft

    window, hop, signal = settings.window, settings.hop, audio
    if settings.preemphasis:
        signal = audio.copy()
        signal[1:] -= np.float32(settings.preemphasis) * audio[:-1]
    if settings.padded:  # Of the frames that lie wholly in the silence, one stands for all.
        signal = np.pad(signal, (0, min(window + hop, settings.padded - len(signal))))
    signal = np.pad(signal, window // 2 + 1, "reflect" if settings.reflect else "constant")[1:]
    frames = np.lib.stride_tricks.sliding_window_view(signal, window)[::hop][: out.shape[1]]
    bands = out[:, : len(frames)]
    for first in range(0, len(frames), _FRAMES_AT_ONCE):
        some = slice(first, first + _FRAMES_AT_ONCE)
        spectrum = scipy.fft.rfft(frames[some] * hann(settings), settings.fft_size)
        bands[:, some] = _filters(settings) @ np.square(np.abs(spectrum)).T
    bands = _scaled(settings, bands)
    out[:, : len(frames)], out[:, len(frames) :] = bands, bands[:, -1:]


def _scaled(settings: LogMel, bands: np.ndarray) -> np.ndarray:
    if settings.normalize == "whisper":
        logs = np.log10(np.maximum(bands, WHISPER_FLOOR))
        return np.maximum(logs, logs.max() - WHISPER_DECADES) / 4 + 1
    if settings.normalize is None:
        return np.log(bands + NEMO_FLOOR)
    # Divided by the floor, silence is exactly 0, and has no rounding errors to scale up.
    logs = np.log(bands / NEMO_FLOOR + 1)
    spread = logs.std(1, ddof=1, keepdims=True)
    return (logs - logs.mean(1, keepdims=True)) / (spread + NEMO_LEAST_SPREAD)


@cache
def _filters(settings: LogMel) -> Any:
    """(mels, bins) triangles of area 1. Sparse, as BLAS would start threads of its own."""
    import scipy.sparse

    assert settings.fft_size and settings.high_hz
    step = math.log(6.4) / 27  # The scale has 15 mels up to 1 kHz, and then 27 to each 6.4 times.
    low, high = (
        hz * 0.015 if hz < 1000 else 15 + math.log(hz / 1000) / step
        for hz in (settings.low_hz, settings.high_hz)
    )
    mels = np.linspace(low, high, settings.mels + 2)
    edges = np.where(mels < 15, mels / 0.015, 1000 * np.exp((mels - 15) * step))
    bins = np.fft.rfftfreq(settings.fft_size, 1 / settings.sample_rate)
    corners = np.lib.stride_tricks.sliding_window_view(edges, 3)
    triangles = [np.interp(bins, hz, [0, 2 / (hz[2] - hz[0]), 0]) for hz in corners]
    return scipy.sparse.csr_array(np.array(triangles, np.float32))

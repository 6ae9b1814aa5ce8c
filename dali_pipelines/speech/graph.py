"""Log-mel features as a step of their batch's graph."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from dali_pipelines.engine.graph_steps import GraphStep, Tensors
from dali_pipelines.engine.lazy_dali import dali, fn
from dali_pipelines.engine.pipeline import Feeds, Inputs, Node
from dali_pipelines.speech import logmel
from dali_pipelines.speech.logmel import LogMel
from dali_pipelines.speech.masks import SpecAugment
from python_ops.samples.sample import Empty, Sample


@dataclass(frozen=True)
class LogMelGraph:
    """Takes unpadded "audio", and if `masked` the factors "bands_kept" and "frames_kept".

    Samples are padded to the batch's length last, so none depends on another.
    """

    settings: LogMel
    masked: bool

    def __call__(self, inputs: Inputs) -> dict[str, Node]:
        settings, signal = self.settings, inputs.device("audio")
        if settings.preemphasis:
            signal = fn.preemphasis_filter(
                signal, preemph_coeff=settings.preemphasis, border="zero"
            )
        if settings.padded:
            signal = fn.pad(signal, axes=[0], shape=[settings.padded])
        power = fn.spectrogram(
            signal,
            nfft=settings.fft_size,
            window_length=settings.window,
            window_step=settings.hop,
            window_fn=logmel.hann(settings).tolist(),
            reflect_padding=settings.reflect,
        )
        bands = fn.mel_filter_bank(
            power,
            nfilter=settings.mels,
            sample_rate=settings.sample_rate,
            freq_low=settings.low_hz,
            freq_high=settings.high_hz,
        )
        # Whisper and NeMo both leave out the frame that is centred on the audio's end.
        features = self._scaled(bands[:, :-1])
        if self.masked:
            features = features * inputs.device("bands_kept") * inputs.device("frames_kept")
        return {"features": fn.pad(features, axes=[1])}

    def _scaled(self, bands: Node) -> Node:
        if self.settings.normalize == "whisper":
            logs = dali.math.log10(dali.math.max(bands, logmel.WHISPER_FLOOR))
            return dali.math.max(logs, fn.reductions.max(logs) - logmel.WHISPER_DECADES) / 4 + 1
        if self.settings.normalize is None:
            return dali.math.log(bands + logmel.NEMO_FLOOR)
        logs = dali.math.log(bands / logmel.NEMO_FLOOR + 1)
        mean = fn.reductions.mean(logs, axes=[1], keep_dims=True)
        spread = fn.reductions.std_dev(logs, mean, axes=[1], keep_dims=True, ddof=1)
        return (logs - mean) / (spread + logmel.NEMO_LEAST_SPREAD)


class LogMelStep(GraphStep):
    tolerance = 0.05
    """In float32, two FFTs differ by up to a hundredth in a band that is 100 dB under the rest."""

    def __init__(
        self, settings: LogMel, masks: SpecAugment | None, samples: Sequence[Sample]
    ) -> None:
        self._settings, self.size = settings, len(samples)
        self._audio = [sample.fields["audio"] for sample in samples]
        self.graph: LogMelGraph = LogMelGraph(settings, masks is not None)
        counts = [logmel.frame_counts(settings, len(audio)) for audio in self._audio]
        self.lengths, self._frames = zip(*counts, strict=True)
        """The frames of each sample that hold audio."""
        self._masks = [
            masks.draw(sample.draw.rng, settings.mels, *count)
            for sample, count in zip(samples, counts, strict=True)
            if masks
        ]

    def feeds(self) -> Feeds:
        feeds: dict[str, Any] = {"audio": list(map(np.ascontiguousarray, self._audio))}
        if self._masks:
            feeds["bands_kept"], feeds["frames_kept"] = map(list, zip(*self._masks, strict=True))
        return feeds

    def on_cpu(self, empty: Empty) -> Tensors:
        batch = empty((self.size, self._settings.mels, max(self._frames)), np.float32)
        for number, (row, frames) in enumerate(zip(batch, self._frames, strict=True)):
            logmel.log_mel(self._settings, self._audio[number], features := row[:, :frames])
            for kept in self._masks[number] if self._masks else ():
                features *= kept
            row[:, frames:] = 0
        return {"features": torch.from_numpy(batch)}

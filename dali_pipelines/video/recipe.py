"""From video samples to a batch, by whichever decoder each was given."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch

from dali_pipelines.engine.recipe import Recipe, Restage, Turn
from dali_pipelines.engine.runtime import Runtime
from dali_pipelines.engine.stats import Stats
from dali_pipelines.video.graphs import DecoderGraph, FramesGraph
from dali_pipelines.video.intake import Intake
from dali_pipelines.video.routing import TOLERANCE
from dali_pipelines.video.sample import Sample, check_one_size, treatment_feeds
from python_ops.errors import BadData, DataError, blame
from python_ops.plan.steps import Draw
from python_ops.storage import decoded
from python_ops.video.decode import Crop, copy_into, decode_into


@dataclass
class VideoStats(Stats):
    decoded_by: Counter[str] = field(default_factory=Counter)
    """Samples by decoder: "dali_reader", "dali_decoder", "pyav", or "cache"."""
    fallback_reasons: Counter[str] = field(default_factory=Counter)
    """Why samples went through PyAV when a DALI decoder was asked for."""
    unknown_characters: int = 0


@dataclass
class Stage:
    samples: list[Sample]
    slots: list[np.ndarray | None]
    """Where each sample's (T, H, W, C) frames go; None where DALI will decode them."""
    batch: np.ndarray | None = None
    """On the CPU's shortcut, the finished video that the slots are views of."""


class VideoRecipe(Recipe[Sample, Stage]):
    stats_type = VideoStats

    def __init__(self, intake: Intake, filters: dict[str, Any], sample_ids: bool) -> None:
        self.catalog, self.filters, self.intake = intake.catalog, filters, intake
        self._treatment, self._router, self._sample_ids = (
            intake.treatment,
            intake.router,
            sample_ids,
        )

    def read(self, draw: Draw, turn: Turn, runtime: Runtime) -> Sample:
        return self.intake.read(draw, turn, runtime)

    def stage(self, samples: list[Sample], runtime: Runtime) -> Stage:
        check_one_size(samples)
        treatment, window = self._treatment, samples[0].window
        channels = 1 if treatment.gray else 3
        needs_graph = treatment.resize or treatment.time_masks or treatment.space_masks
        if runtime.as_on_gpu or needs_graph or any(s.decoder != "pyav" for s in samples):
            return Stage(samples, [self._slot(sample, channels, runtime) for sample in samples])
        # DALI would only copy these frames, so the workers write the batch itself.
        volume = (max(sample.frames for sample in samples), window.height, window.width)
        if treatment.channels_first:
            batch = runtime.empty((len(samples), channels, *volume), treatment.dtype)
            return Stage(samples, list(np.moveaxis(batch, 1, -1)), batch)
        batch = runtime.empty((len(samples), *volume, channels), treatment.dtype)
        return Stage(samples, list(batch), batch)

    def _slot(self, sample: Sample, channels: int, runtime: Runtime) -> np.ndarray | None:
        if sample.decoder != "pyav" and not sample.cached:
            return None
        window, depth = self._host_window(sample), channels if sample.decoder == "pyav" else 3
        return runtime.empty((sample.frames, window.height, window.width, depth), np.uint8)

    def _host_window(self, sample: Sample) -> Crop:
        graph_crops = self._treatment.resize or sample.decoder != "pyav"
        return Crop(0, 0, *sample.size) if graph_crops else sample.window

    def fill(self, stage: Stage, index: int, runtime: Runtime) -> None:
        sample, out = stage.samples[index], stage.slots[index]
        if out is None:
            return
        window = self._host_window(sample)
        normalization = None if stage.batch is None else self._treatment.normalization
        cache = self.intake.storage.cache
        if sample.cached and (found := decoded.load(cache, sample.cache_key)):
            copy_into(found[0], window, normalization, out)
            return
        with blame(sample.entry.video.path, sample.entry.location):
            if sample.clip is None:  # It left the reader's route, or was evicted a moment ago.
                planned = sample.frames, sample.size
                self.intake.demux(sample, runtime)
                if (sample.frames, sample.size) != planned:
                    raise BadData("changed while it was being loaded")
            if sample.cache_key is None or sample.cached or cache.full:
                runtime.call(decode_into, sample.clip, window, normalization, out)
                return
            whole = runtime.empty((sample.frames, *sample.size, out.shape[-1]), np.uint8)
            runtime.call(decode_into, sample.clip, Crop(0, 0, *sample.size), None, whole)
        self.intake.keep(sample, whole)
        copy_into(whole, window, normalization, out)

    def finish(self, stage: Stage, stats: VideoStats, runtime: Runtime) -> tuple[torch.Tensor, ...]:
        samples = stage.samples
        video = self._video(stage, runtime)
        counts = {
            "frames": np.array([sample.frames for sample in samples], np.int64),
            "token_lens": np.array([len(sample.tokens) for sample in samples], np.int64),
        }
        if self._sample_ids:
            counts["ids"] = np.array([sample.draw.row for sample in samples], np.int32)
        tokens = [np.array(sample.tokens, np.int64) for sample in samples]
        carried = runtime.carry(counts, {"tokens": (tokens, self.intake.text.pad)})
        stats.count_padding([sample.frames for sample in samples])
        stats.decoded_by.update("cache" if s.cached else s.decoder for s in samples)
        stats.fallback_reasons.update(filter(None, (s.fallback_reason for s in samples)))
        stats.unknown_characters = sum(sample.unknown_characters for sample in samples)
        names = ["frames", "tokens", "token_lens"] + ["ids"] * self._sample_ids
        return video, *(carried[name] for name in names)

    def stop(self) -> None:
        self.intake.stop()

    def _video(self, stage: Stage, runtime: Runtime) -> torch.Tensor:
        if stage.batch is not None:
            return torch.from_numpy(stage.batch)
        routes = defaultdict(list)
        for index, sample in enumerate(stage.samples):
            codec = sample.clip.picture.codec if sample.clip and sample.fragment else None
            routes[sample.decoder, sample.cached, codec].append(index)
        parts = []
        for (decoder, cached, codec), indices in routes.items():
            samples, slots = [stage.samples[i] for i in indices], [stage.slots[i] for i in indices]
            if decoder == "pyav" or cached:
                treatment = self._treatment.after_pyav() if decoder == "pyav" else self._treatment
                feeds: Any = {"frames": slots, **treatment_feeds(treatment, samples)}
                parts.append(runtime.run(FramesGraph(treatment), feeds)["video"])
            else:
                parts.append(self._through_dali(samples, codec, runtime))
        return parts[0] if len(parts) == 1 else self._joined(parts, list(routes.values()))

    def _joined(self, parts: list[torch.Tensor], places: list[list[int]]) -> torch.Tensor:
        time = 2 if self._treatment.channels_first else 1
        shape = list(parts[0].shape)
        shape[0], shape[time] = sum(map(len, places)), max(part.shape[time] for part in parts)
        video = parts[0].new_zeros(shape)
        for part, indices in zip(parts, places, strict=True):
            video.narrow(time, 0, part.shape[time])[indices] = part
        return video

    def _through_dali(
        self, samples: list[Sample], codec: str | None, runtime: Runtime
    ) -> torch.Tensor:
        """Or, where DALI cannot be trusted with these samples, have them restaged for PyAV."""
        decoder, router = samples[0].decoder, self._router
        reason = router.abandoned
        try:
            if reason is None:
                video = self._decode(samples, codec, runtime)
                if decoder in router.unproven:
                    self._compare(video, samples, runtime)
                if (reason := router.abandoned) is None:
                    return video
        except DataError:
            reason = "in a batch with a damaged clip"
        except RuntimeError as error:
            reason = f"{decoder} failed"
            if decoder == "dali_reader" and router.asked == decoder:
                files = ", ".join(dict.fromkeys(sample.entry.video.path for sample in samples))
                raise RuntimeError(f"DALI's video reader failed on {files}: {error}") from error
            if decoder in router.unproven or decoder == "dali_reader":
                router.abandon(reason, " ".join(str(error).split())[-400:])
        for sample in samples:
            sample.fall_back(reason)
        raise Restage

    def _decode(self, samples: list[Sample], codec: str | None, runtime: Runtime) -> torch.Tensor:
        if samples[0].reader_chunk and self.intake.reader:
            return self.intake.reader.read(samples)
        fragments = [sample.fragment for sample in samples if sample.fragment]
        keep = samples[0].cache_key is not None and not self.intake.storage.cache.full
        outputs = runtime.run(
            DecoderGraph(self._treatment, codec, keep),
            {
                "fragment": [np.frombuffer(fragment.data, np.uint8) for fragment in fragments],
                "start_frame": np.array([f.start_frame for f in fragments], np.int32),
                "end_frame": np.array([f.end_frame for f in fragments], np.int32),
                **treatment_feeds(self._treatment, samples),
            },
        )
        if outputs["shape"].tolist() != [[sample.frames, *sample.size, 3] for sample in samples]:
            raise RuntimeError(f"it gave frames of shapes {outputs['shape'].tolist()}")
        if keep and "dali_decoder" not in self._router.unproven:
            for sample, frames in zip(samples, outputs["untreated"].cpu().numpy(), strict=True):
                self.intake.keep(sample, frames[: sample.frames])
        return outputs["video"]

    def _compare(self, video: torch.Tensor, samples: list[Sample], runtime: Runtime) -> None:
        twins = [replace(sample) for sample in samples]
        for twin in twins:
            twin.fall_back("")
        stage = self.stage(twins, runtime)
        for index in range(len(twins)):
            self.fill(stage, index, runtime)
        reference, normalization = self._video(stage, runtime), self._treatment.normalization
        worst = 0.0
        for ours, theirs in zip(video, reference, strict=True):
            difference = (ours.float() - theirs.float()).abs()
            if self._treatment.channels_first:
                difference = difference.movedim(0, -1)
            if normalization:
                difference *= difference.new_tensor(normalization.std) * 255
            worst = max(worst, float(difference.flatten(1).mean(1).max()))
        decoder = samples[0].decoder
        self._router.unproven.discard(decoder)
        if worst > TOLERANCE:
            detail = f"by {worst:.1f} of 255 in a frame, where {TOLERANCE:g} is allowed"
            self._router.abandon(f"{decoder} differs from PyAV", detail)

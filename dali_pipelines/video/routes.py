"""Decoding a batch's encoded samples with DALI, and giving way to PyAV where that goes wrong."""

from collections import Counter
from functools import partial

import numpy as np
import torch

from dali_pipelines.engine.cuda import release_pool
from dali_pipelines.engine.job import Job
from dali_pipelines.video.comparison import compare
from dali_pipelines.video.decoder import Decoder
from dali_pipelines.video.output import DaliFailure, Output
from dali_pipelines.video.reader import Reader
from python_ops.errors import DataError, redact, summary
from python_ops.samples.sample import Sample
from python_ops.video.clip import UNTAGGED
from python_ops.video.dataset import VideoDataset
from python_ops.video.route import Route
from python_ops.video.selection import probed

FAILED, DIFFERS = "dali_decoder failed", "DALI's frames differ from PyAV's"
_MOST_COMPARED = 4  # clips of one kind, while none of them has any motion


class DaliRoutes:
    """For one run of a loader, and one thread."""

    def __init__(
        self, dataset: VideoDataset, route: Route, device: torch.device, batch_size: int
    ) -> None:
        self._dataset, self._route, self._device = dataset, route, device
        self._decoder = Decoder(dataset.transform, device, route.budget, route.engines)
        self._reader: Reader | None = None
        if route.decoder == "dali_reader":
            self._reader = Reader(dataset.transform, device, batch_size, route.engines)
        self._compared: Counter[tuple] = Counter()
        """By codec, size and colour matrix."""
        self._has_failed = False
        self.abandoned: str | None = None
        """Why everything now goes through PyAV."""

    def decode(self, job: Job) -> torch.Tensor | None:
        """(B, T, H, W, C) uint8 for the job's `encoded` samples. Or None, and PyAV has decoded
        those in their place."""
        reason = self.abandoned
        if not reason:
            output = self._attempt(job)
            reason = output if isinstance(output, str) else self._check(job, output.frames)
            if isinstance(output, Output) and not reason:
                output.offer_to_cache()
                return output.frames
        if self.abandoned or reason == FAILED:  # The GPU may be full.
            self._decoder.close()
            if self._reader:
                self._reader.forget()
            release_pool(self._device)
        job.reload(encoded(job.samples), lambda _: Route("pyav", reason=reason))
        return None

    def close(self) -> None:
        self._decoder.close()
        if self._reader:
            self._reader.close()

    def _attempt(self, job: Job) -> Output | str:
        """The frames, or why there are none."""
        samples = encoded(job.samples)
        try:
            if self._reader and not self._reader.has_listed(job):
                return "a substitute, which the reader's list lacks"
            output = Output(samples, self._dataset, self._device)
            if self._reader:
                self._reader.decode(job, output)
            else:
                self._decoder.decode(samples, output)
            return output
        except (DaliFailure, RuntimeError, MemoryError) as error:
            if self._reader:
                self._reader.forget()
                files = ", ".join({job.collator.origin(s.draw.row)[0]: None for s in samples})
                text = f"DALI's video reader failed on {files}: {error}"
                raise RuntimeError(redact(text)) from error
            self._note_failure(job, error)
            return FAILED

    def _note_failure(self, job: Job, error: Exception) -> None:
        if self._route.decoder == "auto" and not self._compared:  # It may never work here.
            self.abandoned = FAILED
        if not self._has_failed:
            what = "all later batches" if self.abandoned else "any other that it fails on"
            job.pool.warn(
                f"{FAILED}, so PyAV decodes this batch and {what}, which is slower; "
                f"stats.fallback_reasons counts their clips. DALI says: {_gist(error)}",
                UserWarning,
            )
        self._has_failed = True

    def _check(self, job: Job, frames: torch.Tensor) -> str | None:
        """Compare the first clip of each kind with PyAV's. Returns why the frames will not do."""
        for sample, clip in zip(encoded(job.samples), frames, strict=True):
            video = sample.notes
            kind = video.codec, video.size, video.matrix
            if self._compared[kind] >= _MOST_COMPARED:
                continue
            twins = [job.load([sample.draw], partial(_probe, shift))[0] for shift in (0, -1, 1)]
            references = [np.array(t.fields["video"]) for t in twins if isinstance(t, Sample)]
            if len(references) < len(twins):
                return "in a batch with a damaged clip"
            right, before, after = references
            # The GPU's reader gives YCbCr, which needs no correcting.
            matrix = UNTAGGED if self._reader and self._route.gpu else video.matrix
            verdict = compare(
                clip[probed(video.frames)].cpu().numpy(), right, before, after, matrix
            )
            if verdict.fault:
                self.abandoned = DIFFERS
                where = DataError(*job.collator.origin(sample.draw.row), verdict.fault)
                text = f"{DIFFERS} for {where}. PyAV decodes from now on, which is slower"
                job.pool.warn(text, UserWarning)
                return DIFFERS
            self._compared[kind] += _MOST_COMPARED if verdict.saw_motion else 1
        return None


def encoded(samples: list[Sample]) -> list[Sample]:
    return [sample for sample in samples if not sample.notes.has_pixels]


def _probe(shift: int, _: object) -> Route:
    return Route("pyav", probe=shift)


def _gist(error: Exception) -> str:
    """DALI begins with the lines of our own code that defined the operator."""
    return summary(error).rpartition("encountered:")[2].strip()[:600]

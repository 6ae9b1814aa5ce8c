"""Decoding a batch's encoded samples with DALI, and giving way to PyAV where that goes wrong."""

from collections import Counter
from functools import partial

import torch

from dali_pipelines.engine.cuda import release_pool, retried_if_full
from dali_pipelines.engine.fallback import cause_of
from dali_pipelines.engine.job import Job
from dali_pipelines.video.nvdec.comparison import compare
from dali_pipelines.video.nvdec.decoder import Decoder
from dali_pipelines.video.nvdec.output import Output
from dali_pipelines.video.nvdec.readers import Readers
from python_ops.errors import DataError
from python_ops.media.video.clip import UNTAGGED
from python_ops.media.video.selection import probed
from python_ops.samples.sample import Sample
from python_ops.video.dataset import VideoDataset
from python_ops.video.decoders.route import Route

DECODER_FAILED, READER_FAILED = "dali_decoder failed", "dali_reader failed"
DIFFERS = "DALI's frames differ from PyAV's"
_MOST_COMPARED = 4  # clips of one kind, while none of them has any motion
_MOST_FAILURES = 3  # in a row


class DaliRoutes:
    """For one run of a loader, and one thread."""

    def __init__(self, dataset: VideoDataset, route: Route, device: torch.device) -> None:
        self._dataset, self._device = dataset, device
        self._dali: Decoder | Readers
        if route.decoder == "dali_decoder":
            self._dali, self._failed = Decoder(dataset.transform, device, route), DECODER_FAILED
        else:
            self._dali, self._failed = Readers(dataset.transform, device, route), READER_FAILED
        self._gives_ycbcr = route.gpu and isinstance(self._dali, Readers)
        self._compared: Counter[tuple] = Counter()
        """By codec, size and colour matrix."""
        self._failures, self._has_warned = 0, False
        self.abandoned: str | None = None
        """Why everything now goes through PyAV."""

    def decode(self, job: Job) -> torch.Tensor | None:
        """(B, T, H, W, C) uint8 for the job's `encoded` samples. Or None, and PyAV has decoded
        those in their place."""
        reason = self.abandoned
        if not reason:
            try:
                output = retried_if_full(partial(self._attempt, job), self._device)
            except Exception as error:
                reason = self._note_failure(job, error)
            else:
                self._failures = 0
                if not (reason := self._check(job, output.frames)):
                    output.offer_to_cache()
                    return output.frames
            self.close()
            release_pool(self._device)
        job.reload(encoded(job.samples), lambda _: Route("pyav", reason=reason))
        return None

    def close(self) -> None:
        self._dali.close()

    def _attempt(self, job: Job) -> Output:
        samples = encoded(job.samples)
        try:
            output = Output(samples, self._dataset, self._device)
            self._dali.decode(job, samples, output)
            return output
        except BaseException:
            self.close()  # A pipeline that has raised is dead.
            raise

    def _note_failure(self, job: Job, error: Exception) -> str:
        self._failures += 1
        is_lost = isinstance(self._dali, Readers) and self._dali.has_lost_one
        if is_lost or self._failures >= _MOST_FAILURES:
            self.abandoned = self._failed
        if not self._has_warned:
            self._has_warned = True
            files = {job.collator.origin(s.draw.row)[0]: None for s in encoded(job.samples)}
            others = "all later ones" if self.abandoned else "any other that it fails on"
            cause = (
                f"{self._failed}: {cause_of(error)}. PyAV decodes this batch and {others}, which "
                "is slower; stats.fallback_reasons counts their clips"
            )
            job.collator.failures.append(str(DataError(", ".join(list(files)[:4]), "", cause)))
        return self._failed

    def _check(self, job: Job, frames: torch.Tensor) -> str | None:
        """Compare the first batch of each kind with PyAV's. Returns why the frames will not do."""
        pairs = zip(encoded(job.samples), frames, strict=True)
        new = [pair for pair in pairs if self._compared[_kind_of(pair[0])] < _MOST_COMPARED]
        draws = [sample.draw for sample, _ in new]
        probes = [job.load(draws, partial(_probe, shift)) for shift in (0, -1, 1)]
        for (sample, clip), *twins in zip(new, *probes, strict=True):
            video = sample.notes
            references = [twin.fields["video"] for twin in twins if isinstance(twin, Sample)]
            if len(references) < len(twins):
                return "in a batch with a damaged clip"
            right, before, after = references
            matrix = UNTAGGED if self._gives_ycbcr else video.matrix  # which needs no correcting
            verdict = compare(
                clip[probed(video.frames)].cpu().numpy(), right, before, after, matrix
            )
            if verdict.fault:
                self.abandoned = DIFFERS
                where = DataError(*job.collator.origin(sample.draw.row), verdict.fault)
                text = f"{DIFFERS} for {where}. PyAV decodes from now on, which is slower"
                job.collator.failures.append(text)
                return DIFFERS
            self._compared[_kind_of(sample)] += _MOST_COMPARED if verdict.saw_motion else 1
        return None


def encoded(samples: list[Sample]) -> list[Sample]:
    return [sample for sample in samples if not sample.notes.has_pixels]


def _kind_of(sample: Sample) -> tuple:
    return sample.notes.codec, sample.notes.size, sample.notes.matrix


def _probe(shift: int, _: object) -> Route:
    return Route("pyav", probe=shift)

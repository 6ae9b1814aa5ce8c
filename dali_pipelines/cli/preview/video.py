"""The video loader's samples for `preview`: each at its own size, and with its sound."""

from collections.abc import Iterator
from typing import Any

import msgspec
import numpy as np

from dali_pipelines.cli.preview.cards import SECONDS_PLAYED, Piece, video_card
from dali_pipelines.engine.base import BaseLoader
from dali_pipelines.engine.job import Job
from dali_pipelines.engine.kind import Kind, Target
from dali_pipelines.video.sound import sound_of
from python_ops.errors import DataError, redact
from python_ops.plan.steps import Draw
from python_ops.video.catalog import Entry
from python_ops.video.dataset import VideoDataset
from python_ops.video.decoders.route import Video

_RATE = 16000


class _OneByOne(Kind):
    """Gives a list with a batch for each sample, so that their sizes need not agree."""

    def __init__(self, kind: Kind) -> None:
        super().__init__(kind.dataset, kind.filters, kind.padded)
        self.name, self.stats_type, self.in_order = kind.name, kind.stats_type, True
        self._kind = kind

    def prepare(self, target: Target, draw: Draw) -> Any:
        return self._kind.prepare(target, draw)

    def batch(self, job: Job) -> list[tuple[Draw, Video, dict[str, Any]]]:
        samples, kept, batches = job.samples, [], []
        for sample in samples:
            job.samples = [sample]
            if batch := self._kind.batch(job):  # It may load the sample anew, or find it bad.
                batches.append((sample.draw, job.samples[0].notes, batch))
                kept += job.samples
        job.samples = kept
        return batches

    def close(self) -> None:
        self._kind.close()


class VideoPreview:
    def __init__(self, loader: BaseLoader, piece: Piece, silent: bool) -> None:
        """Changes what `loader` yields to what `cards` takes. Unless `silent`, sound is also played
        where the loader was not asked for it."""
        loader._kind = _OneByOne(loader._kind)
        rows = loader._kind.dataset
        assert isinstance(rows, VideoDataset)
        self._rows = rows
        self._sound = rows.sound or (
            None if silent else sound_of(True, _RATE, None, True, loader._options, rows.storage)
        )
        labels = getattr(rows.text.encoder, "labels", None)
        self._piece = (lambda n: labels[n] if 0 <= n < len(labels) else str(n)) if labels else piece

    def cards(self, batches: list[tuple[Draw, Video, dict[str, Any]]]) -> Iterator[str]:
        rows = self._rows
        for draw, video, batch in batches:
            part, index = rows.catalog.locate(draw.row)
            entry = part.entry(index)
            sample = {key: value[0] for key, value in batch.items()}
            sound = sample["audio"].numpy() if rows.sound else self._listen(entry, video, draw)
            yield video_card(
                redact(entry.row.video_filepath),
                sample,
                video,
                rows,
                (sound, self._sound.rate if self._sound else _RATE),
                self._piece,
            )

    def _listen(self, entry: Entry, video: Video, draw: Draw) -> np.ndarray | str | None:
        """The sound; or what is wrong with it, which is no fault of a sample that needs none."""
        if self._sound is None:
            return None
        # A little more than is played, so that the card can tell that it was cut.
        span = msgspec.structs.replace(video.span, seconds=min(video.seconds, SECONDS_PLAYED + 1))
        try:
            return self._sound.load(entry, span, draw.rng, np.empty)[0]
        except DataError as error:
            return None if error.cause.startswith("has no audio track") else str(error)

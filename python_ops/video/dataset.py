"""A video row as a sample: its frames and its tokens."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from python_ops.errors import DataError, Mismatch, blame
from python_ops.plan.catalog import Catalog
from python_ops.plan.steps import Draw
from python_ops.samples.sample import Array, Dataset, Empty, Sample, pick_fields
from python_ops.storage.files import Storage
from python_ops.video.augment import frames_kept, pixels_kept
from python_ops.video.catalog import VideoPart
from python_ops.video.decoders import Decoding, ReaderRefusal, Route, Video
from python_ops.video.sound import Sound
from python_ops.video.timing import Segment
from python_ops.video.transcripts import TranscriptEncoder
from python_ops.video.transform import FrameTransform

FIELDS = ("video", "tokens", "sample_id", "text")


@dataclass(eq=False)
class VideoDataset(Dataset):
    catalog: Catalog[VideoPart]
    storage: Storage
    text: TranscriptEncoder
    sound: Sound | None
    transform: FrameTransform
    fields: Sequence[str]
    train: bool
    include_end: bool
    cache_decoded: bool
    max_bytes: int
    takes_fields: bool
    """Whether batches are dicts, which have room for the user's fields."""

    arrays: ClassVar = {"video": Array("uint8", 4), "tokens": Array("int64", 1)}
    reserved = (*FIELDS, "video_lens", "token_lens")

    def origin(self, row: int) -> tuple[str, str]:
        part, index = self.catalog.locate(row)
        try:
            entry = part.entry(index)
        except DataError as error:
            return error.path, error.location
        return entry.video.path, entry.location

    def load(self, draw: Draw, given: Route | None, empty: Empty) -> Sample:
        start, sample = time.perf_counter(), Sample(draw, {})
        part, index = self.catalog.locate(draw.row)
        entry = part.entry(index)

        def demuxed() -> None:
            sample.seconds["read"] = time.perf_counter() - start

        decoding = Decoding(
            self.storage,
            self.transform,
            self.max_bytes,
            entry.video,
            Segment(entry.row.offset or 0.0, entry.row.duration, self.include_end),
            given or Route(),
            draw.rng if self.train else None,
            empty,
            self.thorough,
            demuxed,
        )
        with blame(entry.video.path, entry.location):
            added = pick_fields(self.fields, part.fields(index)) if self.fields else {}
            said = entry.transcript(self.storage)
            tokens, unknown = self.text.encode(entry.row, said)
            try:
                pixels, video = decoding.run(self.cache_decoded)
            except ReaderRefusal as why:
                raise reader_refusal(entry.video.path, entry.location, str(why)) from None
        sample.fields = {
            "video": pixels,
            **({} if tokens is None else {"tokens": np.array(tokens, np.int64)}),
            "sample_id": draw.row,
            "text": said if isinstance(said, str) else " ".join(span.text for span in said),
            **added,
        }
        augmented: list[str] = []
        if self.sound and video.span:
            sample.fields["audio"], augmented = self.sound.load(entry, video.span, draw.rng, empty)
        sample.notes, sample.counts = (
            video,
            {
                "decoded_by": ["cache" if video.cached else video.decoder],
                "fallback_reasons": [video.fallback_reason] if video.fallback_reason else [],
                "unknown_characters": unknown,
                "augmented": augmented,
            },
        )
        return sample

    def complete(self, sample: Sample) -> None:
        if not self.takes_fields and (added := sample.fields.keys() - FIELDS):
            raise ValueError(f"map added {sorted(added)}, which needs return_dict=True")
        video: Video = sample.notes
        height, width = video.crop.height, video.crop.width
        if video.decoder == "pyav":  # `map` may have changed its shape.
            pixels: Any = sample.fields["video"]
            video.frames, height, width, channels = pixels.shape
            if channels != self.transform.channels or not pixels.size:
                wanted = f"at least one frame of {self.transform.channels} channels"
                raise ValueError(f"map must return 'video' with {wanted}, but gave {pixels.shape}")
        if self.transform.time_masks:
            video.masks["frames_kept"] = frames_kept(video.frames, video.seconds, sample.draw.rng)
        if self.transform.space_masks:
            video.masks["pixels_kept"] = pixels_kept(height, width, sample.draw.rng)


def reader_refusal(path: str, location: str, obstacle: str) -> Mismatch:
    cause = f"decoder='dali_reader' cannot take it ({obstacle}): use decoder='dali_decoder'"
    return Mismatch(path, location, cause)

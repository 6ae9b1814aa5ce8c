"""A video row as a sample: its frames and its tokens."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, get_args

import numpy as np

from python_ops.errors import DataError, Misfit, Mismatch, blame
from python_ops.media.video.timing import Segment
from python_ops.plan.catalog import Catalog
from python_ops.plan.steps import Draw
from python_ops.samples.sample import Array, Dataset, Empty, Sample, pick_fields
from python_ops.samples.values import checked_array
from python_ops.storage.files import Storage
from python_ops.video.augment import frames_kept, pixels_kept
from python_ops.video.catalog import Entry, VideoRows
from python_ops.video.decoders import frame_cache
from python_ops.video.decoders.decoding import load_video, plan_video
from python_ops.video.decoders.protocol import Refusal, Request
from python_ops.video.decoders.route import DecoderName, Route, Video
from python_ops.video.reads import VideoReads
from python_ops.video.sampling import Sampling
from python_ops.video.transcripts import TranscriptEncoder
from python_ops.video.transform import FrameTransform

if TYPE_CHECKING:  # A worker imports the audio libraries only if it needs them.
    from python_ops.video.sound import Sound

FIELDS = ("video", "tokens", "sample_id", "text")
_TOKENS = Array("int64", 1)


@dataclass(eq=False)
class VideoDataset(Dataset):
    catalog: Catalog[VideoRows]
    storage: Storage
    text: TranscriptEncoder
    sound: "Sound | None"
    transform: FrameTransform
    sampling: Sampling | None
    fields: Sequence[str]
    train: bool
    include_end: bool
    cache_decoded: bool
    max_bytes: int
    takes_fields: bool
    """Whether batches are dicts, which have room for the user's fields."""

    def __post_init__(self) -> None:
        # Where text stays text, `map` may make the tokens.
        arrays = {"video": Array("uint8", 4)} | ({} if self.text.raw else {"tokens": _TOKENS})
        arrays |= {"audio": Array("float32", 1)} if self.sound else {}
        self.arrays = arrays
        self.reserved = [*arrays, "sample_id", "text", "video_lens", "token_lens"]
        self.reserved += ["audio_lens"] if self.sound else []

    def origin(self, row: int) -> tuple[str, str]:
        part, index = self.catalog.locate(row)
        try:
            entry = part.entry(index)
        except DataError as error:
            return error.path, error.location
        return entry.video.path, entry.location

    def reads(self) -> VideoReads:
        window = self.sampling.window if self.sampling else None
        is_cached = self._is_cached if self.cache_decoded else None
        return VideoReads(self.storage, self.catalog, window, self.sound is not None, is_cached)

    def load(self, draw: Draw, given: Route | None, empty: Empty) -> Sample:
        start, sample = time.perf_counter(), Sample(draw, {})
        part, index = self.catalog.locate(draw.row)
        entry = part.entry(index)

        def on_read() -> None:
            sample.seconds["read"] = time.perf_counter() - start

        request = self._request(entry, draw, given or Route(), empty)
        if request.route.plan_only:
            return Sample(draw, {}, part="plan", notes=plan_video(request))
        with blame(entry.video.path, entry.location):
            added = pick_fields(self.fields, part.fields(index)) if self.fields else {}
            said = entry.transcript(self.storage)
            try:
                tokens, unknown = self.text.encode(entry.row, said)
                pixels, video = load_video(request, self.thorough, on_read)
            except Misfit as why:
                raise Mismatch(entry.video.path, entry.location, str(why)) from None
            except Refusal as why:
                cause = f"decoder='dali_reader' cannot take it ({why}): use decoder='auto'"
                raise Mismatch(entry.video.path, entry.location, cause) from None
        sample.fields = {
            "video": pixels,
            **({} if tokens is None else {"tokens": np.array(tokens, np.int64)}),
            "sample_id": draw.row,
            "text": said if isinstance(said, str) else " ".join(span.text for span in said),
            **added,
        }
        augmented: list[str] = []
        if self.sound:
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

    def _request(self, entry: Entry, draw: Draw, route: Route, empty: Empty) -> Request:
        return Request(
            storage=self.storage,
            file=entry.video,
            segment=Segment(entry.row.offset or 0.0, entry.duration, self.include_end),
            extend=self.sound.hold_last_frame if self.sound else None,
            sampling=self.sampling,
            transform=self.transform,
            rng=draw.rng if self.train else None,
            route=route,
            use_cache=self.cache_decoded,
            max_bytes=self.max_bytes,
            empty=empty,
        )

    def _is_cached(self, entry: Entry, draw: Draw) -> bool:
        """By any route, as the sample's own is chosen only when it is loaded."""
        routes = (Route(name, gpu) for name in get_args(DecoderName) for gpu in (False, True))
        return any(frame_cache.has(self._request(entry, draw, route, np.empty)) for route in routes)

    def complete(self, sample: Sample) -> None:
        if not self.takes_fields and (added := sample.fields.keys() - FIELDS):
            raise ValueError(f"map added {sorted(added)}, which needs return_dict=True")
        if self.text.raw and "tokens" in sample.fields:
            sample.fields["tokens"] = checked_array("tokens", sample.fields["tokens"], _TOKENS)
        video: Video = sample.notes
        height, width = video.framing.crop.size
        if video.has_pixels:  # `map` may have changed its shape.
            pixels: Any = sample.fields["video"]
            video.frames, height, width, channels = pixels.shape
            if channels != self.transform.channels or not pixels.size:
                wanted = f"at least one frame of {self.transform.channels} channels"
                raise ValueError(f"map must return 'video' with {wanted}, but gave {pixels.shape}")
        if self.transform.time_masks:
            video.masks["frames_kept"] = frames_kept(video.frames, video.seconds, sample.draw.rng)
        if self.transform.space_masks:
            video.masks["pixels_kept"] = pixels_kept(height, width, sample.draw.rng)

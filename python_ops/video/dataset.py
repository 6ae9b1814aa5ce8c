"""A video row as a sample: its frames and its tokens."""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple, get_args

import msgspec
import numpy as np

from python_ops.errors import Misfit, Mismatch, blame
from python_ops.media.video.timing import Segment
from python_ops.plan.catalog import Catalog
from python_ops.plan.randomness import KeyedRandom, key_of
from python_ops.plan.steps import Draw
from python_ops.rows.catalog import Entry, MediaRows
from python_ops.samples.sample import Array, Dataset, Empty, Sample, pick_fields
from python_ops.samples.values import checked_array
from python_ops.storage.files import Storage
from python_ops.text.transcripts import TranscriptEncoder, as_text
from python_ops.video.augment import frames_kept, pixels_kept
from python_ops.video.decoders import frame_cache
from python_ops.video.decoders.decoding import load_video, plan_video
from python_ops.video.decoders.protocol import Refusal, Request
from python_ops.video.decoders.route import DecoderName, Route, Video
from python_ops.video.labels import Labels
from python_ops.video.reads import VideoReads
from python_ops.video.sampling import Pick, Sampling, picked, spread
from python_ops.video.transform import FrameTransform

if TYPE_CHECKING:  # A worker imports the audio libraries only if it needs them.
    from python_ops.video.sound import Sound

FIELDS = ("video", "tokens", "sample_id", "text")
_TOKENS = Array("int64", 1)


class Shape(NamedTuple):
    """What decides the frames of a sample, and their size."""

    sampling: Sampling | None
    transform: FrameTransform


@dataclass(eq=False, kw_only=True)
class VideoDataset(Dataset):
    catalog: Catalog[MediaRows]
    storage: Storage
    text: TranscriptEncoder
    sound: "Sound | None"
    labels: Labels | None
    shapes: Sequence[Shape]
    """One for each bucket, or one for all rows."""
    pick: Pick | None
    views: tuple[int, int] | None
    """How many windows each row gives, and how many crops of each."""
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
        self.arrays, self.runs_user_code = arrays, self.pick is not None
        optional = {"audio_lens": self.sound, "label": self.labels, "view": self.views}
        self.reserved = [*arrays, "sample_id", "text", "video_lens", "token_lens"]
        self.reserved += [name for name, option in optional.items() if option]

    @property
    def transform(self) -> FrameTransform:
        """Buckets differ only in the size that they cover, which no graph depends on."""
        return self.shapes[0].transform

    def origin(self, row: int) -> tuple[str, str]:
        part, index = self.catalog.locate(row)
        return part.origin(index)

    def reads(self) -> VideoReads:
        windows = ((s.window if s else None) or math.inf for s, _ in self.shapes)
        window = math.inf if self.views else max(windows)
        is_cached = self._is_cached if self.cache_decoded else None
        return VideoReads(self.storage, self.catalog, window, self.sound is not None, is_cached)

    def load(self, draw: Draw, given: Route | None, empty: Empty) -> Sample:
        start, seconds = time.perf_counter(), {}
        part, index = self.catalog.locate(draw.row)
        entry, draws = part.entry(index), self._draws_of_views(draw)

        def on_read() -> None:
            seconds["read"] = time.perf_counter() - start

        route = given or Route()
        requests = [self._request(entry, each, route, empty, n) for n, each in enumerate(draws)]
        if route.plan_only:
            return Sample(draw, {}, part="plan", notes=plan_video(requests[0]))
        with blame(entry.media.path, entry.location):
            described = part.described(index) if self.fields or self.labels else {}
            own = {"label": self.labels.number(described)} if self.labels else {}
            said = entry.transcript(self.storage)
            try:
                tokens, unknown = self.text.encode(said, entry.row.lang, entry.row.token_labels)
                loaded = load_video(requests, self.thorough, on_read)
            except Misfit as why:
                raise Mismatch(entry.media.path, entry.location, str(why)) from None
            except Refusal as why:
                cause = f"decoder='dali_reader' cannot take it ({why}): use decoder='auto'"
                raise Mismatch(entry.media.path, entry.location, cause) from None
            samples = []
            for view, (each, (pixels, video)) in enumerate(zip(draws, loaded, strict=True)):
                fields = {
                    "video": pixels,
                    **({} if tokens is None else {"tokens": np.array(tokens, np.int64)}),
                    "sample_id": draw.row,
                    **({"view": view} if self.views else {}),
                    "text": as_text(said),
                    **own,
                    **(pick_fields(self.fields, _facts(video) | described) if self.fields else {}),
                }
                samples.append(Sample(each, fields, notes=video))
        first = samples[0]
        first.views, first.seconds = samples[1:], seconds
        first.counts = {
            "decoded_by": ["cache" if first.notes.cached else first.notes.decoder],
            "fallback_reasons": list(filter(None, [first.notes.fallback_reason])),
            "unknown_characters": unknown,
        }
        for sample in samples if self.sound else ():
            self._add_sound(sample, entry, empty)
        return first

    def _add_sound(self, sample: Sample, entry: Entry, empty: Empty) -> None:
        assert self.sound
        audio, augmented = self.sound.load(entry, sample.notes.span, sample.draw.rng, empty)
        sample.fields["audio"], sample.counts["augmented"] = audio, augmented

    def _draws_of_views(self, draw: Draw) -> list[Draw]:
        """Each view has random values of its own. The first has those of a row without views."""
        further = range(1, math.prod(self.views or ()))
        keys = (key_of(draw.rng.key, "view", view) for view in further)
        return [draw, *(draw._replace(rng=KeyedRandom(key)) for key in keys)]

    def _request(
        self, entry: Entry, draw: Draw, route: Route, empty: Empty, view: int = 0
    ) -> Request:
        part, index = self.catalog.locate(draw.row)
        sampling, transform = self.shapes[0 if part.groups is None else part.groups[index]]
        windows, crops = self.views or (1, 1)
        if self.pick:
            pick = partial(picked, self.pick, part.described(index), draw.rng)
            sampling = Sampling(None, None, pick=pick)
        elif sampling and windows > 1:
            sampling = msgspec.structs.replace(sampling, view=(view // crops, windows))
        return Request(
            storage=self.storage,
            file=entry.media,
            segment=Segment(entry.row.offset or 0.0, entry.duration, self.include_end),
            extend=self.sound.hold_last_frame if self.sound else None,
            sampling=sampling,
            transform=transform,
            rng=draw.rng if self.train else None,
            route=route,
            use_cache=self.cache_decoded,
            max_bytes=self.max_bytes,
            empty=empty,
            along=spread(view % crops, crops),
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


def _facts(video: Video) -> dict[str, Any]:
    """What `fields` may name beside a row's own fields."""
    times, size = np.array(video.times), np.array(video.size)
    return {"frame_times": times, "source_fps": video.rate, "source_size": size}

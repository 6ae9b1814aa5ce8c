"""Reading a row: its text, its packets, and the decoder that will take them."""

import threading
from functools import partial

import av
import numpy as np

from dali_pipelines.engine.options import Options
from dali_pipelines.engine.recipe import Turn
from dali_pipelines.engine.runtime import Runtime
from dali_pipelines.video.graphs import FrameTransform
from dali_pipelines.video.reader import Reader
from dali_pipelines.video.routing import Router
from dali_pipelines.video.sample import Sample
from python_ops.errors import blame
from python_ops.plan.catalog import Catalog
from python_ops.plan.steps import Draw
from python_ops.storage import decoded
from python_ops.storage.files import Storage
from python_ops.video.augment import draw_crop
from python_ops.video.catalog import VideoPart
from python_ops.video.demux import check_size, read_clip
from python_ops.video.fragment import read_fragment
from python_ops.video.timing import Segment, select_frames
from python_ops.video.transcripts import TranscriptEncoder


class Intake:
    def __init__(
        self,
        catalog: Catalog[VideoPart],
        storage: Storage,
        options: Options,
        text: TranscriptEncoder,
        treatment: FrameTransform,
        decoder: str,
        include_end: bool,
    ) -> None:
        self.catalog, self.storage, self.text, self.treatment = catalog, storage, text, treatment
        self._options, self._include_end = options, include_end
        loose = not any(part.tars for part in catalog.parts)
        possible = loose and not options.max_batch_duration and not options.cache_decoded
        self.router = Router(decoder, possible, catalog, storage)
        self.reader: Reader | None = None
        self._lock = threading.Lock()

    def read(self, draw: Draw, turn: Turn, runtime: Runtime) -> Sample:
        decoder = self.router.decoder(runtime)
        if decoder == "dali_reader" and (sample := self._reader(runtime).sample(draw, turn)):
            return sample
        sample = self._begin(draw)
        sample.fallback_reason = self.router.abandoned
        if decoder == "dali_reader":
            sample.fallback_reason = "a substitute, which the reader's list lacks"
        with blame(sample.entry.video.path, sample.entry.location):
            if not (self._options.cache_decoded and self._find_cached(sample, decoder, runtime)):
                self.demux(sample, runtime, for_dali=decoder == "dali_decoder")
            self._place_window(sample)
        return sample

    def demux(self, sample: Sample, runtime: Runtime, for_dali: bool = False) -> None:
        limit = self._options.max_sample_bytes
        with sample.entry.video.open(self.storage) as extent:
            if for_dali:
                gpu = runtime.device.type == "cuda"
                clip, fragment = runtime.call(read_fragment, extent, sample.segment, gpu, limit)
                if isinstance(fragment, str):
                    sample.fallback_reason = fragment
                else:
                    sample.decoder, sample.fragment = "dali_decoder", fragment
            else:
                clip = runtime.call(read_clip, extent, sample.segment, limit)
        sample.clip, sample.frames, sample.seconds = clip, len(clip.wanted), clip.seconds
        sample.size = clip.picture.upright_size

    def keep(self, sample: Sample, frames: np.ndarray) -> None:
        """Offer a sample's whole, untreated frames to the cache."""
        notes = {"seconds": sample.seconds, "by": sample.decoder, "why": sample.fallback_reason}
        decoded.store(self.storage.cache, sample.cache_key, frames, **notes)

    def stop(self) -> None:
        reader, self.reader = self.reader, None
        if reader:
            reader.close()

    def _begin(self, draw: Draw) -> Sample:
        part, index = self.catalog.locate(draw.row)
        entry = part.entry(index)
        with blame(entry.video.path, entry.location):
            tokens, unknown = self.text.encode(entry.row, entry.transcript(self.storage))
        segment = Segment(entry.row.offset or 0.0, entry.row.duration, self._include_end)
        return Sample(draw, entry, segment, tokens, unknown)

    def _place_window(self, sample: Sample) -> None:
        treatment, limit = self.treatment, self._options.max_sample_bytes
        rng = sample.draw.rng if self._options.train else None
        size = treatment.resize or sample.size
        sample.window = window = draw_crop(size, treatment.crop, treatment.flip, rng)
        depth = (1 if treatment.gray else 3) * np.dtype(treatment.dtype).itemsize
        check_size(sample.frames, *sample.size, limit)
        check_size(sample.frames, window.height, window.width, limit, depth)

    def _find_cached(self, sample: Sample, decoder: str, runtime: Runtime) -> bool:
        maker = (decoder, runtime.device.type if decoder != "pyav" else "", av.__version__)
        source = sample.entry.video.identity(self.storage)
        sample.cache_key = ("video", source, sample.segment, self.treatment.gray, maker)
        found = decoded.load(self.storage.cache, sample.cache_key)
        if found:
            frames, notes = found
            sample.frames, height, width, _ = frames.shape
            sample.size, sample.seconds, sample.cached = (height, width), notes["seconds"], True
            sample.decoder, sample.fallback_reason = notes["by"], notes["why"]
        return sample.cached

    def _reader(self, runtime: Runtime) -> Reader:
        with self._lock:
            if self.reader is None:
                locate = partial(self._locate, runtime)
                self.reader = Reader(self.treatment, self._options.batch_size or 1, locate, runtime)
            return self.reader

    def _locate(self, runtime: Runtime, draw: Draw) -> tuple[Sample, range]:
        sample = self._begin(draw)
        with blame(sample.entry.video.path, sample.entry.location):
            facts = self.router.reader_facts(sample.entry, runtime)
            frames = select_frames(facts.times.tolist(), facts.end, sample.segment)
            stop = facts.times[frames.stop] if frames.stop < len(facts.times) else facts.end
            sample.decoder, sample.frames, sample.size = "dali_reader", len(frames), facts.size
            sample.seconds = float(stop - facts.times[frames.start])
            self._place_window(sample)
        return sample, frames

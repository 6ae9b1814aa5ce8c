"""`fn.decoders.video` on a batch's fragments, as many at a time as the budget allows."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch

from dali_pipelines.engine.fallback import DaliFailure
from dali_pipelines.engine.job import Job
from dali_pipelines.engine.pipeline import Pipeline
from dali_pipelines.video.graphs import DecoderGraph, shrinking_feeds
from dali_pipelines.video.nvdec.output import Output, Piece, pieces_of
from python_ops.samples.sample import Sample
from python_ops.video.decoders.chunks import decoder_cost
from python_ops.video.decoders.route import Route
from python_ops.video.transform import FrameTransform

_MOST_PARTS = 64  # in one run


class Decoder:
    def __init__(self, transform: FrameTransform, device: torch.device, route: Route) -> None:
        self._transform, self._device = transform, device
        self._budget, self._engines = route.budget, route.engines
        self._pipeline: Pipeline | None = None

    def decode(self, _: Job, samples: Sequence[Sample], output: Output) -> None:
        for pieces in _runs(list(pieces_of(samples)), self._budget):
            self._run(pieces, samples, output)

    def close(self) -> None:
        pipeline, self._pipeline = self._pipeline, None
        if pipeline:
            pipeline.close()

    def _run(self, pieces: list[Piece], samples: Sequence[Sample], output: Output) -> None:
        if not self._pipeline:
            # Each of its threads decodes one fragment, and so keeps one engine busy.
            graphs = [DecoderGraph(self._transform)]
            self._pipeline = Pipeline(graphs, self._device, _MOST_PARTS, self._engines)
        feeds = {
            "fragment": [samples[p.row].fields["video"][slice(*p.part.fragment)] for p in pieces],
            "frames": [np.array(piece.part.frames, np.int32) for piece in pieces],
            **shrinking_feeds(self._transform, [piece.video for piece in pieces], False),
        }
        outputs = self._pipeline.run(feeds)
        shapes = outputs["shape"].tolist()
        if shapes != [[len(piece.part.frames), *piece.video.size, 3] for piece in pieces]:
            raise DaliFailure(f"it gave frames of shapes {shapes}")
        output.put(pieces, outputs["video"])


def _runs(pieces: list[Piece], budget: int) -> Iterator[list[Piece]]:
    """A run's output is padded to its longest part and largest frame, so like go with like."""
    pieces.sort(key=lambda piece: (piece.video.size, len(piece.part.frames)), reverse=True)
    run: list[Piece] = []
    for piece in pieces:
        if run:
            first = run[0]
            size = (len(run) + 1) * decoder_cost(first.video.framing).of(len(first.part.frames))
            if size > budget or len(run) == _MOST_PARTS or not _fits_beside(piece, first):
                yield run
                run = []
        run.append(piece)
    yield run


def _fits_beside(piece: Piece, first: Piece) -> bool:
    """Whether it takes no more room than the first of its run, in any direction."""

    def extents(each: Piece) -> tuple[int, ...]:
        framing = each.video.framing
        return len(each.part.frames), *framing.source, *(framing.scaled or framing.source)

    return all(ours <= theirs for ours, theirs in zip(extents(piece), extents(first), strict=True))

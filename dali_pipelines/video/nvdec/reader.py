"""One of DALI's video readers, on a thread of its own so that it can be given up if it hangs.

A reader's list of rows is fixed when it is built. It always decodes one row ahead, it waits for a
frame with no time-out, and freeing it waits for that row with the GIL held. So the list has a
*stop* every few rows: a single keyframe, which the reader has just decoded, in the file that it has
open. A reader is only ever freed with a stop ahead of it. One that cannot get there is left alone.
"""

import os
import shutil
import tempfile
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import TypeVar

import torch

from dali_pipelines.engine.background import Background, Future
from dali_pipelines.engine.cuda import side_stream
from dali_pipelines.engine.fallback import DaliFailure
from dali_pipelines.engine.pipeline import Feeds, Pipeline
from dali_pipelines.video.graphs import ReaderGraph, shrinking_feeds
from dali_pipelines.video.nvdec.output import Piece
from python_ops.video.decoders.chunks import Chunk
from python_ops.video.transform import FrameTransform
from python_ops.workers.waiting import wait_awake

T = TypeVar("T")
FRAME_SECONDS = 30.0
"""A reader that has given no frame for this long is taken to hang."""
_ROWS_BETWEEN_STOPS = 4


class Reader:
    """Gives the frames of its pieces, in their order. They must share one `ReaderFormat`."""

    def __init__(
        self, pieces: Sequence[Piece], transform: FrameTransform, device: torch.device
    ) -> None:
        self._transform, self._device = transform, device
        # With two stops at the start, it is safe to free after a first run that has failed.
        self._rows, self._stops = [_stop_after(pieces[0])] * 2, {0, 1}
        for start in range(0, len(pieces), _ROWS_BETWEEN_STOPS):
            self._rows += pieces[start : start + _ROWS_BETWEEN_STOPS]
            self._stops.add(len(self._rows))
            self._rows.append(_stop_after(self._rows[-1]))
        self._ahead = 0
        """The number of the row that it is decoding."""
        self._pipeline: Pipeline | None = None
        self._error = ""
        """What the pipeline died of."""
        self._folder = tempfile.mkdtemp(prefix="dali-pipelines-")
        self._remove_folder = weakref.finalize(self, _remove, self._folder, os.getpid())
        self._thread = Background("reader", 1)
        self._ready = self._thread.submit(self._start)
        self._is_closing = self._is_freed = False
        self.is_lost = False
        """Whether it hangs, or has failed where it is not safe to free."""

    def take(self) -> torch.Tensor:
        """The next piece's frames, as a padded batch of one."""
        self._wait_for(self._ready)
        frames = self._wait_for(self._thread.submit(self._run))
        self._ready = self._thread.submit(self._pass_stops)  # so that it goes on to real work
        return frames

    def close(self) -> None:
        """Begin to close, without waiting."""
        if not self._is_closing:
            self._is_closing = True
            self._thread.submit(self._close)

    def join(self, seconds: float) -> bool:
        """After `close`. Returns whether it has been freed."""
        return self._thread.close(0 if self.is_lost else seconds) and self._is_freed

    def _wait_for(self, future: Future[T]) -> T:
        if not wait_awake(future.done.wait, FRAME_SECONDS):
            self.is_lost = True
            raise DaliFailure(f"it gave no frame for {FRAME_SECONDS:g} s")
        return future.result()

    def _start(self) -> None:
        """It opens its files in its first run, which unlike building does not hold the GIL."""
        longest = max(len(row.part.frames) for row in self._rows)
        stride = self._rows[0].video.file.format.stride
        graph = ReaderGraph(self._transform, self._write_list(), longest, stride)
        self._pipeline = Pipeline([graph], self._device, 1, 1)
        self._pass_stops()

    def _write_list(self) -> str:
        links: dict[str, str] = {}
        with open(os.path.join(self._folder, "rows.txt"), "w") as file:
            for label, row in enumerate(self._rows):
                path, frames = row.video.file.path, row.part.frames
                if path not in links:  # The list cannot hold a path with a space.
                    links[path] = os.path.join(self._folder, str(len(links)))
                    os.symlink(path, links[path])
                file.write(f"{links[path]} {label} {frames[0]} {frames[-1] + 1}\n")
        return file.name

    def _pass_stops(self) -> None:
        """But for the last, after which the list would start again."""
        while self._ahead in self._stops and self._ahead < len(self._rows) - 1:
            self._run()

    def _run(self) -> torch.Tensor:
        label = self._ahead
        video, frames = self._rows[label].video, self._rows[label].part.frames
        with side_stream(self._device):
            outputs = self._advance(Pipeline.run)
            # The reader passes over a file that it cannot parse, with only a warning.
            times = outputs["times"][0, : len(frames)].tolist()
            numbers = [round(time * video.file.rate) for time in times]
            found = int(outputs["label"]), numbers, tuple(outputs["shape"][0, 1:3].tolist())
        self._ahead = (found[0] + 1) % len(self._rows)
        if found != (label, frames, video.file.format.size):
            raise DaliFailure("it gave other frames than were asked for")
        return outputs["video"]

    def _advance(self, method: Callable[[Pipeline, Feeds], T]) -> T:
        assert self._pipeline is not None
        video, self._ahead = self._rows[self._ahead].video, self._ahead + 1
        feeds = shrinking_feeds(self._transform, [video], is_ycbcr=self._device.type == "cuda")
        try:
            return method(self._pipeline, feeds)
        except torch.cuda.OutOfMemoryError:  # The pipeline itself is sound.
            raise
        except Exception as error:
            self._error = repr(error)
            raise

    def _close(self) -> None:
        with suppress(Exception):  # Nobody wants these frames.
            while not (self._error or self._ahead in self._stops):
                self._advance(Pipeline.skip)
        # After an error in the reader's own operator, nothing is being decoded.
        if self._ahead in self._stops or "readers.video" in self._error:
            if self._pipeline:
                self._pipeline.close()
            self._is_freed = True
        else:
            self.is_lost = True
        self._remove_folder()  # Not sooner: a reader that cannot open a file again hangs.


def _stop_after(piece: Piece) -> Piece:
    keyframe = piece.part.keyframe
    return piece._replace(part=Chunk([keyframe], [1], keyframe))


def _remove(folder: str, owner: int) -> None:
    if os.getpid() == owner:  # and not a forked child, as it exits
        shutil.rmtree(folder, ignore_errors=True)

"""One of DALI's video readers, on a thread of its own so that it can be given up if it hangs.

A reader's list of rows is fixed when it is built. It always decodes one row ahead, it waits for a
frame with no time-out, and freeing it waits for that row with the GIL held. So the list has a
*stop* every few rows: a single keyframe, which the reader has shown that it can decode. A reader is
only ever freed with a stop ahead of it. One that cannot get there is left as it is.
"""

import os
import tempfile
from collections.abc import Sequence
from contextlib import suppress

import torch

from dali_pipelines.engine.background import Background, Future
from dali_pipelines.engine.cuda import side_stream
from dali_pipelines.engine.fallback import DaliFailure
from dali_pipelines.engine.pipeline import Pipeline
from dali_pipelines.video.graphs import ReaderGraph, shrinking_feeds
from dali_pipelines.video.output import Piece
from python_ops.video.parts import Part
from python_ops.video.transform import FrameTransform

FRAME_SECONDS = 30.0
"""A reader that has given no frame for this long is taken to hang."""
_ROWS_BETWEEN_STOPS = 4


class Reader:
    """Gives the frames of its pieces, in their order. They must share one `ReaderFormat`."""

    def __init__(
        self, pieces: Sequence[Piece], transform: FrameTransform, device: torch.device
    ) -> None:
        self._transform, self._device = transform, device
        keyframe = pieces[0].part.keyframe
        self._stop = pieces[0]._replace(part=Part([keyframe], [1], keyframe))
        # The list wraps round to its start. The second stop makes a failed first run safe to free.
        self._rows = [self._stop]
        for start in range(0, len(pieces), _ROWS_BETWEEN_STOPS):
            self._rows += [self._stop, *pieces[start : start + _ROWS_BETWEEN_STOPS]]
        self._ahead = 0
        """The number of the row that it is decoding."""
        self._pipeline: Pipeline | None = None
        self._error = ""
        self._folder = tempfile.TemporaryDirectory(prefix="dali-pipelines-")
        self._thread = Background("reader", 1)
        self._started = self._thread.submit(self._start)
        self._closed: Future[bool] | None = None
        self._hangs = False

    def take(self) -> torch.Tensor:
        """The next piece's frames, as a padded batch of one."""
        frames = self._thread.submit(self._next_piece)
        if not frames.done.wait_for(FRAME_SECONDS):
            self._hangs = True
            raise DaliFailure(f"it gave no frame for {FRAME_SECONDS:g} s")
        return frames.result()

    def close(self) -> None:
        """Begin to close, without waiting."""
        self._closed = self._closed or self._thread.submit(self._close)

    def join(self, seconds: float) -> bool:
        """After `close`. Returns whether it has been freed."""
        ended = self._thread.close(0 if self._hangs else seconds)
        self._folder.cleanup()
        return bool(ended and self._closed and not self._closed.error and self._closed.value)

    def _start(self) -> None:
        """It opens its files in its first run, which unlike building does not hold the GIL."""
        longest = max(len(row.part.frames) for row in self._rows)
        stride = self._stop.video.file.format.stride
        graph = ReaderGraph(self._transform, self._write_list(), longest, stride)
        self._pipeline = Pipeline([graph], self._device, 1, 1)
        self._pass_stops()

    def _write_list(self) -> str:
        links: dict[str, str] = {}
        with open(os.path.join(self._folder.name, "rows.txt"), "w") as file:
            for label, row in enumerate(self._rows):
                path, frames = row.video.file.path, row.part.frames
                if path not in links:  # The list cannot hold a path with a space.
                    links[path] = os.path.join(self._folder.name, str(len(links)))
                    os.symlink(path, links[path])
                file.write(f"{links[path]} {label} {frames[0]} {frames[-1] + 1}\n")
        return file.name

    def _next_piece(self) -> torch.Tensor:
        self._started.result()
        self._pass_stops()
        return self._run()

    def _pass_stops(self) -> None:
        while self._is_at_stop():
            self._run()

    def _is_at_stop(self) -> bool:
        return self._rows[self._ahead % len(self._rows)] is self._stop

    def _run(self) -> torch.Tensor:
        assert self._pipeline is not None
        label, self._ahead = self._ahead % len(self._rows), self._ahead + 1
        video, frames = self._rows[label].video, self._rows[label].part.frames
        feeds = shrinking_feeds(self._transform, [video], is_ycbcr=self._device.type == "cuda")
        with side_stream(self._device):
            try:
                outputs = self._pipeline.run(feeds)
            except Exception as error:
                self._error = repr(error)
                raise
            # The reader passes over a file that it cannot open, with only a warning.
            times = outputs["times"][0, : len(frames)].tolist()
            numbers = [round(time * video.file.rate) for time in times]
            found = int(outputs["label"]), numbers, tuple(outputs["shape"][0, 1:3].tolist())
        self._ahead = found[0] + 1
        if found != (label, frames, video.file.format.size):
            raise DaliFailure("it gave other frames than were asked for")
        return outputs["video"]

    def _close(self) -> bool:
        for _ in range(_ROWS_BETWEEN_STOPS):
            if not (self._error or self._is_at_stop()):
                with suppress(Exception):  # Nobody wants these frames.
                    self._run()
        # After an error in the reader's own operator, nothing is being decoded.
        is_safe = self._is_at_stop() or "readers.video" in self._error
        if self._pipeline and is_safe:
            self._pipeline.close()
        return is_safe

"""Which of a video's audio tracks is its sound, and when that ends."""

import itertools
from typing import Any

import av

from python_ops.errors import BadData
from python_ops.media.audio.track_clock import demux, first_frame_seconds, timed_packets
from python_ops.media.audio.unsupported import codec_name
from python_ops.media.ffmpeg import PYAV_MAJOR
from python_ops.media.video.container import has_one_index, open_video
from python_ops.media.video.frame_index import FrameIndex
from python_ops.media.video.timing import OVERRUN_SECONDS
from python_ops.storage.extents import Extent

_TRIED_PACKETS = 50


def audio_stream(extent: Extent, container: Any, video: Any) -> Any:
    """The first default track that can be decoded, or else the first other one. It is turned on."""
    streams = container.streams
    if not streams.audio:
        raise BadData("has no audio track: give the row an audio_filepath, or leave it out")
    # A broadcast may hold several programmes. FFmpeg's best track is the same within each.
    best = streams.best("audio", video)
    tracks = [s for s in streams.audio if s.codec_context and streams.best("audio", s) == best]
    if not tracks:
        name = codec_name(extent) or "an unknown codec"
        raise BadData(
            f"has its sound in {name}, which is unsupported: FFmpeg has no decoder for it"
        )
    tracks.sort(key=lambda track: not track.disposition & av.stream.Disposition.default)
    working = (track for track in tracks if len(tracks) > 1 and _decodes(extent, track.index))
    return _turned_on(next(working, tracks[0]))


def _turned_on(stream: Any) -> Any:
    if PYAV_MAJOR >= 17:  # `open_video` has turned off every stream but the video.
        stream.discard = av.stream.Discard.default
    return stream


def _decodes(extent: Extent, index: int) -> bool:
    with open_video(extent) as (container, _):
        track = _turned_on(container.streams[index])
        track.codec_context.thread_count = 1
        for packet in itertools.islice(demux(container, track), _TRIED_PACKETS):
            try:
                if not packet.has_sidedata("encryption_info") and track.decode(packet):
                    return True
            except av.FFmpegError as error:
                if isinstance(error, MemoryError):
                    raise
    return False


def held_for_sound(extent: Extent, line: FrameIndex) -> FrameIndex:
    """Where the sound goes on well past the last frame, that frame stays on screen, as in a player.

    A screen recorder writes no frame while nothing moves. The line's file must still be open.
    """
    container: Any = line.packets[0].stream.container
    if not (line.complete and any(track.codec_context for track in container.streams.audio)):
        return line
    # The header saves most files a search. It is no proof, as they may be cut off.
    declared, end = None if line.joined else _declared_end(container), 0.0
    if declared is None or declared > line.end + OVERRUN_SECONDS:
        origin = line.origin_seconds
        if container.format.name == "mpeg":  # Its timeline may count from the first frame decoded.
            with open_video(extent) as opened:
                origin = first_frame_seconds(*opened)
        end = _sound_end(extent, origin)
    return line._replace(end=end) if end > line.end + OVERRUN_SECONDS else line


def _declared_end(container: Any) -> float | None:
    if container.duration is None:
        return None
    # FFmpeg leaves an AVI's PCM tracks out of its duration, but gives their lengths as frames.
    tracks = container.streams.audio if container.format.name == "avi" else ()
    ends = [float(track.frames * track.time_base) for track in tracks]
    return max([container.duration / av.time_base, *ends])


def _sound_end(extent: Extent, origin: float) -> float:
    with open_video(extent) as (container, video):
        audio = audio_stream(extent, container, video)
        indexed = has_one_index(extent, container, video)
        packets = timed_packets(container, video, audio, origin, indexed)
        tick = float(audio.time_base)
        ends = (start + (p.duration or 0) * tick for p, start, _ in packets if not p.is_discard)
        return max(ends, default=0.0)

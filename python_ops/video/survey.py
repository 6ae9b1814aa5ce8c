"""A whole file as DALI's reader would index it, and whether the reader can take it."""

import itertools
import sys
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from python_ops.errors import BadData
from python_ops.storage.files import Storage
from python_ops.storage.paths import is_remote
from python_ops.storage.tars import Place
from python_ops.video import headers, obstacles
from python_ops.video.clip import Picture
from python_ops.video.demux import open_timeline
from python_ops.video.timeline import Timeline
from python_ops.video.timing import Segment

_FEWEST_FRAMES = 8
"""NVDEC's parser holds some frames back, and the reader fails if a file ends before the first."""


class ReaderRefusal(BadData):
    """A sound file that DALI's reader cannot take."""


class Survey(NamedTuple):
    picture: Picture
    times: np.ndarray
    keys: np.ndarray
    """The numbers of the keyframes."""
    end: float
    origin: float
    obstacle: str | None


def survey(storage: Storage, place: Place, gpu: bool) -> Survey:
    if is_remote(place.path):
        raise ReaderRefusal("not a local file")
    found = _surveyed(storage, place, storage.version(place.path), gpu)
    if found.obstacle:
        raise ReaderRefusal(found.obstacle)
    return found


@lru_cache(2000)
def _surveyed(storage: Storage, place: Place, _version: str, gpu: bool) -> Survey:
    with place.open(storage) as extent, open_timeline(extent, Segment(), sys.maxsize) as line:
        keys = np.flatnonzero([line.packets[index].is_keyframe for index in line.shown])
        obstacle = obstacles.picture_obstacle(line.picture, gpu)
        obstacle = obstacle or (_nvdec_obstacle(line) if gpu else None) or _obstacle(line)
        times = np.array(line.times)
        return Survey(line.picture, times, keys, line.end, line.origin_seconds, obstacle)


def _obstacle(line: Timeline) -> str | None:
    gaps = [later - earlier for earlier, later in itertools.pairwise(line.times)]
    faults = {
        obstacles.UNSTAMPED: not line.regular,
        "edit list": len(line.shown) != len(line.packets),
        "variable frame rate": bool(gaps) and max(gaps) - min(gaps) > 0.0011,
        "a damaged frame": any(packet.is_corrupt for packet in line.packets),
        obstacles.CHANGES: obstacles.changes(line.picture, line.packets),
        "timestamps that start afresh": line.joined,
    }
    return next((fault for fault, present in faults.items() if present), None)


def _nvdec_obstacle(line: Timeline) -> str | None:
    """The GPU's reader waits for each frame with no time-out, so a seek must not go astray."""
    picture, first = line.picture, line.packets[0]
    if hidden := obstacles.hidden_frames(picture, line.packets):
        return hidden
    # It turns frame numbers into times, and back, by the declared rate.
    rate = first.stream.average_rate or 0
    drifts = np.any(np.rint(np.array(line.times) * float(rate)) != np.arange(len(line.times)))
    off_rate = drifts or (first.duration or 0) * first.time_base * rate != 1
    # It takes the file's word for how many frames there are.
    counted = first.stream.frames or round((line.declared() or 0) * rate)
    keys = [index for index, packet in enumerate(line.packets) if packet.is_keyframe]
    h26x = [line.packets[index] for index in keys] if picture.codec in ("h264", "hevc") else []
    faults = {
        "AVI": first.stream.container.format.name == "avi",
        "keyframes that are not IDR": not all(headers.is_idr(picture, key) for key in h26x),
        "open GOP": any(line.order[index] != index for index in keys),
        "frames that disagree with the declared rate": off_rate,
        "first timestamp other than 0": line.origin != 0,
        "more frames than its header declares": counted < len(line.packets),
        f"fewer than {_FEWEST_FRAMES} frames": len(line.packets) < _FEWEST_FRAMES,
        obstacles.CHANGES: len({headers.own_sequence_headers(picture, key) for key in h26x}) > 1,
    }
    return next((fault for fault, present in faults.items() if present), None)

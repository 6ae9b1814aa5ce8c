"""The video loader's options for choosing frames, checked."""

from collections.abc import Sequence
from typing import Any

from python_ops import arguments
from python_ops.video.sampling import Sampling
from python_ops.video.transform import FrameTransform

_MOST_FPS, _MOST_FRAMES, _MOST_VIEWS = 1000, 1_000_000, 1000


def sampling_of(
    fps: Any, num_frames: Any, frame_stride: Any = None, max_frames: Any = None
) -> Sampling | None:
    """None takes all of a row's frames."""
    if fps is not None:
        fps = arguments.number("fps", arguments.positive("fps", fps), 0, _MOST_FPS)
    counts = {"num_frames": num_frames, "frame_stride": frame_stride, "max_frames": max_frames}
    count, stride, most = (
        None if value is None else arguments.integer(name, value, 1, _MOST_FRAMES)
        for name, value in counts.items()
    )
    if stride and (fps or not count):
        arguments.refuse("frame_stride", stride, "given with num_frames, and without fps")
    if most and count:
        arguments.refuse("max_frames", most, "None with num_frames, which sets the count")
    return Sampling(fps, count, stride, most) if fps or count or most else None


def refuse_beside(option: str, reason: str, **others: Any) -> None:
    """Each of the `others` must have been left out."""
    for name, value in others.items():
        if value is not None:
            arguments.refuse(name, value, f"left out with {option}, which {reason}")


def views_of(
    views: Any, train: bool, has_window: bool, transform: FrameTransform
) -> tuple[int, int] | None:
    """How many windows there are, and how many crops of each."""
    if views is None:
        return None
    is_pair = isinstance(views, Sequence) and len(views) == 2
    if is_pair and train:
        arguments.refuse("views", views, "one number in training, or a pair with train=False")
    windows, crops = (
        arguments.integer("views", count, 1, _MOST_VIEWS)
        for count in (views if is_pair else (views, 1))
    )
    if windows > 1 and not (train or has_window):
        arguments.refuse("views", views, "(1, crops) without num_frames, which makes the windows")
    if crops > 1 and not (transform.crop or transform.cover):
        arguments.refuse("views", views, "(windows, 1) unless the transform has crop or cover")
    return windows, crops

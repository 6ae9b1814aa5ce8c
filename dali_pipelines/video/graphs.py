"""The video graphs: two that decode and shrink frames, and one that makes a batch of them."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from dali_pipelines.engine.graph_steps import Pad
from dali_pipelines.engine.lazy_dali import fn, types
from dali_pipelines.engine.pipeline import Feeds, Inputs, Node
from dali_pipelines.video.nvdec.matrices import colour_matrix
from python_ops.video.decoders.route import Video
from python_ops.video.normalization import Normalization
from python_ops.video.transform import FrameTransform


def apply_transform(transform: FrameTransform, video: Node, inputs: Inputs) -> Node:
    """From a clip's cropped (T, H, W, C) uint8 frames to those of the batch, not yet padded.

    DALI has no bfloat16, so that comes out as float32.
    """
    if transform.time_masks or transform.space_masks:
        video = _mask(transform, video, inputs)
    if transform.layout != "BTHWC":
        video = fn.transpose(video, perm=transform.axes)
    if transform.normalization:
        video = _normalize(transform, video, transform.normalization)
    return video


def shrink(transform: FrameTransform, video: Node, inputs: Inputs) -> Node:
    """From frames as DALI decodes them to scaled ones in RGB or gray. Colour comes last, where the
    frames are small. They are cropped and flipped as they are copied into their batch."""
    if transform.scales:
        region = {name: inputs.host(name) for name in ("roi_start", "roi_end")}
        # It takes a float32 copy, scaled in one direction, of `minibatch_size` frames at a time.
        video = fn.resize(
            video, size=inputs.host("scaled"), antialias=True, minibatch_size=8, **region
        )
    matrix, offset = inputs.host("matrix"), inputs.host("offset")
    return fn.coord_transform(video, M=matrix, T=offset, dtype=types.UINT8)


def shrinking_feeds(transform: FrameTransform, videos: Sequence[Video], is_ycbcr: bool) -> Feeds:
    """What `shrink` takes."""
    colours = [colour_matrix(video.matrix, is_ycbcr, transform.gray) for video in videos]
    feeds = {
        "matrix": np.stack([matrix for matrix, _ in colours]),
        "offset": np.stack([offset for _, offset in colours]),
    }
    if transform.scales:
        regions = np.array([video.framing.region[:4] for video in videos], np.float32)
        feeds["scaled"] = np.array([video.framing.scaled for video in videos], np.float32)
        feeds["roi_start"] = regions[:, :2].copy()
        feeds["roi_end"] = regions[:, :2] + regions[:, 2:]
    return feeds


def _mask(transform: FrameTransform, video: Node, inputs: Inputs) -> Node:
    wanted = {"frames_kept": transform.time_masks, "pixels_kept": transform.space_masks}
    masks = [inputs.device(name, "FHWC") for name, used in wanted.items() if used]
    kept = masks[0] * masks[1] if len(masks) == 2 else masks[0]
    mean = fn.reductions.mean(video, dtype=types.FLOAT)
    if not transform.normalization:
        mean = fn.cast(mean, dtype=types.UINT8)
    return video * kept + mean * (kept == 0)


def _normalize(transform: FrameTransform, video: Node, normalization: Normalization) -> Node:
    shape = [-1 if axis == "C" else 1 for axis in transform.layout[1:]]
    mean, std = (
        types.Constant(255 * np.array(levels, np.float32).reshape(shape), device=video.device)
        for levels in normalization
    )
    video = (video - mean) / std
    return fn.cast(video, dtype=types.FLOAT16) if transform.dtype == "float16" else video


@dataclass(frozen=True)
class FramesGraph:
    """Frames that are decoded, scaled and cropped already: by DALI, if they are `resident`."""

    transform: FrameTransform
    pad: Pad
    resident: bool = False

    def __call__(self, inputs: Inputs) -> dict[str, Node]:
        frames = (inputs.resident if self.resident else inputs.device)("frames", "FHWC")
        return {"video": self.pad(apply_transform(self.transform, frames, inputs))}


@dataclass(frozen=True)
class DecoderGraph:
    """`fn.decoders.video` on fragments."""

    transform: FrameTransform

    def __call__(self, inputs: Inputs) -> dict[str, Node]:
        video = fn.decoders.video(
            inputs.host("fragment"),
            frames=inputs.host("frames"),
            pad_mode="none",  # so that too few packets are an error and not black frames
            affine=False,
            device="mixed" if inputs.gpu else "cpu",
        )
        shape = video.shape(device=video.device)
        return {"video": fn.pad(shrink(self.transform, video, inputs)), "shape": shape}


@dataclass(frozen=True)
class ReaderGraph:
    """DALI's video reader over a list of `path label start end` rows, each padded to `longest`."""

    transform: FrameTransform
    file_list: str
    longest: int
    stride: int

    def __call__(self, inputs: Inputs) -> dict[str, Node]:
        common = {
            "file_list": self.file_list,
            "sequence_length": self.longest,
            "stride": self.stride,
            "enable_timestamps": True,
            "random_shuffle": False,
            "lazy_init": True,
        }
        if inputs.gpu:
            video, labels, times = fn.readers.video(
                device="gpu",
                image_type=types.YCbCr,
                file_list_frame_num=True,
                file_list_include_preceding_frame=True,  # no effect here, but it warns if unset
                pad_sequences=True,
                skip_vfr_check=True,  # It judges by a file's first frame, and we by the row's own.
                **common,
            )
        else:  # It fails on YCbCr, and so gives RGB as the decoder does.
            video, labels, times = fn.experimental.readers.video(
                device="cpu",
                file_list_format="frames",
                file_list_include_end=False,
                pad_mode="constant",
                **common,
            )
        listed = {"label": labels, "times": times, "shape": video.shape(device=video.device)}
        return {"video": shrink(self.transform, video, inputs), **listed}

"""The video graphs: three ways to get frames, and one way to treat them."""

from dataclasses import dataclass, replace
from typing import Any, cast

import numpy as np
from nvidia.dali import fn, types

from dali_pipelines.engine.graph import Inputs, Node
from dali_pipelines.video.transform import VideoTransform
from python_ops.video.normalization import Normalization


@dataclass(frozen=True)
class FrameTransform:
    """What is still to be done to a clip's (T, H, W, C) uint8 frames."""

    gray: bool
    resize: tuple[int, int] | None
    crop: tuple[int, int] | None
    flip: bool
    time_masks: bool
    space_masks: bool
    normalization: Normalization | None
    dtype: str
    channels_first: bool

    @classmethod
    def of(cls, transform: VideoTransform, train: bool) -> "FrameTransform":
        def levels(value: Any, default: float) -> tuple[float, ...]:
            channels = 1 if transform.grayscale else 3
            return tuple(np.broadcast_to(default if value is None else value, channels).tolist())

        normalization = Normalization(levels(transform.mean, 0.0), levels(transform.std, 1.0))
        return cls(
            gray=transform.grayscale,
            resize=cast(Any, transform.resize),
            crop=cast(Any, transform.crop),
            flip=transform.horizontal_flip and train,
            time_masks=transform.time_masking and train,
            space_masks=transform.spatial_masking and train,
            normalization=None if transform.dtype == "uint8" else normalization,
            dtype=transform.dtype,
            channels_first=transform.layout == "BCTHW",
        )

    def after_pyav(self) -> "FrameTransform":
        """PyAV's workers do what makes frames smaller for free, so that less crosses the bus."""
        if self.resize:
            return replace(self, gray=False)
        return replace(self, gray=False, crop=None, flip=False)

    def apply(self, video: Node, inputs: Inputs) -> Node:
        if self.gray:
            video = fn.color_space_conversion(video, image_type=types.RGB, output_type=types.GRAY)
        if self.resize:
            video = fn.resize(video, size=list(map(float, self.resize)), antialias=True)
        if self.crop:
            video = fn.slice(video, start=inputs.host("corner"), shape=self.crop, axes=[1, 2])
        if self.flip:
            video = fn.flip(video, horizontal=inputs.host("flip"))
        if self.time_masks or self.space_masks:
            video = self._mask(video, inputs)
        if self.channels_first:
            video = fn.transpose(video, perm=[3, 0, 1, 2])
        if self.normalization:
            video = self._normalize(video, self.normalization)
        return fn.pad(video, axes=[int(self.channels_first)])

    def _normalize(self, video: Node, normalization: Normalization) -> Node:
        shape = (-1, 1, 1, 1) if self.channels_first else (1, 1, 1, -1)
        mean, std = (
            types.Constant(255 * np.array(levels, np.float32).reshape(shape), device=video.device)
            for levels in (normalization.mean, normalization.std)
        )
        video = (video - mean) / std
        return fn.cast(video, dtype=types.FLOAT16) if self.dtype == "float16" else video

    def _mask(self, video: Node, inputs: Inputs) -> Node:
        wanted = {"frames_kept": self.time_masks, "pixels_kept": self.space_masks}
        masks = [inputs.device(name, "FHWC") for name, used in wanted.items() if used]
        kept = masks[0] * masks[1] if len(masks) == 2 else masks[0]
        mean = fn.reductions.mean(video, dtype=types.FLOAT)
        if not self.normalization:
            mean = fn.cast(mean, dtype=types.UINT8)
        return video * kept + mean * (np.uint8(1) - kept)


@dataclass(frozen=True)
class FramesGraph:
    """Frames that were decoded on the host."""

    treatment: FrameTransform

    def __call__(self, inputs: Inputs) -> dict[str, Node]:
        return {"video": self.treatment.apply(inputs.device("frames", "FHWC"), inputs)}


@dataclass(frozen=True)
class DecoderGraph:
    """`fn.decoders.video` on fragments. Each codec gets a pipeline of its own."""

    treatment: FrameTransform
    codec: str | None
    also_untreated: bool = False

    def __call__(self, inputs: Inputs) -> dict[str, Node]:
        video = fn.decoders.video(
            inputs.host("fragment"),
            start_frame=inputs.host("start_frame"),
            end_frame=inputs.host("end_frame"),
            pad_mode="none",  # so that a short fragment shows in the shape and not as black frames
            affine=False,
            device="mixed" if inputs.gpu else "cpu",
        )
        outputs = {"video": self.treatment.apply(video, inputs), "shape": video.shape()}
        if self.also_untreated:
            outputs["untreated"] = fn.pad(video, axes=[0])
        return outputs


@dataclass(frozen=True)
class ReaderGraph:
    """DALI's video reader over a list of `path label start end` rows, one sample each."""

    treatment: FrameTransform
    file_list: str
    longest: int

    def __call__(self, inputs: Inputs) -> dict[str, Node]:
        common = {
            "file_list": self.file_list,
            "sequence_length": self.longest,
            "enable_frame_num": "sequence",
            "random_shuffle": False,
        }
        if inputs.gpu:
            video, labels, numbers = fn.readers.video(
                device="gpu",
                file_list_frame_num=True,
                file_list_include_preceding_frame=True,  # no effect here, but it warns if unset
                pad_sequences=True,
                **common,
            )
        else:
            video, labels, numbers = fn.experimental.readers.video(
                device="cpu",
                file_list_format="frames",
                file_list_include_end=False,
                pad_mode="constant",
                **common,
            )
        video = fn.slice(video, start=[0], shape=inputs.host("length"), axes=[0])
        return {"video": self.treatment.apply(video, inputs), "label": labels, "numbers": numbers}

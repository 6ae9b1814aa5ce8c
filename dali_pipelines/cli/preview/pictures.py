"""Arrays as pictures and sound that a page can hold inline."""

import base64
import io
from typing import Any

import av
import numpy as np
import soundfile
import torch

from python_ops.video.normalization import Normalization

_RAMP = np.array([(250, 230, 40), (240, 120, 60), (190, 50, 130), (80, 30, 160), (30, 40, 110)])
_MAP_PIXELS, _MAP_REACH_M = 420, 50.0
_FRAME_PIXELS = 224


def image_uri(image: np.ndarray) -> str:
    """(H, W, 3) uint8 as a PNG."""
    encoder: Any = av.CodecContext.create("png", "w")
    encoder.height, encoder.width, encoder.pix_fmt, encoder.thread_count = (
        *image.shape[:2],
        "rgb24",
        1,
    )
    frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(image), format="rgb24")
    return _uri("image/png", b"".join(map(bytes, encoder.encode(frame) + encoder.encode())))


def audio_uri(audio: np.ndarray, rate: int) -> str:
    file = io.BytesIO()
    soundfile.write(file, np.clip(audio, -1, 1), rate, format="WAV")
    return _uri("audio/wav", file.getvalue())


def frame_image(frame: torch.Tensor, normalization: Normalization | None) -> np.ndarray:
    """A batch's (H, W, 1 or 3) frame as uint8 RGB, shrunk to the size that the page needs."""
    pixels = frame.float().movedim(-1, 0)[None]
    if (scale := _FRAME_PIXELS / max(frame.shape[:2])) < 1:
        size = [max(1, round(side * scale)) for side in frame.shape[:2]]
        pixels = torch.nn.functional.interpolate(pixels, size, mode="bilinear", antialias=True)
    image = pixels[0].movedim(0, -1).numpy()
    if normalization:
        image = (image * normalization.std + normalization.mean) * 255
    return np.broadcast_to(image.round().clip(0, 255), (*image.shape[:2], 3)).astype(np.uint8)


def colours(fractions: np.ndarray) -> np.ndarray:
    steps = np.linspace(0, 1, len(_RAMP))
    return np.stack([np.interp(fractions, steps, ramp) for ramp in _RAMP.T], -1).astype(np.uint8)


def range_image(sweep: np.ndarray) -> np.ndarray:
    """Near is yellow, far is blue, and no return is black."""
    return colours(np.sqrt(np.clip((sweep + 1) / 2, 0, 1))) * (sweep > -1)[..., None]


def birds_eye(sweep: np.ndarray, rays: np.ndarray, nearest: float, farthest: float) -> np.ndarray:
    """The returns from above, +x up and +y left, coloured by height."""
    metres = (sweep + 1) / 2 * (farthest - nearest) + nearest
    points = (rays * metres[..., None])[sweep > -1]
    points = points[(np.abs(points[:, :2]) < _MAP_REACH_M).all(1)]
    points = points[np.argsort(points[:, 2])]
    cells = ((_MAP_REACH_M - points[:, :2]) / (2 * _MAP_REACH_M) * (_MAP_PIXELS - 1)).astype(int)
    image = np.zeros((_MAP_PIXELS, _MAP_PIXELS, 3), np.uint8)
    image[cells[:, 0], cells[:, 1]] = colours(0.7 - np.clip((points[:, 2] + 2) / 6, 0, 0.7))
    return image


def _uri(kind: str, content: bytes) -> str:
    return f"data:{kind};base64,{base64.b64encode(content).decode()}"

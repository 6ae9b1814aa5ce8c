"""Compares a contender's batches with the reference."""

from collections.abc import Collection
from pathlib import Path

import torch

from benchmarks.gpu.cases import Batch

PIXEL_TOLERANCE = 3.0
"""The mean absolute difference that a frame may have, of 255."""
VALUE_TOLERANCE = 1e-5
"""The absolute difference that any other value may have."""


class WrongOutput(Exception):
    pass


def save_reference(folder: Path, batches: list[Batch]) -> None:
    torch.save(batches, folder / "reference.pt")


def load_reference(folder: Path) -> list[Batch]:
    return torch.load(folder / "reference.pt", weights_only=True)


def taken_for_bt601(frames: torch.Tensor) -> torch.Tensor:
    """What a decoder that ignores the tag makes of these uint8 RGB frames of a BT.709 file."""

    def to_ycbcr(red: float, blue: float) -> torch.Tensor:
        luma, unit = torch.tensor([red, 1 - red - blue, blue]), torch.eye(3)
        return torch.stack([luma, (unit[2] - luma) / (1 - blue), (unit[0] - luma) / (1 - red)])

    matrix = to_ycbcr(0.299, 0.114).inverse() @ to_ycbcr(0.2126, 0.0722)
    return (frames.float() @ matrix.T).round().clamp(0, 255).byte()


def compare(
    batches: list[Batch], reference: list[Batch], device: str, omits: Collection[str] = ()
) -> dict[str, float]:
    """The largest difference under each key of the reference, except those in `omits`."""
    worst: dict[str, float] = {}
    for batch, wanted in zip(batches, reference, strict=True):
        for key in wanted:
            if key not in omits:
                difference = _difference(key, batch.get(key), wanted[key], device)
                worst[key] = max(worst.get(key, 0.0), difference)
    return worst


def _difference(key: str, found: torch.Tensor | None, wanted: torch.Tensor, device: str) -> float:
    if found is None:
        raise WrongOutput(f"{key} is missing")
    form = found.device.type, found.dtype, tuple(found.shape)
    if form != (wanted_form := (device, wanted.dtype, tuple(wanted.shape))):
        raise WrongOutput(f"{key} is {form}, not {wanted_form}")
    found = found.cpu()  # Comparing on the GPU would add to its peak memory.
    if wanted.dtype == torch.uint8:
        frames = zip(found.flatten(0, 1), wanted.flatten(0, 1), strict=True)
        difference = max(float((a.float() - b).abs().mean()) for a, b in frames)
        allowed = PIXEL_TOLERANCE
    else:
        difference, allowed = float((found - wanted).abs().max()), VALUE_TOLERANCE
    if not difference <= allowed:  # NaN fails too.
        raise WrongOutput(f"{key} is off by {difference:.3g}, where {allowed:g} is allowed")
    return difference

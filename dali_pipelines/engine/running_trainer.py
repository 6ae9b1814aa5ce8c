"""The Lightning trainer that is running, which our callback notes in any job. Keep this light."""

import weakref
from typing import Any

_trainer: "weakref.ref[Any] | None" = None


def note(trainer: Any) -> None:
    global _trainer
    _trainer = weakref.ref(trainer)


def devices_per_node() -> int | None:
    """Lightning puts this into no environment variable."""
    trainer = _trainer and _trainer()
    return trainer.num_devices if trainer and not trainer.state.stopped else None

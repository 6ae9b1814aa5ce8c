"""The loaders in Hugging Face's Accelerate and `Trainer`. docs/trainers.md has examples."""

from typing import TYPE_CHECKING, Any

from dali_pipelines.huggingface.accelerator import prepare

if TYPE_CHECKING:
    from dali_pipelines.huggingface.trainer import Trainer

__all__ = ["Trainer", "prepare"]


def __getattr__(name: str) -> Any:
    if name != "Trainer":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from dali_pipelines.huggingface.trainer import Trainer  # `prepare` needs no Transformers.

    return Trainer

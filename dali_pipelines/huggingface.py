"""The loaders in Hugging Face's Accelerate and `Trainer`. docs/trainers.md has examples."""

from typing import TYPE_CHECKING, Any

from dali_pipelines.integrations.accelerator import prepare

if TYPE_CHECKING:
    from dali_pipelines.integrations.trainer import Seq2SeqTrainer, Trainer

__all__ = ["Seq2SeqTrainer", "Trainer", "prepare"]


def __getattr__(name: str) -> Any:
    if name not in ("Trainer", "Seq2SeqTrainer"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from dali_pipelines.integrations import trainer  # `prepare` needs no Transformers.

    return getattr(trainer, name)

"""The config, and the data and tiny random models that its paths point to."""

from pathlib import Path
from typing import Any

import tokenizers
import transformers
from lhotse import CutSet
from nemo.collections.asr.models import EncDecCTCModel
from omegaconf import OmegaConf

from python_ops.synthetic.duplex import write_conversations
from python_ops.synthetic.text import WORDS

TRAINING_CUTS, VALIDATION_CUTS = 50, {"calls": 3, "chats": 2}
_BLOCK = {"sample_rate": 16000, "seed": 42, "shard_seed": "randomized"}
_ASR = "nemo.collections.asr.modules"
STOCK = {
    "model": {
        "pretrained_weights": True, "source_sample_rate": 16000, "text_loss_weight": 1.0,
        "perception": {
            "modality_adapter": {
                "_target_": "nemo.collections.speechlm2.modules.perception.IdentityConnector",
                "d_model": 512,
            },
        },
        "optimizer": {"_target_": "torch.optim.AdamW", "lr": 3e-4},
    },
    "trainer": {
        "precision": "bf16-true", "logger": False, "enable_checkpointing": False,
        "use_distributed_sampler": False, "max_steps": 10**6, "limit_train_batches": 100,
        "val_check_interval": 100, "limit_val_batches": 10, "num_sanity_val_steps": 1,
        "strategy": {
            "_target_": "lightning.pytorch.strategies.DDPStrategy", "find_unused_parameters": True,
        },
    },
    "data": {
        "frame_length": 0.08, "source_sample_rate": 16000,
        "input_roles": ["user", "User"], "output_roles": ["agent", "Assistant"],
        "train_ds": {
            **_BLOCK, "input_cfg": [{"type": "lhotse_shar"}], "num_workers": 2, "batch_size": 4,
        },
        "validation_ds": {**_BLOCK, "batch_size": 1},
    },
    "exp_manager": {
        "explicit_log_dir": "${model.validation_save_path}", "create_tensorboard_logger": False,
        "resume_if_exists": True, "resume_ignore_no_checkpoint": True,
        "checkpoint_callback_params": {
            "filename": "{step}", "monitor": "val_bleu", "mode": "max", "every_n_epochs": 1,
            "save_top_k": 1, "always_save_nemo": False, "save_nemo_on_train_end": False,
        },
    },
}  # fmt: skip
"""The values of NeMo's `duplex_stt.yaml` that bear on data, epochs and checkpoints."""


def with_paths(config: Any, folder: Path) -> Any:
    """The config with its paths filled in, for two CPU processes."""
    config.trainer.update(accelerator="cpu", devices=2)
    # The config monitors val_bleu, which NeMo 3.0.0's model does not log, whatever its loader.
    config.exp_manager.checkpoint_callback_params.monitor = "val_txt_bleu"
    config.model.update(pretrained_llm=_llm(folder / "llm"), pretrained_asr=_asr(folder / "a.nemo"))
    config.data.train_ds.input_cfg[0].shar_path = _shar(folder / "train", TRAINING_CUTS)
    config.data.validation_ds.datasets = {
        name: {"shar_path": _shar(folder / name, count)} for name, count in VALIDATION_CUTS.items()
    }
    return config


def _shar(folder: Path, count: int) -> str:
    cuts = CutSet.from_file(write_conversations(folder.with_suffix(".loose"), count))
    folder.mkdir()
    cuts.to_shar(folder, {"recording": "wav"}, shard_size=20)
    return str(folder)


def _llm(folder: Path) -> str:
    special = {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>", "pad_token": "<pad>"}
    ids = {word: number for number, word in enumerate([*special.values(), *WORDS])}
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(ids, "<unk>"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, **special).save_pretrained(folder)
    shape = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
    settings = transformers.LlamaConfig(vocab_size=len(ids), num_hidden_layers=1, **shape)
    transformers.LlamaForCausalLM(settings).save_pretrained(folder)
    return str(folder)


def _asr(path: Path) -> str:
    """A FastConformer of one layer, as wide as the config's adapter expects."""
    parts = {
        "preprocessor": {"_target_": f"{_ASR}.AudioToMelSpectrogramPreprocessor", "features": 16},
        "encoder": {
            "_target_": f"{_ASR}.ConformerEncoder", "feat_in": 16, "n_layers": 1, "d_model": 512,
            "subsampling": "dw_striding", "subsampling_factor": 8, "subsampling_conv_channels": 4,
            "ff_expansion_factor": 1,
        },
        "decoder": {
            "_target_": f"{_ASR}.ConvASRDecoder", "feat_in": 512, "num_classes": 1,
            "vocabulary": ["a"],
        },
    }  # fmt: skip
    EncDecCTCModel(OmegaConf.create(parts)).save_to(str(path))
    return str(path)

"""Fine-tune Whisper with Transformers' `Seq2SeqTrainer`, and report the word error rate.

python examples/whisper_finetune.py [TRAIN_MANIFEST TEST_MANIFEST] [--steps 500] [--batch-size 16]

It needs `pip install '.[huggingface]' jiwer`. Without manifests it learns a few made-up words that
are tones, and is tested on those same utterances.
"""

import argparse
import tempfile
from pathlib import Path

import jiwer
import numpy as np
import transformers

from dali_pipelines import LogMel, SpeechLoader
from dali_pipelines.huggingface import Seq2SeqTrainer
from python_ops.synthetic.speech import write_utterances

MODEL = "openai/whisper-tiny"
IGNORED = -100  # The loss leaves this label out.
MOST_TOKENS = 128


def with_labels(sample: dict, rng: np.random.Generator) -> dict:
    """The model puts the first token, start of transcript, before its labels itself."""
    return sample | {"labels": sample["tokens"][1:]}


def train(
    train_data: str | Path, test_data: str | Path, steps: int, batch_size: int, rate: float
) -> tuple[float, float]:
    """Returns the word error rates before and after."""
    tokenizer = transformers.WhisperTokenizer.from_pretrained(
        MODEL, language="en", task="transcribe"
    )
    model = transformers.WhisperForConditionalGeneration.from_pretrained(MODEL)
    model.generation_config.update(language="en", task="transcribe", forced_decoder_ids=None)
    model.freeze_encoder()  # This makes it quick enough for a CPU.

    def open_loader(data: str | Path, train: bool) -> SpeechLoader:
        return SpeechLoader(
            data,
            tokenizer=tokenizer,
            features=LogMel.whisper(),  # The trainer hands them on as `input_features`.
            map=with_labels,
            pad={"labels": IGNORED},
            max_duration=30,
            batch_size=batch_size,
            train=train,
        )

    def word_error_rate(output: transformers.EvalPrediction) -> dict[str, float]:
        def texts(ids: np.ndarray) -> list[str]:
            known = np.where(ids == IGNORED, tokenizer.pad_token_id, ids)
            decoded = tokenizer.batch_decode(known, skip_special_tokens=True)
            return [jiwer.RemovePunctuation()(text).lower() for text in decoded]

        return {"wer": jiwer.wer(texts(output.label_ids), texts(output.predictions))}

    with tempfile.TemporaryDirectory() as folder:
        arguments = transformers.Seq2SeqTrainingArguments(
            folder,
            max_steps=steps,
            learning_rate=rate,
            predict_with_generate=True,
            generation_max_length=MOST_TOKENS,
            save_strategy="no",
            report_to="none",
        )
        trainer = Seq2SeqTrainer(
            model,
            arguments,
            train_dataset=open_loader(train_data, True),
            eval_dataset=open_loader(test_data, False),
            compute_metrics=word_error_rate,
        )
        before = trainer.evaluate()["eval_wer"]
        trainer.train()
        return before, trainer.evaluate()["eval_wer"]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("manifests", nargs="*")
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--batch-size", type=int, default=2)
    parser.add_argument("--learning-rate", type=float, default=3e-5)
    given = parser.parse_args()
    if len(given.manifests) not in (0, 2):
        parser.error("give a manifest to train on and one to test on, or none")
    with tempfile.TemporaryDirectory() as made_up:
        manifests = given.manifests or [write_utterances(Path(made_up), 2)] * 2
        rates = train(*manifests, given.steps, given.batch_size, given.learning_rate)
    print("word error rate {:.1%} before, {:.1%} after".format(*rates))

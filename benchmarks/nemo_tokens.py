"""Token channels, lengths, texts and prompts against NeMo's, on 1,000 random conversations."""

import itertools
import re
from pathlib import Path
from typing import Any

import numpy as np
import soundfile

from benchmarks import data
from benchmarks.harness import Contender, run
from python_ops.synthetic.text import WORDS, write_tokenizer

COUNT = 1000
_BYTE_LEVEL = "FacebookAI/roberta-base"
_VOCABULARY = [*WORDS, "Hello,", "don't", "naïve", "42", "extraordinarily", "ok?"]
_LAYOUTS = [  # predict_user_text, then cfg
    (False, {"add_mcq_val_prompt": True}),
    (True, {"word_align_position": "left"}),
    (True, {"word_align_position": "right", "prepend_word_space": False}),
]


def _turn(rng: np.random.Generator, speaker: str, start: float, seconds: float) -> dict:
    words = rng.choice(_VOCABULARY, rng.integers(1, 14)).tolist()
    if speaker == "user" or rng.random() < 0.3:
        marks = np.sort(rng.integers(0, seconds / 0.08 + 1, (2 * len(words)))).reshape(-1, 2)
        words = [f"<|{s}|> {word} <|{e}|>" for word, (s, e) in zip(words, marks, strict=True)]
    return {"speaker": speaker, "start": start, "duration": seconds, "text": " ".join(words)}


@data.made_once
def random_cuts(folder: Path) -> None:
    """Turns too short for their text, overlaps between roles, and turns that end with the cut."""
    rng, cuts = np.random.default_rng(0), []
    for number in range(COUNT):
        samples, turns = int(rng.integers(2 * data.RATE, 25 * data.RATE)), []
        for speaker in "user", "agent":
            start, total = round(rng.uniform(0, 1.5), 3), samples / data.RATE
            while start < total - 0.2:
                seconds = min(round(rng.uniform(0.2, 7), 3), total - start)
                turns.append(_turn(rng, speaker, start, seconds))
                start = round(start + seconds + rng.choice([0, rng.uniform(0, 5)]), 3)
        soundfile.write(path := folder / f"{number}.flac", np.zeros(samples), data.RATE)
        custom = {"system_prompt": f"Be {rng.choice(_VOCABULARY)}"} if rng.random() < 0.15 else {}
        turns.sort(key=lambda turn: turn["start"])
        cuts.append(data.cut(f"talk{number}", path, samples, turns, **custom))
    data.write_lines(folder / "cuts.jsonl", cuts)
    # NeMo's arithmetic moves some marks a frame early. Our copy of the cuts has them moved already.
    for turn in (t for cut in cuts for t in cut["supervisions"] if t["speaker"] == "user"):
        turn["text"] = re.sub(
            r"(?<=<\|)\d+", lambda m: str(int(int(m[0]) * 0.08 / 0.08)), turn["text"]
        )
    data.write_lines(folder / "slipped.jsonl", cuts)
    write_tokenizer(folder)


def compare(nemo_python: str) -> dict[str, int]:
    import transformers

    from dali_pipelines import DuplexLoader

    folder, compared, mismatches = random_cuts(), 0, 0
    for name, (predict, cfg) in itertools.product(
        [f"{folder}/tokenizer.model", _BYTE_LEVEL], _LAYOUTS
    ):
        settings: dict[str, Any] = {"cfg": cfg, "model_cfg": {"predict_user_text": predict}}
        order = {"cuts": f"{folder}/cuts.jsonl", "tokenizer": name, **settings}
        expected = run(Contender("NeMo", "nemo_peer.tokens", order, python=nemo_python))
        tokenizer = (
            transformers.AutoTokenizer.from_pretrained(name) if name == _BYTE_LEVEL else name
        )
        loader = DuplexLoader(
            f"{folder}/slipped.jsonl", tokenizer=tokenizer, batch_size=8, train=False, **settings
        )
        for batch, theirs in zip(loader, expected, strict=True):
            ours = {
                k: v if isinstance(v, list) else v.tolist() for k, v in batch["audio_data"].items()
            }
            for row, cut_id in enumerate(theirs["sample_id"]):
                keys = sorted((ours.keys() | theirs.keys()) - {"source_audio"})
                wrong = [
                    k
                    for k in keys
                    if k not in ours or k not in theirs or ours[k][row] != theirs[k][row]
                ]
                compared, mismatches = compared + 1, mismatches + bool(wrong)
                if wrong and mismatches < 10:
                    print(f"{cut_id} differs in {wrong} with {name}, {settings}")
    return {"compared": compared, "mismatches": mismatches}

"""Token channels, lengths, texts and prompts against NeMo's, on 1,000 random conversations."""

import itertools
import re
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import soundfile

from benchmarks import data
from benchmarks.harness import Contender, run
from dali_pipelines import DuplexLoader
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
def random_conversations(folder: Path) -> None:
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
        # The sound has a generator of its own, so that it changes no turn.
        user, agent = np.random.default_rng(number).integers(-999, 999, (2, samples), np.int16)
        soundfile.write(path := folder / f"{number}.wav", user, data.RATE)
        soundfile.write(target := folder / f"{number}-agent.wav", agent, data.RATE)
        custom = {"system_prompt": f"Be {rng.choice(_VOCABULARY)}"} if rng.random() < 0.15 else {}
        custom["target_audio"] = data.recording(f"agent{number}", target, samples)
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
    folder, compared, mismatches = random_conversations(), 0, 0
    for name, (predict, cfg) in itertools.product(
        [f"{folder}/tokenizer.model", _BYTE_LEVEL], _LAYOUTS
    ):
        settings: dict[str, Any] = {"cfg": cfg, "model_cfg": {"predict_user_text": predict}}
        order = {"cuts": f"{folder}/cuts.jsonl", "tokenizer": name, **settings}
        expected = run(Contender("NeMo", "nemo_peer.tokens", order, python=nemo_python))
        settings |= {"tokenizer": _tokenizer(name), "batch_size": 8, "train": False}
        loader = DuplexLoader(f"{folder}/slipped.jsonl", **settings)
        for batch, theirs in zip(loader, expected, strict=True):
            del batch["audio_data"]["source_audio"]
            compared += len(theirs["sample_id"])
            mismatches += _differing(batch["audio_data"], theirs)
    return {"compared": compared, "mismatches": mismatches}


def compare_speech_to_speech(nemo_python: str) -> dict[str, float]:
    """With the agent's audio at its own rate, and then resampled, when only its lengths count."""
    folder, compared, mismatches, worst = random_conversations(), 0, 0, 0.0
    for name, rate in (f"{folder}/tokenizer.model", data.RATE), (_BYTE_LEVEL, data.TARGET_RATE):
        cuts, audio = f"{folder}/cuts.jsonl", rate == data.RATE
        options = {"batch_size": 8, "train": False, "device": "cpu", "target_sample_rate": rate}
        loader = DuplexLoader(cuts, tokenizer=_tokenizer(name), batch_format="s2s", **options)
        with tempfile.TemporaryDirectory(dir=data.WORK) as saved:
            order = {"cuts": cuts, "tokenizer": name, "target_rate": rate}
            order |= {"folder": saved, "audio": audio}
            expected = run(
                Contender("NeMo", "nemo_peer.speech_to_speech", order, python=nemo_python)
            )
            for number, (batch, theirs) in enumerate(zip(loader, expected, strict=True)):
                sides = {key: batch.pop(key).numpy() for key in ("source_audio", "target_audio")}
                for key, values in np.load(f"{saved}/{number}.npz").items() if audio else ():
                    worst = max(worst, float(np.abs(values - sides[key]).max()))
                compared, mismatches = compared + 8, mismatches + _differing(batch, theirs)
    return {"compared": compared, "mismatches": mismatches, "audio": worst}


def _tokenizer(name: str) -> Any:
    import transformers

    return transformers.AutoTokenizer.from_pretrained(name) if name == _BYTE_LEVEL else name


def _differing(batch: dict[str, Any], theirs: dict[str, list]) -> int:
    """How many rows differ in any key."""
    ours = {k: v if isinstance(v, list) else v.tolist() for k, v in batch.items()}
    count, keys = 0, sorted(ours.keys() | theirs.keys())
    for row, text in enumerate(theirs["target_texts"]):
        wrong = [
            k for k in keys if k not in ours or k not in theirs or ours[k][row] != theirs[k][row]
        ]
        if wrong:
            count += 1
            print(f"The row with the text {text!r} differs in {wrong}")
    return count

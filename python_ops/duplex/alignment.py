"""Forced alignment: time marks for a turn's words, from a CTC model."""

import math
from collections.abc import Container
from typing import Any

import numpy as np

from python_ops.cuts.audio import AudioReader
from python_ops.cuts.conversation.marks import MarkedWords, format_marks, has_marks
from python_ops.cuts.conversation.structs import GRACE_SECONDS, Conversation, Turn
from python_ops.errors import blame
from python_ops.media.audio.mono import resample
from python_ops.media.audio.timing import sample_count
from python_ops.storage.tar.reading import FileRef
from python_ops.text import english
from python_ops.workers.lock import Lock

_RATE = 16000
_WINDOW_SECONDS = 30  # Attention over a longer turn would take too much memory.

_MOST_CELLS = 2**28


class Aligner:
    """The model loads on first need, so a run whose turns are all cached never loads it."""

    def __init__(self, model: str, frame_length: float, reader: AudioReader) -> None:
        try:
            import transformers  # noqa: F401
        except ImportError:
            raise ImportError("forced alignment needs the extra: pip install '.[align]'") from None
        self._name, self._frame_length, self._reader = model, frame_length, reader
        self._model: Any = None
        self._lock = Lock()

    def __reduce__(self) -> tuple:
        return Aligner, (self._name, self._frame_length, self._reader)  # The model is not pickled.

    def marked_texts(
        self, talk: Conversation, wanted: Container[int], device: str
    ) -> dict[int, str | None]:
        """The `wanted` turns that lacked time marks, by their number: each one's text with marks,
        or None where it cannot be aligned."""
        turns = {
            number: turn
            for number, turn in enumerate(talk.turns)
            if number in wanted and turn.text.strip() and not has_marks(turn.text)
        }
        if not turns:
            return {}

        def align() -> dict[int, str | None]:
            audio = self._reader.read(talk, self._reader.length(talk, _RATE), _RATE)
            with self._lock:
                self._load(device)
                return {number: self._align(audio, turn) for number, turn in turns.items()}

        key = (self._name, self._frame_length, self._reader.channel, turns, self._identity(talk))
        return self._reader.storage.cache.load_value("alignment", key, dict[int, str | None], align)

    def _identity(self, talk: Conversation) -> object:
        with blame(talk.file, f"cut {talk.id}"):
            paths = [track.path for track in talk.audio.tracks if track.data is None]
            return talk.audio, [FileRef(path).identity(self._reader.storage) for path in paths]

    def _load(self, device: str) -> None:
        if self._model is not None:
            return
        import transformers

        processor = transformers.AutoProcessor.from_pretrained(self._name)
        self._features, tokenizer = processor.feature_extractor, processor.tokenizer
        self._vocabulary = {symbol.lower(): id_ for symbol, id_ in tokenizer.get_vocab().items()}
        self._blank = tokenizer.pad_token_id
        self._gap = self._vocabulary.pop(getattr(tokenizer, "word_delimiter_token", "|"), None)
        # Safetensors only: the other format is a pickle.
        model = transformers.AutoModelForCTC.from_pretrained(self._name, use_safetensors=True)
        self._model = model.to(device).eval()

    def _align(self, audio: np.ndarray, turn: Turn) -> str | None:
        if turn.overhang and max(turn.overhang.before, turn.overhang.after) > GRACE_SECONDS:
            return None  # Some of its words are not in this audio.
        begin = max(0.0, turn.start)
        speech = audio[sample_count(begin, _RATE) : max(0, sample_count(turn.end, _RATE))]
        labels: list[int] = []
        pairs: list[tuple[int, int, list[str]]] = []
        soundless: list[str] = []
        for word in turn.text.split():
            if spelled := self._spell(word):
                labels += [self._gap] * (bool(labels) and self._gap is not None)
                pairs.append((len(labels), len(labels) + len(spelled) - 1, [*soundless, word]))
                labels, soundless = labels + spelled, []
            else:  # A dash or an emoji has no sound, and shares its neighbour's marks.
                (pairs[-1][2] if pairs else soundless).append(word)
        if not labels or len(speech) < _RATE // 20 or not speech.any():
            return None
        log_probs, step = self._log_probs(speech)
        bounds = best_path(log_probs, labels, self._blank)
        if bounds is None:
            return None

        def mark(frame: int) -> int:
            return math.floor((begin - turn.start + frame * step) / self._frame_length + 1e-9)

        return format_marks(
            [
                MarkedWords(mark(bounds[first, 0]), mark(bounds[last, 1]), words)
                for first, last, words in pairs
            ]
        )

    def _spell(self, word: str) -> list[int]:
        """The model's labels for a word, with numbers and symbols spelled out as they are said."""
        text = word.lower()
        unspelled = any(c not in self._vocabulary and (c.isalnum() or c in "&+%") for c in text)
        if unspelled and "a" in self._vocabulary:
            text = english.normalize(text, "'")
        known = self._vocabulary | ({} if self._gap is None else {" ": self._gap})
        return [
            known[symbol] for symbol in text if symbol in known and known[symbol] != self._blank
        ]

    def _log_probs(self, speech: np.ndarray) -> tuple[np.ndarray, float]:
        """Log-probabilities (frames, labels), and the seconds that a frame lasts."""
        import torch

        rate = self._features.sampling_rate
        speech = resample(speech, _RATE, rate)
        hop = getattr(self._model.config, "inputs_to_logits_ratio", None) or rate // 50
        size = hop * math.ceil(len(speech) / hop / math.ceil(len(speech) / rate / _WINDOW_SECONDS))
        outputs = []
        for start in range(0, len(speech), size):
            # Half a hop more completes the window's last frame, so that windows join exactly.
            window = speech[start : start + size + hop // 2]
            inputs = self._features(window, sampling_rate=rate, return_tensors="pt")
            with torch.inference_mode():
                logits = self._model(**inputs.to(self._model.device)).logits[0]
            outputs.append(logits.float().log_softmax(-1).cpu().numpy())
        return np.concatenate(outputs), hop / rate


def best_path(log_probs: np.ndarray, labels: list[int], blank: int) -> np.ndarray | None:
    """The most likely alignment: (labels, 2), each label's first frame and the one after its last.

    None if they cannot fit. State 2i + 1 is label i, and the even states are the blanks between.
    """
    states = np.full(2 * len(labels) + 1, blank)
    states[1::2] = labels
    if len(log_probs) < len(labels) or len(log_probs) * len(states) > _MOST_CELLS:
        return None
    # A path may skip a blank, unless it separates two equal labels.
    leap = np.where(states[2:] != states[:-2], 0.0, -np.inf)
    moves = np.zeros((len(log_probs), len(states)), np.int8)
    options = np.full((3, len(states)), -np.inf)
    scores = np.full(len(states), -np.inf)
    scores[:2] = log_probs[0, states[:2]]
    for frame in range(1, len(log_probs)):
        options[0], options[1, 1:], options[2, 2:] = scores, scores[:-1], scores[:-2] + leap
        moves[frame] = options.argmax(0)
        scores = options.max(0) + log_probs[frame, states]
    state = len(states) - 2 + int(scores[-2:].argmax())
    if not np.isfinite(scores[state]):
        return None
    path = np.empty(len(log_probs), np.int64)
    for frame in reversed(range(len(log_probs))):
        path[frame] = state
        state -= int(moves[frame, state])
    wanted = np.arange(1, len(states), 2)
    return np.stack([np.searchsorted(path, wanted), np.searchsorted(path, wanted, "right")], 1)

"""Forced alignment with the real model, which is downloaded once."""

import itertools
import re

import av
import numpy as np
import pytest
import soundfile
from lhotse import CutSet

from python_ops.duplex.alignment import best_path
from tests.support.cli import command
from tests.support.duplex import EOS, Numbers, loader_of, make_cut, placed, rows, speechlike

PREDICT = {"predict_user_text": True}
ALIGN = {**PREDICT, "force_align_user_text": True}


def aligned_words(cuts, folder):
    """(start, word, end) for each turn of the first cut, from the command."""
    CutSet.from_cuts(cuts).to_file(folder / "cuts.jsonl")
    command("align", folder / "cuts.jsonl", folder / "aligned.jsonl.gz")
    turns = next(iter(CutSet.from_file(folder / "aligned.jsonl.gz"))).supervisions
    found = [re.findall(r"<\|(\d+)\|> (.+?) <\|(\d+)\|>", turn.text) for turn in turns]
    return [[(int(start), word, int(end)) for start, word, end in turn] for turn in found]


def test_the_best_path_follows_the_evidence():
    log_probs = np.log(np.eye(3)[[0, 1, 1, 0, 1, 2, 2, 0]] * 0.9 + 0.03)
    assert best_path(log_probs, [1, 1, 2], 0)[:, 0].tolist() == [1, 4, 5]
    assert best_path(log_probs[:3], [1, 1, 2], 0) is None


def test_words_keep_their_spelling_and_the_loader_agrees_with_the_command(tmp_path, monkeypatch):
    words = ["Take", "21,", "café!"]
    turns = [
        ("user", 0.4, 2.4, " ".join(words)),
        ("agent", 2.8, 0.4, "5"),
        ("user", 3.2, 0.06, "much too long"),
    ]
    cuts = [make_cut(tmp_path / "a.wav", speechlike(4), turns)]
    letters = Numbers()  # Words then have more tokens than their marks have frames.
    letters.text_to_ids = lambda text: [ord(letter) for letter in text]
    with loader_of(cuts, model_cfg=ALIGN, tokenizer=letters) as loader:
        (batch,) = loader
    assert loader.stats.turns_not_aligned == 1
    assert batch["audio_data"]["source_texts"] == ["Take 21, café! much too long"]
    monkeypatch.setattr("transformers.AutoProcessor", None)  # The results are cached by now.
    first, *others = aligned_words(cuts, tmp_path)
    assert [word for _, word, _ in first] == words and others == [[], []]
    (ahead,) = rows(tmp_path / "aligned.jsonl.gz", model_cfg=PREDICT, tokenizer=letters)
    assert "".join(chr(token) for token in ahead["source"] if token > EOS) == "Take 21, café!"
    assert ahead["source"] == batch["audio_data"]["source_tokens"][0].tolist()


def test_grid_words_start_where_its_annotators_put_them(tmp_path, real_data):
    with av.open(str(real_data / "grid" / "swwp2s.mpg")) as file:
        frames = list(file.decode(audio=0))
    audio = np.concatenate([frame.to_ndarray()[0] for frame in frames])
    lines = [
        line.split() for line in (real_data / "grid" / "swwp2s.align").read_text().splitlines()
    ]
    truth = [(int(start) / 25000, word) for start, _, word in lines if word not in ("sil", "sp")]
    turn = ("user", 0, len(audio) / frames[0].rate, " ".join(word for _, word in truth))
    (found,) = aligned_words(
        [make_cut(tmp_path / "a.wav", audio, [turn], frames[0].rate)], tmp_path
    )
    errors = [
        abs(mark * 0.08 - start) for (mark, _, _), (start, _) in zip(found, truth, strict=True)
    ]
    print(f"largest error: {max(errors):.3f} s")
    assert max(errors) <= 0.16


def test_librispeech_conversations_load_and_align(tmp_path, real_data):
    folder, pieces, turns = real_data / "librispeech", [], []
    lines = (folder / "237-134500.trans.txt").read_text().splitlines()
    said = dict(line.split(" ", 1) for line in lines)
    for path, who in zip(sorted(folder.glob("*.flac"))[:4], itertools.cycle(["user", "agent"])):
        audio = soundfile.read(path)[0]
        turns.append((who, sum(map(len, pieces)) / 16000, len(audio) / 16000, said[path.stem]))
        pieces += [audio * (who == "user"), np.zeros(4000)]
    (talk,) = rows([make_cut(tmp_path / "a.flac", np.concatenate(pieces), turns)], model_cfg=ALIGN)
    starts = [frame for frame, token in placed(talk["source"]).items() if token == 9]
    assert len(starts) == pytest.approx(sum(len(t[3].split()) for t in turns[::2]), abs=1)
    # A word's token lands one frame after its start, where there must be speech.
    assert all(np.abs(talk["audio"][(n - 1) * 1280 : (n + 1) * 1280]).max() > 0.01 for n in starts)


def test_the_command_hears_each_turn_on_its_own_channel(tmp_path):
    turns = [("User", 0.2, 1.6, "take this one"), ("agent", 0, 2, "5")]
    voices = np.stack([4 * speechlike(2, seed=5), speechlike(2)], axis=1)
    call = make_cut(tmp_path / "call.wav", voices, turns)
    call.supervisions[0].channel = 1
    alone = make_cut(tmp_path / "alone.wav", voices[:, 1], turns)
    expected = aligned_words([alone], tmp_path)
    assert len(expected[0]) == 3 and aligned_words([call], tmp_path) == expected

"""Cuts that Lhotse has taken from longer ones, and what `check` says of speech without text."""

import numpy as np
import pytest
import soundfile
from lhotse import CutSet
from lhotse.supervision import AlignmentItem

from tests.support.cli import command
from tests.support.duplex import BOS, EOS, loader_of, make_cut, rows, speechlike

RATE = 16000


def call(path, timed):
    """Twelve overlapping turns of four words. Each word sounds as many hundredths as it says."""
    audio, turns, words = np.zeros((34 * RATE, 2)), [], {}
    for n in range(12):
        start = round(2.7 * n, 2)
        own = {10 + 4 * n + k: start + 0.75 * k + 0.025 for k in range(4)}
        for word, at in own.items():
            audio[round(at * RATE) : round((at + 0.7) * RATE), n % 2] = word / 100
        turns.append((("user", "agent")[n % 2], start, 3, " ".join(map(str, own))))
        words |= own
    cut = make_cut(path, audio, turns)
    for n, turn in enumerate(cut.supervisions):
        turn.channel = n % 2
        if timed:
            items = [AlignmentItem(word, words[int(word)], 0.7) for word in turn.text.split()]
            turn.alignment = {"word": items}
    return cut, words


def said(row):
    return [token for token in row["source"] + row["target"] if token >= 10]


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("seconds", [3.1, 4, 5.8, 7.03])
@pytest.mark.parametrize("padded", [False, True])
def test_a_timed_word_comes_once_in_the_cut_that_holds_its_middle(tmp_path, seconds, padded):
    cut, words = call(tmp_path / "a.wav", timed=True)
    cuts = [
        each.pad(9, direction="both") if padded else each for each in cut.cut_into_windows(seconds)
    ]
    for number, row in enumerate(rows(cuts, batch_size=11)):
        inside = [word for word, at in words.items() if (at + 0.35) // seconds == number]
        assert sorted(said(row)) == inside
        assert sorted(map(int, f"{row['source_texts']} {row['target_texts']}".split())) == inside


def test_alignments_still_serve_once_shar_has_forgotten_where_the_cuts_began(tmp_path):
    cut, words = call(tmp_path / "a.wav", timed=True)
    (shar := tmp_path / "shar").mkdir()
    cut.cut_into_windows(7).to_shar(shar, {"recording": "wav"})
    assert sorted(word for row in rows(shar) for word in said(row)) == list(words)


def words_with_their_sound(loader):
    """Each sample must sound exactly the words that it has."""
    found = []
    for data in [batch["audio_data"] for batch in loader]:
        for side in "source", "target":
            for audio, tokens in zip(data[f"{side}_audio"], data[f"{side}_tokens"], strict=True):
                found += (written := tokens[tokens >= 10].tolist())
                assert np.unique(np.round(audio[audio > 0].numpy() * 100)).tolist() == written
    return found


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("seconds", [1.1, 4, 4.2, 5.8, 7.03])
def test_a_turn_without_times_comes_whole_in_the_cut_that_holds_its_middle(tmp_path, seconds):
    cut, words = call(tmp_path / "a.wav", timed=False)
    cuts = list(cut.cut_into_windows(seconds))
    loader = loader_of(cuts, target_sample_rate=RATE, batch_size=2)
    assert sorted(words_with_their_sound(loader)) == list(words)
    for number, row in enumerate(rows(cuts, batch_size=11)):
        own = [n for n in range(12) if round(2.7 * n + 1.5, 6) / seconds // 1 == number]
        assert sorted(said(row)) == [10 + 4 * n + k for n in own for k in range(4)]


@pytest.mark.parametrize("end", [4, 4.03, 4.07, 6])
def test_a_turn_that_its_cut_is_widened_for_has_its_eos(tmp_path, end):
    turns = [("user", 0, 0.5, "10"), ("agent", 0.5, end - 0.5, "20 21")]
    (row,) = rows([make_cut(tmp_path / "a.wav", np.zeros(6 * RATE), turns).truncate(duration=3.4)])
    assert [token for token in row["target"] if token] == [BOS, 20, 21, EOS]


@pytest.mark.parametrize("limit", ["max_duration", "max_batch_duration"])
@pytest.mark.parametrize("seconds", [4, 5.8, 7.03])
def test_under_a_limit_on_durations_such_a_turn_is_silenced_and_counted(tmp_path, seconds, limit):
    cut, words = call(tmp_path / "a.wav", timed=False)
    cuts = list(cut.cut_into_windows(seconds))
    loader = loader_of(cuts, target_sample_rate=RATE, batch_size=2, **{limit: 20})
    with pytest.warns(UserWarning, match="4 words of turn a-.* are left out and silenced"):
        found = words_with_their_sound(loader)
    assert len(set(found)) == len(found) == len(words) - loader.stats.words_left_out
    assert loader.stats.words_left_out == 4 * loader.stats.turns_left_out


@pytest.mark.parametrize("timed", [False, True])
def test_turns_that_lie_outside_their_cut_are_counted(tmp_path, timed):
    cut = call(tmp_path / "a.wav", timed)[0]
    cut.start, cut.duration = 13, 7
    cut.supervisions = cut.supervisions[5:7]  # Their times still count from the recording's start.
    loader = loader_of([cut])
    with pytest.warns(UserWarning, match="4 words of turn a-5 of a .which lies outside its cut"):
        list(loader)
    assert loader.stats.words_left_out == 8


def checked(folder, *cuts):
    CutSet.from_cuts(cuts).to_file(folder / "cuts.jsonl")
    return command("check", folder / "cuts.jsonl", "--json")


def test_check_counts_the_words_that_are_lost(tmp_path):
    cuts = call(tmp_path / "a.wav", timed=False)[0].cut_into_windows(20)
    assert checked(tmp_path, *cuts)["warnings"] == []
    report = command("check", tmp_path / "cuts.jsonl", "--json", "--set=max_duration=20")
    assert (report["words_left_out"], report["seconds_without_turn"]) == (4, 0)
    assert "4 words are left out and silenced, first those of turn a-7" in report["warnings"][0]


def assert_missing_turns_are_found(folder, speech, channels):
    """Four utterances by turns over a little noise, each heard faintly on the other channel."""
    audio = np.random.default_rng(0).normal(0, 0.001, (sum(map(len, speech)) + 9 * RATE, channels))
    turns, at = [], RATE
    for n, samples in enumerate(speech):
        audio[at : at + len(samples)] += 0.05 * samples[:, None]
        audio[at : at + len(samples), n % channels] += samples
        turns.append((("user", "agent")[n % 2], at / RATE, len(samples) / RATE, "10"))
        at += len(samples) + 2 * RATE
    cut = make_cut(folder / "a.wav", audio, turns)
    for n, turn in enumerate(cut.supervisions):
        turn.channel = n % channels
    assert checked(folder, cut)["warnings"] == []
    missing = cut.supervisions.pop()
    report = checked(folder, cut)
    assert missing.duration - 1.5 < report["seconds_without_turn"] < missing.duration + 0.1
    assert f"cut a, {('user', 'agent')[channels - 1]}'s audio" in report["warnings"][0]


@pytest.mark.parametrize("channels", [1, 2])
def test_check_finds_speech_that_has_no_turn(tmp_path, channels):
    assert_missing_turns_are_found(tmp_path, [speechlike(5, seed=n) for n in range(4)], channels)


@pytest.mark.parametrize("channels", [1, 2])
def test_check_finds_real_speech_that_has_no_turn(tmp_path, real_data, channels):
    speech = [soundfile.read(path)[0] for path in sorted(real_data.glob("librispeech/*.flac"))]
    long = [samples for samples in speech if len(samples) > 5 * RATE]
    assert_missing_turns_are_found(tmp_path, long[:4], channels)

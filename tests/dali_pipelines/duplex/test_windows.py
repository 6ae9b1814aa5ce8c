"""Long cuts as windows."""

from collections import Counter

import numpy as np
import pytest
import soundfile
from hypothesis import given, settings
from hypothesis import strategies as st
from lhotse import CutSet
from lhotse.supervision import AlignmentItem

from dali_pipelines import DataError, Source, from_config
from tests.support.duplex import BOS, Numbers, loader_of, make_cut, placed, rows, two_channel_cut
from tests.support.kinds import flat, through_json

SIDES = {"user_channel": 0, "agent_channel": 1, "target_sample_rate": 16000}
RATE = 16000


def windows_of(loader):
    """An epoch's windows in the order of time: start, and each side's audio and tokens."""
    found = []
    for data in (batch["audio_data"] for batch in loader):
        for n, start in enumerate(data["window_start"].tolist()):
            sides = [
                (
                    data[f"{side}_audio"][n, : data[f"{side}_audio_lens"][n]].numpy(),
                    data[f"{side}_tokens"][n, : data[f"{side}_token_lens"][n]].tolist(),
                )
                for side in ("source", "target")
            ]
            found.append((start, sides))
    return sorted(found, key=lambda window: window[0])


def assert_cover(windows, audio, longest):
    """They follow one another, and together are the recording, sample for sample."""
    at = 0
    for start, sides in windows:
        length = len(sides[0][0])
        assert round(start * RATE) == at and 0 < length <= longest * RATE
        for channel, (samples, _) in enumerate(sides):
            assert np.array_equal(samples, audio[at : at + length, channel])
        at += length
    assert at == len(audio)


def assert_speech_goes_with_text(windows, audio, longest, turns):
    """They leave no gap, and each is the recording, but for turns whose text it does not have."""
    at = 0
    for start, sides in windows:
        first, length = round(start * RATE), len(sides[0][0])
        assert first <= at and 0 < length <= longest * RATE
        for channel, (samples, tokens) in enumerate(sides):
            expected, sure = audio[first : first + length, channel].copy(), np.ones(length, bool)
            for own, begin, duration, text in turns:
                low, high = round(begin * RATE) - first, round((begin + duration) * RATE) - first
                if own == channel and high >= 0 and low <= length and int(text) not in tokens:
                    expected[max(0, low) : max(0, high)] = 0
                    for edge in low, high:  # to within a sample
                        sure[max(0, edge - 1) : max(0, edge + 1)] = False
            assert not (sure & (samples != expected)).any()
        at = max(at, first + length)
    assert at == len(audio)


def whole_turns(windows, turns):
    """Each turn's text is its own number. Those that appear must lie within their window."""
    seen = []
    for start, sides in windows:
        for channel, (samples, tokens) in enumerate(sides):
            for frame, token in placed(tokens).items():
                if token >= 10:
                    own_channel, begin, duration, _ = turns[token - 10]
                    assert own_channel == channel and tokens[frame - 1] == BOS
                    assert abs(start + (frame - 1) * 0.08 - begin) <= 0.0401
                    assert start - 1e-4 <= begin <= start + len(samples) / RATE - duration + 1e-4
                    seen.append(token)
    assert len(seen) == len(set(seen))
    return seen


def noise(seconds):
    return np.random.default_rng(0).integers(-999, 999, (round(seconds * RATE), 2)) / 32768


@pytest.fixture(scope="module")
def call(tmp_path_factory):
    """Three minutes of turns of up to 6 s, with pauses between most."""
    rng, turns, at = np.random.default_rng(1), [], 0.3
    while at < 173:
        turns.append(
            (len(turns) % 2, round(at, 3), round(rng.uniform(1, 6), 3), str(10 + len(turns)))
        )
        at += turns[-1][2] + rng.choice([0, 0.3, 1])
    path = tmp_path_factory.mktemp("call") / "call.wav"
    return two_channel_cut(path, 180, turns, audio := noise(180)), turns, audio


def test_every_epoch_covers_the_cut_between_turns_at_other_edges(call):
    cut, turns, audio = call
    loader, edges = loader_of([cut], window=20, train=True, max_batch_duration=60, **SIDES), []
    for _ in range(4):
        windows = windows_of(loader)
        assert_cover(windows, audio, 20)
        assert len(whole_turns(windows, turns)) == len(turns) and not loader.stats.turns_left_out
        assert (len(windows), loader.stats.batches) == (len(loader.dataset), len(loader))
        edges.append([start for start, _ in windows[1:]])
    assert len(windows) <= 12 and np.abs(np.diff(edges, axis=0)).mean() > 1
    still = loader_of([cut], window=20, **SIDES)
    assert [start for start, _ in windows_of(still)] == [start for start, _ in windows_of(still)]


@pytest.fixture(scope="module")
def minute(tmp_path_factory):
    return two_channel_cut(tmp_path_factory.mktemp("minute") / "a.wav", 60, [], noise(60))


@settings(max_examples=40)
@given(
    st.lists(st.tuples(st.floats(-3, 3), st.floats(0.2, 14)), min_size=2, max_size=30),
    st.floats(3, 60),
    st.floats(2, 20),
    st.booleans(),
)
def test_any_turns_are_whole_or_counted(minute, steps, seconds, window, train):
    cut, turns, ends = minute.truncate(duration=round(seconds, 4)), [], [0.0, 0.0]
    for number, (pause, duration) in enumerate(steps):
        channel = number % 2
        start = max(ends[channel] + 0.2, ends[1 - channel] + pause) if number > 1 else 0.0
        if (duration := min(duration, cut.duration - start)) >= 0.2:
            turns.append((channel, start, duration, str(10 + len(turns))))
            ends[channel] = start + duration
    raw = cut.to_dict() | {
        "supervisions": [
            {"id": "t", "recording_id": "a", "channel": c, "start": s, "duration": d, "text": text}
            for c, s, d, text in turns
        ]
    }
    cuts = CutSet.from_dicts([raw])
    with loader_of(cuts, window=window, train=train, batch_size=8, **SIDES) as loader:
        windows = windows_of(loader)
    assert_speech_goes_with_text(windows, noise(cut.duration), window, turns)
    assert len(whole_turns(windows, turns)) + loader.stats.turns_left_out == len(turns)


def overlapping_call(path, seconds=120):
    """Turns of up to 9 s, each of which begins before the last has ended."""
    rng, turns, at = np.random.default_rng(2), [], 0.0
    while at < seconds - 9:
        turns.append((len(turns) % 2, at, round(rng.uniform(2, 9), 3), str(10 + len(turns))))
        at = round(at + turns[-1][2] - rng.uniform(0.1, 0.8), 3)
    return two_channel_cut(path, seconds, turns, audio := noise(seconds)), turns, audio


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("train", [False, True])
def test_windows_overlap_a_little_so_that_every_turn_is_whole(tmp_path, train):
    cut, turns, audio = overlapping_call(tmp_path / "a.wav")
    loader, starts = loader_of([cut], window=20, train=train, batch_size=9, **SIDES), set()
    for _ in range(1 + 2 * train):
        windows = windows_of(loader)
        assert_speech_goes_with_text(windows, audio, 20, turns)
        assert len(whole_turns(windows, turns)) == len(turns)
        assert sum(len(sides[0][0]) for _, sides in windows) < (120 + len(windows)) * RATE
        starts.add(tuple(start for start, _ in windows))
    assert len(starts) == 1 + 2 * train


def test_alignments_and_letter_case_change_no_saved_state(tmp_path):
    """The digest and the count are those that commit 8c17b97 gives."""
    cut, _, _ = overlapping_call(tmp_path / "a.wav")
    for number, turn in enumerate(cut.supervisions):
        turn.speaker = ("user", "agent", "User", "agent")[number % 4]
        turn.alignment = {"word": [AlignmentItem(turn.text, turn.start + 1, 0.5)]}
    loader = loader_of([cut], window=9, batch_size=99)
    assert loader.state_dict()["plan"]["rows"] == "20 rows, digest 5426ba0d36e47007155c662b"
    (data,) = (batch["audio_data"] for batch in loader)
    words = " ".join(data["source_texts"] + data["target_texts"]).split()
    assert sorted(words) == [turn.text for turn in cut.supervisions]


@pytest.mark.parametrize("timed", ["marks", "alignment", "alignment, unasked"])
def test_a_turn_longer_than_a_window_keeps_its_timed_words_in_their_places(tmp_path, timed):
    times = {10 + n: 0.8 + 0.4 * n for n in range(90)}
    marks = " ".join(f"<|{5 * n}|> {10 + n} <|{5 * n + 4}|>" for n in range(90))
    turns = [(channel, 0.8, 36, marks if timed == "marks" else "") for channel in (0, 1)]
    cut = two_channel_cut(tmp_path / "a.wav", 40, turns, noise(40))
    for turn in cut.supervisions * (timed != "marks"):
        turn.alignment = {"word": [AlignmentItem(str(w), t, 0.32) for w, t in times.items()]}
    cfg = {"use_word_alignments": timed == "alignment"}
    options = {"cfg": cfg, "model_cfg": {"predict_user_text": True}, "train": True, **SIDES}
    loader, seen = loader_of([cut], window=10, **options), Counter()
    for start, ((samples, user), (_, agent)) in windows_of(loader):
        words = {token: frame for frame, token in placed(user).items() if token >= 10}
        assert [token for token in agent if token >= 10] == list(words)
        for word, frame in words.items():
            assert start - 1e-4 <= times[word] <= start + len(samples) / RATE - 0.32 + 1e-4
            assert abs(start + (frame - 1) * 0.08 - times[word]) <= 0.0401
        seen.update(list(words))
    assert seen == Counter(list(times)) and loader.stats.words_left_out == 0


def test_a_word_that_an_edge_cuts_comes_in_the_window_with_its_middle(tmp_path):
    marks = "<|0|> 10 <|5|> <|5|> 11 <|145|> <|145|> 12 <|150|>"
    cut = make_cut(tmp_path / "a.wav", noise(12), [("user", 0, 12, marks), ("agent", 0, 0.2, "20")])
    loader = loader_of([cut], window=10, batch_size=2)
    assert [batch["audio_data"]["source_texts"] for batch in loader] == [["10", "11 12"]]
    assert (loader.stats.words_left_out, loader.stats.turns_left_out) == (0, 0)


def test_words_that_an_alignment_lacks_are_kept(tmp_path):
    text = "Well, [laughs] it's twenty-one o'clock now"
    cut = make_cut(tmp_path / "a.wav", noise(12), [("user", 0, 12, text), ("agent", 0, 0.2, "20")])
    aligned = ["well", "its", "twenty", "one", "<unk>", "now", "uh"]
    words = [AlignmentItem(word, 1.7 * n, 0.3) for n, word in enumerate(aligned)]
    cut.supervisions[0].alignment = {"word": words}
    found = [row["source_texts"] for row in rows([cut], window=10)]
    assert len(found) == 2 and all(found) and " ".join(found) == text


def test_a_turn_that_no_window_can_hold_is_silenced_counted_and_warned_of(tmp_path):
    turns = [("user", 0.5, 0.5, "10"), ("agent", 2, 11, "20 21 22"), ("user", 4, 1, "11")]
    cut = make_cut(tmp_path / "a.wav", np.full(14 * RATE, 0.25), turns)
    cut.supervisions[1].alignment = {"word": [AlignmentItem("20", 100, 1)]}  # of no use
    loader = loader_of([cut], window=10, batch_size=9)
    with pytest.warns(UserWarning, match=r"3 words of cut a \(agent, 2.00 to 13.00 s\)"):
        (data,) = (batch["audio_data"] for batch in loader)
    pairs = zip(data["source_audio"], data["source_audio_lens"], strict=True)
    heard = np.concatenate([audio[:length] for audio, length in pairs])[RATE // 2 :: RATE] > 0
    assert np.flatnonzero(heard).tolist() == [0, 1, 4, 13]
    assert (loader.stats.words_left_out, loader.stats.turns_left_out) == (3, 1)


def test_passes_of_a_mix_cover_the_cut_across_epochs(call, tmp_path):
    cut, _, audio = call
    short = two_channel_cut(tmp_path / "s.wav", 1, [(0, 0, 0.4, "10"), (1, 0.5, 0.4, "11")])
    sources = [Source(CutSet.from_cuts([each]), weight=1) for each in (cut, short)]
    count = len(loader_of([cut], window=20, **SIDES).dataset)
    loader = loader_of(sources, window=20, train=True, samples_per_epoch=2, batch_size=2, **SIDES)
    for _ in range(2):
        windows = flat(windows_of(loader) for _ in range(count))
        long = [window for window in windows if len(window[1][0][0]) != RATE]
        assert_cover(sorted(long, key=lambda window: window[0]), audio, 20)


@pytest.mark.parametrize("form", ["shar", "transformed"])
def test_a_window_reads_only_its_part_of_the_cut(call, tmp_path, form):
    cut, turns, audio = call
    data = [cut.perturb_volume(1.0)]
    if form == "shar":
        CutSet.from_cuts([cut]).to_shar(data := tmp_path, {"recording": "flac"})
    loader = loader_of(data, window=20, max_sample_bytes=4 * 2 * 20 * RATE, **SIDES)
    windows = windows_of(loader)
    assert_cover(windows, audio, 20)
    assert len(whole_turns(windows, turns)) == len(turns)


def test_swapped_cuts_are_windowed_too(call):
    cut = call[0].truncate(duration=sum(call[1][11][1:3]) + 1e-3, preserve_id=True)
    cut.supervisions = cut.supervisions[:12]
    options = {"train": True, "shuffle": False, "aug_by_swap_role": True, **SIDES}
    whole = rows([cut], **options)[1]
    windows = [row for row in rows([cut], window=15, **options) if "swapped" in row["sample_id"]]
    assert len(windows) > 1
    for key in "source_audio", "target_audio":
        assert np.array_equal(np.concatenate([row[key] for row in windows]), whole[key])


def test_a_duration_in_milliseconds_is_one_bad_sample(call):
    wrong = CutSet.from_dicts([call[0].to_dict() | {"duration": 180_000}])
    loader = loader_of([call[0].truncate(duration=10), *wrong], window=30, **SIDES)
    assert len(loader) == 2
    with pytest.raises(DataError, match="in seconds"):
        list(loader)


def test_a_config_asks_for_windows(call, tmp_path):
    CutSet.from_cuts([call[0]]).to_file(path := str(tmp_path / "c.jsonl"))
    block = {"cuts_path": path, "cut_into_windows_duration": 20, "max_duration": 20, "seed": 0}
    options = {"tokenizer": Numbers(), **SIDES}
    assert_cover(windows_of(from_config(block, **options)), call[2], 20)
    with pytest.raises(ValueError, match="cut_into_windows_hop"):
        from_config(block | {"cut_into_windows_hop": 10}, **options)


def assert_two_ranks_resume_on_three(cut, audio, window, turns):
    def opened(rank, world, state=None):
        options = {"train": True, "batch_size": 2, "even_steps": False, **SIDES}
        loader = loader_of([cut], window=window, global_rank=rank, world_size=world, **options)
        loader.set_epoch(3) if state is None else loader.load_state_dict(state)
        return loader

    def times(windows):
        return [(start, [tokens for _, tokens in sides]) for start, sides in windows]

    before = [opened(rank, 2) for rank in range(2)]
    windows = flat(windows_of([next(iter(loader))]) for loader in before)
    state = through_json(before[0].state_dict())
    windows += flat(windows_of(opened(rank, 3, state)) for rank in range(3))
    windows.sort(key=lambda window: window[0])
    assert_speech_goes_with_text(windows, audio, window, turns)
    assert times(windows) == times(windows_of(opened(0, 1)))


def test_resume_from_two_ranks_to_three(call):
    assert_two_ranks_resume_on_three(call[0], call[2], 15, call[1])


def test_an_hour_of_real_speech_on_two_channels(real_data, tmp_path):
    files = sorted((real_data / "librispeech").glob("*.flac"))
    speech = [soundfile.read(file, dtype="float32")[0] for file in files]
    rng, audio = np.random.default_rng(0), np.zeros((3600 * RATE, 2), np.float32)
    turns, at = [], 0
    while at + len(said := speech[rng.integers(len(speech))]) < len(audio):
        channel = len(turns) % 2
        audio[at : at + len(said), channel] = said
        turns.append((channel, at / RATE, len(said) / RATE, str(10 + len(turns))))
        at += len(said) + round(rng.uniform(-0.2, 1) * RATE)
    cut = two_channel_cut(tmp_path / "hour.wav", 3600, turns, audio)
    loader = loader_of([cut], window=30, train=True, max_batch_duration=240, **SIDES)
    for _ in range(3):
        assert_speech_goes_with_text(windows := windows_of(loader), audio, 30, turns)
        assert len(whole_turns(windows, turns)) == len(turns)
    assert_two_ranks_resume_on_three(cut, audio, 30, turns)


def test_turns_that_overhang_a_long_cut_are_left_out_and_counted(tmp_path):
    turns = [(n % 2, 5 * n, 4, str(10 + n)) for n in range(6)]
    cut = two_channel_cut(tmp_path / "a.wav", 30, turns).truncate(offset=3, duration=23)
    loader = loader_of([cut], window=12, batch_size=9, **SIDES)
    (data,) = (batch["audio_data"] for batch in loader)
    assert " ".join(data["source_texts"] + data["target_texts"]).split() == ["12", "14", "11", "13"]
    assert loader.stats.turns_left_out == 2

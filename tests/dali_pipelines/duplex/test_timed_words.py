"""Either side's words at their times, moshi-finetune's data, and roles on several channels."""

import json

import numpy as np
import pytest
import soundfile
from lhotse import CutSet
from lhotse.supervision import AlignmentItem

from dali_pipelines import DataError, Source
from tests.support.cli import command
from tests.support.duplex import (
    BOS,
    EOS,
    loader_of,
    make_cut,
    placed,
    recording,
    rows,
    speechlike,
    two_channel_cut,
)
from tests.support.video import write_manifest

MARKED = [
    ("user", 0, 1.6, "<|0|> 10 <|2|> <|9|> 11 <|12|>"),
    ("agent", 2, 7.2, "<|0|> 20 <|2|> <|81|> 21 <|84|>"),
]


def word_frames(channel):
    return {token: frame for frame, token in placed(channel).items() if token > EOS}


@pytest.mark.parametrize(
    ("options", "user", "agent"),
    [
        ({}, 2, 27),
        ({"model_cfg": {"predict_user_text": True}}, 10, 27),
        ({"timed_words": "user"}, 10, 27),
        ({"timed_words": "agent"}, 2, 107),
        ({"timed_words": "both"}, 10, 107),
        ({"timed_words": "agent", "model_cfg": {"predict_user_text": True}}, 10, 107),
        ({"timed_words": "both", "batch_format": "s2s", "audio": False}, 10, 107),
    ],
)
def test_the_side_that_is_named_has_its_words_at_their_marks(tmp_path, options, user, agent):
    (batch,) = loader_of([make_cut(tmp_path / "a.wav", speechlike(10), MARKED)], **options)
    data = batch.get("audio_data", batch)
    assert word_frames(data["source_tokens"][0].tolist()) == {10: 1, 11: user}
    assert word_frames(data["target_tokens"][0].tolist()) == {20: 26, 21: agent}
    assert agent == 27 or data["target_texts"] == ["20 21"]


def test_word_alignments_need_no_further_option_and_untimed_turns_are_told(tmp_path):
    turns = [("user", 0, 1, "10 11"), ("agent", 2, 7.2, "20 21"), ("agent", 9.3, 0.5, "22 23")]
    cut = make_cut(tmp_path / "a.wav", speechlike(10), turns)
    with pytest.raises(ValueError, match="no turn of the agent has time marks.*force_align"):
        loader_of([cut], timed_words="agent")
    cut.supervisions[1].alignment = {
        "word": [AlignmentItem("A", 2, 0.2), AlignmentItem("B", 8.48, 0.3)]
    }
    loader = loader_of([cut], timed_words="agent")
    with pytest.warns(UserWarning, match="turns_untimed"):
        (batch,) = loader
    assert word_frames(batch["audio_data"]["target_tokens"][0].tolist())[21] == 107
    assert loader.stats.turns_untimed == 1
    for wrong in (
        {"timed_words": "all"},
        {"force_align": True},
        {"audio": False, "target_sample_rate": 8000},
    ):
        with pytest.raises(ValueError, match="is not allowed"):
            loader_of([cut], **wrong)


def moshi(folder, *calls, seconds=12):
    """Each call is its words: (number, start, speaker). A word's channel holds number / 100."""
    listed = []
    (folder / "data_stereo").mkdir(parents=True, exist_ok=True)
    for number, words in enumerate(calls):
        audio, name = np.zeros((seconds * 16000, 2), "f4"), f"data_stereo/{number}"
        for word, start, speaker in words:
            audio[round(start * 16000) :][:4800, int(speaker != "SPEAKER_MAIN")] = word / 100
        soundfile.write(folder / f"{name}.wav", audio, 16000)
        alignments = [[str(word), [start, start + 0.3], who] for word, start, who in words]
        (folder / f"{name}.json").write_text(json.dumps({"alignments": alignments, "topic": "tea"}))
        listed.append({"path": f"{name}.wav", "duration": seconds})
    return write_manifest(folder / "data.jsonl", listed)


def assert_words_on_their_sound(found):
    for side in "source", "target":
        audio = found[f"{side}_audio"].numpy()
        for word, frame in word_frames(found[side]).items():
            assert audio[frame * 1280 + 640] == pytest.approx(word / 100, abs=1e-3)
        assert set(np.unique(np.round(audio * 100))) - {0} <= set(word_frames(found[side]))


BOTH = {"timed_words": "both", "target_sample_rate": 16000}
AGENT = [(20, 0.5, "SPEAKER_MAIN"), (21, 1.2, "SPEAKER_MAIN"), (22, 7.6, "SPEAKER_MAIN")]
USER = [(11, 3.5, "SPEAKER_OTHER"), (10, 1.0, "SPEAKER_OTHER")]


def test_moshis_data_loads_as_it_lies(tmp_path):
    both, agent, user, none = rows(
        moshi(tmp_path, AGENT + USER, AGENT, USER, []), fields=["topic"], **BOTH
    )
    for found in both, agent, user, none:
        assert_words_on_their_sound(found)
    assert (both["sample_id"], both["topic"]) == ("data_stereo/0.wav", "tea")
    assert (both["source_texts"], both["target_texts"]) == ("10 11", "20 21 22")
    assert both["target"].count(BOS) == 2  # A pause of over a second ends a turn.
    assert not any(agent["source"]) and not any(user["target"])


def test_a_side_without_any_text_keeps_its_audio_and_windows_keep_every_word(tmp_path):
    words = [(10 + n, 0.4 + 0.7 * n, "SPEAKER_MAIN") for n in range(80)]
    manifest = moshi(tmp_path, [*words, (5, 3, "SPEAKER_OTHER")], seconds=60)
    notes = tmp_path / "data_stereo/0.json"
    assert rows(manifest)[0]["source_texts"] == "5"
    notes.write_text(json.dumps({"alignments": json.loads(notes.read_text())["alignments"][:-1]}))
    (found,) = rows(manifest)  # The cached index is not trusted.
    assert found["source_texts"] == "" and found["audio"].max() == pytest.approx(0.05, abs=1e-3)
    windows = rows(manifest, window=10, train=True, shuffle=False, **BOTH)
    assert [w for each in windows for w in word_frames(each["target"])] == list(range(10, 90))
    for each in windows[1:]:
        assert_words_on_their_sound(each)


def test_moshis_data_beside_cuts_with_other_names_and_the_other_way_round(tmp_path):
    manifest = moshi(tmp_path, AGENT + USER)
    cut = make_cut(tmp_path / "a.wav", speechlike(1), [("A", 0, 0.3, "30"), ("B", 0.5, 0.3, "40")])
    found = rows([Source(manifest), Source([cut])], input_roles=["A"], output_roles=["B"])
    assert [each["target_texts"] for each in found] == ["20 21 22", "40"]
    (turned,) = rows(manifest, user_channel=0, agent_channel=1, **BOTH)
    assert turned["source_texts"] == "20 21 22"
    assert_words_on_their_sound(turned)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "1.json: cannot be read"),
        ("{", "1.json: .*JSON"),
        ('{"segments": []}', "needs alignments"),
        ('{"alignments": [["a", 1, 2]]}', "needs alignments"),
        ('{"alignments": [["a", [500, 900], "SPEAKER_MAIN"]]}', "'a' at 500 s"),
        ('{"alignments": [["a", [1, 2], "A"], ["b", [2, 3], "B"]]}', "SPEAKER_MAIN"),
    ],
)
def test_a_bad_file_of_words_is_named(tmp_path, content, cause):
    manifest, notes = moshi(tmp_path / "in", AGENT, AGENT), tmp_path / "in/data_stereo/1.json"
    notes.unlink() if content is None else notes.write_text(content)
    with pytest.raises(DataError, match=rf"data.jsonl \(line 2\).*{cause}"):
        rows(manifest)
    report = command("check", manifest, "--write-clean", tmp_path / "ok.jsonl", "--json", status=1)
    assert (report["kind"], len(report["problems"])) == ("duplex", 1)
    assert [each["target_texts"] for each in rows(tmp_path / "ok.jsonl")] == ["20 21 22"]


def test_the_user_may_be_on_several_channels_and_a_channel_may_have_no_text(tmp_path):
    audio = np.ones((48000, 4), "f4") * [0.1, 0.2, 0.4, 0.6]
    turns = [(0, 0, 0.5, "10"), (1, 1, 0.5, "20"), (3, 2, 0.5, "11")]
    options = {"user_channel": [0, 2, 3], "agent_channel": 1, "target_sample_rate": 16000}
    (found,) = rows([cut := two_channel_cut(tmp_path / "a.wav", 3, turns, audio)], **options)
    assert (found["source_texts"], found["target_texts"]) == ("10 11", "20")
    np.testing.assert_allclose(
        [found["audio"][9], found["target_audio"][9]], [1.1 / 3, 0.2], atol=1e-4
    )
    del cut.supervisions[1]
    assert rows([cut], **options)[0]["target_texts"] == ""
    cut.supervisions[1].channel = 0  # Two speakers, as if nobody had set the channels.
    with pytest.raises(ValueError, match="agent_channel=1 matches no speaker"):
        loader_of([cut], **options)
    with pytest.raises(ValueError, match="another than user_channel"):
        loader_of([cut], user_channel=[0, 1], agent_channel=1)


def test_forced_alignment_hears_the_agent_wherever_its_audio_is(tmp_path):
    """With the real model. Only the frames matter, so each word is token 9."""
    voice, turn = speechlike(3), (0.4, 2.4, "take this one")
    other = 4 * speechlike(3, seed=5)
    call = two_channel_cut(
        tmp_path / "call.wav", 3, [(0, 0, 0.3, "hi"), (1, *turn)], np.stack([other, voice], 1)
    )
    apart = make_cut(tmp_path / "apart.wav", other, [("user", 0, 0.3, "hi"), ("agent", *turn)])
    apart.target_audio = recording(tmp_path / "agent.wav", voice)
    alone = make_cut(tmp_path / "alone.wav", voice, [("agent", 0, 0.3, "hi"), ("user", *turn)])
    wanted = rows([alone], timed_words="user", force_align=True)[0]["source"]
    assert wanted != rows([alone])[0]["source"]
    by_channel = {"user_channel": 0, "agent_channel": 1}
    flags = ["--user-channel", 0, "--agent-channel", 1]
    for cut, options, more in (call, by_channel, flags), (apart, {}, []):
        assert rows([cut], timed_words="agent", force_align=True, **options)[0]["target"] == wanted
        CutSet.from_cuts([cut]).to_file(cuts := tmp_path / f"{cut.id}.jsonl")
        report = command("align", cuts, done := f"{cuts}.gz", "--role", "agent", *more, "--json")
        assert report["turns_aligned"] == 1
        assert rows(done, timed_words="agent", **options)[0]["target"] == wanted

"""The agent's audio, the flat batch, and roles by channel or by function."""

import warnings

import lhotse
import numpy as np
import pytest
import soxr
from lhotse import CutSet, MonoCut
from lhotse.supervision import AlignmentItem

from dali_pipelines import DataError, DataModule, Source, from_config
from tests.support.cli import command
from tests.support.duplex import (
    BOS,
    EOS,
    Numbers,
    levels,
    levels_under,
    loader_of,
    make_cut,
    placed,
    recording,
    rows,
    speechlike,
    two_channel_cut,
)

TURNS = [("user", 0, 0.4, "10"), ("agent", 0.4, 0.8, "20 21")]


def with_target(folder, turns=TURNS, seconds=2, target_seconds=None, rate=16000, name="a"):
    spoken = speechlike(target_seconds or seconds, rate, seed=1)
    target = recording(folder / f"{name}-agent.wav", spoken, rate, subtype="FLOAT")
    return make_cut(folder / f"{name}.wav", speechlike(seconds), turns, target_audio=target), spoken


@pytest.mark.parametrize("rehearse", [False, True])
def test_target_audio_is_padded_resampled_and_never_noisy(tmp_path, rehearse):
    (long, spoken), (short, _) = with_target(tmp_path), with_target(tmp_path, seconds=1.5, name="b")
    recording(tmp_path / "noise/n.wav", np.random.default_rng(0).normal(0, 0.1, 16000))
    cfg = {"use_noise_aug": True, "noise_aug_path": tmp_path / "noise", "noise_prob": 1}
    options = {"train": True, "shuffle": False, "batch_size": 2, "cfg": cfg}
    loader = loader_of([long, short], target_sample_rate=22050, **options)
    loader._rehearse = rehearse
    (data,) = (batch["audio_data"] for batch in loader)
    audio, lengths = data["target_audio"].numpy(), data["target_audio_lens"].numpy()
    assert (audio.dtype, lengths.dtype, lengths.tolist()) == ("f4", "i4", [44100, 33075])
    assert np.array_equal(audio[0], soxr.resample(spoken, 16000, 22050))
    assert audio[1, :33075].any() and not audio[1, 33075:].any()
    assert loader.stats.augmented["noise"] == 2
    assert "target_audio" not in rows([long])[0]


@pytest.mark.parametrize("shar", [False, True])
def test_the_agents_recording_may_stop_after_its_last_turn_but_not_before(tmp_path, shar):
    good, spoken = with_target(tmp_path, seconds=4, target_seconds=1.25)
    bad, _ = with_target(tmp_path, [*TURNS, ("agent", 3, 1, "22")], 4, 1.25, name="b")
    data = [good, bad, make_cut(tmp_path / "c.wav", speechlike(1))]
    if shar:
        if lhotse.__version__.startswith("1.30."):
            pytest.skip("this Lhotse cannot write a target that is shorter than its cut to Shar")
        for cut in good, bad:
            cut.target_audio_unaligned = True
        fields = {"recording": "wav", "target_audio": "wav"}
        (tmp_path / "shar").mkdir()
        CutSet.from_cuts(data).to_shar(tmp_path / "shar", fields, warn_unused_fields=False)
        data = tmp_path / "shar"
    loader = loader_of(data, target_sample_rate=16000, on_error="skip")
    (audio,) = (batch["audio_data"]["target_audio"][0].numpy() for batch in loader)
    assert audio == pytest.approx(np.pad(spoken, (0, 44000)), abs=1e-4)
    windowed = loader_of(data, target_sample_rate=22050, window=1.5, on_error="skip")
    lengths = [
        batch["audio_data"] for batch in windowed if batch["audio_data"]["sample_id"] < ["b"]
    ]
    assert sum(int(each["target_audio_lens"]) for each in lengths) == 4 * 22050
    first, second = (error.cause for error in loader.stats.skipped)
    assert "holds 1.25 s of the 4 s" in first
    assert "has no target_audio" in second and "agent_channel" in second


@pytest.mark.parametrize("rate", [8000, 22050])
def test_target_audio_stays_under_its_tokens_through_interruptions_and_swaps(tmp_path, rate):
    turns = [(n % 2, 2.4 * n + 0.4, 2, " ".join([str(10 + n)] * 20)) for n in range(6)]
    cut = two_channel_cut(tmp_path / "a.wav", 15.2, turns)
    cfg = {"early_interruption_prob": 1, "early_interruption_overlap_tokens": 3}
    options = {"user_channel": 0, "agent_channel": 1, "target_sample_rate": rate, "cfg": cfg}
    found = rows([cut], train=True, aug_by_swap_role=True, samples_per_epoch=20, **options)
    assert {row["sample_id"] for row in found} == {cut.id, f"{cut.id}_swapped"}
    assert len({len(row["target"]) for row in found}) > 6
    for row in found:
        target = row["target_audio"][: row["target_audio_lens"]].numpy()
        assert len(target) / rate == pytest.approx(len(row["audio"]) / 16000, abs=1e-4)
        assert levels(target, rate) == levels_under(row["target"])
        assert levels(row["audio"], 16000) == levels_under(row["source"])


def test_the_flat_batch(tmp_path):
    turns = [
        ("user", 0, 0.16, "<|0|> 10 <|1|>  <|1|> 11.12.13 <|2|>"),
        ("agent", 0.4, 0.16, "<|0|> 20 21 22 23 <|1|>"),
        ("agent", 1.76, 0.24, "24 25 26 27"),
    ]
    cut, _ = with_target(tmp_path, turns)
    cut.system_prompt = "7"
    (batch,) = loader_of([cut], batch_format="s2s", target_sample_rate=8000)
    sides = [f"{side}_{key}" for side in ("source", "target") for key in ("audio", "token")]
    lengths = {f"{key}_lens" for key in sides}
    assert set(batch) == {key.replace("token", "tokens") for key in sides} | lengths | {
        "target_texts"
    }
    assert placed(batch["source_tokens"][0].tolist()) == {0: BOS, 1: 10, 2: EOS, 3: 12, 4: 13}
    agent = {5: BOS, 6: 20, 7: EOS, 8: 22, 9: 23, 22: BOS, 23: 24, 24: 25}
    assert placed(batch["target_tokens"][0].tolist()) == agent
    assert batch["target_texts"] == ["20 21 22 23 24 25 26 27"]


def test_a_config_gives_the_flat_batch_only_when_told(tmp_path):
    CutSet.from_cuts([with_target(tmp_path)[0]]).to_file(path := str(tmp_path / "c.jsonl"))
    block = {"cuts_path": path, "sample_rate": 22050}
    config = {"data": {"source_sample_rate": 16000, "target_sample_rate": 22050, "train_ds": block}}
    module = DataModule(config, tokenizer=Numbers(), batch_format="s2s")
    for loader in (
        from_config(config, tokenizer=Numbers(), batch_format="s2s"),
        module.train_dataloader(),
    ):
        (batch,) = loader
        assert (batch["source_audio"].shape[1], batch["target_audio"].shape[1]) == (32000, 44100)
    with pytest.warns(UserWarning, match="target_sample_rate.*batch_format='s2s'"):
        (batch,) = from_config(config, tokenizer=Numbers())
    assert "target_audio" not in batch["audio_data"]
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        from_config(config, tokenizer=Numbers(), batch_format="stt")
        (batch,) = from_config(config, tokenizer=Numbers(), target_sample_rate=8000)
    assert batch["audio_data"]["target_audio"].shape == (1, 16000)


CALL = [(1, 0.4, 0.8, "11"), (0, 1.2, 0.8, "12"), (1, 2.4, 0.4, "13")]


def as_shar(cut, folder):
    (folder / "shar").mkdir()
    CutSet.from_cuts([cut]).to_shar(folder / "shar", {"recording": "flac"})
    return folder / "shar"


@pytest.mark.parametrize(
    "form",
    [
        lambda cut, folder: [cut],
        as_shar,
        lambda cut, folder: [cut.resample(8000)],
        lambda cut, folder: [cut.truncate(duration=2.88, preserve_id=True).pad(3.2)],
        lambda cut, folder: [MonoCut(cut.id, 0, 3.2, 0, cut.supervisions, recording=cut.recording)],
    ],
    ids=["plain", "shar", "resampled", "padded", "a mono cut"],
)
def test_roles_and_audio_by_channel(tmp_path, form):
    data = form(two_channel_cut(tmp_path / "a.wav", 3.2, CALL), tmp_path)
    (row,) = rows(data, user_channel=1, agent_channel=0, target_sample_rate=16000)
    assert (row["source_texts"], row["target_texts"]) == ("11 13", "12")
    assert levels(row["audio"], 16000) == levels_under(row["source"])
    assert levels(row["target_audio"].numpy(), 16000) == levels_under(row["target"])


def test_cuts_that_have_no_two_sides_are_bad_samples(tmp_path):
    good, shared = (two_channel_cut(tmp_path / f"{n}.wav", 3.2, CALL) for n in "ab")
    shared.supervisions[0].channel = [0, 1]
    mono = make_cut(tmp_path / "c.wav", speechlike(1))
    data = [good, shared, mono, mono.mix(mono)]
    loader = loader_of(data, user_channel=0, agent_channel=1, on_error="skip")
    assert len(list(loader)) == 1
    causes = "is on both channels", "asks for channels [1]", "is mixed from single channels"
    for error, cause in zip(loader.stats.skipped, causes, strict=True):
        assert cause in error.cause


def test_roles_as_functions_of_a_cut(tmp_path):
    cuts = [
        make_cut(tmp_path / f"{a}.wav", speechlike(1), [(a, 0, 0.4, "10"), (b, 0.4, 0.4, "20")])
        for a, b in (("ann", "agent"), ("agent", "bob"))
    ]
    CutSet.from_cuts(cuts).to_file(path := tmp_path / "c.jsonl")

    def speaker(number):
        return lambda cut: cut.supervisions[number].speaker

    for first, second, texts in (0, 1, ("10", "20")), (1, 0, ("20", "10")):
        found = rows(path, input_roles=speaker(first), output_roles=speaker(second))
        assert [(row["source_texts"], row["target_texts"]) for row in found] == [texts] * 2
    found = rows(path, input_roles=lambda cut: {s.speaker for s in cut.supervisions} - {"agent"})
    assert [row["source_texts"] for row in found] == ["10", "20"]
    with pytest.raises(
        RuntimeError, match=r"input_roles failed on .*c.jsonl \(cut ann.*IndexError"
    ):
        loader_of(path, input_roles=speaker(5))


def aligned_cut(folder, words, text="10 11"):
    """It starts 1 s into its recording, and the user speaks from 0.4 to 2 s of it."""
    cut = make_cut(
        folder / "a.wav", speechlike(4), [("user", 1.4, 1.6, text), ("agent", 3, 1, "20")]
    )
    for turn, own in zip(cut.supervisions, (words, [("20", 3, 0.5)]), strict=True):
        turn.alignment = {"word": [AlignmentItem(*word) for word in own]}
    return cut.truncate(offset=1)


@pytest.mark.parametrize("shift", [0, 10])
@pytest.mark.parametrize(("text", "tokens"), [("10 11", (10, 11)), ("30 and more", (12, 13))])
def test_word_alignments_place_the_users_words(tmp_path, shift, text, tokens):
    cut = aligned_cut(tmp_path, [("", 1.4, 0.24), ("12", 1.64, 0.3), ("13", 2.36, 0.2)], text)
    cut = cut.pad(3 + shift * 0.08, direction="left")
    (row,) = rows([cut], cfg={"use_word_alignments": True}, model_cfg={"predict_user_text": True})
    expected = {5: BOS, 9: tokens[0], 18: tokens[1], 25: EOS}
    assert placed(row["source"][shift:]) == expected
    assert (row["source_texts"], row["target_texts"]) == ("{} {}".format(*tokens), "20")


def test_an_alignment_on_another_clock_is_a_bad_sample(tmp_path):
    cut = aligned_cut(tmp_path, [("10", 0, 0.3), ("11", 0.5, 0.3)])
    good = aligned_cut(tmp_path, [("10", 1.5, 0.3)])
    with pytest.raises(DataError, match="'10' is aligned at 0 to 0.3 s.*recording's start"):
        rows([good, cut], cfg={"use_word_alignments": True}, model_cfg={"predict_user_text": True})


def test_preview_plays_both_sides(tmp_path):
    CutSet.from_cuts([with_target(tmp_path)[0]]).to_file(tmp_path / "custom.jsonl")
    CutSet.from_cuts([two_channel_cut(tmp_path / "c.wav", 3.2, CALL)]).to_file(tmp_path / "2.jsonl")
    for name, settings in (
        ("custom", []),
        ("custom", ["--set", "batch_format=s2s", "--set", "target_sample_rate=8000"]),
        ("2", ["--set", "user_channel=0", "--set", "agent_channel=1"]),
    ):
        command("preview", tmp_path / f"{name}.jsonl", "-o", tmp_path / "p.html", *settings)
        players = (tmp_path / "p.html").read_text().split("<audio")[1:]
        assert len({player.partition("</audio>")[0] for player in players}) == 2
    (tmp_path / "a-agent.wav").unlink()
    command("preview", tmp_path / "custom.jsonl", "-o", tmp_path / "p.html")
    page = (tmp_path / "p.html").read_text()
    assert page.count("<audio") == 1 and "Only the user is played" in page


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"batch_format": "s2s"}, "target_sample_rate=None"),
        ({"user_channel": 0}, "agent_channel=None"),
        ({"user_channel": 1, "agent_channel": 1}, "another than user_channel"),
        ({"user_channel": 0, "agent_channel": 1, "channel": 0}, "channel=0"),
        ({"user_channel": 0, "agent_channel": 1, "input_roles": str}, "a function"),
        ({"window": 0.01}, "window=0.01"),
        ({"window": 30, "max_duration": 20}, "max_duration"),
    ],
)
def test_options_that_do_not_go_together(options, message):
    with pytest.raises(ValueError, match=message):
        loader_of("cuts.jsonl", **options)


def test_the_flat_batch_has_no_place_for_texts(tmp_path):
    (tmp_path / "t.txt").write_text("10\n")
    sources = [Source(CutSet.from_cuts([with_target(tmp_path)[0]])), Source(tmp_path / "t.txt")]
    with pytest.raises(ValueError, match="t.txt: has texts"):
        loader_of(sources, batch_format="s2s", target_sample_rate=8000)

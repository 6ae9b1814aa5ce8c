import json
import warnings

import numpy as np
import pytest
import torch
from lhotse import SupervisionSegment
from lhotse.supervision import AlignmentItem
from lhotse.utils import fastcopy

from dali_pipelines import Source
from tests.support.duplex import BOS, EOS, Numbers, loader_of, make_cut, placed, recording, rows

TIMED = {"predict_user_text": True}
AGENT = ("agent", 0, 0, "")


def cut(folder, turns, seconds=2, name="a", **custom):
    return make_cut(folder / f"{name}.wav", np.zeros(round(16000 * seconds)), turns, **custom)


def test_the_worked_example(tmp_path):
    turns = [
        ("user", 0, 0.5, "<|0|> 10 <|1|> <|3|> 11 <|5|>"),
        ("agent", 0.6, 0.5, "20 21  22 <|3|> 23"),
        ("agent", 1.6, 0.4, "24"),
        ("narrator", 0, 2, "99"),
    ]
    (row,) = rows([cut(tmp_path, turns)], model_cfg=TIMED)
    assert placed(row["source"]) == {0: BOS, 1: 10, 4: 11, 6: EOS}
    assert placed(row["target"]) == {
        8: BOS,
        9: 20,
        10: 21,
        11: 22,
        12: 23,
        14: EOS,
        20: BOS,
        21: 24,
    }
    assert (len(row["source"]), row["task"], row["sample_id"]) == (25, "s2s_duplex", "a")
    assert (row["source_texts"], row["target_texts"]) == ("10 11", "20 21  22 <|3|> 23 24")
    assert (row["source_audio_lens"].dtype, row["source_token_lens"].dtype) == (
        torch.int32,
        torch.int64,
    )
    assert "prompt_tokens" not in row
    assert placed(rows([cut(tmp_path, turns)])[0]["source"]) == {0: BOS, 1: 10, 2: 11, 6: EOS}


@pytest.mark.parametrize(
    ("text", "cfg", "expected", "lost"),
    [
        ("<|2|> 10.11 <|9|>", {}, {3: 10, 4: 11}, 0),
        ("<|2|> 10.11 <|9|>", {"word_align_position": "right"}, {8: 10, 9: 11}, 0),
        ("<|2|> 10.11.12 <|3|>", {"word_align_position": "right"}, {3: 10, 4: 11}, 1),
        ("<|2|> 10.11 <|5|> <|3|> 12 <|6|>", {}, {3: 10, 4: 12}, 1),
        ("<|1|> <|2|> <|4|> 10 11 <|9|>", {}, {5: 10, 6: 11}, 0),
        ("<|29|> 10 <|30|>", {}, {30: 10}, 0),
        ("<|16|> 10 <|40|>", {"timestamp_unit": 0.02}, {5: 10}, 0),
        ("<|2|> 10 <|3|> <|90|> 11 <|91|>", {}, {3: 10}, 1),
        ("<|2|> 10 <|3|> <|6|> 11", {}, {3: 10, 7: 11}, 0),
        (None, {}, {}, 0),
    ],
)
def test_time_marks(tmp_path, text, cfg, expected, lost):
    loader = loader_of(
        [cut(tmp_path, [("user", 0, 3.2, text), AGENT], 4)], cfg=cfg, model_cfg=TIMED
    )
    (batch,) = loader
    assert placed(batch["audio_data"]["source_tokens"][0].tolist()) == {0: BOS, 40: EOS, **expected}
    assert loader.stats.tokens_lost == lost


@pytest.mark.parametrize("prepend", [True, False])
def test_words_after_the_first_get_a_space(tmp_path, prepend):
    class Lengths(Numbers):
        def text_to_ids(self, text):
            return [10 + len(text)]

    turns = [("user", 0, 1, "<|0|> ab <|1|> <|2|> ab <|3|>"), AGENT]
    options = {"tokenizer": Lengths(), "cfg": {"prepend_word_space": prepend}, "model_cfg": TIMED}
    assert rows([cut(tmp_path, turns)], **options)[0]["source"][1:4] == [12, 0, 12 + prepend]


def test_turns_at_the_edges(tmp_path):
    turns = [
        ("user", -0.4, 0.64, "10 11 12"),
        ("user", 0.24, 0.24, "13"),
        ("user", 1.84, 0.6, "14 15"),
        ("user", 2.5, 1, "16"),
        AGENT,
    ]
    loader = loader_of([cut(tmp_path, turns)])
    with pytest.warns(UserWarning, match="stats.(tokens_lost|words_left_out) counts") as warned:
        (batch,) = loader
    expected = {0: BOS, 1: 10, 2: 11, 3: BOS, 4: 13, 6: EOS, 23: BOS, 24: 14}
    assert placed(batch["audio_data"]["source_tokens"][0].tolist()) == expected
    assert (loader.stats.tokens_lost, loader.stats.words_left_out, len(warned)) == (2, 1, 2)


def test_turns_in_any_order_and_letter_case_give_the_clean_cuts_row(tmp_path):
    turns = [(("user", "agent")[n % 2], 0.3 * n, 0.6, f"{10 + n} {20 + n}") for n in range(6)]
    shuffled = [turns[n] for n in (4, 1, 5, 0, 3, 2)]
    messy = [((who.upper(), who.title())[n % 2], *rest) for n, (who, *rest) in enumerate(shuffled)]
    target = recording(tmp_path / "agent.wav", np.zeros(48000))
    options = {"train": True, "shuffle": False, "aug_by_swap_role": True}
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        clean, got = (
            [
                [row[key] for key in ("source", "target", "source_texts", "target_texts")]
                for row in rows(
                    [cut(tmp_path, each, 3, target_audio=target, task="asr")], **options
                )
            ]
            for each in (turns, messy)
        )
    assert got == clean and [row[2] for row in got] == ["10 20 12 22 14 24", "11 21 13 23"]


def test_letter_case_counts_where_it_tells_the_roles_apart(tmp_path):
    turns = [("a", 0, 0.4, "10"), ("A", 0.4, 0.4, "20")]
    (row,) = rows([cut(tmp_path, turns)], input_roles="a", output_roles="A")
    assert (row["source_texts"], row["target_texts"]) == ("10", "20")


def test_overlapping_turns_of_a_role_are_one_turn(tmp_path):
    turns = [
        ("agent", 0.08, 0.8, "20 21 22 23"),
        ("agent", 0.24, 0.16, "24"),
        ("agent", 0.8, 0.4, "25"),
        ("user", 0, 0.8, "<|0|> 10 <|1|> <|7|> 12 <|8|>"),
        ("user", 0.24, 0.8, "<|0|> 11 <|1|> <|4|> 13 <|5|>"),
    ]
    (row,) = rows([cut(tmp_path, turns)], model_cfg=TIMED)
    assert placed(row["target"]) == {1: BOS, **{2 + n: 20 + n for n in range(6)}, 15: EOS}
    assert placed(row["source"]) == {0: BOS, 1: 10, 4: 11, 8: 12, 9: 13, 13: EOS}


@pytest.mark.parametrize("batch_format", ["stt", "s2s"])
def test_bos_and_eos_alternate_however_turns_overlap(tmp_path, batch_format):
    rng, cuts = np.random.default_rng(0), []
    whole = cut(tmp_path, None, 9, target_audio=recording(tmp_path / "t.wav", np.zeros(144000)))
    for _ in range(40):  # Starts are even frames and ends odd ones, so that no two merely touch.
        spans = zip(rng.integers(0, 40, 8) * 2, rng.integers(1, 9, 8) * 2 + 1, strict=True)
        turns = [
            SupervisionSegment(
                str(n), "a", 0.08 * at, 0.08 * span, text=str(10 + n), speaker="agent"
            )
            for n, (at, span) in enumerate(spans)
        ]
        cuts.append(fastcopy(whole, supervisions=[whole.supervisions[0], *turns]))
    options = {"batch_format": batch_format, "target_sample_rate": 16000, "batch_size": 40}
    (batch,) = loader_of(cuts, **options)
    for tokens in batch.get("audio_data", batch)["target_tokens"].tolist():
        edges = [token for token in tokens if token in (BOS, EOS)]
        assert edges == [BOS, EOS] * (len(edges) // 2)
        assert sorted(token for token in tokens if token > EOS) == list(range(10, 18))


@pytest.mark.parametrize(
    ("start", "following", "expected"),
    [
        (0.8, [], {10: BOS, 11: 10, 12: 11, 13: 12, 14: 13, 15: 14, 16: 15, 17: EOS}),
        (0.8, [1.36], {9: BOS, 10: 10, 11: 11, 12: 12, 13: 13, 14: 14, 15: 15, 16: EOS, 17: BOS}),
        (1.52, [], {17: BOS, 18: 10, 19: 11, 20: 12, 21: 13, 22: 14, 23: 15, 24: EOS}),
    ],
    ids=["into free frames", "before the next turn", "before the end"],
)
def test_marks_from_an_alignment_lose_no_token(tmp_path, start, following, expected):
    turns = [("user", start, 0.4, "10.11.12 13.14.15"), *(("user", t, 9, "") for t in following)]
    talk = cut(
        tmp_path, [(*turn[:2], min(turn[2], 2 - turn[1]), turn[3]) for turn in turns] + [AGENT]
    )
    words = [AlignmentItem("a", start, 0.1), AlignmentItem("b", start + 0.3, 0.1)]
    talk.supervisions[0].alignment = {"word": words}
    (row,) = rows([talk], cfg={"use_word_alignments": True}, model_cfg=TIMED)
    assert placed(row["source"]) == expected


def test_prompts_and_tags(tmp_path):
    cuts = [cut(tmp_path, None, system_prompt="30 31"), cut(tmp_path, None, 1, "b")]
    data = next(iter(loader_of(cuts, batch_size=2)))["audio_data"]
    assert data["prompt_tokens"].tolist() == [[BOS, 30, 31, EOS], [0] * 4]
    assert data["prompt_token_lens"].tolist() == [4, 0]
    with_default = rows(cuts, cfg={"add_mcq_val_prompt": True})
    assert [int(row["prompt_token_lens"]) for row in with_default] == [4, 15]
    tagged = rows([Source(cuts, tags={"system_prompt": "7", "task": "quiz"})])
    assert [(r["task"], r["prompt_tokens"].tolist()) for r in tagged] == [("quiz", [1, 7, 2])] * 2


@pytest.mark.parametrize("limits", [{"batch_size": 3}, {"max_batch_duration": 5}])
def test_asr_cuts_need_text_and_keep_to_themselves(tmp_path, limits):
    cuts = [
        cut(
            tmp_path,
            [("user", 0, 1, "5" if n % 4 else " "), AGENT],
            1,
            f"c{n}",
            task="asr" if n % 2 == 0 else "chat",
        )
        for n in range(20)
    ]
    batches = [batch["audio_data"] for batch in loader_of(cuts, train=True, **limits)]
    assert all(len(set(data["task"])) == 1 for data in batches)
    seen = sorted(int(name[1:]) for data in batches for name in data["sample_id"])
    assert seen == [n for n in range(20) if n % 4]


def test_text_only_examples(tmp_path):
    (tmp_path / "a.txt").write_bytes("10 11\r\n\r\n12\r\n".encode("utf-8-sig"))
    lines = [{"text": "13"}, {"input_ids": list(range(20, 45))}]
    (tmp_path / "b.jsonl").write_text("\n".join(map(json.dumps, lines)))
    sources = [
        Source([cut(tmp_path, None, 1)]),
        Source(tmp_path / "a.txt"),
        Source(tmp_path / "b.jsonl"),
    ]
    mixed, texts = loader_of(sources, batch_size=3)
    assert mixed["audio_data"]["sample_id"] == ["a"]
    assert mixed["text_data"]["text_tokens"].tolist() == [[10, 11], [12, 0]]
    assert (texts["audio_data"], texts["text_data"]["text_token_lens"].tolist()) == (None, [1, 25])
    longest, *_ = loader_of(sources, max_batch_duration=3.9)  # 25 tokens count as 2 s
    assert (longest["audio_data"], longest["text_data"]["text_token_lens"].tolist()) == (None, [25])


def test_mistakes_in_the_set_up_are_named(tmp_path):
    cuts = [cut(tmp_path, [("User", 0, 1, "5"), ("Assistant", 1, 1, "6")])]
    with pytest.raises(ValueError, match="output_roles.*'Assistant', 'User'"):
        loader_of(cuts)
    roles = {"input_roles": ["user", "User"], "output_roles": ["Assistant"]}
    with pytest.warns(UserWarning, match="use_noise_augs.*use_noise_aug"):
        loader_of(cuts, cfg={"use_noise_augs": True, "train_ds": {}}, **roles)
    with pytest.warns(UserWarning, match="predict_user_text.*no effect in cfg"):
        loader_of(cuts, cfg=TIMED, **roles)
    tokenizer = Numbers()
    tokenizer.pad_id, tokenizer.unk_id = -1, 7
    assert rows(cuts, tokenizer=tokenizer, **roles)[0]["target"][0] == 7
    tokenizer.unk_id = None
    with pytest.warns(UserWarning, match="neither pad nor unk"):
        loader_of(cuts, tokenizer=tokenizer, **roles)
    tokenizer.eos_id = None
    with pytest.raises(ValueError, match="BOS and EOS"):
        loader_of(cuts, tokenizer=tokenizer, **roles)


def test_a_speaker_in_no_role_warns(tmp_path):
    turns = [("user", 0, 0.3, "10"), ("agent", 0.4, 0.3, "20"), ("host", 0.8, 0.3, "30")]
    with pytest.warns(UserWarning, match=r"speakers \['host'\] are left out"):
        (row,) = rows([cut(tmp_path, turns)])
    assert row["source_texts"] == "10"

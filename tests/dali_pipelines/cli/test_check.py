import csv
import json

import av
import numpy as np
import pytest
from lhotse import CutSet

from python_ops.synthetic.text import WORDS
from tests.support.cli import command
from tests.support.duplex import make_cut, speechlike
from tests.support.kinds import KINDS
from tests.support.lidar import small_clip
from tests.support.video import LABELS, row, write_manifest, write_video

MARKUP = "[bold red]<script>alert(1)</script>[/x] \x1b[2J"


def test_every_video_fault_is_found_in_one_run_and_left_out_of_the_clean_manifest(tmp_path):
    for name, muxer in ("end.mp4", {}), ("start.mp4", {"movflags": "faststart"}):
        content = write_video(tmp_path / name, 200, muxer=muxer).read_bytes()
        (tmp_path / name).write_bytes(content[: len(content) * 2 // 3])
    (tmp_path / "empty.mp4").touch()
    (tmp_path / "audio.wav").write_bytes(KINDS["duplex"].content(tmp_path))
    write_video(tmp_path / "good.mp4")
    write_video(tmp_path / "tiny.mp4", size=(32, 32))
    faults = [row(name, 1) for name in ("end.mp4", "start.mp4", "empty.mp4", "audio.wav", "no.mp4")]
    faults += [row("good.mp4", seconds) for seconds in ("long", -1, float("nan"), 30)]
    rows = [row("good.mp4", 1, text=MARKUP), *faults, row("tiny.mp4", 2)]
    manifest, clean = write_manifest(tmp_path / "m.jsonl", rows), tmp_path / "out" / "clean.jsonl"
    manifest.write_text(manifest.read_text() + '{"video_filepath": "goo\n')
    report = command("check", manifest, "--json", "--write-clean", clean, status=1)
    lines = [int(problem["location"].split()[-1]) for problem in report["problems"]]
    assert lines == [*range(2, 11), 12]
    assert report["hours"] == pytest.approx(3 / 3600)
    assert (report["codecs"], report["sizes"]) == ({"h264": 2}, {"64x64": 1, "32x32": 1})
    assert report["nvdec_would_refuse"] == {"too small for NVDEC": [str(tmp_path / "tiny.mp4")]}
    shown = command("check", clean)
    assert "0 of 2 samples" in shown
    assert "[bold red]<script>alert(1)</script>[/x] \\x1b[2J" in shown and "\x1b" not in shown
    assert "is the input" in command("check", manifest, "--write-clean", manifest, status=1)


@pytest.mark.parametrize("name", ["clean.tsv", "clean.jsonl"])
def test_a_table_is_checked_and_cleaned(tmp_path, name):
    write_video(tmp_path / "a.mp4", 5)
    (tmp_path / "m.csv").write_text(
        'video_filepath,audio_filepath,text\ngone.mp4,,x\na.mp4,a.wav,"007\t""a"","\n'
    )
    clean = tmp_path / "out" / name
    report = command("check", tmp_path, "--json", "--write-clean", clean, status=1)
    assert [problem["location"] for problem in report["problems"]] == [f"{tmp_path}/m.csv line 2"]
    lines = clean.read_text().splitlines()
    rows = csv.DictReader(lines, delimiter="\t") if name == "clean.tsv" else map(json.loads, lines)
    paths = {"video_filepath": f"{tmp_path}/a.mp4", "audio_filepath": f"{tmp_path}/a.wav"}
    assert list(rows) == [{**paths, "text": '007\t"a",'}]
    assert command("check", clean, "--json")["samples"] == 1


def test_videos_are_data_too(tmp_path):
    for name in "a.mp4", "b.mp4", "more/c.mkv":
        write_video(tmp_path / name, 5)
    counts = [command("check", tmp_path / data, "--json")["samples"] for data in ("*.mp4", "")]
    assert counts == [2, 3]
    output = command("check", tmp_path / "*.mp4", "--write-clean", tmp_path / "c.csv", status=1)
    assert "name a .jsonl file" in output
    command("check", tmp_path / "*.mp4", "--write-clean", tmp_path / "c.jsonl")
    assert command("check", tmp_path / "c.jsonl", "--json")["samples"] == 2


def test_bad_cuts(tmp_path):
    manifest = KINDS["duplex"].write(tmp_path, 5, bad=[1])
    (tmp_path / "sample0002.wav").unlink()
    (tmp_path / "sample0004.wav").write_bytes((tmp_path / "sample0000.wav").read_bytes()[:999])
    manifest.write_text(manifest.read_text().replace("hey", "one two three", 1) + "{oops\n")
    report = command(
        "check", manifest, "--json", "--write-clean", tmp_path / "c.jsonl.gz", status=1
    )
    locations = [problem["location"] for problem in report["problems"]]
    assert locations == ["cut sample0001", "cut sample0002", "cut sample0004", "line 6"]
    assert (report["speakers"], report["tokens_that_do_not_fit"]) == ({"user": 2, "agent": 2}, 1)
    assert command("check", tmp_path / "c.jsonl.gz", "--json")["samples"] == 2


def test_bad_clips(tmp_path):
    clip = small_clip()
    for name, change in {
        "good": {},
        "flipped": {},
        "objects": {"box_lwh": np.array([{}], object)},
        "short": small_clip(sweeps=1),
        "sensor": {"dataset": "other"},
    }.items():
        np.savez(tmp_path / name, **clip | change)
    content = bytearray((tmp_path / "flipped.npz").read_bytes())
    content[2_000_000] ^= 1
    (tmp_path / "flipped.npz").write_bytes(content)
    report = command("check", tmp_path, "--set", "frames=2", "--json", status=1)
    found = [problem["path"].rpartition("/")[2][:-4] for problem in report["problems"]]
    assert found == ["flipped", "objects", "sensor", "short"]


def test_shards_are_recognised_and_a_cut_off_one_is_reported(kind, tmp_path):
    kind.shards(tmp_path, [2, 2])
    settings = ["--set", "frames=1"] * (str(kind) == "lidar")
    report = command("check", tmp_path, "--json", *settings)
    assert (report["kind"], report["samples"], report["problems"]) == (str(kind), 4, [])
    shard = max(tmp_path.glob("*.tar"))
    shard.write_bytes(shard.read_bytes()[:700])
    assert "cut off" in command("check", tmp_path, *settings, status=1)


def test_the_grid_corpus_is_clean(real_data):
    report = command("check", real_data / "grid", "--json")
    with av.open(str(real_data / "grid" / "swwp2s.mpg")) as file:
        assert report["codecs"] == {file.streams.video[0].codec.name: 7}
    assert report["problems"] == []


def test_a_config_is_data_too(tmp_path):
    config = {"train_ds": {"manifest_filepath": str(KINDS["video"].write(tmp_path, 3))}}
    (tmp_path / "c.yaml").write_text(json.dumps(config))
    assert command("check", tmp_path / "c.yaml", "--json")["samples"] == 3


@pytest.mark.parametrize("name", ["check", "bench"])
def test_a_mistake_is_one_message(tmp_path, name):
    (tmp_path / "notes.json").write_text("{}")
    assert "not recognised" in command(name, tmp_path / "notes.json", status=1)
    assert "nowhere" in command(name, tmp_path / "nowhere", "--json", status=1)["error"]
    manifest = KINDS["video"].write(tmp_path, 1)
    assert "batch_size" in command(name, manifest, "--set", "batch_size=-1", status=1)
    assert "colour" in command(name, manifest, "--set", "transform.colour=1", status=1)


def checked_rows(folder, fields, *options):
    write_video(folder / "a.mp4", 5)
    manifest = write_manifest(folder / "m.jsonl", [row("a.mp4", 0.2, **each) for each in fields])
    return command("check", manifest, *options)


def test_mostly_empty_transcripts_are_warned_of(tmp_path):
    fields = [{"caption": "a cat"}, {"caption": "a dog", "text": " "}, {"text": "a bird"}]
    report = checked_rows(tmp_path, fields, "--json")
    (warning,) = report["warnings"]
    assert "2 of 3 transcripts are empty" in warning and "'caption'" in warning
    assert warning in checked_rows(tmp_path, fields)
    assert checked_rows(tmp_path, fields[1:], "--json")["warnings"] == []


def test_token_labels_count_as_transcripts(tmp_path):
    report = checked_rows(tmp_path, [{"token_labels": [5] * 9}, {"token_labels": [4]}], "--json")
    assert (report["rows_with_token_labels"], report["empty_transcripts"]) == (2, 0)
    assert (report["most_tokens"]["count"], report["warnings"]) == (11, [])
    assert report["rows_with_more_tokens_than_frames"] == 1


@pytest.mark.parametrize("encoder", ["tokenizer", "labels", "labels with an unknown one"])
def test_the_wrong_letter_case_is_warned_of(tmp_path, bpe, encoder):
    labels = ["--set", f"labels={json.dumps(LABELS)}", "--set", "normalize=false"]
    options = {"tokenizer": ["--tokenizer", bpe], "labels": labels}.get(
        encoder, [*labels, "--set", "unk_index=40"]
    )
    text = " ".join(WORDS[:6])
    (warning,) = checked_rows(tmp_path, [{"text": text.upper()}], "--json", *options)["warnings"]
    assert "100% of the tokens are unknown" in warning
    report = checked_rows(tmp_path, [{"text": text + " Q"}], "--json", *options)
    assert (report["unknown_tokens"], report["warnings"]) == (1, [])


@pytest.mark.parametrize(
    ("text", "warned"), [(WORDS[0], ""), (WORDS[0].upper(), "unknown"), ("", "empty")]
)
def test_the_texts_of_turns_are_judged_too(tmp_path, bpe, text, warned):
    turns = [("user", 0, 0.5, text), ("agent", 0.5, 0.5, text)]
    CutSet([make_cut(tmp_path / "a.wav", speechlike(2), turns)]).to_file(tmp_path / "cuts.jsonl")
    report = command("check", tmp_path / "cuts.jsonl", "--tokenizer", bpe, "--json")
    assert [warned in warning for warning in report["warnings"]] == [True] * bool(warned)

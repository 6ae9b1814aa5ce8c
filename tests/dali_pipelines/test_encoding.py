"""`encoding=` and paths from Windows, through the loaders and the commands."""

import json

import pytest

from dali_pipelines import DataError, DuplexLoader, VideoTextLoader, from_config
from tests.support import cli
from tests.support.kinds import write_tar
from tests.support.users import Words
from tests.support.video import write_video

TEXT = "Grüße für 5 €"
OPTIONS = {"return_dict": True, "train": False, "device": "cpu", "batch_size": 9}


def texts(data, **options):
    with VideoTextLoader(data, **OPTIONS, **options) as loader:
        return next(iter(loader))["text"]


@pytest.fixture
def table(tmp_path):
    write_video(tmp_path / "clips/a.mp4", 2)
    (tmp_path / "clips/a.txt").write_text(TEXT, "cp1252")
    rows = f"clips\\a.mp4;0,04;{TEXT};\nclips\\a.mp4;;;clips\\a.txt\n"
    (tmp_path / "m.csv").write_text(f"video_filepath;duration;text;text_filepath\n{rows}", "cp1252")
    return tmp_path / "m.csv"


@pytest.mark.parametrize("form", ["table", "json", "videos", "shard"])
def test_each_encoding_has_its_own_index(table, form):
    video, data = table.parent / "clips/a.mp4", table.with_name("m.jsonl")
    line = json.dumps({"video_filepath": str(video), "text": TEXT}, ensure_ascii=False)
    data.write_text(line, "cp1252")
    members = dict.fromkeys(["a.mp4", "b.mp4"], video.read_bytes())
    members |= {"a.json": line.encode("cp1252"), "b.txt": TEXT.encode("cp1252")}
    shard = write_tar(table.with_name("v.tar"), members)
    data = {"table": table, "json": data, "videos": video, "shard": shard}[form]
    with pytest.raises(DataError, match="not UTF-8.*encoding='cp1252'"):
        texts(data)
    assert set(texts(data, encoding="windows-1252")) == {TEXT}
    assert set(texts(data, encoding="cp1251")) == {"GrьЯe fьr 5 Ђ"}


def test_a_config_takes_it_as_an_override(table):
    loader = from_config({"manifest_filepath": str(table)}, encoding="cp1252", labels="ü€")
    assert loader.get_manifest_sample(0)["text"] == TEXT


def test_duplex_texts(tmp_path):
    class Characters(Words):
        def text_to_ids(self, text):
            return list(map(ord, text))

    def load(**options):
        return list(DuplexLoader(path, tokenizer=Characters(), device="cpu", **options))

    (path := tmp_path / "texts.txt").write_text(TEXT, "cp1252")
    with pytest.raises(DataError, match="line 1.*encoding="):
        load()
    (batch,) = load(encoding="cp1252")
    assert TEXT in "".join(map(chr, batch["text_data"]["text_tokens"][0].tolist()))


def test_commands(table):
    clean, packed = table.with_name("clean.csv"), table.with_name("packed")
    table = table.rename(table.with_suffix(".txt"))
    cli.command("check", table, "--set", "encoding=cp1252", "--write-clean", clean)
    assert texts(clean, encoding="cp1252") == [TEXT] * 2
    cli.command("pack", "video", table, packed, "--encoding", "cp1252")
    assert texts(packed / "*.tar") == [TEXT] * 2


def test_a_nul_that_json_spells_out_is_refused(table):
    row = {"video_filepath": str(table.parent / "clips/a.mp4"), "text": "h\0i\0"}
    table.with_suffix(".jsonl").write_text(json.dumps(row))
    with pytest.raises(DataError, match="line 1.*NUL"):
        texts(table.with_suffix(".jsonl"))
    with pytest.raises(DataError, match="line 1.*NUL"):
        list(DuplexLoader(table.with_suffix(".jsonl"), tokenizer=Words(), device="cpu"))


def test_a_windows_drive_is_named_as_the_cause():
    with pytest.raises(DataError, match="No such file.*on a Windows machine"):
        texts([{"video_filepath": "C:\\clips\\a.mp4"}])

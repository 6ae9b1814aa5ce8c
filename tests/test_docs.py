"""The code in the manual runs, and its links lead somewhere."""

import json
import re
import shlex
import shutil
from pathlib import Path

import numpy as np
import pandas
import pytest
import soundfile
from lhotse import NumpyFilesWriter

from python_ops.synthetic.duplex import write_conversations
from python_ops.synthetic.lidar import write_clips
from python_ops.synthetic.speech import write_utterances
from python_ops.synthetic.video import write_videos
from tests.support.cli import command
from tests.support.duplex import two_channel_cut
from tests.support.video import paint, write_image

ROOT = Path(__file__).parents[1]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md")), ROOT / "benchmarks/README.md"]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.S | re.M)


def commands(page):
    lines = (shlex.split(line, True) for block in blocks(page, "sh") for line in block.splitlines())
    return [words[1:] for words in lines if words[0] == "dali-pipelines"]


def having(content):
    return pytest.mark.parametrize(
        "page", list(filter(content, PAGES)), ids=lambda p: str(p.relative_to(ROOT))
    )


@pytest.fixture(scope="module")
def user_folder(tmp_path_factory, bpe):
    """The files that the manual speaks of."""
    folder = tmp_path_factory.mktemp("user")
    shutil.copy(bpe, folder / "bpe.model")
    rows = write_videos(folder, 12).rename(folder / "train.jsonl").read_text()
    missing = json.dumps({"video_filepath": "gone.mp4", "duration": 1})
    (folder / "damaged.jsonl").write_text(f"{rows}{missing}\n")
    megabytes = sum(path.stat().st_size for path in folder.glob("*.mp4")) / 1e6
    command("pack", "video", folder / "train.jsonl", folder / "shards", "--shard-mb", megabytes / 2)
    shutil.copy(write_conversations(folder, 8), folder / "calls.jsonl")
    turns = [(n % 2, 4 * n, 3, "10") for n in range(12)]
    stereo = two_channel_cut(folder / "stereo.wav", 50, turns)
    (folder / "stereo.jsonl").write_text(json.dumps(stereo.to_dict()))
    with NumpyFilesWriter(folder / "codes") as writer:
        stereo.codes = writer.store_array("stereo", np.zeros((625, 8), "i2"), 0.08, 0)
    (folder / "coded.jsonl").write_text(json.dumps(stereo.to_dict()))
    (folder / "moshi.jsonl").write_text(json.dumps({"path": "stereo.wav", "duration": 50}))
    words = [["red", [n, n + 0.4], "SPEAKER_MAIN"] for n in range(49)]
    (folder / "stereo.json").write_text(json.dumps({"alignments": words}))
    write_utterances(folder)
    write_clips(folder / "clips", 2, 8)
    (folder / "noise").mkdir()
    soundfile.write(folder / "noise/a.wav", np.random.default_rng(0).normal(0, 0.1, 8000), 16000)
    write_recipes_data(folder, [json.loads(line) for line in rows.splitlines()[:2]])
    return folder


def write_recipes_data(folder, rows):
    """Two clips, in the layouts of other projects."""
    names, counts = ["Archery/a.mp4", "Biking/b.mp4"], [round(25 * r["duration"]) for r in rows]
    for name, row in zip(names, rows, strict=True):
        (path := folder / "data/videos" / name).parent.mkdir(parents=True)
        shutil.copy(folder / row["video_filepath"], path)
    shutil.copy(folder / "noise/a.wav", folder / "babble.wav")
    soundfile.write(folder / "said.wav", np.sin(np.arange(48000)) / 2, 16000)
    forms = {
        "lrs3_train.csv": "videos,{name},{count},12 7",
        "test.tsv": "id\t{folder}/data/videos/{name}\t{folder}/said.wav\t{count}\t48000",
        "test.wrd": "red up",
        "train.csv": "{name} 1",
        "test.csv": "{name} 1",
        "testlist01.txt": "{name}",
    }
    for file, form in forms.items():
        pairs = zip(names, counts, strict=True)
        lines = [form.format(name=name, count=count, folder=folder) for name, count in pairs]
        (folder / file).write_text("\n".join(["/"] * (file == "test.tsv") + lines))
    image = write_image(folder / "still.png", paint(1, (96, 96)), "png", "rgb24")
    paths = [*(f"data/videos/{name}" for name in names), image.name]
    table = {"path": paths, "text": "a", "num_frames": [*counts, 1], "height": 96, "width": 96}
    pandas.DataFrame(table).to_parquet(folder / "meta.parquet")
    talk = [{"from": "human", "value": "<image>\nWhat moves?"}]
    (folder / "llava.json").write_text(json.dumps([{"video": names[0], "conversations": talk}]))


@having(lambda page: blocks(page, "python"))
def test_python_runs(page, user_folder, monkeypatch):
    monkeypatch.chdir(user_folder)
    exec(compile("\n".join(blocks(page, "python")), page.name, "exec"), {"__name__": "manual"})


@having(commands)
def test_commands_succeed(page, user_folder, monkeypatch):
    monkeypatch.chdir(user_folder)
    for arguments in commands(page):
        assert command(*arguments, status=0)


@having(Path.exists)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert anchor in [heading.lower().replace(" ", "-") for heading in headings]

"""`demo`, `doctor`, `preview` and `bench`."""

import base64
import io
from html.parser import HTMLParser

import soundfile

from tests.support.cli import command
from tests.support.kinds import KINDS
from tests.support.video import row, write_manifest, write_video

MARKUP = '<script>alert("x")</script></p><img src=x>'


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(path.read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data

    def sources(self, tag):
        return [attributes.get("src") for name, attributes in self.tags if name == tag]


def preview(data, folder, *settings):
    command("preview", data, "-o", folder / "page.html", *settings)
    page = Page(folder / "page.html")
    assert not page.sources("script")
    assert all(src.startswith("data:") for src in page.sources("img") + page.sources("audio"))
    return page


def test_demo():
    report = command("demo", "--json", "--device", "cpu")
    assert report["video"]["decoder"] == "pyav" and report["video"]["frames_per_second"] > 0
    assert report["video"]["shapes"]["video"][2:] == [96, 96, 3]
    assert report["duplex"]["shapes"]["source_audio_lens"] == [4]
    assert report["lidar"]["shapes"]["video"] == [2, 1, 9, 128, 1024]


def test_doctor_passes_and_can_fail(monkeypatch):
    assert all(route["ok"] for route in command("doctor", "--json")["routes"])
    monkeypatch.setattr("dali_pipelines.lidar.graph.NEAREST_M", 3.0)
    failed = [line for line in command("doctor", status=1).splitlines() if "FAILED" in line]
    assert failed and all(line.startswith("lidar") for line in failed)


def test_preview_of_video_shows_a_transcript_as_text(tmp_path):
    manifest = write_manifest(
        tmp_path / "m.jsonl", [row(write_video(tmp_path / "a.mp4"), 1, text=MARKUP)]
    )
    transform = "transform={crop: 40, dtype: float16, mean: 0.5, layout: BCTHW, grayscale: true}"
    page = preview(manifest, tmp_path, "--set", transform)
    assert MARKUP in page.text and "25 frames of 40x40" in page.text
    assert len(page.sources("img")) == 10


def test_preview_of_duplex_plays_the_batchs_audio(tmp_path):
    cut = KINDS["duplex"].cut(4, "file")
    cut["id"] = cut["supervisions"][0]["text"] = MARKUP
    KINDS["duplex"].write_files(tmp_path, [4], [])
    page = preview(write_manifest(tmp_path / "c.jsonl", [cut]), tmp_path)
    (source,) = page.sources("audio")
    audio, rate = soundfile.read(io.BytesIO(base64.b64decode(source.partition(",")[2])))
    assert (len(audio), rate) == (16000, 16000) and audio.max() > 0.3
    assert page.text.count(MARKUP) == 2 and page.text.count("BOS") == 2


def test_preview_of_lidar(tmp_path):
    page = preview(KINDS["lidar"].write(tmp_path / "clips", 1), tmp_path, "--set", "frames=2")
    assert "from above" in page.text and len(page.sources("img")) == 3


def test_bench(kind, eleven):
    settings = ["--set", "frames=1"] * (str(kind) == "lidar")
    report = command("bench", eleven, "--seconds", 0.02, "--json", *settings)
    best = max(report["runs"], key=lambda run: run["samples_per_second"])
    assert f"num_workers={best['workers']}" in report["advice"][0]
    assert best["slowest_stage"] in ("read", "decode", "graph")
    assert "slowest stage" in command("bench", eleven, "--seconds", 0.02, *settings)

"""`demo`, `preview` and `bench`."""

import base64
import io
import shlex
from html.parser import HTMLParser

import av
import numpy as np
import pytest
import soundfile

from tests.support.cli import command
from tests.support.kinds import KINDS
from tests.support.sound import noise, write_film
from tests.support.video import numbers, paint, rgb, row, write_manifest, write_video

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


def content(source):
    return io.BytesIO(base64.b64decode(source.partition(",")[2]))


def picture(source):
    decoder = av.CodecContext.create("png", "r")
    decoder.thread_count = 1
    return rgb(decoder.decode(av.Packet(content(source).read()))[0])


def preview(data, folder, *settings):
    command("preview", data, "-o", folder / "page.html", *settings)
    page = Page(folder / "page.html")
    assert not page.sources("script")
    assert all(src.startswith("data:") for src in page.sources("img") + page.sources("audio"))
    return page


def test_demo():
    report = command("demo", "--json", "--device", "cpu")
    assert report["video"]["decoder"] == "pyav" and report["video"]["frames_per_second"] > 0
    assert {each["backend"] for each in report.values()} == {"DALI's CPU backend"}
    assert report["HD video"]["decoder"] == "dali_reader"
    assert report["video"]["shapes"]["video"][2:] == [96, 96, 3]
    assert report["duplex"]["shapes"]["source_audio_lens"] == [4]
    assert report["lidar"]["shapes"]["video"] == [2, 1, 9, 128, 1024]


def test_preview_of_video_shows_a_transcript_as_text(tmp_path):
    manifest = write_manifest(
        tmp_path / "m.jsonl", [row(write_video(tmp_path / "a.mp4"), 1, text=MARKUP)]
    )
    transform = "transform={crop: 40, dtype: float16, mean: 0.5, layout: BCTHW, grayscale: true}"
    page = preview(manifest, tmp_path, "--set", transform)
    assert MARKUP in page.text and "25 frames of 40x40" in page.text
    assert len(page.sources("img")) == 10


@pytest.mark.parametrize(
    "transform",
    [
        "{}",
        "{layout: BTCHW, dtype: bfloat16, mean: 0.4, std: 0.2}",
        "{layout: BCTHW, dtype: float32}",
    ],
)
def test_preview_shows_the_sampled_frames_of_mixed_sizes(tmp_path, transform):
    sizes = [(32, 48), (448, 128)]
    paths = [write_video(tmp_path / f"{n}.mp4", 36, size=size) for n, size in enumerate(sizes)]
    manifest = write_manifest(tmp_path / "m.jsonl", [row(p, 1.44, text="a b") for p in paths])
    settings = "num_frames=12", "train=false", f"transform={transform}"
    page = preview(manifest, tmp_path, *(f"--set={setting}" for setting in settings))
    images = list(map(picture, page.sources("img")))
    for shown, size in (images[:12], (32, 48)), (images[12:], (224, 64)):
        assert numbers(shown) == list(range(1, 36, 3))
        assert np.abs(shown[0].astype(int) - paint(1, size)).mean() < 3
    assert "frame 11, 1.36 s" in page.text and "12 frames of 448x128" in page.text
    assert page.text.count("Batch") == 1 and page.text.count("a b") == 2
    assert "tokens" not in page.text.partition("Batch")[2] and not page.sources("audio")


def test_preview_plays_each_samples_sound(tmp_path):
    film = write_film(tmp_path / "film.mp4", frames=(0, 2))
    silent = write_video(tmp_path / "silent.mp4")
    rows = [row(film, 0.4, 1), row(silent, 1), row(silent, 1, audio_filepath=MARKUP)]
    manifest = write_manifest(tmp_path / "m.jsonl", rows)
    page = preview(manifest, tmp_path, "--set", "labels=[a]")
    ((clean, rate),) = (soundfile.read(content(source)) for source in page.sources("audio"))
    assert (len(clean), rate) == (6400, 16000)
    assert np.corrcoef(clean, noise(16000)[16000:22400])[0, 1] > 0.9
    assert page.text.count("No sound") == 1 and "cannot be read" in page.text
    assert not preview(manifest, tmp_path, "--set", "audio=false").sources("audio")
    asked = "preview", manifest, "-o", tmp_path / "page.html", "--set", "audio=true"
    assert "silent.mp4" in command(*asked, "--set", "shuffle=false", status=1)

    codecs = "{a: -ar 8k -c:a g726 -b:a 16k}"
    cfg = f"audio_cfg={{use_codec_aug: true, codec_prob: 1, codec_settings: {codecs}}}"
    page = preview(write_manifest(manifest, rows[:1]), tmp_path, "--set", cfg)
    ((coded, _),) = (soundfile.read(content(source)) for source in page.sources("audio"))
    assert 0.3 < np.corrcoef(clean, coded)[0, 1] < 0.99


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


@pytest.fixture(scope="module")
def long_gops(tmp_path_factory):
    folder = tmp_path_factory.mktemp("long") / "it's mine"
    options = {"g": "250", "bf": "0", "sc_threshold": "0"}
    path = write_video(folder / "a.mp4", 100, size=(96, 160), options=options)
    write_manifest(folder / "late.jsonl", [row(path, 0.4, 3.2)])
    return write_manifest(folder / "m.jsonl", [row(path, 4)])


def advice(monkeypatch, data, *settings, slowest="decode"):
    """Which stage is slowest depends on the machine, so here it is given."""
    timing = {"samples_per_second": 1.0, "slowest_stage": slowest, "percent_by_stage": {}}
    timing |= {"percent_by_decoder": {"pyav": 100}, "fallback_reasons": {}}
    monkeypatch.setattr(
        "dali_pipelines.cli.bench._time", lambda loader, _: next(iter(loader)) and timing
    )
    fixed = "decoder=pyav", "num_workers=1", "worker_type=thread"
    return command("bench", data, "--json", *(f"--set={s}" for s in fixed + settings))["advice"][1]


@pytest.mark.parametrize(
    ("settings", "options"),
    [
        (["transform.resize=[24,50]"], "--short-side 30 --gop 64"),
        (["transform={short_side: 40, crop: 32}", "fps=12"], "--short-side 40 --gop 16"),
        (["transform.crop=32", "num_frames=4"], "--gop 16"),
        (["transform.crop=32"], None),
        (["transform.short_side=80", "fps=12"], None),
    ],
)
def test_bench_suggests_packing_where_it_pays(monkeypatch, long_gops, settings, options):
    said = advice(monkeypatch, long_gops, *settings)
    assert said.endswith(f"packed_videos {options}") if options else "pack video" not in said


def test_bench_suggests_short_gops_for_rows_far_from_their_keyframe(monkeypatch, long_gops):
    said = advice(monkeypatch, long_gops.with_name("late.jsonl"))
    assert "fed 9 frames for each" in said and said.endswith("packed_videos --gop 16")


def test_the_command_that_bench_suggests_runs_and_settles_it(monkeypatch, long_gops, tmp_path):
    settings = "num_frames=4", "transform.resize=32"
    assert "pack video" not in advice(monkeypatch, long_gops, *settings, slowest="read")
    monkeypatch.chdir(tmp_path)
    said = advice(monkeypatch, long_gops, *settings)
    command(*shlex.split(said.partition("dali-pipelines")[2]))
    assert "pack video" not in advice(monkeypatch, "packed_videos", *settings)
    smaller = advice(monkeypatch, "packed_videos", "transform.resize=8")
    assert "loose videos" in smaller and "--short-side 8" in smaller

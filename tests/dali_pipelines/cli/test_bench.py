"""Which decoder `bench` credits. Its other advice is tested in test_looking.py."""

import json
import time

import pytest

from dali_pipelines.cli import bench
from dali_pipelines.cli.common.user_data import UserData
from dali_pipelines.video.nvdec import routes
from dali_pipelines.video.nvdec.readers import Readers
from tests.support.cli import command
from tests.support.video import row, write_manifest, write_video

BRIEFLY = "--seconds", 0.02, "--set", "num_workers=1", "--set", "batch_size=4"


@pytest.fixture(scope="module")
def vp9(tmp_path_factory):
    """Beside it, mixed.jsonl has one clip in four that DALI's CPU backend cannot take."""
    folder = tmp_path_factory.mktemp("bench")
    rows = [row(write_video(folder / "vp9.mp4", 5, codec="libvpx-vp9"), 0.2)] * 4
    write_manifest(folder / "mixed.jsonl", [*rows[1:], row(write_video(folder / "h.mp4", 5), 0.2)])
    return write_manifest(folder / "vp9.jsonl", rows)


def rates(monkeypatch, **given):
    """Which decoder is fastest depends on the machine, so here it is given."""
    timed = bench._time
    monkeypatch.setattr(
        bench,
        "_time",
        lambda loader, s: timed(loader, s) | {"samples_per_second": given[loader._kind._decoder]},
    )


def test_the_fastest_decoder_is_named_with_its_margin(monkeypatch, vp9):
    rates(monkeypatch, pyav=10, dali_decoder=20, dali_reader=30, auto=99)
    report = command("bench", vp9, "--json", *BRIEFLY, "--set", "device=cpu")
    assert report["advice"][0] == (
        "Fastest: num_workers=1, decoder='dali_reader', 1.50 times as fast as 'dali_decoder'."
    )
    assert list(report["left_out"]) == ["auto"] and "same as pyav" in report["left_out"]["auto"]


def test_a_decoder_that_takes_some_clips_is_shown_with_its_share(monkeypatch, vp9):
    rates(monkeypatch, pyav=10, dali_decoder=20, dali_reader=30, auto=1)
    report = command("bench", vp9.with_name("mixed.jsonl"), "--json", *BRIEFLY, "--set=device=cpu")
    pyav, dali = report["runs"]
    assert pyav["percent_by_decoder"] == {"pyav": 100}
    assert dali["percent_by_decoder"] == {"dali_decoder": 75, "pyav": 25}
    assert list(dali["fallback_reasons"]) == ["codec h264 on DALI's CPU backend"]
    assert all(words in report["advice"][0] for words in ("pyav (25%)", "codec h264"))
    assert "codec h264" in report["left_out"]["dali_reader"]


def test_auto_is_timed_where_it_differs_and_a_decoder_that_takes_nothing_is_not(
    monkeypatch, tmp_path
):
    def as_on_a_gpu(*arguments, opened=UserData.open, **options):
        (loader := opened(*arguments, **options))._rehearse = True
        return loader

    def report_on(codec):
        paths = [write_video(tmp_path / f"{n}.mp4", 5, codec=codec, size=(n, n)) for n in (32, 64)]
        manifest = write_manifest(tmp_path / "m.jsonl", [row(path, 0.2) for path in paths])
        settings = "--set=transform.resize=32", "--set=device=cpu"
        return command("bench", manifest, "--json", *BRIEFLY, *settings)

    monkeypatch.setattr(UserData, "open", as_on_a_gpu)
    monkeypatch.setattr("python_ops.video.decoders.choice.NVDEC_FROM_SIDE", 64)
    auto = report_on("libvpx-vp9")["runs"][-1]
    assert auto["decoder"] == "auto"
    assert auto["percent_by_decoder"] == {"dali_reader": 50, "pyav": 50}
    report = report_on("libx264")
    assert [run["decoder"] for run in report["runs"]] == ["pyav"]
    assert "PyAV decoded every clip: codec h264" in report["left_out"]["dali_decoder"]


@pytest.mark.parametrize("fault", ["raises", "hangs"])
def test_a_decoder_that_fails_is_left_out_with_its_reason(monkeypatch, vp9, fault):
    def decode(*_):
        time.sleep(1 if fault == "hangs" else 0)
        raise RuntimeError("out of memory")

    monkeypatch.setattr(Readers, "decode", decode)
    if fault == "hangs":
        monkeypatch.setattr(bench, "_DALI_TIMEOUT_SECONDS", 0.3)
    config = {"manifest_filepath": str(vp9), "batch_size": 4}
    (path := vp9.with_name("c.yaml")).write_text(json.dumps({"train_ds": config}))
    report = command("bench", path, "--json", *BRIEFLY, "--set=device=cpu")
    reason = "no batch" if fault == "hangs" else "dali_reader failed"
    assert reason in report["left_out"]["dali_reader"]
    decoders = [run["decoder"] for run in report["runs"]]
    assert "pyav" in decoders and "dali_reader" not in decoders


def test_the_comparison_with_pyav_is_not_timed(monkeypatch, vp9):
    compare, calls = routes.compare, []
    monkeypatch.setattr(routes, "compare", lambda *a: calls.append(time.sleep(0.25)) or compare(*a))
    stats = {}
    percent = bench._percent
    monkeypatch.setattr(bench, "_percent", lambda c, digits: stats.update(c) or percent(c, digits))
    settings = "--set=decoder=dali_decoder", "--set=device=cpu"
    (run,) = command("bench", vp9, "--json", *BRIEFLY, *settings)["runs"]
    assert len(calls) == 4 and stats["graph"] < 1
    assert stats["dali_decoder"] / run["samples_per_second"] < 1  # the seconds that were timed

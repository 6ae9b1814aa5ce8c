"""DALI's reader as the default: which clips it gets, and what happens when it goes wrong.

These run on DALI's CPU backend, with VP9. Frames of 64x64 stand in for HD.
"""

import json
import subprocess
import sys
import threading
import warnings
from pathlib import Path

import av
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from dali_pipelines import DataError, VideoTransform
from dali_pipelines.engine.pipeline import Pipeline
from dali_pipelines.video import graphs, kind
from dali_pipelines.video.nvdec import reader
from dali_pipelines.video.nvdec.readers import deal
from python_ops.plan.steps import first_draw
from python_ops.storage.files import Storage
from python_ops.video.decoders.route import SMALL, SPARSE, Route
from tests.support.compare import epoch
from tests.support.faults import FAULTS, full, inject
from tests.support.kinds import write_tar
from tests.support.video import clips, loader_of, numbers, row, write_manifest, write_video

VP9 = {"codec": "libvpx-vp9", "options": {"g": "20"}}


@pytest.fixture(scope="module")
def painted(tmp_path_factory):
    return write_video(tmp_path_factory.mktemp("painted") / "a.mp4", 100, **VP9)


@pytest.fixture
def small_hd(monkeypatch):
    monkeypatch.setattr("python_ops.video.decoders.choice.NVDEC_FROM_SIDE", 64)


@pytest.fixture
def lists(monkeypatch):
    """Of each reader that is built, the first frame of each row, and None for a stop."""
    found, plain = [], graphs.ReaderGraph.__call__

    def noting(graph, inputs):
        rows = [line.split()[2:] for line in Path(graph.file_list).read_text().splitlines()]
        found.append([int(start) if int(end) > int(start) + 1 else None for start, end in rows])
        return plain(graph, inputs)

    monkeypatch.setattr(graphs.ReaderGraph, "__call__", noting)
    return found


def run(loader):
    """The numbers of each clip's frames, and the warnings."""
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always", UserWarning)
        return list(map(numbers, clips(loader))), [str(each.message) for each in warned]


def planned(tmp_path, rows, route, **options):
    """What a worker makes of each row for a GPU."""
    loader = loader_of(tmp_path, rows, **options)
    draws = (first_draw(loader._planner.options, n, 0) for n in range(len(rows)))
    return [loader._kind.dataset.load(draw, route, np.empty).notes for draw in draws]


def test_auto_gives_the_reader_a_large_clip_of_which_half_is_wanted(tmp_path):
    hd = write_video(tmp_path / "hd.mp4", 8, size=(720, 736), **VP9)
    lower = write_video(tmp_path / "lower.mp4", 2, size=(704, 1280), **VP9)
    other = write_video(tmp_path / "h264.mp4", 2, size=(736, 720))
    rows = [row(hd, 0.12, 0.12), row(lower, 0.08), row(hd, 0.12, 0.16), row(other, 0.08)]
    options = {"batch_size": 4, "transform": VideoTransform(resize=64)}
    loader = loader_of(tmp_path, rows, rehearse=True, **options)
    got, (warning,) = run(loader)
    assert got == [[3, 4, 5], [0, 1], [4, 5, 6], [0, 1]] and "codec h264" in warning
    assert loader.stats.decoded_by == {"dali_reader": 1, "pyav": 3}
    unfit = "codec h264 on DALI's CPU backend"
    assert loader.stats.fallback_reasons == {SMALL: 1, SPARSE: 1, unfit: 1}
    on_cpu = loader_of(tmp_path, rows, **options)
    assert run(on_cpu) == (got, []) and not on_cpu.stats.fallback_reasons


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"fps": 12.5}, None),
        ({"fps": 50}, None),
        ({"max_batch_duration": 3}, None),
        ({"cache_decoded": True}, None),
        ({"num_frames": 4}, SPARSE),
        ({"fps": 20}, "sampled frames that are not evenly apart"),
        ({"gpu_decode_bytes": 64 * 64 * 3 * (16 + 4 * 5)}, SPARSE),  # A GOP would be cut in four.
        ({"map": lambda sample, _: sample}, "map runs on the host"),
        ({"tar_filepaths": "a.tar"}, "not a loose, local file"),
    ],
)
def test_auto_says_why_a_clip_stays_on_the_host(tmp_path, painted, small_hd, options, reason):
    if "tar_filepaths" in options:
        shard = write_tar(tmp_path / "a.tar", {"a.mp4": painted.read_bytes()})
        painted, options = "a.mp4", {"tar_filepaths": shard}
    rows = [row(painted, 0.8, 0.8 * n) for n in range(3)]
    loader = loader_of(tmp_path, rows, rehearse=True, **options)
    assert run(loader)[0] == run(loader_of(tmp_path, rows, **options))[0]
    assert loader.stats.decoded_by == {"pyav" if reason else "dali_reader": 3}
    assert loader.stats.fallback_reasons == ({reason: 3} if reason else {})


def test_a_clip_is_the_same_among_any_neighbours(tmp_path, painted, small_hd):
    wider = write_video(tmp_path / "b.mp4", 40, size=(64, 96), first=200, **VP9)
    vp8 = write_video(tmp_path / "c.webm", 40, first=300, codec="libvpx")
    tiny = write_video(tmp_path / "d.mp4", 40, size=(32, 32), first=400, **VP9)
    rows = [row(path, 0.2 + n / 25) for n, path in enumerate([painted, wider, tiny, vp8] * 3)]
    options = {"transform": VideoTransform(resize=48, time_masking=True, dtype="float32")}
    alone = clips(loader_of(tmp_path, rows, rehearse=True, num_workers=1, **options))
    loader = loader_of(tmp_path, rows, rehearse=True, batch_size=5, **options)
    assert all(map(np.array_equal, clips(loader), alone))
    assert [numbers(255 * clip)[0] for clip in alone] == [0, 200, 400, 300] * 3
    assert loader.stats.decoded_by == {"dali_reader": 9, "pyav": 3}


def test_the_first_batch_waits_for_no_other_file(tmp_path, painted, small_hd, monkeypatch):
    for number in range(300):
        (tmp_path / f"{number}.mp4").symlink_to(painted)
    opened, plain_open = set(), Storage.open

    def note(storage, path):
        if not threading.current_thread().name.endswith("-hint"):  # It only tells the kernel.
            opened.add(int(Path(path).stem))
        return plain_open(storage, path)

    rows = [row(f"{number}.mp4", 0.1) for number in range(300)]
    with loader_of(tmp_path, rows, True, num_workers=1, prefetch=1) as loader:
        monkeypatch.setattr(Storage, "open", note)
        next(iter(loader))
        assert loader.stats.decoded_by == {"dali_reader": 1} and max(opened) <= 3


def test_readers_list_ever_more_rows_and_take_them_in_turn(tmp_path, painted, lists, monkeypatch):
    monkeypatch.setattr(kind, "_CPU_ENGINES", 2)
    rows = [row(painted, 0.08, n / 25) for n in range(32)]
    got, _ = run(loader_of(tmp_path, rows, decoder="dali_reader", batch_size=2))
    assert got == [[n, n + 1] for n in range(32)]
    longest = sorted(lists, key=len)[-2:]
    assert sorted(each[2:] for each in longest) == [
        [16, 18, 20, 22, None, 24, 26, 28, 30, None],
        [17, 19, 21, 23, None, 25, 27, 29, 31, None],
    ]


def test_the_default_budget_takes_fewer_readers_and_cuts_no_long_gop(tmp_path, monkeypatch):
    """Frames of a hundredth of 720p, with a hundredth of the budget."""
    monkeypatch.setattr("python_ops.video.decoders.choice.NVDEC_FROM_SIDE", 72)
    one_gop = {"options": {"g": "250", "sc_threshold": "0"}}
    rows = [row(write_video(tmp_path / "a.mp4", 250, size=(72, 128), **one_gop), 10)]
    transform, budget = VideoTransform(short_side=26, crop=22), 2**31 // 100
    (video,) = planned(tmp_path, rows, Route("auto", True, None, budget, 7), transform=transform)
    assert (video.decoder, video.decoded) == ("dali_reader", 250)
    assert [part.frames for part in video.parts] == [list(range(250))]
    assert deal([("hd", budget * 2 // 5)] * 4, budget, 7) == [[0, 2], [1, 3]]


@given(
    st.lists(st.tuples(st.integers(0, 11), st.integers(1, 100)), min_size=1, max_size=40),
    st.integers(100, 900),
    st.integers(1, 7),
)
def test_rows_are_dealt_once_in_order_and_within_the_budget(rows, budget, engines):
    hands = deal(rows, budget, engines)
    dealt = sorted(number for hand in hands for number in hand)
    assert dealt == list(range(len(dealt))) and dealt
    assert all(hand == sorted(hand) and len({rows[n][0] for n in hand}) == 1 for hand in hands)
    assert sum(max(rows[n][1] for n in hand) for hand in hands) <= budget
    assert len(hands) <= max(engines, len({rows[n][0] for n in dealt}))


@pytest.mark.parametrize("decoder", ["auto", "dali_decoder"])
@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("fed", ["matrix", None], ids=["while decoding", "in every graph"])
def test_the_host_takes_over_with_one_warning(
    tmp_path, painted, small_hd, decoder, fault, fed, monkeypatch
):
    rows = [row(painted, 0.2, 0.8 * (n % 5)) for n in range(10)]
    with loader_of(tmp_path, rows, batch_size=2) as host:
        expected = epoch(host)
    inject(monkeypatch, FAULTS[fault], fed=fed)
    loader = loader_of(tmp_path, rows, rehearse=True, decoder=decoder, batch_size=2)
    with loader, pytest.warns(UserWarning, match="a.mp4.*which is slower") as warned:
        assert epoch(loader) == expected
    assert len(warned) == 1 and loader.stats.decoded_by == {"pyav": 10}
    assert loader.stats.fallback_reasons.total() == 10
    assert loader.stats.fallback_batches == (0 if fed else 5)


@pytest.mark.parametrize("decoder", ["auto", "dali_decoder"])
def test_a_full_gpu_is_tried_once_more(tmp_path, painted, small_hd, decoder, monkeypatch):
    events = inject(monkeypatch, full, runs=[0], fed="matrix")
    monkeypatch.setattr(torch.cuda, "empty_cache", lambda: events.append("emptied"))
    loader = loader_of(tmp_path, [row(painted, 0.12)] * 3, rehearse=True, decoder=decoder)
    assert run(loader) == ([[0, 1, 2]] * 3, []) and not loader.stats.decoded_by["pyav"]
    assert events.count("emptied") == 1


def test_a_reader_is_freed_though_torch_has_no_room_for_its_frames(
    tmp_path, painted, small_hd, monkeypatch
):
    """The 13th output is the first of a list of four rows, so its reader is far from a stop."""
    plain, closed, copies = torch.empty, [], []

    def empty(shape, **options):
        if list(shape) == [1, 3, 64, 64, 3] and not copies.append(1) and len(copies) == 13:
            raise torch.cuda.OutOfMemoryError("CUDA out of memory.")
        return plain(shape, **options)

    monkeypatch.setattr(kind, "_CPU_ENGINES", 1)
    monkeypatch.setattr(torch, "empty", empty)
    monkeypatch.setattr(torch.cuda, "empty_cache", lambda: closed.append(len(copies)))
    loader = loader_of(tmp_path, [row(painted, 0.12)] * 8, rehearse=True)
    assert run(loader) == ([[0, 1, 2]] * 8, []) and closed == [13]
    assert loader.stats.decoded_by == {"dali_reader": 8}


def test_after_one_failure_later_batches_get_new_readers(tmp_path, painted, small_hd, monkeypatch):
    inject(monkeypatch, FAULTS["raises"], runs=[0], fed="matrix")
    loader = loader_of(tmp_path, [row(painted, 0.12)] * 4, rehearse=True)
    got, (warning,) = run(loader)
    assert got == [[0, 1, 2]] * 4 and "illegal memory access" in warning
    assert loader.stats.fallback_reasons == {"dali_reader failed": 1}


def test_a_reader_that_gives_no_frame_hands_over(tmp_path, painted, small_hd, monkeypatch):
    released, plain, runs = threading.Event(), Pipeline.run, []

    def hanging(pipeline, feeds):
        if "matrix" in feeds and not runs.append(1) and len(runs) == 3:  # its first real row
            released.wait(60)
        return plain(pipeline, feeds)

    monkeypatch.setattr(Pipeline, "run", hanging)
    monkeypatch.setattr(reader, "FRAME_SECONDS", 1)
    loader = loader_of(tmp_path, [row(painted, 0.12)] * 4, rehearse=True)
    got, (warning,) = run(loader)
    released.set()
    assert got == [[0, 1, 2]] * 4 and "gave no frame for" in warning and "all later" in warning
    assert loader.stats.fallback_reasons == {"dali_reader failed": 4}


STUCK = """
import json, os, signal, sys, threading, warnings
from dali_pipelines import VideoTextLoader
from dali_pipelines.engine import session
from dali_pipelines.video.nvdec import reader
from dali_pipelines.video.nvdec import readers
from dali_pipelines.video import kind

readers._CLOSING_SECONDS, session._PATIENCE_SECONDS = 0.3, 1
kind._CPU_ENGINES, start = 1, reader.Reader._start


def loader(stuck_on):
    # Once it has indexed its files, DALI's reader waits for ever to open a named pipe again.
    def then_stuck(self):
        start(self)
        for link in os.scandir(self._folder):
            if link.is_symlink() and os.readlink(link).endswith(stuck_on):
                os.unlink(link), os.mkfifo(link)

    reader.Reader._start = then_stuck
    options = {"train": False, "device": "cpu", "prefetch": 1, "num_workers": 1}
    return VideoTextLoader(sys.argv[1], decoder="dali_reader", **options)


# Rows 4 to 7 share a reader. Batch 5 is made ahead, and the reader goes on to row 6 by itself.
with loader("6.mp4") as ahead:
    for _ in zip(range(5), ahead):
        pass
    assert ahead._session._prefetcher._queue[0][1].done.wait(20)
    own = ahead._session._kind._dali._dali
print(json.dumps({"left behind": len(own._readers)}))

reader.FRAME_SECONDS = 1
with loader("6.mp4") as waiting, warnings.catch_warnings(record=True) as warned:
    print(json.dumps([len(list(waiting)), waiting.stats.decoded_by, len(warned)]))

reader.FRAME_SECONDS = 30
signal.signal(signal.SIGINT, signal.default_int_handler)
try:
    for number, _ in enumerate(loader("6.mp4")):
        if number == 5:
            threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)).start()
except KeyboardInterrupt:
    print('"interrupted"')
"""


def test_a_reader_that_hangs_inside_dali_holds_up_no_epoch_close_or_exit(tmp_path, quick_start):
    """Also the need for DALI's private `_pipes`: its exit hook would wait for these readers."""
    rows = [row(write_video(tmp_path / f"{n}.mp4", 5, **VP9), 0.2) for n in range(8)]
    command = [sys.executable, "-c", STUCK, write_manifest(tmp_path / "m.jsonl", rows)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=90)
    assert done.returncode == 0, done.stderr
    assert list(map(json.loads, done.stdout.splitlines())) == [
        {"left behind": 1},
        [8, {"dali_reader": 6, "pyav": 2}, 1],
        "interrupted",
    ]


def damage(path, frame, change):
    with av.open(str(path)) as container:
        packet = [packet for packet in container.demux(video=0) if packet.size][frame]
    content = bytearray(path.read_bytes())
    change(memoryview(content)[packet.pos : packet.pos + packet.size])
    path.write_bytes(content)


def zero_the_middle(data):
    data[len(data) // 3 : len(data) // 3 + 300] = bytes(300)


def flip_a_high_bit(data):
    data[0] ^= 0xC0


@pytest.mark.parametrize("decoder", ["auto", "dali_reader", "dali_decoder"])
@pytest.mark.parametrize("change", [zero_the_middle, flip_a_high_bit])
@pytest.mark.parametrize("codec", ["libx264", "libx265", "libvpx-vp9"])
def test_nvdec_is_not_given_a_damaged_packet(tmp_path, small_hd, codec, change, decoder):
    noise = list(np.random.default_rng(0).integers(0, 256, (12, 144, 144, 3), np.uint8))
    closed = {"libx265": {"x265-params": "log-level=none:pools=none:keyint=6:open-gop=0:bframes=0"}}
    options = closed.get(codec, {"g": "6", "bf": "0", "auto-alt-ref": "0", "b": "5M"})
    path = write_video(tmp_path / "a.mp4", images=noise, codec=codec, options=options)
    damage(path, 8, change)
    route = Route(decoder, True, None, 2**31, 7)
    assert planned(tmp_path, [row(path, 0.2)], route)[0].decoder != "pyav"
    try:
        (video,) = planned(tmp_path, [row(path, 0.2, 0.24)], route)
    except DataError as error:  # The host's verdict, which can be skipped.
        assert type(error) is DataError and "damaged" in error.cause
    else:  # FFmpeg does not notice all damage either.
        assert (video.decoder, video.fallback_reason) == ("pyav", "a packet that looks damaged")

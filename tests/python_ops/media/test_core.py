"""The compiled core at its seams, against PyAV."""

import sys
import threading
from contextlib import contextmanager

import av
import numpy as np
import pytest
from av.video.frame import PictureType

from python_ops.errors import BadData
from python_ops.media.video import core as binding
from python_ops.media.video.container import describe, open_video, open_with_pyav
from python_ops.media.video.convert import Crop, Framing, Step, to_rgb
from python_ops.media.video.core import core
from python_ops.media.video.decode import Misordered, decode_into, decoded_order, wanted_frames
from python_ops.media.video.demux import open_index
from python_ops.media.video.gops import cut_clips
from python_ops.media.video.packets import Table
from python_ops.media.video.selection import Row
from python_ops.media.video.timing import Segment
from python_ops.storage.extents import MemoryExtent
from tests.support.video import numbers, remux, straight_frames, write_video

B_FRAMES = {"options": {"g": "30", "bf": "3", "b_strategy": "0"}}


def opened(path):
    return open_video(MemoryExtent(path.read_bytes()))


def indexed(path, segment=None):
    return open_index(MemoryExtent(path.read_bytes()), segment or Segment(), 2**30)


def noise(count, size):
    return np.random.default_rng(0).integers(256, size=(count, *size, 3), dtype=np.uint8)


def decoded(path, crop=None, channels=3, segment=None):
    with indexed(path, segment) as index:
        selection, size = (
            Row(index, segment or Segment()).select(None, None),
            index.info.upright_size,
        )
        framing = Framing(size, Crop(0, 0, *size), None, crop or Crop(0, 0, *size))
        out = np.empty((selection.count, *framing.crop.size, channels), np.uint8)
        decode_into(selection.clips(), index.info, framing, out, None)
    return out


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return write_video(tmp_path_factory.mktemp("core") / "a.mp4", 60, **B_FRAMES)


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.ts", "a.avi", "a.flv"])
def test_packets_are_those_that_pyav_reads(tmp_path, name):
    def facts(p):
        return bytes(p), p.pts, p.dts, p.duration or 0, p.pos, p.is_keyframe

    path = write_video(tmp_path / name, **B_FRAMES)
    with open_with_pyav(MemoryExtent(path.read_bytes())) as (container, video):
        expected = [facts(packet) for packet in container.demux(video) if packet.size]
    with opened(path) as stream:
        packets = stream.read(1000)
        assert list(map(facts, packets)) == expected and not stream.read(1)
    assert Table.of(packets).size.tolist() == [len(each[0]) for each in expected]


def test_reading_stops_a_count_of_packets_past_a_timestamp(plain):
    with opened(plain) as stream:
        stop = round(1 / stream.timebase.tick)
        stamps = Table.of(stream.read(3, stop)).pts
    assert (stamps >= stop).sum() == 3 and stamps[-1] >= stop and len(stamps) > 20


@pytest.mark.parametrize("codec", ["libx264", "mpeg2video", "mpeg4"])
@pytest.mark.parametrize("name", ["a.mp4", "a.ts"])
def test_traits_agree_with_the_decoder(tmp_path, codec, name):
    path = write_video(tmp_path / name, codec=codec, **B_FRAMES)
    with av.open(str(path)) as container:
        container.streams.video[0].thread_count = 1
        types = {frame.pts: frame.pict_type for frame in container.decode(video=0)}
    with opened(path) as stream:
        packets = stream.read(1000)
    found = [(bool(p.traits & core.B_FRAME), bool(p.traits & core.NO_KEYFRAME)) for p in packets]
    assert found == [
        (types[p.pts] == PictureType.B, types[p.pts] != PictureType.I) for p in packets
    ]
    assert len(set(found)) == 3


def test_a_read_that_fails_is_raised_as_it_is(tmp_path):
    class Failing(MemoryExtent):
        def read(self, offset, size):
            if offset > 40_000:
                raise ConnectionResetError("gone")
            return super().read(offset, size)

    data = write_video(tmp_path / "a.mkv", images=noise(50, (96, 96))).read_bytes()
    with pytest.raises(ConnectionResetError, match="gone"), open_video(Failing(data)) as stream:
        stream.read(1000)


def test_a_closed_stream_is_refused_and_its_packets_live_on(plain):
    with opened(plain) as stream:
        (packet,) = stream.read(1)
        data = bytes(packet)
    for call in lambda: stream.read(1), lambda: stream.seek(0), lambda: describe(stream, packet):
        with pytest.raises(ValueError, match="not open"):
            call()
    assert bytes(packet) == data


def test_an_unknown_ffmpeg_is_refused(monkeypatch):
    monkeypatch.setattr(av, "library_versions", av.library_versions | {"libavcodec": (64, 0, 100)})
    with pytest.raises(ImportError, match="FFmpeg 8 or 9.*libavcodec 64"):
        binding.bind_ffmpeg.__wrapped__()


@pytest.mark.parametrize("width", [30, 32, 50, 96])
@pytest.mark.parametrize("tags", [{}, {"colorspace": "ITU709"}, {"color_range": 2}])
def test_rgb_is_swscales_at_any_width_and_in_any_crop(tmp_path, width, tags):
    path = write_video(
        tmp_path / "a.mp4", images=noise(3, (40, width)), options={"qp": "0"}, **tags
    )
    expected = np.stack(straight_frames(path))
    np.testing.assert_array_equal(decoded(path), expected)
    for crop in Crop(17, 3, 20, width - 5), Crop(1, 17, 7, 11, flip=True):
        np.testing.assert_array_equal(decoded(path, crop), crop.of(expected))


def test_gray_is_luma_on_the_full_scale(tmp_path):
    ramp = np.broadcast_to(np.arange(256, dtype=np.uint8).reshape(1, 16, 16, 1), (1, 16, 16, 3))
    path = write_video(tmp_path / "a.mkv", images=ramp.copy(), codec="ffv1")
    with av.open(str(path)) as container:
        container.streams.video[0].thread_count = 1
        luma = next(container.decode(video=0)).to_ndarray()[:16].astype(float)
    expected = np.rint((luma - 16) * 255 / 219).clip(0, 255)[:, ::-1]
    got = decoded(path, Crop(0, 0, 16, 16, flip=True), channels=1)
    np.testing.assert_array_equal(got[0, ..., 0], expected)


@pytest.mark.parametrize(
    "wrong",
    [
        {"box": (0, 0, 65, 64)},
        {"box": (-1, 0, 8, 8)},
        {"steps": []},
        {"steps": [Step((32, 32, 64, 64), (64, 64), "rgb24", 2)]},
        {"steps": [Step((0, 0, 64, 64), (64, 64), "rgb24", 2)] * 4},
        {"channels": 4},
        {"from_luma": True},
        {"tone_map": bytes(100)},
    ],
)
def test_a_plan_that_would_leave_its_memory_is_refused(plain, wrong):
    with indexed(plain) as index:
        (frame,) = wanted_frames(cut_clips(index, [0]))
    plan = dict.fromkeys(["from_luma", "transposed", "flip_x", "flip_y", "stretches"], False)
    plan |= {"matrix": 2, "box": (0, 0, 64, 64), "channels": 3, "tone_map": None}
    plan["steps"] = [Step(plan["box"], (64, 64), "rgb24", 2)]
    with pytest.raises(ValueError, match="room for it"):
        core.Converter(frame, **plan).write(frame, np.empty((64, 64, 2), np.uint8))
    with pytest.raises(ValueError, match="the plan needs"):
        core.Converter(frame, **plan | wrong)


def test_the_loop_repeats_skips_and_checks_the_order(plain):
    with indexed(plain) as index:
        chosen = [3, 3, 9, 47, 47, 59]
        frames = wanted_frames(cut_clips(index, chosen))
        assert numbers([to_rgb(frame, index.info, None, None) for frame in frames]) == chosen
        assert decoded_order(index.packets) == np.argsort(index.table.pts).tolist()
        (clip,) = cut_clips(index, range(20))
        clip.ranks = sorted(clip.ranks)
        with pytest.raises(Misordered):
            list(wanted_frames([clip]))


def test_a_frame_that_the_decoder_has_patched_up_is_damage(tmp_path):
    path = write_video(tmp_path / "a.h264", images=noise(8, (96, 96)), options={"bf": "0"})
    path.write_bytes(path.read_bytes()[:-1500])
    with pytest.raises(BadData, match="damaged near frame 7"):
        decoded(path)


def test_mjpeg_frames_that_have_shrunk_are_not_taken_for_fields(tmp_path):
    kind = {"codec": "mjpeg", "pix_fmt": "yuvj420p"}
    large = write_video(tmp_path / "large.avi", 60, size=(128, 128), **kind)
    small = write_video(tmp_path / "small.avi", 20, first=60, **kind)
    got = decoded(remux(tmp_path / "a.mkv", [large, small]), segment=Segment(2.8, 0.12))
    assert got.shape[1:3] == (64, 64) and numbers(got) == [70, 71, 72]


@contextmanager
def counted_lines():
    lines, before = [], sys.gettrace()

    def trace(frame, event, _):
        lines.append(event)
        return trace

    sys.settrace(trace)
    try:
        yield lines
    finally:
        sys.settrace(before)


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv"])
def test_python_does_no_work_for_each_packet_of_an_indexed_file(tmp_path, name):
    counts = []
    for frames in 50, 50, 250:  # The first also fills caches.
        path = write_video(tmp_path / name, frames, options={"g": "250"})
        with counted_lines() as lines:
            assert len(decoded(path)) == frames
        counts.append(len(lines))
    assert counts[2] - counts[1] < 50


def test_the_loop_releases_the_gil(tmp_path):
    path = write_video(tmp_path / "a.mp4", images=noise(50, (128, 128)))
    go, ran, interval = threading.Event(), [], sys.getswitchinterval()
    other = threading.Thread(target=lambda: ran.append(go.wait()))
    with opened(path) as stream:
        packets, decoder = stream.read(1000), core.Decoder(stream, {})
        other.start()
        sys.setswitchinterval(1000)  # Now another thread runs only if this one lets it.
        try:
            go.set()
            for _ in range(200):
                decoder.start(packets, [0] * len(packets), [], [1], 0)
                if decoder.advance() or ran:
                    break
            assert ran
        finally:
            sys.setswitchinterval(interval)
            other.join()

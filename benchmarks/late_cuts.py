"""`python -m benchmarks.late_cuts`: what a cut near the end of a long file costs, against one at
its start. Each is timed in a new loader, after another has used the file once."""

import argparse
import io
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

import av
import numpy as np

from benchmarks import data
from dali_pipelines import DuplexLoader
from python_ops.synthetic.text import write_tokenizer

MOST_RATIO = 2.0
_CUT_SECONDS, _CUTS, _PART_SECONDS = 5, 15, 30
# The encoder, the container, and the muxer's options.
FORMATS: dict[str, tuple[str, str, dict[str, str]]] = {
    "MP3": ("libmp3lame", "mp3", {}),
    "Opus in WebM": ("libopus", "webm", {}),
    "Opus in WebM without cues": ("libopus", "webm", {"live": "1"}),
    "Opus in Ogg": ("libopus", "ogg", {}),
    "AAC in M4A": ("aac", "ipod", {}),
    "AAC in ADTS": ("aac", "adts", {}),
    "AAC in TS": ("aac", "mpegts", {}),
    "WMA": ("wmav2", "asf", {}),
}
_DEFAULT = ("MP3", "Opus in WebM", "AAC in M4A")


@data.made_once
def long_audio(folder: Path, number: int, minutes: int) -> None:
    """The packets of half a minute over and over, as encoding an hour would take minutes."""
    codec, container, muxer = list(FORMATS.values())[number]
    times = np.arange(_PART_SECONDS * data.RATE) / data.RATE
    phase = 2 * np.pi * np.cumsum(140 + 40 * np.sin(1.7 * times)) / data.RATE
    sound = 0.1 * sum(np.sin(n * phase) / n for n in range(1, 20)) * (0.15 + np.sin(9 * times) ** 4)
    frame = av.AudioFrame.from_ndarray(sound[None].astype(np.float32), "fltp", "mono")
    frame.rate, frame.pts = data.RATE, 0
    with av.open(part := io.BytesIO(), "w", "asf" if container == "asf" else "matroska") as file:
        stream = file.add_stream(codec, data.RATE, layout="mono")
        stream.bit_rate = 32000
        file.mux(stream.encode(frame) + stream.encode())
    with av.open(str(folder / "audio"), "w", container, container_options=muxer) as file:
        for repeat in range(minutes * 60 // _PART_SECONDS):
            with av.open(io.BytesIO(part.getvalue())) as source:
                if not repeat:
                    stream = file.add_stream_from_template(source.streams.audio[0])
                packets = [packet for packet in source.demux() if packet.size]
                shift = repeat * (packets[-1].pts - packets[0].pts + packets[-2].duration)
                for packet in packets:
                    packet.pts = packet.dts = packet.pts + shift
                    packet.stream = stream
                    file.mux(packet)


def _cut(path: str, seconds: int, start: float) -> dict[str, Any]:
    recording = {"id": "r", "sources": [{"type": "file", "channels": [0], "source": path}]}
    recording |= {"sampling_rate": data.RATE, "num_samples": seconds * data.RATE}
    turns = [{"start": 0, "duration": 1, "speaker": name} for name in ("user", "agent")]
    cut = {"id": str(start), "type": "MonoCut", "start": start, "duration": _CUT_SECONDS}
    return cut | {
        "channel": 0,
        "supervisions": turns,
        "recording": recording | {"duration": seconds},
    }


def _seconds(loader: DuplexLoader, row: int) -> float:
    start = time.perf_counter()
    loader.sample(row)
    return time.perf_counter() - start


def _measure(name: str, minutes: int) -> dict[str, float]:
    path, seconds = f"{long_audio(list(FORMATS).index(name), minutes)}/audio", 60 * minutes
    late = np.linspace(0.95 * seconds, 0.99 * seconds, _CUTS) - _CUT_SECONDS
    starts = [start for pair in zip([0.0] * _CUTS, late.tolist(), strict=True) for start in pair]
    with tempfile.TemporaryDirectory(dir=data.WORK) as folder:
        manifest = Path(folder, "cuts.jsonl")
        data.write_lines(manifest, (_cut(path, seconds, start) for start in starts))
        options = {"tokenizer": write_tokenizer(Path(folder)), "cache_dir": folder}
        with DuplexLoader(manifest, train=False, device="cpu", **options) as loader:
            first = _seconds(loader, 1)  # A late cut, which makes the index.
        with DuplexLoader(manifest, train=False, device="cpu", **options) as loader:
            took = [_seconds(loader, row) for row in range(len(starts))]
    early_ms, late_ms = (1000 * statistics.median(took[side::2]) for side in (0, 1))
    return {"first_s": first, "early_ms": early_ms, "late_ms": late_ms, "ratio": late_ms / early_ms}


def late_cuts(names: tuple[str, ...] = _DEFAULT, minutes: int = 60) -> dict[str, dict[str, float]]:
    """By format: the first use, which makes the index, and the medians of early and late cuts."""
    return {name: _measure(name, minutes) for name in names}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=int, default=60, help="the length of each file")
    parser.add_argument("--all", action="store_true", help=f"all {len(FORMATS)} formats")
    arguments = parser.parse_args()
    results = late_cuts(tuple(FORMATS) if arguments.all else _DEFAULT, arguments.minutes)
    for name, found in results.items():
        line = "first use {first_s:5.1f} s, early {early_ms:5.1f} ms, late {late_ms:5.1f} ms"
        print(f"{name:26} {line.format(**found)}, ratio {found['ratio']:.2f}")
    raise SystemExit(any(found["ratio"] > MOST_RATIO for found in results.values()))


if __name__ == "__main__":
    main()

"""Clips of a moving disc, whose transcripts name its colour and direction. So do their tones."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import av
import numpy as np

FPS = 25
_RATE = 16000
_COLOURS = {
    "red": (200, 60, 60),
    "green": (60, 180, 80),
    "blue": (70, 90, 210),
    "white": (225,) * 3,
}
_DIRECTIONS = {"left": (0, -1), "right": (0, 1), "up": (-1, 0), "down": (1, 0)}
_ENCODERS = {
    "h264": ("libx264", {"preset": "veryfast"}),
    "vp9": ("libvpx-vp9", {"deadline": "realtime", "cpu-used": "8", "b": "300k"}),
}


def encode(
    path: Path, frames: Iterable[np.ndarray], sound: np.ndarray, size: int, codec: str = "h264"
) -> None:
    encoder, options = _ENCODERS[codec]
    with av.open(str(path), "w") as container:
        stream: Any = container.add_stream(encoder, FPS, {"g": str(FPS), **options})
        stream.width, stream.height, stream.pix_fmt, stream.thread_count = size, size, "yuv420p", 1
        track = container.add_stream("aac", _RATE, {"aac_coder": "fast"}, layout="mono")
        audio = av.AudioFrame.from_ndarray(sound[None], "fltp", "mono")
        audio.rate, audio.pts = _RATE, 0
        container.mux(track.encode(audio) + track.encode())
        for frame in frames:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(frame, format="rgb24")))
        container.mux(stream.encode())


def _tones(words: list[str], seconds: float) -> np.ndarray:
    """One after the other, each word with a pitch of its own."""
    time = np.linspace(0, seconds / len(words), round(seconds * _RATE) // len(words), False)
    pitches = [300 + 200 * [*_COLOURS, *_DIRECTIONS].index(word) for word in words]
    tones = 0.3 * np.hanning(len(time)) * np.sin(2 * np.pi * np.outer(pitches, time))
    return tones.astype(np.float32).ravel()


def write_videos(folder: Path, count: int = 24, size: int = 96, codec: str = "h264") -> Path:
    """Clips of one to three seconds. Returns their manifest."""
    folder.mkdir(parents=True, exist_ok=True)
    rng, rows = np.random.default_rng(0), []
    down, across = np.mgrid[:size, :size] / size - 0.5
    for number in range(count):
        colour, direction = list(_COLOURS)[number % 4], list(_DIRECTIONS)[rng.integers(4)]
        travel = np.linspace(-0.25, 0.25, rng.integers(FPS, 3 * FPS))
        glows = (
            np.exp(-((down - y) ** 2 + (across - x) ** 2) * 20)[..., None]
            for y, x in np.outer(travel, _DIRECTIONS[direction])
        )
        frames = (
            (40 + glow * np.subtract(_COLOURS[colour], 40)).astype(np.uint8) for glow in glows
        )
        text, seconds = f"{colour} {direction}", len(travel) / FPS
        encode(folder / f"clip{number}.mp4", frames, _tones(text.split(), seconds), size, codec)
        rows.append({"video_filepath": f"clip{number}.mp4", "duration": seconds, "text": text})
    (manifest := folder / "manifest.jsonl").write_text("".join(json.dumps(r) + "\n" for r in rows))
    return manifest

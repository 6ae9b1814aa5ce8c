"""The data behind the files in `stored/`, which commit bcce352 wrote and are never regenerated.

Users hold states and packed data like those, so a failure in this folder means that the library
must change. The stored states hold digests of these rows: add data, but edit none. Everything is
made by integer arithmetic, so that it is the same with any NumPy and FFmpeg.
"""

import json
import wave
from pathlib import Path

import numpy as np

STORED = Path(__file__).with_name("stored")
LABELS = list(" abcdefghijklmnopqrstuvwxyz")
WORDS = ["red", "green", "blue", "white", "left", "right", "up"]
FPS = 25
RATE, HOP = 16000, 1280


class WordTokenizer:
    bos_id, eos_id, pad_id = 1, 2, 3

    def text_to_ids(self, text):
        return [10 + WORDS.index(word) for word in text.split()]


def read_stored(name):
    return json.loads((STORED / name).read_text())


def write_lines(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def sentence(first, count):
    return " ".join(WORDS[(first + n) % len(WORDS)] for n in range(count))


def painted(video, first, count):
    """Frames of `stored/videos/{video}.mp4`, which is lossless RGB with a keyframe every 10.

    Each pixel says where it is from: (40 x video + frame, 10 x row, 10 x column).
    """
    frame, row, column = np.mgrid[first : first + count, :16, :24]
    return np.stack([40 * video + frame, 10 * row, 10 * column], axis=-1).astype(np.uint8)


def write_video_manifest(path, videos, count):
    rows = [
        {
            "video_filepath": str(STORED / "videos" / f"{videos[n % len(videos)]}.mp4"),
            "offset": 7 * n % 20 / FPS,
            "duration": (3 + 5 * n % 13) / FPS,
            "text": sentence(n + videos[0], 1 + n % 2),
        }
        for n in range(count)
    ]
    return write_lines(path, rows)


def write_recording(path, frames, step):
    """A 16-bit sawtooth with a prime period, so that no two frames are alike."""
    samples = np.arange(frames * HOP, dtype=np.int64) * step % 32749 - 16374
    with wave.open(str(path), "wb") as file:
        file.setparams((1, 2, RATE, 0, "NONE", ""))
        file.writeframes(samples.astype("<i2").tobytes())
    return {
        "id": path.stem,
        "sources": [{"type": "file", "channels": [0], "source": str(path)}],
        "sampling_rate": RATE,
        "num_samples": len(samples),
        "duration": len(samples) / RATE,
    }


def write_cuts(path, numbers):
    """Conversations of 2, 4 or 6 turns, each 8 frames long and followed by 2 of silence."""
    cuts = []
    for number in numbers:
        name, turns = f"talk{number}", 2 + 2 * (number % 3)
        frames = 10 * turns + number % 5
        user, agent = (
            write_recording(path.with_name(f"{name}-{side}.wav"), frames, 3 + 2 * number + side)
            for side in range(2)
        )
        supervisions = [
            {
                "id": f"{name}-{turn}",
                "recording_id": user["id"],
                "channel": 0,
                "start": 10 * turn * HOP / RATE,
                "duration": 8 * HOP / RATE,
                "speaker": ("user", "agent")[turn % 2],
                "text": sentence(number + turn, 5),
            }
            for turn in range(turns)
        ]
        cuts.append(
            {
                "id": name,
                "type": "MonoCut",
                "start": 0,
                "duration": user["duration"],
                "channel": 0,
                "supervisions": supervisions,
                "recording": user,
                "custom": {"target_audio": agent},
            }
        )
    return write_lines(path, cuts)


def clip_arrays(number):
    """Five sweeps in whole metres, some masked, too near or too far. Of 3 boxes, the last moves."""
    sweep, row, column = np.ogrid[:5, :128, :1024]
    poses = np.tile(np.eye(4), (5, 2, 1, 1))
    poses[..., 0, 3] = 10 * np.arange(5)[:, None] + [0, 2]
    to_world = np.tile(np.eye(4, dtype=np.float32), (5, 3, 1, 1))
    to_world[..., 1, 3] = np.arange(15).reshape(5, 3)
    return {
        "dataset": "pandar",
        "sensor_dataset_id": 0,
        "min_range_m": 2.5,
        "max_range_m": 100,
        "fps": 10,
        "has_prepend": False,
        "range_m": ((11 * number + 7 * sweep + row + column // 64) % 110).astype(np.float32),
        "valid_mask": (sweep + row + column // 128) % 5 > 0,
        "ray_directions": np.eye(3, dtype=np.float32)[(row + column // 256)[0] % 3],
        "hdmap": ((sweep + row // 8 + column // 512) % 3 - 1).astype(np.float32),
        "pose_sensor_start_end": poses,
        "box_object_to_world": to_world,
        "box_lwh": np.arange(1, 46, dtype=np.float32).reshape(5, 3, 3),
        "box_valid": np.ones((5, 3), bool),
        "box_is_moving": np.tile([False, False, True], (5, 1)),
        "box_track_id": np.tile(np.int64([7, 8, 9]), (5, 1)),
    }


def write_clips(folder, numbers):
    folder.mkdir()
    for number in numbers:
        np.savez_compressed(folder / f"clip{number}.npz", **clip_arrays(number))
    return folder

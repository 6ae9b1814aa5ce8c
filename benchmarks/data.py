"""The data sets. Each is made once, in a folder that appears only when it is complete.

Writers import their libraries themselves, and run in a fork. A library in the measuring process
would take a share of the contenders' PSS.
"""

import functools
import json
import multiprocessing
import os
import shutil
import subprocess
import sys
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

ROOT = Path(__file__).absolute().parents[1]
WORK = Path(os.environ.get("DALI_PIPELINES_BENCH_DATA", ROOT / "benchmarks/.work")).absolute()
RATE, TARGET_RATE = 16000, 22050
UTTERANCES_A_BATCH = 16


def made_once(write: Callable[..., object]) -> Callable[..., str]:
    @functools.wraps(write)
    def folder_of(*arguments: Any) -> str:
        folder = WORK / "-".join([write.__name__, *map(str, arguments)])
        if not (folder / ".complete").exists():
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir(parents=True)
            print(f"Making {folder.name}", flush=True)
            writer = multiprocessing.get_context("fork").Process(
                target=write, args=(folder, *arguments)
            )
            writer.start()
            writer.join()
            if writer.exitcode:
                raise RuntimeError(f"{folder} could not be made")
            (folder / ".complete").touch()
        return str(folder)

    return folder_of


def write_lines(path: Path, rows: Iterable[dict]) -> None:
    with path.open("w") as file:
        file.writelines(json.dumps(row) + "\n" for row in rows)


def read_lines(path: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in path.read_text().splitlines()]


def warm(path: str | Path) -> None:
    """Bring a file into the page cache."""
    with open(path, "rb") as file:
        while file.read(1 << 22):
            pass


def pack(*arguments: object) -> None:
    command = [sys.executable, "-m", "dali_pipelines", "pack", *map(str, arguments)]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)


def _footage(rng: np.random.Generator, size: int, frames: int) -> Iterator[np.ndarray]:
    """A textured scene that sways and changes, with sensor noise, as a face crop does."""
    from scipy import ndimage

    def texture(blur: float) -> np.ndarray:
        grain = rng.normal(size=(2, size + 32, size + 32, 3))
        return ndimage.gaussian_filter(grain, (0, blur, blur, 1)) * blur

    scenes = (128 + 200 * texture(size / 60) + 320 * texture(size / 12)).astype(np.float32)
    noise = rng.normal(0, 1.5, (7, size, size, 1)).astype(np.float32)
    for frame in range(frames):
        top, left = (round(16 + 12 * np.sin(frame / period)) for period in (17, 29))
        first, second = scenes[:, top : top + size, left : left + size]
        image = first + (second - first) * np.float32(0.3 * np.sin(frame / 5) ** 2)
        yield (image + noise[frame % 7]).clip(0, 255).astype(np.uint8)


def _encode(path: Path, frames: Iterable[np.ndarray], size: int, **options: str) -> None:
    import av

    with av.open(str(path), "w") as container:
        stream: Any = container.add_stream("libx264", 25, options)
        stream.width, stream.height, stream.pix_fmt = size, size, "yuv420p"
        for frame in frames:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(frame, format="rgb24")))
        container.mux(stream.encode())


@made_once
def videos(folder: Path, size: int) -> None:
    """64 clips of 1.5 to 10 s with x264's defaults, loose and in a shard."""
    from python_ops.synthetic.text import sentence, write_tokenizer

    rng, rows = np.random.default_rng(0), []
    for number, frames in enumerate(rng.permutation(np.linspace(38, 250, 64).astype(int)).tolist()):
        _encode(path := folder / f"{number}.mp4", _footage(rng, size, frames), size)
        text = sentence(rng, frames // 10)
        rows.append({"video_filepath": str(path), "duration": frames / 25, "text": text})
    write_lines(folder / "manifest.jsonl", rows)
    write_tokenizer(folder)
    pack("video", folder / "manifest.jsonl", folder / "shards")


@made_once
def gray_frames(folder: Path, size: int) -> None:
    """For each clip an NPY file of its central 88x88 in gray, as `cache_decoded` keeps it."""
    import av

    rows, edge = read_lines(Path(videos(size), "manifest.jsonl")), (size - 88) // 2
    for number, row in enumerate(rows):
        with av.open(row["video_filepath"]) as container:
            frames = np.stack([frame.to_ndarray(format="gray") for frame in container.decode()])
        row["video_filepath"] = str(folder / f"{number}.npy")
        np.save(row["video_filepath"], frames[:, edge : edge + 88, edge : edge + 88, None])
    write_lines(folder / "manifest.jsonl", rows)
    shutil.copy(Path(videos(size), "tokenizer.model"), folder)


@made_once
def many_videos(folder: Path) -> None:
    """The 96x96 clips under 2,048 names, in shards."""
    lines, rows = Path(videos(96), "manifest.jsonl").read_text().splitlines(), []
    for number, row in enumerate(map(json.loads, lines * 32)):
        (path := folder / f"{number}.mp4").symlink_to(row["video_filepath"])
        rows.append(row | {"video_filepath": str(path)})
    write_lines(folder / "manifest.jsonl", rows)
    pack("video", folder / "manifest.jsonl", folder / "shards", "--shard-mb", 10)


@made_once
def ten_minutes(folder: Path) -> None:
    _encode(folder / "long.mp4", _footage(np.random.default_rng(0), 96, 15_000), 96, g="50")


@made_once
def long_manifest(folder: Path, rows: int) -> None:
    clips = [
        json.loads(line) for line in Path(videos(96), "manifest.jsonl").read_text().splitlines()
    ]
    varied = (clips[n % 64] | {"duration": round(1 + n % 499 / 1000, 3)} for n in range(rows))
    write_lines(folder / "manifest.jsonl", varied)


def speech(rng: np.random.Generator, samples: int) -> np.ndarray:
    """Pulses at a wandering pitch through three formants, in syllables."""
    from scipy import signal

    time = np.arange(samples) / RATE
    cycles = np.cumsum(140 + 40 * np.sin(2 * time + rng.uniform(0, 6))) / RATE
    sound = np.diff(np.floor(cycles), prepend=0) + rng.normal(0, 0.02, samples)
    voiced = sum(signal.lfilter(*signal.iirpeak(f, 6, RATE), sound) for f in (500, 1500, 2500))
    return voiced * np.sin(12 * time) ** 2


def recording(name: str, path: Path, samples: int, rate: int = RATE, channels: int = 1) -> dict:
    source = {"type": "file", "channels": list(range(channels)), "source": str(path)}
    sizes = {"sampling_rate": rate, "num_samples": samples, "duration": samples / rate}
    return {"id": name, "sources": [source], **sizes}


def cut(name: str, path: Path, samples: int, turns: list[dict], **custom: Any) -> dict:
    turns = [{"id": f"{name}-{n}", "recording_id": name, **turn} for n, turn in enumerate(turns)]
    fields = {"id": name, "start": 0, "duration": samples / RATE, "channel": 0}
    fields |= {"supervisions": turns, "recording": recording(name, path, samples)}
    return fields | {"custom": custom, "type": "MonoCut"}


@made_once
def conversations(folder: Path, suffix: str) -> None:
    """32 conversations of 30 to 60 s, with noises and rooms."""
    import soundfile

    from python_ops.synthetic.text import WORDS, sentence, write_tokenizer

    rng, cuts = np.random.default_rng(0), []
    for number, seconds in enumerate(rng.permutation(np.linspace(30, 60, 32)).tolist()):
        audio, turns, start = rng.normal(0, 0.001, round(seconds * RATE)), [], 0.0
        while (length := round(rng.uniform(2, 5), 2)) + start < seconds:
            who, text = ("user", "agent")[len(turns) % 2], sentence(rng, int(2.5 * length))
            turns.append({"start": start, "duration": length, "speaker": who, "text": text})
            spoken = audio[round(start * RATE) :][: round(length * RATE)]
            spoken += speech(rng, len(spoken)) * (who == "user")
            start = round(start + length + 0.3, 2)
        soundfile.write(path := folder / f"{number}.{suffix}", audio, RATE)
        cuts.append(cut(f"talk{number}", path, len(audio), turns))
    write_lines(folder / "cuts.jsonl", cuts)
    write_tokenizer(folder)
    for name, seconds, decay in ("noise/all", 10, 0), ("room", 0.5, 14):
        (folder / name).mkdir(parents=True)
        fade = np.exp(-decay * np.arange(seconds * RATE) / RATE)
        for number in range(len(WORDS)):
            soundfile.write(
                folder / name / f"{number}.wav", rng.normal(0, 0.1, len(fade)) * fade, RATE
            )


@made_once
def utterances(folder: Path, suffix: str) -> None:
    """128 of 2 to 16 s. Those of a batch are of similar length, as after bucketing."""
    import soundfile

    from python_ops.synthetic.text import sentence, write_tokenizer

    rng, rows = np.random.default_rng(0), []
    batches = rng.permutation(np.linspace(2, 16, 128).reshape(-1, UTTERANCES_A_BATCH))
    # In 64ths of a second, which both of NeMo's data sets turn into the same number of samples.
    for number, seconds in enumerate((np.round(batches.ravel() * 64) / 64).tolist()):
        audio = rng.normal(speech(rng, round(seconds * RATE)), 0.001)
        soundfile.write(path := folder / f"{number}.{suffix}", audio, RATE)
        text = sentence(rng, int(2.5 * seconds))
        rows.append({"audio_filepath": str(path), "duration": seconds, "text": text})
    write_lines(folder / "manifest.jsonl", rows)
    write_tokenizer(folder)


@made_once
def many_cuts(folder: Path, count: int) -> None:
    """Each has a recording of its own name and four to eight turns. Their files are the 32 WAVs."""
    from python_ops.synthetic.text import sentence

    rng, talks = np.random.default_rng(0), read_lines(Path(conversations("wav"), "cuts.jsonl"))
    shapes = []
    for number in range(4999):
        talk, turns, start = talks[number % len(talks)]["recording"], [], 0.0
        for turn in range(rng.integers(4, 9)):
            length, who = round(rng.uniform(1, 3.4), 2), ("user", "agent")[turn % 2]
            turns.append({"start": start, "duration": length, "channel": 0, "speaker": who})
            turns[-1] |= {"text": sentence(rng, int(2.5 * length)), "language": "en"}
            start = round(start + length + 0.3, 2)
        shape = cut("NAME", talk["sources"][0]["source"], talk["num_samples"], turns)
        shapes.append(json.dumps(shape | {"duration": start}) + "\n")
    with (folder / "cuts.jsonl").open("w") as file:
        file.writelines(shapes[n % 4999].replace('"NAME', f'"call-{n:07}') for n in range(count))


@made_once
def two_sided(folder: Path) -> None:
    """The WAV conversations, each with the agent's audio at 22,050 Hz in a file of its own."""
    import soundfile

    from python_ops.synthetic.text import write_tokenizer

    lines, cuts = Path(conversations("wav"), "cuts.jsonl").read_text().splitlines(), []
    rng = np.random.default_rng(1)
    for number, talk in enumerate(map(json.loads, lines)):
        audio = speech(rng, round(talk["duration"] * TARGET_RATE))
        soundfile.write(path := folder / f"{number}.wav", audio, TARGET_RATE)
        target = recording(f"agent{number}", path, len(audio), TARGET_RATE)
        cuts.append(talk | {"custom": {"target_audio": target}})
    write_lines(folder / "cuts.jsonl", cuts)
    write_tokenizer(folder)


@made_once
def sweeps(folder: Path, length: int) -> None:
    from python_ops.synthetic.lidar import write_clips

    write_clips(folder, 16 if length < 100 else 4, length)


@made_once
def packed_sweeps(folder: Path) -> None:
    pack("lidar", sweeps(21), folder)

"""The five loaders behind one face, each with numbered samples, augmentation and a `map`."""

import copy
import io
import json
import tarfile
from functools import cache
from pathlib import Path

import numpy as np
import soundfile

from dali_pipelines import (
    DuplexLoader,
    LidarLoader,
    Loader,
    Source,
    SpeechLoader,
    VideoTextLoader,
    VideoTransform,
)
from tests.support.lidar import small_clip
from tests.support.users import Files, Words, seconds
from tests.support.video import LABELS, row, write_manifest, write_video

CODECS = {"use_codec_aug": True, "codec_prob": 0.7}
CODECS["codec_settings"] = {"a": "-c:a pcm_mulaw", "b": "-ar 8k -c:a pcm_alaw"}


class Kind:
    """`write` returns the loader's data. Samples numbered in `bad` are not what they claim."""

    worker_type = "auto"

    def __str__(self):
        return type(self).__name__.lower()

    def using(self, worker_type):
        """The same, with this as the default, and two workers."""
        twin = copy.copy(self)
        twin.worker_type = worker_type
        return twin

    def options(self, given):
        chosen = (
            {}
            if self.worker_type == "auto"
            else {"worker_type": self.worker_type, "num_workers": 2}
        )
        if given.get("map", True):  # "auto" would fork for each of the tests' thousands of epochs.
            chosen = {"worker_type": "thread"} | chosen
        pad = {"steps": -1} if given.get("map", True) else {}
        return {"device": "cpu", "map": self.map, "pad": pad, **chosen, **given}

    @property
    def map(self):
        """Rolls the main array by a random amount, and adds a number and an array of any length."""
        key = self.main

        def roll(sample, rng):
            shift = int(rng.integers(1, 9))
            rolled = np.roll(sample[key], shift, axis=-1)
            return sample | {key: rolled, "shift": shift, "steps": np.arange(shift)}

        return roll

    def mapped(self, hook):
        """A `map` that first calls `hook` with the sample's number."""
        roll, number = self.map, self.number
        return lambda sample, rng: (hook(number(sample)), roll(sample, rng))[1]

    def data(self, batch):
        """The dict that holds the batch's keys."""
        return batch

    def epoch_ids(self, loader):
        return [self.ids(batch) for batch in loader]

    def write_files(self, folder, numbers, bad):
        folder.mkdir(parents=True, exist_ok=True)
        content = self.content(folder)
        for number in numbers:
            (folder / self.file(number)).write_bytes(b"junk" * 40 if number in bad else content)

    def name(self, number):
        """What the engine's messages call a sample."""
        return self.file(number)

    def file(self, number):
        return f"sample{number:04}{self.suffix}"


class Video(Kind):
    suffix, budget, main = ".mp4", {"max_batch_duration": 2}, "video"
    number = staticmethod(lambda sample: int(sample["tokens"][0]))

    def content(self, folder):
        return write_video(folder / ".whole.mp4", 30, size=(32, 32)).read_bytes()

    def write(self, folder, count, bad=(), first=0):
        numbers = range(first, first + count)
        self.write_files(folder, numbers, bad)
        rows = [row(self.file(n), seconds(n), token_labels=[n]) for n in numbers]
        return write_manifest(folder / "rows.jsonl", rows)

    def shards(self, folder, sizes, bad=()):
        manifest = self.write(folder, sum(sizes), bad)
        return {"data": manifest, "tar_filepaths": tar_up(self, folder, sizes)}

    def open(self, data, **options):
        transform = VideoTransform(crop=(24, 24), horizontal_flip=True)
        options = {"return_dict": True, "transform": transform, **self.options(options)}
        return VideoTextLoader(data, labels=LABELS, **options)

    def ids(self, batch):
        return batch["tokens"][:, 0].tolist()


class Duplex(Kind):
    suffix, budget, main = ".wav", {"max_batch_duration": 2}, "source_audio"
    number = staticmethod(lambda sample: int(sample["sample_id"][-4:]))

    def data(self, batch):
        return batch["audio_data"]

    def content(self, folder):
        soundfile.write(file := io.BytesIO(), np.sin(np.arange(16000) / 9) / 3, 16000, format="WAV")
        return file.getvalue()

    def write(self, folder, count, bad=(), first=0):
        numbers = range(first, first + count)
        self.write_files(folder, numbers, bad)
        return write_manifest(folder / "cuts.jsonl", [self.cut(n, "file") for n in numbers])

    def cut(self, number, source_type):
        source = {"type": source_type, "channels": [0], "source": self.file(number)}
        turn = {"id": "t", "recording_id": "r", "start": 0, "duration": 0.2, "text": "hey"}
        return {
            "id": f"sample{number:04}", "type": "MonoCut", "start": 0, "channel": 0,
            "duration": 1 if source_type == "shar" else seconds(number),
            "supervisions": [{**turn, "speaker": who} for who in ("user", "agent")],
            "recording": {
                "id": "r", "sources": [source], "sampling_rate": 16000, "num_samples": 16000,
                "duration": 1,
            },
        }  # fmt: skip

    def shards(self, folder, sizes, bad=()):
        self.write_files(folder, range(sum(sizes)), bad)
        for shard, path in enumerate(tar_up(self, folder, sizes)):
            path.rename(folder / f"recording.{shard:06}.tar")
            cuts = [self.cut(sum(sizes[:shard]) + n, "shar") for n in range(sizes[shard])]
            write_manifest(folder / f"cuts.{shard:06}.jsonl", cuts)
        return {"data": folder}

    def open(self, data, **options):
        return DuplexLoader(data, tokenizer=Words(), cfg=CODECS, **self.options(options))

    def ids(self, batch):
        return [int(name[-4:]) for name in batch["audio_data"]["sample_id"]]


class Speech(Video):
    suffix, main, content = ".wav", "audio", Duplex.content

    def write(self, folder, count, bad=(), first=0):
        numbers = range(first, first + count)
        self.write_files(folder, numbers, bad)
        rows = [
            {"audio_filepath": self.file(n), "duration": seconds(n), "token_labels": [n]}
            for n in numbers
        ]
        return write_manifest(folder / "rows.jsonl", rows)

    def open(self, data, **options):
        options = {"return_dict": True, "audio_cfg": CODECS, **self.options(options)}
        return SpeechLoader(data, labels=LABELS, **options)


class Lidar(Kind):
    suffix, budget, main = ".npz", {"batch_size": 3}, "range_m"
    number = staticmethod(lambda sample: int(sample["clip_name"][-4:]))

    def content(self, folder):
        return _clip()

    def write(self, folder, count, bad=(), first=0):
        self.write_files(folder, range(first, first + count), bad)
        return folder

    def shards(self, folder, sizes, bad=()):
        self.write(folder, sum(sizes), bad)
        return {"data": tar_up(self, folder, sizes)}

    def open(self, data, **options):
        return LidarLoader(data, frames=1, tokenizer=True, **self.options(options))

    def ids(self, batch):
        return [int(name[-4:]) for name in batch["clip_name"]]


class Custom(Kind):
    suffix, budget, main = ".npy", {"max_batch_duration": 2}, "signal"
    number = staticmethod(lambda sample: sample["number"])

    def name(self, number):
        return rf"Files \(sample {number}\)"

    def content(self, folder):
        np.save(file := io.BytesIO(), np.sin(np.arange(50_000, dtype="f4")))
        return file.getvalue()

    def write(self, folder, count, bad=(), first=0):
        self.write_files(folder, range(first, first + count), bad)
        return folder

    def shards(self, folder, sizes, bad=()):
        return {"data": self.write(folder, sum(sizes), bad)}

    def open(self, data, **options):
        listed = data if isinstance(data, list) else [Source(data)]
        sources = [Source(Files(Path(each.path).glob("*.npy")), each.weight) for each in listed]
        durations = [list(map(seconds, each.path.numbers)) for each in sources]
        if not isinstance(data, list):
            sources, durations = sources[0].path, durations[0]
        options = self.options(options)
        return Loader(
            sources, durations=durations, **options | {"pad": {"signal": 0, **options["pad"]}}
        )

    def ids(self, batch):
        return batch["number"].tolist()


@cache
def _clip():
    np.savez_compressed(file := io.BytesIO(), **small_clip(sweeps=3))
    return file.getvalue()


def tar_up(kind, folder, sizes):
    """Move the samples into shards of these sizes."""
    shards = [folder / f"shard{n}.tar" for n in range(len(sizes))]
    for shard, path in enumerate(shards):
        files = [folder / kind.file(sum(sizes[:shard]) + n) for n in range(sizes[shard])]
        write_tar(path, {file.name: file.read_bytes() for file in files})
        for file in files:
            file.unlink()
    return shards


def write_tar(path, members, format=tarfile.PAX_FORMAT):
    mode = "w:gz" if Path(path).suffix in (".gz", ".tgz") else "w"
    with tarfile.open(path, mode, format=format) as archive:
        for name, content in members.items():
            info = tarfile.TarInfo(name)
            info.size = len(content)
            archive.addfile(info, io.BytesIO(content))
    return path


def flat(batches):
    return [item for batch in batches for item in batch]


def through_json(state):
    return json.loads(json.dumps(state))


BUILT_IN = ("video", "speech", "duplex", "lidar")
KINDS = {str(kind): kind for kind in (Video(), Speech(), Duplex(), Lidar(), Custom())}

PROCESSES = {"worker_type": "process", "num_workers": 2, "train": False}

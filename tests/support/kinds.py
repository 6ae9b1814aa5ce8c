"""The three loaders behind one face, each with numbered samples and random augmentation."""

import io
import json
import tarfile
from functools import cache
from pathlib import Path

import numpy as np
import soundfile

from dali_pipelines import DuplexLoader, LidarLoader, VideoTextLoader, VideoTransform
from tests.support.lidar import small_clip
from tests.support.video import LABELS, row, write_manifest, write_video


class Kind:
    """`write` returns the loader's data. Samples numbered in `bad` are not what they claim."""

    def __str__(self):
        return type(self).__name__.lower()

    def epoch_ids(self, loader):
        return [self.ids(batch) for batch in loader]

    def write_files(self, folder, numbers, bad):
        folder.mkdir(parents=True, exist_ok=True)
        content = self.content(folder)
        for number in numbers:
            (folder / self.file(number)).write_bytes(b"junk" * 40 if number in bad else content)

    def file(self, number):
        return f"sample{number:04}{self.suffix}"


def seconds(number):
    return 0.2 + number % 5 * 0.2


class Video(Kind):
    suffix, budget = ".mp4", {"max_batch_duration": 2}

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
        return VideoTextLoader(data, labels=LABELS, transform=transform, **{**CPU, **options})

    def ids(self, batch):
        return batch[2][:, 0].tolist()


class Words:
    pad_id, bos_id, eos_id = 0, 1, 2

    def text_to_ids(self, text):
        return [2 + len(word) for word in text.split()]


class Duplex(Kind):
    suffix, budget = ".wav", {"max_batch_duration": 2}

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
        codecs = {"a": "-c:a pcm_mulaw", "b": "-ar 8k -c:a pcm_alaw"}
        cfg = {"use_codec_aug": True, "codec_prob": 0.7, "codec_settings": codecs}
        return DuplexLoader(data, tokenizer=Words(), cfg=cfg, **{**CPU, **options})

    def ids(self, batch):
        return [int(name[-4:]) for name in batch["audio_data"]["sample_id"]]


class Lidar(Kind):
    suffix, budget = ".npz", {"batch_size": 3}

    def content(self, folder):
        return _clip()

    def write(self, folder, count, bad=(), first=0):
        self.write_files(folder, range(first, first + count), bad)
        return folder

    def shards(self, folder, sizes, bad=()):
        self.write(folder, sum(sizes), bad)
        return {"data": tar_up(self, folder, sizes)}

    def open(self, data, **options):
        return LidarLoader(data, frames=1, tokenizer=True, **{**CPU, **options})

    def ids(self, batch):
        return [int(name[-4:]) for name in batch["clip_name"]]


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


CPU = {"device": "cpu"}
KINDS = {str(kind): kind for kind in (Video(), Duplex(), Lidar())}

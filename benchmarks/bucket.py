"""`python -m benchmarks.bucket`: the start on many indexed shards, from a server that answers late.

The shards are links to five real ones, which `dali-pipelines index` has indexed.
"""

import io
import json
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import data, harness, remote

SHARDS, SAMPLES = 10_000, 1000
_ORIGINALS = 5  # Their durations are more than zlib's window, so that repeats do not shrink.


@data.made_once
def originals(folder: Path) -> None:
    """WebDataset shards of the 96x96 clips. Each sample has a text and a duration of its own."""
    from python_ops.synthetic.text import sentence

    rows, rng = data.read_lines(Path(data.videos(96), "manifest.jsonl")), np.random.default_rng(0)
    for shard in range(_ORIGINALS):
        with tarfile.open(folder / f"{shard}.tar", "w") as archive:
            for number in range(SAMPLES):
                row = rows[number % len(rows)]
                fields = {"text": sentence(rng, 12), "duration": rng.uniform(1, row["duration"])}
                info = tarfile.TarInfo(f"{shard}{number:06}.json")
                info.size = len(content := json.dumps(fields).encode())
                archive.addfile(info, io.BytesIO(content))
                archive.add(row["video_filepath"], f"{shard}{number:06}.mp4")
    subprocess.run([sys.executable, "-m", "dali_pipelines", "index", folder], check=True)


@data.made_once
def bucket(folder: Path, count: int) -> None:
    from python_ops.storage.files import default_storage
    from python_ops.storage.tar import index

    source, summary = Path(originals()), {}
    known = index.read(default_storage(), f"{source}/{index.FOLDER}/{index.SUMMARY}", index.Summary)
    (folder / index.FOLDER).mkdir()
    for number in range(count):
        name, original = f"{number:05}.tar", f"{number % _ORIGINALS}.tar"
        for place in "{}", f"{index.FOLDER}/{{}}.index":
            (folder / place.format(name)).symlink_to(source / place.format(original))
        summary[name] = known[original]
    (folder / index.FOLDER / index.SUMMARY).write_bytes(index.encode(summary))


def _starts(count: int) -> dict[str, Any]:
    """Fully shuffled, in batches by duration."""
    folder = bucket(count)

    def start(base: str, port: int | None, cache: str | None = None) -> dict[str, float]:
        options = {"folder": data.videos(96), "manifest": f"{base}/{{00000..{count - 1}}}.tar"}
        options |= {"port": port, "batch_size": None, "max_batch_duration": 48}
        return harness.run(harness.Contender("ours", "probes.bucket", options), cache)

    with (
        remote.serving(folder, remote.DELAY_SECONDS) as port,
        tempfile.TemporaryDirectory(dir=data.WORK) as cache,
    ):
        first, second = (start(f"http://127.0.0.1:{port}", port, cache) for _ in range(2))
    assert first["digest"] == second["digest"] == start(folder, None)["digest"], "batches differ"
    size = sum(path.stat().st_size for path in Path(folder).glob("*.tar"))
    return first | {"shards": count, "size": size, "second": second["seconds"]}


def measure(size: float = 1) -> dict[str, Any]:
    count = max(10, round(SHARDS * size))
    return {"small": _starts(count // 10), "large": _starts(count)}


if __name__ == "__main__":
    print(json.dumps(measure(), indent=1))

"""`python -m benchmarks.remote`: one shuffled epoch from a server that answers 50 ms late, against
the same epoch from the local disk. Each has two workers and an empty cache."""

import argparse
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks import copies, data, harness
from benchmarks.harness import Contender

DELAY_SECONDS, WORKERS = 0.05, 2
LEAST_SPEED, MOST_FETCHED = {"FLAC": 0.7, "WAV": 0.5, "": 0.8}, 1.2
MOST_SECONDS = 20.0
# The loader, its data, and the copies of it that take about five seconds from the local disk.
_CASES: dict[str, tuple[str, Callable[[], str], int]] = {
    "Video 96x96": ("video", partial(data.videos, 96), 16),
    "Duplex, FLAC": ("duplex", partial(data.conversations, "flac"), 32),
    "Duplex, WAV": ("duplex", partial(data.conversations, "wav"), 96),
    "LiDAR tokenizer": ("lidar", partial(data.sweeps, 21), 14),
}


@contextmanager
def serving(folder: str, delay_seconds: float) -> Iterator[int]:
    """Gives the port."""
    command = [sys.executable, "-m", "benchmarks.server", folder, str(delay_seconds)]
    pipes: Any = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, cwd=data.ROOT, **pipes) as server:
        try:
            yield int(server.stdout.readline())
        finally:
            server.kill()


def _options(kind: str, source: str, count: int, place: str, manifest: Path) -> dict[str, Any]:
    """For the loose files or the tars in `place`. A manifest is always local."""
    tarred = place.endswith("tars/")
    shards = [f"{place}shard.{number:06}.tar" for number in range(count)]
    if kind == "lidar":
        return {"folder": shards if tarred else place, "frames": 8, "tokenizer": True}
    if kind == "duplex" and tarred:
        return {"folder": source, "manifest": place}
    data.write_lines(manifest, copies.rows(kind, source, count, "" if tarred else place))
    options = {"folder": source, "manifest": str(manifest)}
    return options | ({"tar_filepaths": shards} if tarred else {})


def measure(
    case: str,
    form: str,
    size: float = 1,
    most_seconds: float = MOST_SECONDS,
    delay_seconds: float = DELAY_SECONDS,
) -> dict[str, float]:
    """An epoch is cut short `most_seconds` after its first batch."""
    kind, make, count = _CASES[case]
    source, count = make(), max(1, round(count * size))
    folder = copies.loose_and_tarred(kind, Path(source).name, count)
    files = copies.originals(kind, source)

    def epoch(base: str, port: int | None = None) -> dict[str, Any]:
        with tempfile.TemporaryDirectory(dir=data.WORK) as scratch:
            options = _options(kind, source, count, f"{base}/{form}/", Path(scratch, "rows.jsonl"))
            options |= {"kind": kind, "port": port, "most_seconds": most_seconds}
            options["num_workers"] = WORKERS
            return harness.run(Contender("ours", "probes.epoch", options))

    for file in [*files, *Path(folder, form).glob("*.tar")]:
        data.warm(file)
    local = epoch(folder)
    with serving(folder, delay_seconds) as port:
        remote = epoch(f"http://127.0.0.1:{port}", port)
    for number, (here, there) in enumerate(zip(local["digests"], remote["digests"], strict=False)):
        assert here == there, f"{case}, {form}: batch {number} from the server differs"
    for found in local, remote:
        assert not found["whole"] or found["samples"] == count * len(files), "samples are missing"
    # Exact for a whole epoch.
    used = remote["samples"] * sum(file.stat().st_size for file in files) / len(files)
    return {
        "samples": remote["samples"],
        "whole": remote["whole"],
        "local_rate": local["rate"],
        "remote_rate": remote["rate"],
        "local_first": local["first"],
        "remote_first": remote["first"],
        "fetched": remote["bytes"] / used,
        "requests": remote["requests"] / remote["samples"],
        "server_share": remote["server_cores"] / harness.CORES,
    }


def parts(**options: float) -> dict[str, Callable[[], dict[str, float]]]:
    return {
        f"Remote: {case}, {form}": partial(measure, case, form, **options)
        for case in _CASES
        for form in ("tars", "loose")
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="a pattern, such as 'LiDAR.*tars'")
    parser.add_argument("--size", type=float, default=1, help="a share of the usual files")
    parser.add_argument("--most-seconds", type=float, default=MOST_SECONDS, help="of an epoch")
    parser.add_argument("--delay-seconds", type=float, default=DELAY_SECONDS)
    options = vars(parser.parse_args())
    pattern = options.pop("only")
    harness.clean_up_when_terminated()
    for name, part in parts(**options).items():
        if re.search(pattern, name):
            found = part()
            line = (
                "{remote_rate:.1f} against {local_rate:.1f} samples/s over {samples}; first batch "
                "{remote_first:.1f} against {local_first:.1f} s; {fetched:.2f} bytes a byte; "
                "{requests:.1f} requests a sample; server {server_share:.0%} of the cores"
            )
            share = found["remote_rate"] / found["local_rate"]
            cut = "" if found["whole"] else " (cut short)"
            print(f"{name}: {share:.0%}{cut}. {line.format(**found)}", flush=True)


if __name__ == "__main__":
    main()

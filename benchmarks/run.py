"""`make bench`: measure everything, and write the figures into the manual and beside this file."""

import argparse
import pkgutil
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks import bucket, cases, first_pass, hd, parts, remote, report, scale, throughput
from benchmarks.cases import Case
from benchmarks.parts import Parts, Results
from benchmarks.targets import FILLING, FIRST_PASS, HD, LATER, LEAST_FIRST_PASS, MEMORY, under

_PEER_SECONDS = 60
# At our later speed. LiDAR's first pass takes about twice as long as a later one.
_FILLING_SECONDS = {"video": 7, "lidar": 3.5}


def _agreement(function: str, nemo_python: str) -> dict[str, float]:
    """Its module is imported only now, as that imports torch."""
    return pkgutil.resolve_name(f"benchmarks.{function}")(nemo_python)


def _parts(arguments: argparse.Namespace, results: Results) -> Parts:
    """Memory comes first, while this process has imported little. Then the more important first."""
    rounds, seconds, size = arguments.rounds, arguments.seconds, arguments.size
    on_cpu = cases.all_cases("cpu", arguments.nemo_python)
    on_gpu = cases.all_cases("cuda", arguments.nemo_python) if parts.gpu_name() else []

    def after_later(measure: Callable[..., Any], case: Case, *more: float) -> Any:
        if LATER + case.name not in results:
            raise RuntimeError(f"this needs the part {LATER + case.name!r}")
        return measure(case, results[LATER + case.name], *more)

    found: Parts = {}
    for kind in "video", "speech", "duplex", "lidar":
        family = [case for case in on_cpu if case.kind == kind]
        found[MEMORY + kind] = partial(throughput.memory, family, seconds / 2)
    found |= hd.parts(seconds)
    for case in on_cpu:
        found[LATER + case.name] = partial(throughput.measure, case, rounds, seconds)
    for case in on_gpu:
        found[f"{LATER}{case.name}, CUDA"] = partial(throughput.measure, case, rounds, seconds)
    headlines = [case for case in on_cpu if case.name in LEAST_FIRST_PASS]
    for case in headlines:
        found[FIRST_PASS + case.name] = partial(
            after_later, first_pass.against_peer, case, _PEER_SECONDS * size
        )
    for case in (
        case for case in headlines if case.kind in _FILLING_SECONDS and "gray" not in case.name
    ):
        found[FILLING + case.name] = partial(
            after_later, first_pass.filling, case, _FILLING_SECONDS[case.kind] * size, rounds
        )
    found |= remote.parts(size=size) | {"Large bucket": partial(bucket.measure, size)}
    found["tokens"] = partial(_agreement, "nemo_tokens:compare", arguments.nemo_python)
    found["s2s tokens"] = partial(
        _agreement, "nemo_tokens:compare_speech_to_speech", arguments.nemo_python
    )
    found["recognition"] = partial(_agreement, "nemo_speech:compare", arguments.nemo_python)
    return found | scale.parts(size)


def _write(results: Results, root: Path) -> None:
    report.write(results, root)
    report.fill(root / report.TABLES, **hd.tables(under(HD, results)))


def main() -> None:
    parser = parts.parser(__doc__)
    parser.add_argument("--nemo-python", required=True, help="the Python that has NeMo")
    parser.add_argument(
        "--size", type=float, default=1, help="a share of the usual work, for a trial; needs --into"
    )
    arguments = parser.parse_args()
    if arguments.size != 1 and not arguments.into:
        parser.error("--size needs --into, as the manual describes the full size")
    parts.run("bench", arguments, partial(_parts, arguments), _write)


if __name__ == "__main__":
    main()

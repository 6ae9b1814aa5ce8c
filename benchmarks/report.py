"""The measured figures, as the tables of the manual and of the benchmark's own page."""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from benchmarks import targets
from benchmarks.targets import fastest_peer, speed_up, under

NOT_MEASURED = "Not measured yet."
TABLES = "benchmarks/README.md"
_HEADLINES = {
    "Video 96x96, RGB": "Small video, all frames",
    "1080p, 16 frames over the clip": "HD video, 16 frames of 1080p",
    "Speech, WAV": "Speech recognition, WAV",
    "Speech, FLAC": "Speech recognition, FLAC",
    "Duplex, WAV": "Duplex speech, WAV",
    "LiDAR tokenizer, 8 of 21": "LiDAR, 8 of 21 sweeps",
}
TARGET = ["Target", ""]
MEMORY_HEADER = ["Case", "Ours, MB", "Leanest peer, MB", "Ratio", *TARGET]
CPU_HEADER = ["Workers' CPU, ms a sample", "Main process's CPU, ms a sample"]
_RESTARTS = (
    "\\* No decoded data is kept, but later epochs use the CRC marks and inflation restarts that "
    "the first left in the cache."
)


def write(results: dict[str, Any], root: Path) -> None:
    cases, memory = under(targets.LATER, results), targets.memory_by_case(results)
    gil = [
        (n, *map("{:.0%}".format, found.values())) for n, found in results.get("gil", {}).items()
    ]
    lean = (
        targets.memory(name, memory[name], case["peers"], name.startswith("Duplex"))
        for name, case in cases.items()
        if name in memory
    )
    header = ["Data", "Fastest other loader", "Later epochs", "First epoch, with start-up"]
    headlines = table(header, _headlines(results))
    headlines += f"\n\n{_RESTARTS}" * ("\\*" in headlines)

    def sentence(part: str, form: str) -> str:
        return form.format(**results[part]) if part in results else NOT_MEASURED

    fill(
        root / TABLES,
        bucket=table(["What", "Measured", *TARGET], targets.bucket(results)),
        first_pass=table(
            ["Case", "Files", "Ours", "Fastest peer", "Speed-up", *TARGET],
            targets.first_pass(results),
        ),
        filling=table(
            ["Case", "Files", "Stored", "Without", "With `cache_decoded`", "Cost", *TARGET],
            targets.filling(results),
        ),
        speed_targets=table(["Case", "Measured", *TARGET], targets.speed(cases)),
        with_help=table(
            ["Case", "Against a peer with the same help", "Unequal: one without", *TARGET],
            targets.with_help(cases),
        ),
        graphs=table(
            ["Case", CPU_HEADER[0], "Against the shortcut", *TARGET], targets.graphs(cases)
        ),
        memory=table(MEMORY_HEADER, lean),
        throughput=table(
            ["Case", "Loader", "Per second", "Spread", *CPU_HEADER, "Peak MB"],
            figures(cases, memory),
        ),
        remote=table(
            [
                "Case", "Samples", "Samples a second", "Share of local speed",
                "Bytes fetched a byte used", "Seconds to the first batch", "Server's CPU",
            ],
            targets.from_server(results),
        ),
        scale_targets=table(["What", "Measured", *TARGET], targets.scale(results)),
        gil=table(["Case", "Threads", "Processes"], gil),
        tokens=sentence("tokens", "{mismatches} of {compared:,} rows differ."),
        recognition=sentence(
            "recognition",
            "Of {compared} {data} utterances, {mismatches} differ in audio or tokens. The worst "
            "one's features are on average {nemo:.0e} from NeMo's, {whisper:.0e} from Whisper's.",
        ),
        s2s_tokens=sentence(
            "s2s tokens", "{mismatches} of {compared:,} rows differ; audio by {audio:g} at most."
        ),
    )  # fmt: skip
    fill(root / "docs/performance.md", headlines=headlines, machine=results["machine"])
    fill(root / "README.md", headlines=headlines)


def fill(page: Path, **sections: str) -> None:
    """Each goes between `<!-- its name -->` and the next `<!-- end -->`."""
    text = page.read_text()
    for name, content in sections.items():
        pieces = re.split(rf"(?<=<!-- {name} -->)(.*?)(?=<!-- end -->)", text, flags=re.S)
        if len(pieces) != 3:
            raise ValueError(f"{page} must have <!-- {name} --> and its <!-- end --> once")
        text = f"{pieces[0]}\n{content}\n{pieces[2]}"
    page.write_text(text)


def table(header: list[str], rows: Iterable[Iterable[str]]) -> str:
    if not (rows := list(rows)):
        return NOT_MEASURED
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows])


def _number(value: float) -> str:
    return f"{value:,.{0 if value >= 100 else 1 if value >= 10 else 2 if value >= 0.1 else 3}f}"


def figures(cases: dict[str, Any], memory: dict[str, Any]) -> Iterator[list[str]]:
    for case, found in cases.items():
        for number, (name, row) in enumerate(found["rows"].items()):
            held = memory.get(case, {}).get(name)
            yield [
                "" if number else f"**{case}** ({found['unit']})",
                name,
                _number(row["median"]),
                f"{row['spread']:.0%}",
                _number(1000 * row["workers_cpu"]) if row["workers_cpu"] else "",
                _number(1000 * row["main_cpu"]),
                f"{held['peak']:,.0f}" if held else "",
            ]


def _headlines(results: dict[str, Any]) -> Iterator[list[str]]:
    first = under(targets.FIRST_PASS, results)
    cases = under(targets.LATER, results) | under(targets.HD + targets.LATER, results)
    for name, title in _HEADLINES.items():
        if name in cases:
            found = first.get(name)
            peer = found["peer"] if found else fastest_peer(cases[name])  # for both ratios
            later = f"{speed_up(cases[name], over=peer):.1f}x" + "\\*" * ("LiDAR" in name)
            yield [title, peer, later, f"{found['theirs'] / found['ours']:.1f}x" if found else ""]

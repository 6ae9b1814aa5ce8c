"""The measured figures, as the tables and chart of the manual."""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from benchmarks import targets
from benchmarks.targets import fastest_peer, speed_up

ROOT = Path(__file__).parents[1]
_HEADLINES = (
    "Video 96x96, RGB",
    "Video 224x224, gray 88x88",
    "Duplex, WAV",
    "Duplex, noise and room",
    "LiDAR tokenizer, 8 of 21",
)


def write(results: dict[str, Any]) -> None:
    cases = {name: found for name, found in results.items() if "rows" in found}
    gil = [(case, *map("{:.0%}".format, found.values())) for case, found in results["gil"].items()]
    fill(
        ROOT / "docs/performance.md",
        machine=results["machine"] + ".",
        throughput=table(
            ["Case", "Loader", "Per second", "Spread", "First pass", "Peak MB", "Imports MB"],
            _throughput(cases),
        ),
        speed_targets=table(["Case", "Measured", "Target", ""], targets.speed(cases)),
        scale_targets=table(["What", "Measured", "Target", ""], targets.scale(results)),
        gil=table(["Case", "Threads", "Processes"], gil),
        tokens="{mismatches} of {compared:,} rows differ.".format(**results["tokens"]),
        s2s_tokens="{mismatches} of {compared:,} rows differ; audio by {audio:g} at most.".format(
            **results["s2s tokens"]
        ),
    )
    header = ["Case", "Fastest peer", "Speed-up", "With `cache_decoded`"]
    fill(ROOT / "README.md", headlines=table(header, _headlines(cases)))
    _chart(cases, ROOT / "docs/performance.svg")


def write_ratios(**tables: tuple[dict[str, dict[str, float]], float]) -> None:
    """For each table, its rows' ratios, and the least that is aimed for."""

    def rows(ratios: dict[str, dict[str, float]], least: float) -> Iterator[list[str]]:
        for name, found in ratios.items():
            *cells, target, verdict = targets.at_least(name, found["median"], least)
            yield [*cells, "{least:.2f} to {most:.2f}".format(**found), target, verdict]

    header = ["Case", "Measured", "Range", "Target", ""]
    filled = {name: table(header, rows(*each)) for name, each in tables.items()}
    fill(ROOT / "docs/performance.md", **filled)


def fill(page: Path, **sections: str) -> None:
    text = page.read_text()
    for name, content in sections.items():
        before, _, after = re.split(rf"(?<=<!-- {name} -->)(.*?)(?=<!-- end -->)", text, flags=re.S)
        text = f"{before}\n{content}\n{after}"
    page.write_text(text)


def table(header: list[str], rows: Iterable[Iterable[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows])


def rate(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.1f}"


def _throughput(cases: dict[str, Any]) -> Iterator[list[str]]:
    for case, found in cases.items():
        for number, (name, row) in enumerate(found["rows"].items()):
            yield [
                "" if number else f"**{case}** ({found['unit']})",
                name,
                rate(row["median"]),
                f"{row['spread']:.0%}",
                rate(row["first"]),
                *(f"{row[key]:,.0f}" if key in row else "" for key in ("peak", "imports")),
            ]


def _headlines(cases: dict[str, Any]) -> Iterator[list[str]]:
    for case in _HEADLINES:
        rows = cases[case]["rows"]
        ratios = (
            f"{speed_up(rows, n):.1f}x" if n in rows else "" for n in ("ours", "ours, cached")
        )
        yield [case, fastest_peer(rows), *ratios]


def _chart(cases: dict[str, Any], path: Path) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    bars = [
        (case + name.removeprefix("ours"), name, found["rows"])
        for case, found in cases.items()
        for name in found["rows"]
        if name.startswith("ours")
    ]
    figure = Figure((8, 1 + 0.3 * len(bars)), layout="constrained")
    axes = figure.subplots()
    left = min(1, *(0.75 * speed_up(rows, name) for _, name, rows in bars))
    for place, (_, name, rows) in enumerate(bars):
        ratio, decodes = speed_up(rows, name), not name.endswith(("cached", "packed"))
        axes.barh(place, ratio, color="#2f6db5" if decodes else "#9dbfe5")
        ink = "white" if decodes else "black"
        axes.text(1.02 * left, place, f"{ratio:.1f}x", va="center", color=ink)
        if decodes and "limit" in rows:
            axes.plot(speed_up(rows, "limit"), place, "|", color="#c2410c", ms=13, mew=2)
    axes.set_xscale("log")
    axes.set_xlim(left=left)
    axes.set_xticks(ticks := [1, 2, 3, 5, 10, 20, 30], list(map(str, ticks)))
    axes.set_yticks(range(len(bars)), [label for label, *_ in bars])
    axes.set_ylim(len(bars) - 0.4, -0.6)
    axes.set_xlabel("Times the fastest peer, on a log scale. Red marks: bare decoding")
    axes.spines[["top", "right"]].set_visible(False)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "chart"}):
        figure.savefig(path, metadata={"Date": None})

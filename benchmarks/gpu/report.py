"""The JSON file, which is rewritten after each row so that a run that is cut off keeps them."""

import json
import time
from dataclasses import asdict
from pathlib import Path
from typing import Any

from benchmarks.gpu import findings
from benchmarks.gpu.cases import UNITS, Case
from benchmarks.gpu.contenders import Contender

_NO_FIGURES = {"rate": None, "peak_gpu_bytes": None, "checked": False, "error": None}


class Report:
    def __init__(
        self, path: Path, heading: dict[str, Any], cases: list[Case], started: float
    ) -> None:
        self._path, self._cases, self._started = path, cases, started
        self._heading = heading | {"cases": list(map(asdict, cases))}
        self.rows: list[dict[str, Any]] = []
        path.parent.mkdir(parents=True, exist_ok=True)
        self.write(finished=False)

    def add(self, case: Case, contender: Contender, load: str, figures: dict[str, Any]) -> None:
        row = {
            "case": case.name,
            "contender": contender.name,
            "load": load,
            "device": self._heading["device"],
            "unit": f"{UNITS[case.kind]}/s",
            "unequal": contender.unequal_in(case),
            **_NO_FIGURES,
            **figures,
        }
        self.rows.append(row)
        self.write(finished=False)
        print(f"{case.name:8} {contender.name:21} {load}  {_summary(row)}", flush=True)

    def write(self, finished: bool) -> None:
        state = {"finished": finished, "elapsed_seconds": time.monotonic() - self._started}
        draft = self._path.with_name(self._path.name + ".part")
        results = {"findings": findings.of(self.rows, self._cases), "rows": self.rows}
        draft.write_text(json.dumps(self._heading | state | results, indent=1) + "\n")
        draft.replace(self._path)


def _summary(row: dict[str, Any]) -> str:
    if row["error"]:
        return f"FAILED: {row['error'].splitlines()[0]}"
    parts = [f"{row['rate']:9,.0f} {row['unit']}"]
    if row["peak_gpu_bytes"] is not None:
        parts.append(f"{row['peak_gpu_bytes'] / 2**20:,.0f} MiB")
    if "product" in row:
        parts.append(f"product at {row['product']['share']:.0%}")
    if "decoded_by" in row:
        parts.append("by " + " and ".join(row["decoded_by"]))
    parts += [f"fell back: {reason}" for reason in row.get("fallback_reasons", ())]
    if row["unequal"]:
        parts.append("unequal")
    return ", ".join(parts)

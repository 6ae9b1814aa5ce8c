"""Makes each case's data and runs each contender, within the time that is left."""

import time
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

from benchmarks.gpu import datasets, trial
from benchmarks.gpu.cases import Setup
from benchmarks.gpu.contenders import CONTENDERS
from benchmarks.gpu.isolation import Failed, isolated
from benchmarks.gpu.report import Report

T = TypeVar("T")


@dataclass(frozen=True)
class Budget:
    deadline: float
    """When everything has to end, by `time.monotonic`."""
    limit: float
    """The seconds that one process may take."""
    start_method: str

    def run(self, work: Callable[[], Iterator[T]]) -> Generator[T, None, None]:
        seconds = min(self.limit, self.deadline - time.monotonic())
        return isolated(work, seconds, self.start_method)


def run_all(setups: list[Setup], budget: Budget, report: Report) -> None:
    """Adds an idle and a busy row for every contender, with its figures or its error."""
    sample_units: dict[Setup, float] = {}
    no_data: dict[Setup, str] = {}
    for setup in setups:
        try:
            (sample_units[setup],) = budget.run(partial(datasets.prepare, setup))
        except Failed as error:
            no_data[setup] = f"no data: {error}"

    entries = [(setup, entry) for setup in setups for entry in CONTENDERS[setup.case.kind]]
    # Those that may hang go last, where they cannot use up the time of the others.
    for setup, contender in sorted(entries, key=lambda entry: entry[1].may_hang):
        loads = ["idle", "busy"]
        try:
            if setup in no_data:
                raise Failed(no_data[setup])
            work = partial(trial.measure, contender, setup, sample_units[setup])
            with closing(budget.run(work)) as rows:
                while loads:  # After the last row, do not wait for the loader to close.
                    row = next(rows)
                    report.add(setup.case, contender, loads.pop(0), row)
        except Failed as error:
            for load in loads:
                report.add(setup.case, contender, load, {"error": str(error)})

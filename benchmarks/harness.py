"""Running contenders in fresh processes, and watching them from outside."""

import json
import os
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import psutil

from benchmarks.data import WORK


@dataclass(frozen=True)
class Contender:
    name: str
    function: str
    """As "module.function", within this package."""
    options: dict[str, Any] = field(default_factory=dict)
    imports: tuple[str, ...] = ()
    python: str = sys.executable

    def having(self, **options: Any) -> "Contender":
        return replace(self, options=self.options | options)


class Trial:
    def __init__(self, process: subprocess.Popen, log: Any) -> None:
        self.process, self._log = process, log

    def listen(self) -> Any:
        assert self.process.stdout is not None
        for line in self.process.stdout:
            if line.startswith("TRIAL "):
                return json.loads(line[6:])
        self._log.seek(0)
        raise RuntimeError(f"{self.process.args!r} failed:\n{self._log.read()[-3000:]}")

    def result(self) -> Any:
        print(file=self.process.stdin, flush=True)
        return self.listen()

    def family(self) -> list[psutil.Process]:
        parent = psutil.Process(self.process.pid)
        return [parent, *parent.children(recursive=True)]

    def pss_mb(self) -> float:
        total = 0
        for member in self.family():
            with suppress(psutil.Error):
                total += member.memory_full_info().pss
        return total / 1e6


@contextmanager
def imported(contender: Contender, cache: str | None = None, **order: Any) -> Iterator[Trial]:
    """A trial that has done its imports. Its cache is empty unless one is given."""
    module, function = contender.function.split(".")
    order |= {"module": f"benchmarks.{module}", "function": function}
    order |= {"options": contender.options, "imports": contender.imports}
    with tempfile.TemporaryDirectory(dir=WORK) as empty, tempfile.TemporaryFile("w+") as log:
        process = subprocess.Popen(
            [contender.python, "-m", "benchmarks.trial", json.dumps(order)],
            cwd=WORK.parents[1],
            env=os.environ | {"XDG_CACHE_HOME": cache or empty},
            stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=log, text=True,
        )  # fmt: skip
        trial = Trial(process, log)
        try:
            trial.listen()
            yield trial
        finally:
            with suppress(psutil.NoSuchProcess):
                for member in trial.family():
                    with suppress(psutil.NoSuchProcess):
                        member.kill()
            process.communicate()


def run(contender: Contender, **order: Any) -> Any:
    with imported(contender, **order) as trial:
        return trial.result()


def memory(contender: Contender, **order: Any) -> dict[str, float]:
    """Peak PSS over all processes, less that of the main process after its imports."""
    with imported(contender, **order) as trial:
        readings, done = [trial.pss_mb()], threading.Event()

        def watch() -> None:
            while not done.wait(0.02):
                readings.append(trial.pss_mb())

        (watcher := threading.Thread(target=watch)).start()
        try:
            trial.result()
        finally:
            done.set()
            watcher.join()
    return {"imports": readings[0], "peak": max(readings) - readings[0]}


def outputs(contender: Contender, first_pass: int) -> dict[str, np.ndarray]:
    with tempfile.TemporaryDirectory() as folder:
        run(contender, first_pass=first_pass, outputs=(path := f"{folder}/outputs.npz"))
        return dict(np.load(path))


def gil_share(contender: Contender) -> float:
    """Seconds that the training process's GIL is held, for each CPU second of all processes."""
    with (
        imported(contender, first_pass=8, seconds=60) as trial,
        tempfile.TemporaryDirectory() as tmp,
    ):
        print(file=trial.process.stdin, flush=True)
        threading.Event().wait(3)
        spy = [str(Path(sys.executable).with_name("py-spy")), "record", "--gil", "--nonblocking"]
        spy += [
            "-r",
            "200",
            "-d",
            "5",
            "-f",
            "raw",
            "-o",
            f"{tmp}/gil",
            "-p",
            str(trial.process.pid),
        ]
        used = -sum(sum(member.cpu_times()[:2]) for member in trial.family())
        subprocess.run(spy, check=True, capture_output=True)
        used += sum(sum(member.cpu_times()[:2]) for member in trial.family())
        lines = Path(tmp, "gil").read_text().splitlines()
    return sum(int(line.rpartition(" ")[2]) for line in lines) / 200 / used

"""Running contenders in fresh processes, and watching them from outside."""

import atexit
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import psutil

from benchmarks.data import WORK

_MODELS = str(Path.home() / ".cache" / "huggingface")  # kept, unlike a contender's cache


@dataclass(frozen=True)
class Contender:
    name: str
    function: str
    """As "module.function", within this package."""
    options: dict[str, Any] = field(default_factory=dict)
    imports: tuple[str, ...] = ()
    python: str = sys.executable

    @property
    def host(self) -> tuple[str, ...]:
        return self.python, f"benchmarks.{self.function.split('.')[0]}", *self.imports

    def having(self, **options: Any) -> "Contender":
        return replace(self, options=self.options | options)


class Host:
    """A `benchmarks.trial` process that has done its imports."""

    def __init__(self, python: str, *modules: str) -> None:
        self._log = tempfile.TemporaryFile("w+")  # noqa: SIM115
        self._pipes: Any = subprocess.Popen(
            [python, "-m", "benchmarks.trial", *modules],
            cwd=WORK.parents[1],
            env={"HF_HOME": _MODELS, **os.environ},
            stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=self._log, text=True,
        )  # fmt: skip
        self.process = psutil.Process(self._pipes.pid)
        self.listen()

    def order(self, contender: Contender, **order: Any) -> None:
        order |= {"function": contender.function.split(".")[1], "options": contender.options}
        print(json.dumps(order), file=self._pipes.stdin, flush=True)

    def listen(self) -> Any:
        for line in self._pipes.stdout:
            if line.startswith("TRIAL "):
                return json.loads(line[6:])
        self._log.seek(0)
        raise RuntimeError(f"{self._pipes.args!r} failed:\n{self._log.read()[-3000:]}")

    def total(self, measure: Callable[[psutil.Process], float]) -> float:
        """Over this process and all that it has started."""
        total = 0.0
        for member in self.process, *self.process.children(recursive=True):
            with suppress(psutil.Error):
                total += measure(member)
        return total

    def end_children(self) -> None:
        with suppress(psutil.NoSuchProcess):
            for member in self.process.children(recursive=True):
                with suppress(psutil.NoSuchProcess):
                    member.terminate()

    def close(self) -> None:
        self.end_children()
        self._pipes.kill()
        self._pipes.communicate()
        self._log.close()


_hosts: dict[tuple[str, ...], Host] = {}


@atexit.register
def close_hosts() -> None:
    while _hosts:
        _hosts.popitem()[1].close()


def run(contender: Contender, cache: str | None = None, **order: Any) -> Any:
    """The cache is empty unless one is given."""
    host = _hosts.pop(contender.host, None) or Host(*contender.host)
    with tempfile.TemporaryDirectory(dir=WORK, ignore_cleanup_errors=True) as empty:
        host.order(contender, fork=True, cache=cache or empty, **order)
        result = host.listen()
        host.end_children()
        host.listen()
    _hosts[contender.host] = host
    return result


@contextmanager
def _alone(contender: Contender) -> Iterator[tuple[Host, Callable[..., None]]]:
    """A host that shares its pages with no other, and what starts the contender in it."""
    close_hosts()
    with tempfile.TemporaryDirectory(dir=WORK) as empty, closing(Host(*contender.host)) as host:
        yield host, partial(host.order, contender, fork=False, cache=empty)


def memory(contender: Contender, **order: Any) -> dict[str, float]:
    """Peak PSS over all processes in MB, less that of the main process after its imports."""

    def pss(member: psutil.Process) -> float:
        return member.memory_full_info().pss / 1e6

    with _alone(contender) as (host, start), ThreadPoolExecutor(1) as listener:
        readings = [host.total(pss)]
        start(**order)
        result = listener.submit(host.listen)
        while wait([result], 0.02).not_done:
            readings.append(host.total(pss))
        result.result()
    return {"imports": readings[0], "peak": max(readings) - readings[0]}


def outputs(contender: Contender, first_pass: int) -> dict[str, np.ndarray]:
    with tempfile.TemporaryDirectory() as folder:
        run(contender, first_pass=first_pass, outputs=(path := f"{folder}/outputs.npz"))
        return dict(np.load(path))


def gil_share(contender: Contender) -> float:
    """Seconds that the training process's GIL is held, for each CPU second of all processes."""

    def cpu_seconds(member: psutil.Process) -> float:
        return sum(member.cpu_times()[:2])

    with _alone(contender) as (host, start), tempfile.TemporaryDirectory() as folder:
        start(first_pass=8, seconds=60)
        time.sleep(4)
        spy = [str(Path(sys.executable).with_name("py-spy")), "record", "--gil", "--nonblocking"]
        spy += ["-r", "200", "-d", "5", "-f", "raw", "-o", f"{folder}/gil"]
        used = -host.total(cpu_seconds)
        subprocess.run([*spy, "-p", str(host.process.pid)], check=True, capture_output=True)
        used += host.total(cpu_seconds)
        lines = Path(folder, "gil").read_text().splitlines()
    return sum(int(line.rpartition(" ")[2]) for line in lines) / 200 / used

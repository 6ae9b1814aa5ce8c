"""Running contenders in fresh processes, and watching them from outside."""

import atexit
import json
import os
import select
import signal
import subprocess
import sys
import tempfile
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import psutil

from benchmarks.data import ROOT, WORK
from python_ops.workers.process import ENVIRONMENT

_MODELS = str(Path.home() / ".cache" / "huggingface")  # kept, unlike a contender's cache
CORES = len(os.sched_getaffinity(0))
_TURN_SECONDS = 0.25
_WORKER_MODULES = {
    "ours.video": "python_ops.video.dataset",
    "ours.hd": "python_ops.video.dataset",
    "ours.duplex": "python_ops.duplex.dataset",
    "ours.lidar": "python_ops.lidar.dataset",
}


@dataclass(frozen=True)
class Contender:
    name: str
    function: str
    """As "module.function", within this package."""
    options: dict[str, Any] = field(default_factory=dict)
    imports: tuple[str, ...] = ()
    python: str = sys.executable
    root: str = str(ROOT)
    """The checkout whose code it runs."""

    @property
    def host(self) -> tuple[str, ...]:
        return self.root, self.python, f"benchmarks.{self.function.split('.')[0]}", *self.imports

    def having(self, **options: Any) -> "Contender":
        return replace(self, options=self.options | options)


class Host:
    """A `benchmarks.trial` process that has done its imports."""

    def __init__(self, root: str, python: str, *modules: str) -> None:
        self._log = tempfile.TemporaryFile("w+")  # noqa: SIM115
        ours, theirs = os.pipe()
        self._answers = open(ours, "rb", buffering=0)  # noqa: SIM115
        self._pipes: Any = subprocess.Popen(
            [python, "-m", "benchmarks.trial", str(theirs), *modules],
            cwd=root,
            env={"HF_HOME": _MODELS, **os.environ},
            stdin=subprocess.PIPE, stdout=self._log, stderr=self._log, text=True, pass_fds=[theirs],
        )  # fmt: skip
        os.close(theirs)
        self.process = psutil.Process(self._pipes.pid)
        self.listen()

    def order(self, contender: Contender, **order: Any) -> None:
        order |= {"function": contender.function.split(".")[1], "options": contender.options}
        print(json.dumps(order), file=self._pipes.stdin, flush=True)

    def has_answer(self, seconds: float) -> bool:
        """Wait for one, but no longer than this."""
        if select.select([self._answers], [], [], seconds)[0]:
            return True
        return self._pipes.poll() is not None

    def listen(self) -> Any:
        while not self.has_answer(1):
            pass
        if self._pipes.poll() is None and (line := self._answers.readline()):
            return json.loads(line)
        self._log.seek(0)
        raise RuntimeError(f"{self._pipes.args!r} failed:\n{self._log.read()[-3000:]}")

    def total(self, measure: Callable[[psutil.Process], float]) -> float:
        """Over this process and all that it has started."""
        total = 0.0
        for member in self.process, *self.children():
            with suppress(psutil.Error):
                total += measure(member)
        return total

    def signal_children(self, number: int, listed: list[psutil.Process] | None = None) -> None:
        for member in self.children() if listed is None else listed:
            with suppress(psutil.NoSuchProcess):
                member.send_signal(number)

    def children(self) -> list[psutil.Process]:
        try:
            return self.process.children(recursive=True)
        except psutil.NoSuchProcess:
            return []

    def close(self) -> None:
        self.signal_children(signal.SIGKILL)
        self._pipes.kill()
        self._pipes.communicate()
        self._answers.close()
        self._log.close()


_hosts: dict[tuple[str, ...], list[Host]] = defaultdict(list)
"""Those that are idle."""


@atexit.register
def close_hosts() -> None:
    while _hosts:
        for host in _hosts.popitem()[1]:
            host.close()


@contextmanager
def _started(contender: Contender, cache: str | None = None, **order: Any) -> Iterator[Host]:
    """The cache is empty unless one is given."""
    idle = _hosts[contender.host]
    host = idle.pop() if idle else Host(*contender.host)
    with tempfile.TemporaryDirectory(dir=WORK, ignore_cleanup_errors=True) as empty:
        try:
            host.order(contender, fork=True, cache=cache or empty, **order)
            yield host
            family = host.children()
            host.signal_children(signal.SIGTERM, family)
            host.signal_children(signal.SIGCONT, family)
            host.listen()
        except BaseException:
            host.close()
            raise
    idle.append(host)


def run(contender: Contender, cache: str | None = None, **order: Any) -> Any:
    with _started(contender, cache, **order) as host:
        return host.listen()


def race(contenders: list[Contender], **order: Any) -> list[dict[str, float]]:
    """Each one's speed in its first pass, and later.

    A shared machine's speed changes from one second to the next. So after their first passes they
    take short turns, with all processes of the others stopped and their clocks with them.
    """
    results, waiting = [], deque()
    with ExitStack() as stack:
        for contender in contenders:
            file = stack.enter_context(tempfile.NamedTemporaryFile())
            paused = np.memmap(file.name, np.float64, "w+", shape=1)
            host = stack.enter_context(_started(contender, paused=file.name, **order))
            results.append({"first": host.listen()})
            host.signal_children(signal.SIGSTOP)
            waiting.append((host, results[-1], paused, time.perf_counter()))
        while waiting:
            host, result, paused, since = waiting.popleft()
            stopped = host.children()  # Listing them takes time that is not theirs.
            paused[0] += time.perf_counter() - since
            host.signal_children(signal.SIGCONT, stopped)
            done = host.has_answer(_TURN_SECONDS)
            host.signal_children(signal.SIGSTOP)
            if done:
                result["later"] = host.listen()
            else:
                waiting.append((host, result, paused, time.perf_counter()))
    return results


@contextmanager
def _alone(contender: Contender) -> Iterator[tuple[Host, Callable[..., None]]]:
    """A host that shares its pages with no other, and what starts the contender in it."""
    close_hosts()
    with tempfile.TemporaryDirectory(dir=WORK) as empty, closing(Host(*contender.host)) as host:
        yield host, partial(host.order, contender, fork=False, cache=empty)


def memory(contender: Contender, passes: int = 2, **order: Any) -> dict[str, float]:
    """Peak PSS over all processes in MB, less the cost of imports, and that cost."""

    def pss(member: psutil.Process) -> float:
        return member.memory_full_info().pss / 1e6

    with _alone(contender) as (host, start):
        readings = [host.total(pss)]
        start(**order)
        for _ in range(passes):  # the first, and later ones
            while not host.has_answer(0.02):
                readings.append(host.total(pss))
            host.listen()
        # Our worker processes are no forks, so each pays for its own imports.
        fresh = sum("python_ops.workers" in " ".join(child.cmdline()) for child in host.children())
        imports = readings[0] + (fresh and fresh * _import_cost(contender))
    return {"imports": imports, "peak": max(readings) - imports}


def _import_cost(contender: Contender) -> float:
    """The MB of its own that an interpreter has once it has imported what our workers run."""
    modules = _WORKER_MODULES[contender.function]
    program = f"import python_ops.workers.serve, {modules}; print(flush=True); input()"
    pipes: Any = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(
        [sys.executable, "-c", program], env=os.environ | ENVIRONMENT, **pipes
    ) as process:
        process.stdout.readline()
        own = psutil.Process(process.pid).memory_full_info().uss / 1e6
        process.communicate(b"\n")
    return own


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
        host.listen()  # The first pass is over.
        time.sleep(2)
        spy = [str(Path(sys.executable).with_name("py-spy")), "record", "--gil", "--nonblocking"]
        spy += ["-r", "200", "-d", "15", "-f", "raw", "-o", f"{folder}/gil"]
        used = -host.total(cpu_seconds)
        subprocess.run([*spy, "-p", str(host.process.pid)], check=True, capture_output=True)
        used += host.total(cpu_seconds)
        lines = Path(folder, "gil").read_text().splitlines()
    return sum(int(line.rpartition(" ")[2]) for line in lines) / 200 / used

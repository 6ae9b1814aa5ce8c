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
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import psutil

from benchmarks.data import ROOT, WORK

_MODELS = str(Path.home() / ".cache" / "huggingface")  # kept, unlike a contender's cache
_BYTECODE = {"PYTHONDONTWRITEBYTECODE": ""}  # An installed package does not compile at each start.
CORES = len(os.sched_getaffinity(0))
_TURN_SECONDS = 0.25
_PATIENCE_SECONDS = 240
"""One that says nothing for so long has hung."""


@dataclass(frozen=True)
class Contender:
    name: str
    function: str
    """As "module.function", within this package."""
    options: dict[str, Any] = field(default_factory=dict)
    imports: tuple[str, ...] = ()
    """Modules, or "module:name", that are imported before any clock starts."""
    python: str = sys.executable
    root: str = str(ROOT)
    """The checkout whose code it runs."""

    @property
    def host(self) -> tuple[str, ...]:
        return self.root, self.python, f"benchmarks.{self.function.split('.')[0]}", *self.imports

    @property
    def skip(self) -> int:
        """Batches after the first pass that are not timed, as they may have met an empty cache."""
        return 4 if self.function.startswith("ours.") else 0

    def called(self, name: str) -> "Contender":
        return replace(self, name=name)

    def having(self, **options: Any) -> "Contender":
        return replace(self, options=self.options | options)


def our_loader(kind: str, **options: Any) -> Contender:
    """It imports only its own loader, as a user would."""
    name = {"video": "VideoText", "hd": "VideoText", "own": ""}.get(kind, kind.title()) + "Loader"
    return Contender("ours", f"ours.{kind}", options, (f"dali_pipelines:{name}",))


class Host:
    """A `benchmarks.trial` process that has done its imports."""

    def __init__(self, root: str, python: str, *modules: str) -> None:
        self._log = tempfile.TemporaryFile("w+")  # noqa: SIM115
        ours, theirs = os.pipe()
        self._answers = open(ours, "rb", buffering=0)  # noqa: SIM115
        self._pipes: Any = subprocess.Popen(
            [python, "-m", "benchmarks.trial", str(theirs), *modules],
            cwd=root,
            env={"HF_HOME": _MODELS, **os.environ, "PYTHONPATH": root, **_BYTECODE},
            stdin=subprocess.PIPE, stdout=self._log, stderr=self._log, text=True, pass_fds=[theirs],
        )  # fmt: skip
        os.close(theirs)
        self.process = psutil.Process(self._pipes.pid)
        try:
            self.listen()
        except BaseException:
            self.close()
            raise

    def order(self, contender: Contender, **order: Any) -> None:
        order |= {"function": contender.function.split(".")[1], "options": contender.options}
        print(json.dumps(order), file=self._pipes.stdin, flush=True)

    def has_answer(self, seconds: float) -> bool:
        """Wait for one, but no longer than this."""
        if select.select([self._answers], [], [], seconds)[0]:
            return True
        return self._pipes.poll() is not None

    def listen(self, seconds: float = _PATIENCE_SECONDS) -> Any:
        deadline = time.monotonic() + seconds
        while not (answered := self.has_answer(1)) and time.monotonic() < deadline:
            pass
        if answered and self._pipes.poll() is None and (line := self._answers.readline()):
            return json.loads(line)
        self._log.seek(0)
        what = "failed" if answered else "hung"
        raise RuntimeError(f"{self._pipes.args!r} {what}:\n{self._log.read()[-3000:]}")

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


def clean_up_when_terminated() -> None:
    """As after Ctrl-C. Otherwise contenders would stay behind, some of them stopped."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)


@contextmanager
def _started(contender: Contender, cache: str | None = None, **order: Any) -> Iterator[Host]:
    """The cache is empty unless one is given."""
    idle = _hosts[contender.host]
    host = idle.pop() if idle else Host(*contender.host)
    with tempfile.TemporaryDirectory(dir=WORK, ignore_cleanup_errors=True) as empty:
        try:
            host.order(contender, cache=cache or empty, **order)
            yield host
            family = host.children()
            host.signal_children(signal.SIGKILL, family)
            host.listen()
        except BaseException:
            host.close()
            raise
    _hosts[contender.host].append(host)


def run(contender: Contender, cache: str | None = None, **order: Any) -> Any:
    """A probe's answer, or the units and seconds of a loader's first pass."""
    with _started(contender, cache, rounds=0, **order) as host:
        return host.listen()


def outputs(contender: Contender, first_pass: int, whole: bool = False) -> dict[str, np.ndarray]:
    with tempfile.TemporaryDirectory() as folder:
        run(contender, first_pass=first_pass, outputs=(path := f"{folder}/out.npz"), whole=whole)
        return dict(np.load(path))


def race(contenders: list[Contender], keep: bool = False, **order: Any) -> list[dict[str, Any]]:
    """Each one's speeds after its first pass, and its CPU seconds a batch.

    A shared machine's speed changes from one second to the next. So after their first passes they
    take short turns, with all processes of the others stopped and their clocks with them. `keep`
    adds the outputs of the first pass.
    """
    results, waiting = [], deque()
    with ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        for number, contender in enumerate(contenders):
            paused = np.memmap(f"{folder}/{number}", np.float64, "w+", shape=1)
            own = {"paused": paused.filename, "skip": contender.skip}
            own |= {"outputs": f"{folder}/{number}.npz"} if keep else {}
            host = stack.enter_context(_started(contender, **own | order))
            host.listen()
            host.signal_children(signal.SIGSTOP)
            since = time.perf_counter()
            results.append({"outputs": dict(np.load(own["outputs"]))} if keep else {})
            waiting.append((host, results[-1], paused, since, 0))
        while waiting:
            host, result, paused, since, turns = waiting.popleft()
            stopped = host.children()  # Listing them takes time that is not theirs.
            paused[0] += time.perf_counter() - since
            host.signal_children(signal.SIGCONT, stopped)
            done = host.has_answer(_TURN_SECONDS)
            host.signal_children(signal.SIGSTOP)
            if done or turns * _TURN_SECONDS > _PATIENCE_SECONDS:
                result |= host.listen(0)
            else:
                waiting.append((host, result, paused, time.perf_counter(), turns + 1))
    return results


def memory(contender: Contender, **order: Any) -> dict[str, float]:
    """Peak PSS in MB over all its processes, imports included, and that of the imports alone.

    PSS divides a page among all who map it. So other hosts are closed, and the caller must not have
    imported torch or the decoders.
    """

    def pss(member: psutil.Process) -> float:
        return member.memory_full_info().pss / 1e6

    def outgrown(host: Host) -> float:
        """The host's originals of pages that its fork has rewritten. No user would have both."""
        rollup = Path(f"/proc/{host.process.pid}/smaps_rollup").read_text()
        return int(rollup.partition("Private_Dirty:")[2].split()[0]) * 1024 / 1e6

    kept = _hosts.pop(contender.host, None) or [Host(*contender.host)]
    _hosts[()] += kept[1:]
    close_hosts()
    _hosts[contender.host] = kept[:1]
    readings = [kept[0].total(pss)]
    with _started(contender, **{"skip": contender.skip} | order) as host:
        deadline = time.monotonic() + _PATIENCE_SECONDS
        for _ in range(1 + bool(order["rounds"])):  # the first pass, and later ones
            while not host.has_answer(0.03) and time.monotonic() < deadline:
                readings.append(host.total(pss) - outgrown(host))
            host.listen(0)
    return {"imports": readings[0], "peak": max(readings)}


def gil_share(contender: Contender, seconds: int) -> float:
    """Seconds that the training process's GIL is held, for each CPU second of all processes."""

    def cpu_seconds(member: psutil.Process) -> float:
        return sum(member.cpu_times()[:2])

    endless = {"first_pass": 4, "rounds": 1, "seconds": 3600}
    with _started(contender, **endless) as host, tempfile.TemporaryDirectory() as folder:
        host.listen()  # The start is over.
        time.sleep(1)
        spy = [str(Path(sys.executable).with_name("py-spy")), "record", "--gil", "--nonblocking"]
        spy += ["-r", "200", "-d", str(seconds), "-f", "raw", "-o", f"{folder}/gil"]
        spy += ["-p", str(host.process.children()[0].pid)]
        used = -host.total(cpu_seconds)
        subprocess.run(spy, check=True, capture_output=True, timeout=_PATIENCE_SECONDS)
        used += host.total(cpu_seconds)
        lines = Path(folder, "gil").read_text().splitlines()
    return sum(int(line.rpartition(" ")[2]) for line in lines) / 200 / used

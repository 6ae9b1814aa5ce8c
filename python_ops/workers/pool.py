"""Workers, which load samples in the order in which they were asked for.

A worker is a thread. With processes, each thread has a process of its own, passes the sample's
number on to it, and waits.
"""

import threading
import time
from collections.abc import Callable, Sequence
from contextlib import nullcontext, suppress
from queue import Empty, SimpleQueue
from typing import Any

from python_ops.errors import DataError, NotPortable, Outage, summary
from python_ops.plan.steps import Draw
from python_ops.read_ahead.tickets import Ticket
from python_ops.samples.loading import SampleLoader
from python_ops.samples.sample import Sample
from python_ops.storage.held import NOTHING, Held, holding
from python_ops.storage.remote import still_wanted
from python_ops.workers.arena import Arena
from python_ops.workers.latch import Latch
from python_ops.workers.lock import take_locks_from
from python_ops.workers.parcel import Parcel
from python_ops.workers.process import Reply, Warn, WorkerDied, WorkerProcess
from python_ops.workers.spares import Spares
from python_ops.workers.threads import THREAD_NAME

_STARTS_TRIED = 3

Outcome = Sample | BaseException
Prepare = Callable[[Draw], Any]
"""Runs in the training process just before a sample is loaded. The data set is given its result."""


class Cancelled(Exception):
    """The samples are no longer wanted."""


class Loading:
    """The future outcomes of some draws."""

    def __init__(
        self, draws: Sequence[Draw], prepare: Prepare, tickets: Sequence[Ticket], not_before: float
    ) -> None:
        self.draws, self.prepare, self.cancelled = draws, prepare, False
        self.tickets, self.not_before = tickets, not_before
        self._outcomes: dict[int, Outcome | Reply] = {}
        self._done = Latch()
        if not draws:
            self._done.set()

    @property
    def done(self) -> bool:
        return self._done.is_set

    def result(self) -> list[Outcome]:
        """Each draw's sample or error, once all are there. It can be taken only once."""
        self._done.wait()
        if self.cancelled:
            raise Cancelled
        outcomes = (self._outcomes.pop(index) for index in range(len(self.draws)))
        return [each.sample() if isinstance(each, Reply) else each for each in outcomes]

    def cancel(self) -> None:
        self.cancelled = True
        self._done.set()

    def put(self, index: int, outcome: Outcome | Reply) -> None:
        self._outcomes[index] = outcome
        if isinstance(outcome, Outage):  # Each of the other draws might wait just as long.
            self._outcomes.update(dict.fromkeys(range(len(self.draws)), outcome))
        if len(self._outcomes) == len(self.draws):
            self._done.set()


class Pool:
    def __init__(
        self,
        loader: SampleLoader,
        count: int,
        processes: bool,
        warn: Warn,
        shared: Sequence[int],
        spares: Spares | None,
    ) -> None:
        """Processes inherit the descriptors `shared`. The pool closes `spares`."""
        self.loader, self.warn, self.stopped, self._spares = loader, warn, False, spares
        self.queue: SimpleQueue[tuple[Loading, int] | None] = SimpleQueue()
        self.parcel: Parcel | None = None
        self._held_until = 0.0
        self.uses_processes, self.lock = processes, threading.Lock()
        try:
            self.parcel = Parcel(loader, shared) if processes else None
        except Exception as error:  # Pickling runs the user's code, which may raise anything.
            self.fall_back(f"it cannot be pickled: {summary(error)}")
        started = spares.take(count, self.parcel) if spares else []
        self._workers = [_Worker(self, started.pop() if started else None) for _ in range(count)]
        for worker in self._workers:
            worker.start()

    def submit(
        self, draws: Sequence[Draw], prepare: Prepare, tickets: Sequence[Ticket] = ()
    ) -> Loading:
        loading = Loading(draws, prepare, tickets, self._held_until)
        for index in range(len(draws)):
            self.queue.put((loading, index))
        if self.stopped:
            loading.cancel()
        return loading

    def hold(self, seconds: float) -> None:
        """What is submitted from now on does not begin before this much time has passed."""
        self._held_until = time.monotonic() + seconds

    def in_progress(self) -> list[tuple[Loading, Draw]]:
        """What the workers are loading at this moment."""
        tasks = filter(None, [worker.task for worker in self._workers])
        return [(loading, loading.draws[index]) for loading, index in tasks]

    def fall_back(self, reason: str) -> None:
        """Load in threads from now on."""
        with self.lock:
            if self.uses_processes and not self.stopped:
                self.uses_processes = False
                self.warn(
                    "loading in threads of the training process, which is slower, because the "
                    f"data set, tokenizer or map does not work in worker processes: {reason}. "
                    "worker_type='thread' does the same without this warning",
                    UserWarning,
                )

    def stop(self) -> None:
        """Cancel all loading and kill the processes, without waiting."""
        with self.lock:
            self.stopped = True
        for loading, _ in self.in_progress():
            loading.cancel()
        with suppress(Empty):
            while task := self.queue.get_nowait():
                task[0].cancel()
        for worker in self._workers:
            worker.kill()
            self.queue.put(None)

    def join(self, deadline: float) -> None:
        """After `stop`. A thread that is stuck cannot be killed, so it is left at the deadline."""
        for worker in self._workers:
            worker.join(5.0 if worker.process else max(0.0, deadline - time.monotonic()))
        if stuck := [worker.ident for worker in self._workers if worker.is_alive()]:
            take_locks_from(stuck)
        self._workers.clear()
        if self.parcel:
            self.parcel.close()
        if self._spares:
            self._spares.close()


class _Worker(threading.Thread):
    def __init__(self, pool: Pool, spare: WorkerProcess | None) -> None:
        super().__init__(name=f"{THREAD_NAME}-worker", daemon=True)
        self._pool, self._arena, self._scratch = pool, Arena(), Arena()
        self.process, self._is_ready = spare, False
        self.task: tuple[Loading, int] | None = None

    def run(self) -> None:
        still_wanted.set(lambda: not self._pool.stopped)
        try:
            while self._take_task():
                pass
        finally:
            self._end_process()
            self._arena.close()
            self._scratch.close()

    def kill(self) -> None:
        if process := self.process:
            process.kill()

    def _take_task(self) -> bool:
        self.task = self._pool.queue.get()
        if self.task is None:
            return False
        loading, index = self.task
        if (early := loading.not_before - time.monotonic()) > 0:
            time.sleep(early)
        if self._pool.stopped:
            loading.cancel()
        if not loading.cancelled:
            loading.put(index, self._outcome(loading, index))
        self.task = None
        return True

    def _outcome(self, loading: Loading, index: int) -> Outcome | Reply:
        draw, tickets = loading.draws[index], loading.tickets
        try:
            if tickets:
                self._ready_process()  # It starts while the first bytes are on their way.
            with tickets[index].redeemed() if tickets else nullcontext(NOTHING) as held:
                if loading.cancelled:
                    raise Cancelled
                with holding(held):
                    return self._load(draw, loading.prepare(draw), held)
        except BaseException as error:
            return error

    def _load(self, draw: Draw, given: Any, held: Held) -> Sample | Reply:
        pool, deaths = self._pool, list[WorkerDied]()
        while process := self._ready_process():
            try:
                return process.load(draw, given, held)
            except NotPortable as error:
                pool.fall_back(str(error))
            except WorkerDied as death:
                self._end_process()
                if pool.stopped or not death.at_work:
                    continue
                where = pool.loader.dataset.origin(draw.row)
                deaths.append(death)
                if len(deaths) == 2:
                    raise _died_twice(deaths, *where) from None
                cause = f"a worker process died by {death}; trying it once more"
                pool.warn(str(DataError(*where, cause)), UserWarning)
        if pool.stopped:
            raise Cancelled
        return pool.loader.load(draw, given, self._arena, self._scratch)

    def _ready_process(self) -> WorkerProcess | None:
        """This worker's process, started if need be. None if samples are loaded in threads."""
        pool = self._pool
        if self._is_ready and pool.uses_processes:
            return self.process
        for tries_left in reversed(range(_STARTS_TRIED)):
            if pool.stopped or not (pool.uses_processes and pool.parcel):
                break
            try:
                self.process = self.process or WorkerProcess(pool.parcel)
                if not pool.stopped:  # or `stop` may have missed it
                    self.process.begin(pool.parcel, pool.warn)
                    self._is_ready = True
                    return self.process
            except NotPortable as error:
                pool.fall_back(str(error))
            except (WorkerDied, OSError) as error:
                if not tries_left:
                    pool.fall_back(f"they cannot be started: {error}")
            self._end_process()
        self._end_process()
        return None

    def _end_process(self) -> None:
        if self.process:
            self.process.close()
            self.process, self._is_ready = None, False


def _died_twice(deaths: list[WorkerDied], path: str, location: str) -> Exception:
    """Only a sample that crashes both of its processes is a bad one."""
    cause = "two worker processes died, by " + " and ".join(dict.fromkeys(map(str, deaths)))
    error = DataError(path, location, cause)
    if all(death.crashed for death in deaths):
        return error
    return RuntimeError(f"while loading {error}")

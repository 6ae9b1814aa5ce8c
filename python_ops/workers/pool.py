"""Workers, which load samples in the order in which they were asked for.

A worker is a thread. With processes, each thread has a process of its own, passes the samples'
numbers on to it, and waits.
"""

import itertools
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext, suppress
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any

from python_ops.errors import DataError, NotPortable, Outage
from python_ops.plan.steps import Draw
from python_ops.read_ahead.tickets import Ticket
from python_ops.samples.loading import SampleLoader
from python_ops.samples.sample import Sample
from python_ops.storage.held import NOTHING
from python_ops.storage.remote import still_wanted
from python_ops.workers.arena import Arena
from python_ops.workers.forks import Child
from python_ops.workers.lock import take_locks_from
from python_ops.workers.process import Loans, Warn, WorkerDied, WorkerProcess
from python_ops.workers.serve import Errors, Runner, Status
from python_ops.workers.threads import THREAD_NAME

_STARTS_TRIED = 3
_TASK_SECONDS = 0.004
"""A worker takes as many samples at a time as it loads in this long. A round trip to its process
costs about 0.1 ms, which is far more than the cheapest samples do."""

Outcome = Sample | BaseException
Prepare = Callable[[Draw], Any]
"""Runs in the training process just before a sample is loaded. The data set is given its result."""
StartWorker = Callable[[int, int], Child]
"""From a worker's number and the descriptor of its memory."""


class Cancelled(Exception):
    """The samples are no longer wanted."""


class Loading:
    """The future outcomes of some draws."""

    def __init__(self, draws: Sequence[Draw], prepare: Prepare, tickets: Sequence[Ticket]) -> None:
        self.draws, self.prepare, self.tickets, self.cancelled = draws, prepare, tickets, False
        self.collated: Any = None
        """With a `collate_fn`, what that has made of the good samples."""
        self.collate_error: Exception | None = None
        self.claimed = 0
        """How many of the draws workers have taken."""
        self._parts: list[tuple[range, Iterable[Sample], Errors]] = []
        self.done = threading.Event()
        if not draws:
            self.done.set()

    def result(self) -> list[Outcome]:
        """Each draw's sample or error, once all are there. It can be taken only once."""
        self.done.wait()
        if self.cancelled:
            raise Cancelled
        parts, self._parts = sorted(self._parts, key=lambda part: part[0].start), []
        if outage := next(filter(None, (_outage(errors) for *_, errors in parts)), None):
            return [outage] * len(self.draws)
        outcomes: list[Outcome] = []
        for places, samples, errors in parts:
            good = iter(samples)
            outcomes += (
                (errors[p] if p in errors else next(good) for p in places) if errors else good
            )
        return outcomes

    def cancel(self) -> None:
        self.cancelled = True
        self.done.set()

    def put(self, places: range, samples: Iterable[Sample], errors: Errors) -> None:
        """`samples` are those of the places that have no error."""
        self._parts.append((places, samples, errors))
        # After an outage, each of the other draws might wait just as long.
        if sum(len(part[0]) for part in self._parts) == len(self.draws) or _outage(errors):
            self.done.set()


def _outage(errors: Errors) -> Outage | None:
    return next((error for error in errors.values() if isinstance(error, Outage)), None)


class Pool:
    def __init__(
        self, loader: SampleLoader, count: int, start: StartWorker | None, warn: Warn
    ) -> None:
        """Without `start` there are only threads. With a `count` of 0 the caller does the work."""
        self.loader, self.start, self.warn, self.stopped = loader, start, warn, False
        self.count, self.loans, self.lock = count, Loans(max(1, count)), threading.Lock()
        self.queue: SimpleQueue[Loading | None] = SimpleQueue()
        """A loading is in it once for each worker that may take a part of it."""
        self._workers = [_Worker(self, number) for number in range(max(1, count))]
        for worker in self._workers[:count]:
            worker.start()

    def submit(
        self, draws: Sequence[Draw], prepare: Prepare, tickets: Sequence[Ticket] = ()
    ) -> Loading:
        loading = Loading(draws, prepare, tickets)
        for _ in range(min(len(draws), 1 if self.loader.collate else len(self._workers))):
            self.queue.put(loading)
        if self.stopped:
            loading.cancel()
        return loading

    def help_until(self, done: threading.Event) -> None:
        """In a pool without workers, load on this thread until `done` is set."""
        while not (self.count or done.is_set()):
            try:
                loading = self.queue.get_nowait()
            except Empty:
                done.wait(0.001)
                continue
            if loading:
                self._workers[0].work_on(loading)

    def in_progress(self) -> list[tuple[Loading, Draw]]:
        """What the workers are loading at this moment."""
        return list(filter(None, [worker.in_progress() for worker in self._workers]))

    def fall_back(self, reason: str) -> None:
        """Load in threads from now on."""
        with self.lock:
            if self.start and not self.stopped:
                self.start = None
                self.warn(in_threads_because(reason), UserWarning)

    def stop(self) -> None:
        """Cancel all loading and have the processes end, without waiting."""
        with self.lock:
            self.stopped = True
        for worker in self._workers:
            if loading := worker.loading:
                loading.cancel()
        with suppress(Empty):
            while loading := self.queue.get_nowait():
                loading.cancel()
        for worker in self._workers:
            worker.stop()
            self.queue.put(None)

    def join(self, deadline: float) -> None:
        """After `stop`. At the deadline a process is killed, and a thread left behind."""
        for worker in self._workers[: self.count]:
            worker.join(max(0.0, deadline - time.monotonic()))
            if process := worker.process:
                process.kill()
                worker.join(5.0)
        if stuck := [worker.ident for worker in self._workers if worker.is_alive()]:
            take_locks_from(stuck)
        self._workers.clear()


def in_threads_because(reason: str) -> str:
    return (
        "loading in threads of the training process, which is slower, because the data set, "
        f"tokenizer, map or collate_fn does not work in worker processes: {reason}. "
        "worker_type='thread' does the same without this warning"
    )


class _Worker(threading.Thread):
    def __init__(self, pool: Pool, number: int) -> None:
        super().__init__(name=f"{THREAD_NAME}-worker", daemon=True)
        self._pool, self._number = pool, number
        self._in_thread = Runner(pool.loader, Arena(), Status())
        self.process: WorkerProcess | None = None
        self.loading: Loading | None = None
        self._request: Sequence[int] = ()
        """The places of the draws that it has asked for."""
        self._at_a_time = 1

    def run(self) -> None:
        still_wanted.set(lambda: not self._pool.stopped)
        try:
            while loading := self._pool.queue.get():
                self.work_on(loading)
                del loading  # or its samples would live until the next one comes
        finally:
            if self.process:
                self.process.let_exit()
            self._end_process()
            self._in_thread.close()

    def stop(self) -> None:
        """The user's code gets to finish its sample, as it may hold a lock that others share."""
        if process := self.process:
            process.status.is_stopping = True
            if not self._pool.loader.runs_user_code:
                process.kill()

    def in_progress(self) -> tuple[Loading, Draw] | None:
        loading, request = self.loading, self._request
        place = (self.process or self._in_thread).status.place
        with suppress(IndexError):  # It may have moved on meanwhile.
            if loading:
                return loading, loading.draws[request[min(place, len(request) - 1)]]
        return None

    def work_on(self, loading: Loading) -> None:
        """Take parts of it until none is left."""
        self.loading = loading
        if self._pool.stopped:
            loading.cancel()
        while not loading.cancelled and (places := self._claim(loading)):
            began, self._request = time.perf_counter(), places
            try:
                loading.put(places, *self._load_despite_deaths(loading, places))
            except BaseException as error:
                if isinstance(error, KeyboardInterrupt) and not self._pool.count:
                    raise
                loading.put(places, (), dict.fromkeys(places, error))
            fitting = _TASK_SECONDS * len(places) / (time.perf_counter() - began)
            self._at_a_time = max(1, min(int(fitting), 4 * self._at_a_time))
        self.loading = None

    def _claim(self, loading: Loading) -> range:
        pool, total = self._pool, len(loading.draws)
        # Two batches are to keep all workers busy. A remote sample waits for its own bytes.
        count = 1 if loading.tickets else min(self._at_a_time, -(-2 * total // max(1, pool.count)))
        with pool.lock:
            start = loading.claimed
            loading.claimed = total if pool.loader.collate else min(total, start + count)
            return range(start, loading.claimed)

    def _load_despite_deaths(self, loading: Loading, places: range) -> tuple[Iterable, Errors]:
        pool, deaths, errors = self._pool, defaultdict[int, list[WorkerDied]](list), Errors()
        while True:
            process = self._ready_process()
            if pool.stopped:
                raise Cancelled
            try:
                return self._load(process or self._in_thread, loading, places, errors), errors
            except NotPortable as error:
                if not process:
                    raise
                pool.fall_back(str(error))
            except WorkerDied as death:
                assert process
                self._end_process()
                if pool.stopped or not death.at_work:
                    continue
                place = self._request[process.status.place] if self._request else -1
                where = pool.loader.dataset.origin(loading.draws[max(0, place)].row)
                where = where if self._request else (where[0], f"collating from {where[1]} on")
                deaths[place].append(death)
                if len(deaths[place]) < 2:
                    cause = f"a worker process died by {death}; trying it once more"
                    pool.warn(str(DataError(*where, cause)), UserWarning)
                elif place >= 0 and all(death.crashed for death in deaths[place]):
                    errors[place] = _died_twice(deaths[place], *where)  # The sample is a bad one.
                else:
                    raise RuntimeError(
                        f"while loading {_died_twice(deaths[place], *where)}"
                    ) from None

    def _load(
        self, runner: Runner | WorkerProcess, loading: Loading, places: range, errors: Errors
    ) -> Iterable[Sample]:
        """The samples of the places that have no error yet. It adds to `errors`."""
        left, loaded = [place for place in places if place not in errors], []
        for request in [[place] for place in left] if loading.tickets else [left] * bool(left):
            self._request, runner.status.place = request, 0
            ticket = loading.tickets[request[0]] if loading.tickets else None
            try:
                with ticket.redeemed() if ticket else nullcontext(NOTHING) as held:
                    if loading.cancelled:
                        break
                    given = _prepared(loading, request, errors)
                    self._request = request = list(given)
                    draws = [loading.draws[place] for place in request]
                    samples, failed = runner.load(draws, list(given.values()), held)
            except Outage as outage:
                samples, failed = [], {0: outage}
            loaded.append(samples)
            errors |= {request[number]: error for number, error in failed.items()}
            if _outage(errors):
                break
        if self._pool.loader.collate:
            self._request = ()
            is_sound = all(isinstance(error, DataError) for error in errors.values())
            try:
                loading.collated = runner.collate(is_sound and not loading.cancelled)
            except (NotPortable, WorkerDied):
                raise
            except Exception as error:  # A bad sample is reported first, so this one waits.
                loading.collate_error = error
        return itertools.chain.from_iterable(loaded)

    def _ready_process(self) -> WorkerProcess | None:
        """This worker's process, started if need be. None if samples are loaded in threads."""
        pool = self._pool
        if self.process and pool.start:
            return self.process
        for tries_left in reversed(range(_STARTS_TRIED)):
            if pool.stopped or not (start := pool.start):
                break
            try:
                self.process = WorkerProcess(partial(start, self._number), pool.loans, pool.warn)
                if not pool.stopped:  # or `stop` may have missed it
                    self.process.begin()
                    return self.process
            except (WorkerDied, OSError) as error:
                if not tries_left:
                    pool.fall_back(f"they cannot be started: {error}")
            self._end_process()
        self._end_process()
        return None

    def _end_process(self) -> None:
        if self.process:
            self.process.close()
            self.process = None


def _prepared(loading: Loading, places: list[int], errors: Errors) -> dict[int, Any]:
    given = {}
    for place in places:
        try:
            given[place] = loading.prepare(loading.draws[place])
        except Exception as error:
            errors[place] = error
    return given


def _died_twice(deaths: list[WorkerDied], path: str, location: str) -> DataError:
    cause = "two worker processes died, by " + " and ".join(dict.fromkeys(map(str, deaths)))
    return DataError(path, location, cause)

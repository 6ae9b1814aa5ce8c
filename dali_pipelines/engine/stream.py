"""The threads that prepare batches ahead of the caller, on into the next epoch."""

import heapq
import itertools
import threading
import time
from collections import deque
from collections.abc import Iterator

from dali_pipelines.engine.job import Job

_PATIENCE_SECONDS = 5.0  # for a worker that is stuck in a read
_HEAD_START_SECONDS = 0.001


class Stream:
    """Workers take tasks of the earliest batch first. One more thread finishes batches in order.

    Nothing here refers to the loader, so dropping the loader lets it be collected and closed.
    """

    def __init__(self, jobs: Iterator[Job], workers: int, prefetch: int) -> None:
        self._upcoming, self._workers, self._prefetch = jobs, workers, prefetch
        lock = threading.Lock()
        self._has_task, self._has_news, self._has_batch = (
            threading.Condition(lock) for _ in range(3)
        )
        self._tasks: list[tuple[int, int, Job]] = []
        self._numbers = itertools.count()
        self._running: deque[tuple[int, Job]] = deque()
        self._unfinished: dict[int, int] = {}
        """Tasks left for each running job. A job that is not here is ready to be finished."""
        self._ready: deque[Job] = deque()
        self._failure: BaseException | None = None
        self._stopped = False
        targets = [self._deliver] + [self._work] * workers
        self.threads = [
            threading.Thread(target=target, name=f"dali-pipelines-{number}", daemon=True)
            for number, target in enumerate(targets)
        ]
        for thread in self.threads:
            thread.start()

    def take(self) -> Job:
        with self._has_batch:
            self._has_batch.wait_for(lambda: self._ready or self._failure or self._stopped)
            if not self._ready:
                raise self._failure or RuntimeError("the loader was closed")
            self._has_news.notify()
            return self._ready.popleft()

    def stop(self) -> None:
        with self._has_task:
            self._stopped = True
            for condition in self._has_task, self._has_news, self._has_batch:
                condition.notify_all()

    def join(self) -> None:
        self.threads[0].join()
        deadline = time.monotonic() + _PATIENCE_SECONDS
        for thread in self.threads[1:]:
            thread.join(max(0.0, deadline - time.monotonic()))
        self._tasks.clear()
        self._running.clear()
        self._ready.clear()

    def _work(self) -> None:
        while self._run_task():
            pass

    def _run_task(self) -> bool:
        with self._has_task:
            self._has_task.wait_for(lambda: self._tasks or self._stopped)
            if self._stopped:
                return False
            number, index, job = heapq.heappop(self._tasks)
        job.work(index)
        with self._has_task:
            self._unfinished[number] -= 1
            if self._unfinished[number] or self._stopped:
                return True
        self._schedule(number, job, job.advance())
        return True

    def _schedule(self, number: int, job: Job, tasks: int) -> None:
        with self._has_task:
            if tasks:
                self._unfinished[number] = tasks
                for index in range(tasks):
                    heapq.heappush(self._tasks, (number, index, job))
                self._has_task.notify(tasks)
            else:
                self._unfinished.pop(number, None)
                self._has_news.notify()

    def _has_room(self) -> bool:
        """Up to `prefetch` batches; more only if they are too small to occupy every worker."""
        jobs = [*self._ready, *(job for _, job in self._running)]
        # Batches leave in order, so a worker needs a spare sample while a slow one holds them up.
        samples = sum(job.size or 1 for job in jobs)
        return len(jobs) < self._prefetch or samples < 2 * self._workers - 1

    def _can_finish(self) -> bool:
        return bool(self._running) and self._running[0][0] not in self._unfinished

    def _deliver(self) -> None:
        try:
            while self._admit_or_finish():
                pass
        except BaseException as error:
            with self._has_batch:
                self._failure = error
                self._has_batch.notify_all()

    def _admit_or_finish(self) -> bool:
        with self._has_news:
            self._has_news.wait_for(lambda: self._stopped or self._has_room() or self._can_finish())
            if admit := self._has_room():
                # The caller has just taken a batch and is about to drop its last. Each tensor of
                # that would queue for the GIL behind new work, which can also reuse its memory.
                self._has_news.wait_for(
                    lambda: self._stopped or not self._ready, _HEAD_START_SECONDS
                )
            if self._stopped:
                return False
        if admit:
            number, job = next(self._numbers), next(self._upcoming)
            self._running.append((number, job))
            self._schedule(number, job, job.size)
            return True
        number, job = self._running[0]
        if tasks := job.finish():
            self._schedule(number, job, tasks)
            return True
        with self._has_batch:
            self._ready.append(self._running.popleft()[1])
            self._has_batch.notify()
        return True

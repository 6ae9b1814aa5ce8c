"""Guarantees 6 and 7 on every loader: batches are the caller's, and nothing is left behind."""

import gc
import os
import signal
import subprocess
import sys
import threading
import time

import psutil
import pytest
import torch

from dali_pipelines.engine.runtime import each_tensor
from tests.support.compare import epoch, fingerprint
from tests.support.kinds import KINDS

WORKER_TYPES = pytest.mark.parametrize("worker_type", ["thread", "process"])


def held():
    process = psutil.Process()
    with open("/proc/self/maps") as maps:
        shared = sum("memfd:dali-pipelines" in line for line in maps)
    return threading.active_count(), len(process.children()), process.num_fds(), shared


def eventually(condition):
    deadline = time.monotonic() + 20
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.01)
    return condition()


@WORKER_TYPES
@pytest.mark.parametrize("rehearse", [False, True])
def test_batches_stay_valid_and_may_be_written_to(kind, eleven, worker_type, rehearse):
    with kind.open(eleven, batch_size=2, train=False, worker_type=worker_type) as loader:
        loader._rehearse = rehearse
        kept, prints = zip(*((batch, fingerprint(batch)) for batch in loader), strict=True)
        for batch in loader:
            each_tensor(batch, torch.Tensor.zero_)
        assert epoch(loader) == list(prints)
    del loader
    gc.collect()
    assert fingerprint(kept) == list(prints)


def test_loading_goes_on_by_itself_but_only_prefetch_batches_ahead(kind, eleven):
    with kind.open(eleven, batch_size=4, prefetch=3, num_workers=2) as loader:
        read, calls = loader._recipe.read, []
        loader._recipe.read = lambda *args: calls.append(args) or read(*args)
        next(iter(loader))
        assert eventually(lambda: len(calls) >= 11 + 4)  # on into the next epoch
        time.sleep(0.2)
        assert len(calls) == 11 + 4


@WORKER_TYPES
@pytest.mark.parametrize("ending", ["close", "collection", "interrupt"])
def test_nothing_is_left_behind(kind, eleven, worker_type, ending):
    epoch(kind.open(eleven))  # Libraries open what they keep on first use.
    gc.collect()
    before = held()
    loader = kind.open(eleven, worker_type=worker_type, num_workers=2)
    if ending == "interrupt":
        fill, once = loader._recipe.fill, threading.Lock()

        def interrupting(*args):
            fill(*args)
            if once.acquire(blocking=False):
                time.sleep(0.05)
                signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
                time.sleep(0.05)

        loader._recipe.fill = interrupting
        with pytest.raises(KeyboardInterrupt):
            epoch(loader)
    else:
        next(iter(loader))
        assert held() > before
    if ending == "close":
        loader.close()
    elif ending == "collection":
        del loader
    gc.collect()
    assert eventually(lambda: held() == before), (held(), before)


def test_threads_and_files_do_not_grow_over_many_short_epochs(kind, tmp_path):
    with kind.open(kind.write(tmp_path, 3), num_workers=2) as loader:
        counts = []
        for number in range(100):
            for _ in loader:
                if number % 3 == 0:
                    break
            if number in (10, 98):
                assert eventually(lambda: len(loader._session._stream._ready) == 3)
                counts.append((threading.active_count(), psutil.Process().num_fds()))
    assert counts[0] == counts[1]


@WORKER_TYPES
def test_the_program_may_fork(kind, eleven, worker_type):
    with kind.open(eleven, train=False, worker_type=worker_type) as loader:
        expected, batches = epoch(loader), iter(loader)
        first = next(batches)
        others = torch.utils.data.DataLoader(
            range(2), num_workers=2, worker_init_fn=lambda _: gc.collect(), timeout=60,
            multiprocessing_context="fork",
        )  # fmt: skip
        assert [int(n) for n in others] == [0, 1]
        assert [fingerprint(batch) for batch in (first, *batches)] == expected


@pytest.mark.parametrize(("workers", "samples", "started"), [(2, 64, 1), (1, 64, 0), (2, 63, 0)])
def test_processes_are_chosen_where_they_pay(kind, eleven, workers, samples, started):
    before = set(psutil.Process().children())
    with kind.open(eleven, num_workers=workers, samples_per_epoch=samples) as loader:
        next(iter(loader))
        assert bool(set(psutil.Process().children()) - before) == started


def test_a_killed_worker_process_is_an_error_and_no_hang(tmp_path):
    kind, before = KINDS["video"], psutil.Process().children()
    with kind.open(kind.write(tmp_path, 30), worker_type="process", on_error="skip") as loader:
        batches = iter(loader)
        next(batches)
        for child in set(psutil.Process().children()) - set(before):
            child.kill()
        with pytest.raises(RuntimeError, match="worker process ended with status -9"):
            list(batches)


@pytest.mark.parametrize("end", ["pass", "os.kill(os.getpid(), 9)"])
def test_worker_processes_end_with_the_program(tmp_path, end):
    program = f"""
import os, pathlib, psutil, sys
from tests.support.kinds import KINDS
kind = KINDS["video"]
batches = iter(kind.open(kind.write(pathlib.Path(sys.argv[1]), 9), worker_type="process"))
next(batches)
print(*(child.pid for child in psutil.Process().children()), flush=True)
{end}
"""
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    # The helpers inherit its output, so this returns only when they have ended too.
    done = subprocess.run(
        [sys.executable, "-c", program, tmp_path], capture_output=True, timeout=120, env=environment
    )
    assert done.stdout.split() and done.returncode == (0 if end == "pass" else -9)
    assert b"Traceback" not in done.stderr

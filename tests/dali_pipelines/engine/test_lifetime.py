"""Guarantees 6 and 7 on every loader: batches are the caller's, and nothing is left behind."""

import gc
import os
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress

import numpy as np
import psutil
import pytest
import torch

from dali_pipelines import Loader
from dali_pipelines.engine.cuda import each_tensor
from python_ops.workers.arena import Block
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


@pytest.mark.parametrize("ending", ["goes on", "closes"])
def test_a_batch_in_a_forked_child_stays_as_it_was(worked, eleven, ending):
    loader = worked.open(eleven, batch_size=2)
    batches = iter(loader)
    batch = next(batches)
    before, (reading, writing) = fingerprint(batch), os.pipe()
    if not (child := os.fork()):
        os.read(reading, 1)
        os._exit(int(fingerprint(batch) != before))
    try:
        each_tensor(batch, torch.Tensor.zero_)
        del batch
        epoch(batches), epoch(loader)
        if ending == "closes":
            loader.close()
            gc.collect()
    finally:
        os.write(writing, b"!")
        os.close(reading), os.close(writing)
    assert os.waitpid(child, 0)[1] == 0


@pytest.fixture
def interruptible():
    """A test run that a shell started in the background would ignore SIGINT."""
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous)


def logging(kind, path):
    """A `map` that notes each call in a file, and a function that counts them."""

    def note(number):
        with open(path, "a") as log:
            print(number, file=log)

    path.touch()
    return kind.mapped(note), lambda: len(path.read_text().split())


def test_loading_goes_on_by_itself_but_only_prefetch_batches_ahead(worked, eleven, tmp_path):
    function, calls = logging(worked, tmp_path / "calls")
    with worked.open(eleven, batch_size=2, prefetch=3, map=function) as loader:
        next(batches := iter(loader))
        assert eventually(lambda: calls() >= 2 + 6)
        time.sleep(0.2)
        assert calls() == 2 + 6
        list(batches)
        time.sleep(0.1)
        assert calls() == 11  # `map` may be changed before the next `for`.


def test_without_code_of_the_users_the_next_epoch_is_loaded_ahead(tmp_path):
    kind = KINDS["video"]
    with kind.open(kind.write(tmp_path, 3), map=None, batch_size=3, train=False) as loader:
        expected = epoch(loader)
        assert all(future.done.wait(20) for _, future in loader._session._prefetcher._queue)
        for file in tmp_path.glob("*.mp4"):
            file.unlink()
        assert epoch(loader) == expected


@WORKER_TYPES
@pytest.mark.usefixtures("interruptible")
@pytest.mark.parametrize("ending", ["close", "collection", "interrupt"])
def test_nothing_is_left_behind(kind, eleven, worker_type, ending, tmp_path):
    epoch(kind.open(eleven))  # Libraries open what they keep on first use.
    gc.collect()
    before = held()
    trainer, waiting = os.getpid(), tmp_path / "waiting"

    def interrupt(number):
        if ending == "interrupt" and number == 3:
            while not waiting.exists():  # The loader sees only a Ctrl-C that comes inside next().
                time.sleep(0.01)
            time.sleep(0.05)
            os.kill(trainer, signal.SIGINT)
            time.sleep(0.3)

    options = {"worker_type": worker_type, "num_workers": 2, "map": kind.mapped(interrupt)}
    loader = kind.open(eleven, train=False, batch_size=2, **options)
    if ending == "interrupt":
        batches = iter(loader)
        next(batches)
        with pytest.raises(KeyboardInterrupt):
            waiting.touch()
            next(batches)
    else:
        next(iter(loader))
        assert held() > before
    if ending == "close":
        loader.close()
    elif ending == "collection":
        del loader
    gc.collect()
    assert eventually(lambda: held() == before), (held(), before)


def test_threads_files_and_memory_do_not_grow_over_many_short_epochs(worked, tmp_path):
    with worked.open(worked.write(tmp_path, 3), map=None) as loader:
        counts = []
        for number in range(100):
            for _ in loader:
                if number % 3 == 0:
                    break
            if number in (10, 98):
                prefetcher = loader._session._prefetcher
                assert not prefetcher or all(
                    future.done.wait(20) for _, future in prefetcher._queue
                )
                counts.append(held())
    assert counts[0][:3] == counts[1][:3]
    assert counts[1][3] < 50  # mappings of shared memory; 200 samples have been through it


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
    with kind.open(eleven, map=None, num_workers=workers, samples_per_epoch=samples) as loader:
        next(iter(loader))
        is_users = str(kind) == "custom"
        assert bool(set(psutil.Process().children()) - before) == (started or is_users)


@pytest.mark.parametrize(
    ("end", "status"),
    [("pass", 0), ("raise KeyboardInterrupt", -2), ("os.kill(os.getpid(), 9)", -9)],
)
def test_worker_processes_end_with_the_program(tmp_path, end, status):
    program = f"""
import os, pathlib, psutil, sys, time
from tests.support.kinds import KINDS
kind = KINDS["video"]
stall = kind.mapped(lambda number: number and time.sleep(600))
data = kind.write(pathlib.Path(sys.argv[1]), 9)
batches = iter(kind.open(data, worker_type="process", train=False, map=stall))
next(batches)
print(*(child.pid for child in psutil.Process().children()), flush=True)
{end}
"""
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    # The workers inherit its output, so this returns only when they have ended too.
    done = subprocess.run(
        [sys.executable, "-c", program, tmp_path], capture_output=True, timeout=120, env=environment
    )
    assert done.stdout.split() and done.returncode == status
    assert done.stderr.count(b"Traceback") == ("Interrupt" in end)


def test_a_forked_child_may_drop_a_loader_whose_pipeline_it_inherited(kind, eleven):
    loader = kind.open(eleven)
    loader._rehearse = True
    next(iter(loader))
    assert all(future.done.wait(20) for _, future in loader._session._prefetcher._queue)
    gc.collect()
    if not (child := os.fork()):
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(10)
        del loader
        gc.collect()
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0


def shared_memory():
    """The bytes in the memory files that this process has open."""
    total = 0
    for descriptor in os.listdir("/proc/self/fd"):
        with suppress(FileNotFoundError):
            if "memfd:dali-pipelines" in os.readlink(path := f"/proc/self/fd/{descriptor}"):
                total += 512 * os.stat(path).st_blocks
    return total


class Megabytes:
    """One worker after another is for a while much quicker than the rest."""

    def __len__(self):
        return 1600

    def __getitem__(self, index):
        time.sleep(0.03 * (torch.utils.data.get_worker_info().id != index // 200))
        return np.full(2**20, index % 256, np.uint8)


def test_shared_memory_follows_prefetch_and_no_forked_child_keeps_it():
    gc.collect()
    before, held_at = shared_memory(), []
    with Loader(Megabytes(), batch_size=16, num_workers=8, shuffle=False, device="cpu") as loader:
        for number, batch in enumerate(loader):
            held_at.append(shared_memory() - before)
            if number == 50 and not (child := os.fork()):
                os._exit(bool(shared_memory() or held()[3] or batch[0, 0] != 800 % 256))
    assert os.waitpid(child, 0)[1] == 0
    assert 2**20 < max(held_at) < 2.5 * (2 * 16) * 2**20


def test_a_worker_that_is_waited_for_keeps_its_blocks(monkeypatch):
    def three_arrays(index, _):
        time.sleep(0.005)
        return {name: np.full(2**17, index, np.uint8) for name in "abc"}

    made = []
    monkeypatch.setattr(Block, "hide_from_forks", lambda block: made.append(block.offset))
    options = {"batch_size": 1, "num_workers": 2, "device": "cpu"}
    assert len(list(Loader(range(100), map=three_arrays, **options))) == 100
    assert 3 < len(made) < 75  # of 300 arrays

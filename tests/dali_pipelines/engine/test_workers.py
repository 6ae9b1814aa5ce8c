"""Workers that die, stall or cannot be had. Guarantee 8 on every loader."""

import errno
import faulthandler
import os
import re
import resource
import signal
import subprocess
import threading
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial

import psutil
import pytest
import torch

from dali_pipelines import DataError, Loader
from dali_pipelines.engine import prefetcher
from python_ops.samples.worker_state import is_worker_process
from python_ops.workers import pool
from python_ops.workers.process import WorkerProcess
from tests.support.compare import epoch, fingerprint
from tests.support.kinds import KINDS, PROCESSES, flat


def stalling(kind, release):
    """A `map` that holds sample 5 up until the file `release` exists."""

    def stall(number):
        while number == 5 and not release.exists():
            time.sleep(0.01)

    return kind.mapped(stall)


def ours(warned):
    return [str(each.message) for each in warned if each.category is UserWarning]


def test_a_long_wait_warns_naming_the_file_and_then_goes_on(worked, eleven, tmp_path, monkeypatch):
    monkeypatch.setattr(prefetcher, "STALL_SECONDS", 0.1)
    warned, function = [], stalling(worked, tmp_path / "go")

    def release(message, *_):
        if re.search(f"still loading .*{worked.name(5)}", str(message)):
            warned.append(str(message))
            (tmp_path / "go").touch()

    with worked.open(eleven, train=False, map=function) as loader, warnings.catch_warnings():
        warnings.simplefilter("always")
        warnings.showwarning = release
        assert flat(worked.epoch_ids(loader)) == list(range(11))
    assert warned[0].startswith("no batch after")


def test_timeout_names_the_stalled_sample_and_ends_its_process(worked, eleven, tmp_path):
    before, seen = set(psutil.Process().children()), []
    options = {"train": False, "batch_size": 4, "timeout": 3}
    loader = worked.open(eleven, map=stalling(worked, tmp_path / "go"), **options)
    with pytest.raises(TimeoutError, match=f"timeout=3 s.*{worked.name(5)}") as caught:
        for batch in loader:
            seen += worked.ids(batch)
    assert seen == [0, 1, 2, 3] and "," not in str(caught.value)
    assert set(psutil.Process().children()) <= before
    (tmp_path / "go").touch()
    loader.load_state_dict(loader.state_dict())
    assert flat(worked.epoch_ids(loader)) == list(range(4, 11))


def test_close_ends_a_stalled_process_and_what_it_started(tmp_path):
    def stall(number):
        if number == 1:
            subprocess.run(
                [
                    "sh",
                    "-c",
                    f"echo $$ > {tmp_path}/new; mv {tmp_path}/new {tmp_path}/pid; exec sleep 600",
                ]
            )

    kind, before = KINDS["custom"], set(psutil.Process().children())
    with kind.open(kind.write(tmp_path, 3), map=kind.mapped(stall), **PROCESSES) as loader:
        next(iter(loader))
        while not (tmp_path / "pid").exists():
            time.sleep(0.01)
        stuck = psutil.Process(int((tmp_path / "pid").read_text()))
    assert set(psutil.Process().children()) <= before
    with suppress(psutil.NoSuchProcess):
        while stuck.status() != psutil.STATUS_ZOMBIE:
            time.sleep(0.01)


def dying(kind, folder, signals):
    """A `map` by which each try of a sample ends its process with that sample's next signal."""

    def die(number):
        with open(folder / str(number), "a") as tries:
            if fatal := signals.get(number, ())[tries.tell() :]:
                print(file=tries, flush=True)
                resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
                faulthandler.disable()
                os.kill(os.getpid(), fatal[0])

    return kind.mapped(die)


@pytest.mark.filterwarnings("ignore:.*signal 11.*trying it once more")
def test_a_worker_that_dies_is_replaced_and_its_sample_tried_once_more(kind, eleven, tmp_path):
    function = dying(kind, tmp_path, {2: [signal.SIGKILL], 7: [signal.SIGSEGV] * 3})
    options = {"on_error": "skip", "batch_size": 3, "prefetch": 1, **PROCESSES}
    with kind.open(eleven, map=function, **options) as loader:
        with pytest.warns(UserWarning, match=f"{kind.name(2)}.*died by signal 9"):
            batches = iter(loader)
            assert [kind.ids(next(batches)) for _ in range(3)] == [[0, 1, 2], [3, 4, 5], [6, 8]]
        assert (tmp_path / "7").read_text() == "\n\n"
    (error,) = loader.stats.skipped
    assert re.search(f"{kind.name(7)}.*two worker processes died.*signal 11", str(error))


@pytest.mark.filterwarnings("ignore:.*trying it once more")
@pytest.mark.parametrize("second", [signal.SIGKILL, signal.SIGSEGV])
def test_a_sample_whose_worker_is_killed_is_never_skipped(tmp_path, second):
    kind, options = KINDS["custom"], {**PROCESSES, "num_workers": 1, "on_error": "skip"}
    function = dying(kind, tmp_path, {1: [signal.SIGKILL, second]})
    with (
        kind.open(kind.write(tmp_path, 3), map=function, **options) as loader,
        pytest.raises(RuntimeError, match=f"{kind.name(1)}.*signal 9.*memory ran out"),
    ):
        list(loader)
    assert not loader.stats.skipped


@pytest.mark.parametrize("with_their_server", [False, True])
def test_killing_all_workers_changes_no_batch(tmp_path, with_their_server):
    kind, before = KINDS["video"], set(psutil.Process().children())
    with kind.open(kind.write(tmp_path, 12), **PROCESSES) as loader, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        expected, batches = epoch(loader), iter(loader)
        first = fingerprint(next(batches))
        (server,) = set(psutil.Process().children()) - before
        for child in server.children() + [server] * with_their_server:
            child.kill()
        assert [first, *epoch(batches)] == expected


def like_cuda(sample, _):
    if is_worker_process():
        raise RuntimeError("Cannot re-initialize CUDA in forked subprocess. To use CUDA with ...")
    return sample


@pytest.mark.parametrize(
    ("function", "said"),
    [
        (like_cuda, "uses CUDA"),
        (lambda sample, _: sample | {"lock": threading.Lock()}, "a sample cannot be pickled"),
    ],
)
def test_what_fails_only_in_a_worker_process_runs_here_with_one_warning(function, said):
    loader = Loader([{"n": n} for n in range(6)], map=function, batch_size=3, **PROCESSES)
    with loader, pytest.warns() as warned:
        for _ in range(2):
            assert [batch["n"].tolist() for batch in loader] == [[0, 1, 2], [3, 4, 5]]
    (text,) = ours(warned)
    assert said in text


@pytest.mark.parametrize("forks_that_work", [0, 1])
def test_where_no_process_can_start_threads_take_over(monkeypatch, forks_that_work):
    fork, left = os.fork, [None] * forks_that_work

    def limited():
        if not left:
            raise BlockingIOError(errno.EAGAIN, "Resource temporarily unavailable")
        return left.pop() or fork()

    monkeypatch.setattr(os, "fork", limited)
    with Loader([{"n": 4}], **PROCESSES) as loader, pytest.warns(match="cannot be started"):
        assert [batch["n"].tolist() for batch in loader] == [[4]]


def test_a_stuck_thread_blocks_neither_a_forked_child_nor_the_next_epoch():
    stuck, release = threading.Event(), threading.Event()

    class StallsOnce:
        def __len__(self):
            return 2

        def __getitem__(self, index):
            if not stuck.is_set():
                stuck.set()
                release.wait()
            return {"n": index}

    loader = Loader(StallsOnce(), train=False, batch_size=2, timeout=0.5, num_workers=0)
    with ThreadPoolExecutor(1) as thread:
        first_epoch = thread.submit(list, loader)
        stuck.wait()
        if not (child := os.fork()):
            signal.alarm(20)
            os._exit(loader.sample(1)["n"] - 1)
    try:
        assert isinstance(first_epoch.exception(), TimeoutError)
        assert os.waitpid(child, 0)[1] == 0
        assert [batch["n"].tolist() for batch in loader] == [[0, 1]]
    finally:
        release.set()


class Cheap:
    """Workers take many of its samples at a time."""

    def __init__(self, at_700):
        self.at_700 = at_700

    def __len__(self):
        return 1000

    def __getitem__(self, index):
        if index == 700:
            self.at_700()
        return index


def crash():
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    faulthandler.disable()
    os.kill(os.getpid(), signal.SIGSEGV)


def refuse():
    raise DataError("file", "sample 700", "is bad")


def test_cheap_samples_travel_many_to_a_message(monkeypatch):
    sizes, load = [], WorkerProcess.load
    monkeypatch.setattr(
        WorkerProcess, "load", lambda s, d, *a: sizes.append(len(d)) or load(s, d, *a)
    )
    monkeypatch.setattr(pool, "_TASK_SECONDS", 60)
    assert torch.cat(list(Loader(Cheap(int), batch_size=250, **PROCESSES))).tolist() == list(
        range(1000)
    )
    assert len(sizes) < 20


@pytest.mark.filterwarnings("ignore:.*trying it once more", "ignore:.*bad sample")
@pytest.mark.parametrize("fault", [crash, refuse])
@pytest.mark.parametrize("collate_fn", [None, torch.tensor])
def test_one_bad_sample_in_a_message_is_the_only_one_lost(monkeypatch, fault, collate_fn):
    monkeypatch.setattr(pool, "_TASK_SECONDS", 60)
    options = {"batch_size": 250, "on_error": "skip", "collate_fn": collate_fn, **PROCESSES}
    with Loader(Cheap(fault), **options) as loader:
        assert torch.cat(list(loader)).tolist() == [n for n in range(1000) if n != 700]
    assert [error.location for error in loader.stats.skipped] == ["sample 700"]


def test_a_timeout_names_the_one_sample_of_a_message_that_is_stuck(monkeypatch):
    monkeypatch.setattr(pool, "_TASK_SECONDS", 60)
    loader = Loader(Cheap(partial(time.sleep, 600)), batch_size=250, timeout=2, **PROCESSES)
    with pytest.raises(TimeoutError, match=r"still loading Cheap \(sample 700\)$"):
        list(loader)


def test_time_spent_suspended_does_not_count_towards_timeout():
    trainer = os.getpid()

    def suspend_the_trainer():
        if os.getppid() != trainer != os.getpid():
            time.sleep(0.1)
            os.kill(trainer, signal.SIGSTOP)
            time.sleep(2.2)
            os.kill(trainer, signal.SIGCONT)
            time.sleep(0.05)

    if not (child := os.fork()):  # A shell would take its stopped job for a Ctrl-Z.
        trainer, count = os.getpid(), 0
        try:
            count = len(
                list(Loader(Cheap(suspend_the_trainer), batch_size=500, timeout=2, **PROCESSES))
            )
        finally:
            os._exit(count)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 2

"""Workers that die, stall or cannot be had. Guarantee 8 on every loader."""

import errno
import faulthandler
import importlib
import os
import pickle
import re
import resource
import select
import shutil
import signal
import subprocess
import sys
import threading
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial

import fsspec
import numpy as np
import psutil
import pytest
import torch

from dali_pipelines import DataError, Loader
from dali_pipelines.engine import prefetcher
from python_ops.workers import pool
from python_ops.workers.forks import is_worker_process
from python_ops.workers.process import WorkerProcess
from tests.support.compare import epoch, fingerprint
from tests.support.kinds import KINDS, flat
from tests.support.video import loader_of, row, write_video

PROCESSES = {"worker_type": "process", "num_workers": 2, "train": False}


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


def test_a_map_that_cannot_be_pickled_runs_in_worker_processes(kind, eleven):
    lock, trainer = threading.Lock(), os.getpid()

    def check(_):
        assert os.getpid() != trainer and not lock.locked()

    with kind.open(eleven, map=kind.mapped(check), **PROCESSES) as loader:
        assert epoch(loader) == epoch(kind.open(eleven, train=False))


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


def test_a_warning_in_a_worker_process_is_given_here_once():
    def warn(sample, rng):
        warnings.warn("mind the gap", RuntimeWarning, stacklevel=1)
        return sample

    with Loader([{"n": 0}] * 8, map=warn, **PROCESSES) as loader, pytest.warns() as warned:
        list(loader)
    assert [str(each.message) for each in warned if each.category is RuntimeWarning] == [
        "mind the gap"
    ]


def test_files_in_the_training_processs_memory_still_load(tmp_path):
    kind = KINDS["video"]
    manifest = kind.write(tmp_path, 3)
    fsspec.filesystem("memory").put(f"{tmp_path}/", f"/{tmp_path.name}", recursive=True)
    batches = epoch(kind.open(f"memory://{tmp_path.name}/rows.jsonl", **PROCESSES))
    assert batches == epoch(kind.open(manifest, train=False))


def test_a_script_needs_no_guard_and_python_no_memfd_create(tmp_path):
    """Conda's Python has none. `sitecustomize` takes it from the workers too."""
    (tmp_path / "sitecustomize.py").write_text("import os\nvars(os).pop('memfd_create', None)\n")
    (tmp_path / "train.py").write_text("""
import dataclasses, os, warnings
import numpy as np
from dali_pipelines import Loader

assert not hasattr(os, "memfd_create")
warnings.simplefilter("error", UserWarning)
print("started")

@dataclasses.dataclass
class Label:
    name: str

class Ramps:
    def __len__(self):
        return 64
    def __getitem__(self, index):
        return {"x": np.full(50_000, index), "label": Label(str(index)), "pid": os.getpid()}

before = set(os.listdir("/dev/shm"))
for batch in Loader(Ramps(), batch_size=8, num_workers=2, device="cpu"):
    assert batch["label"] == [Label(str(n)) for n in batch["x"][:, -1].tolist()]
    assert os.getpid() not in batch["pid"].tolist()
    assert not any("dali" in name for name in set(os.listdir("/dev/shm")) - before)
""")
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path])}
    command = [sys.executable, tmp_path / "train.py"]
    done = subprocess.run(command, capture_output=True, text=True, env=environment, timeout=120)
    assert (done.returncode, done.stdout) == (0, "started\n"), done.stderr


def test_workers_read_a_catalog_that_has_left_the_cache_and_a_memmap(tmp_path, private_cache):
    kind = KINDS["video"]
    manifest = kind.write(tmp_path, 5)
    manifest.write_text(manifest.read_text() * 2000)
    with kind.open(manifest, batch_size=5, **PROCESSES) as loader:
        shutil.rmtree(private_cache)
        assert kind.ids(next(iter(loader))) == list(range(5))
    table = np.memmap(tmp_path / "tokens", "i4", "w+", shape=(1000, 1000))
    table[:] = np.arange(10**6).reshape(1000, 1000)
    rows = table[500:, ::-2]
    with Loader([{"n": 3}], map=lambda s, _: {"x": rows[s["n"]]}, **PROCESSES) as loader:
        assert next(iter(loader))["x"].tolist() == [list(range(503_999, 503_000, -2))]


def test_an_object_from_a_worker_leaves_its_class_as_it_is():
    scale = [1]

    class Reading:
        def scaled(self):
            return scale[0]

    data = [{"n": 0}] * 4
    with Loader(data, map=lambda sample, _: {"reading": Reading()}, **PROCESSES) as loader:
        pickle.loads(pickle.dumps(loader))
        for number, batch in enumerate(loader):
            scale[0] = number
            assert batch["reading"][0].scaled() == Reading().scaled() == number


def test_a_tokenizer_sees_the_globals_that_the_script_has_set(tmp_path, monkeypatch):
    (tmp_path / "letters.py").write_text(
        "VOCABULARY = {}\n"
        "class Letters:\n"
        "    def text_to_ids(self, text):\n"
        "        return [VOCABULARY.get(letter, 0) for letter in text]\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    letters = importlib.import_module("letters")
    letters.VOCABULARY.update(a=1, b=2)
    rows = [row(write_video(tmp_path / "a.mp4"), 0.1, text="abba")]
    (batch,) = loader_of(tmp_path, rows, tokenizer=letters.Letters(), **PROCESSES)
    assert batch[2].tolist() == [[1, 2, 2, 1]]


@pytest.mark.filterwarnings("error::UserWarning")
def test_a_hugging_face_tokenizer_runs_in_worker_processes(tmp_path):
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    core = Tokenizer(models.WordLevel({"<s>": 0, "</s>": 1, "fox": 2, "?": 3}, "?"))
    core.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<s>", eos_token="</s>")
    rows = [row(write_video(tmp_path / "a.mp4"), 0.1, text="fox cub")]
    with loader_of(tmp_path, rows, tokenizer=tokenizer, worker_type="process") as loader:
        assert next(iter(loader))[2].tolist() == [[0, 2, 3, 1]]


def test_a_memmap_whose_file_was_replaced_keeps_its_values(tmp_path):
    for name, value in ("old", 1), ("new", 7):
        np.full(5, value, "u1").tofile(tmp_path / name)
    values = np.memmap(tmp_path / "old", "u1", "r")
    os.replace(tmp_path / "new", tmp_path / "old")
    with Loader([{}], map=lambda *_: {"x": values}, **PROCESSES) as loader:
        assert next(iter(loader))["x"].tolist() == [[1] * 5]


def test_what_a_worker_prints_is_not_lost(capfd):
    with Loader([{"n": 5}], map=lambda s, _: print("saw", s["n"]) or s, **PROCESSES) as loader:
        list(loader)
    assert "saw 5" in capfd.readouterr().out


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


def test_workers_keep_no_pipe_of_the_program_open(tmp_path):
    kind, (reading, writing) = KINDS["video"], os.pipe()
    with kind.open(kind.write(tmp_path, 3), map=None, **PROCESSES) as loader, open(reading) as pipe:
        next(iter(loader))
        os.close(writing)
        assert select.select([pipe], [], [], 20)[0] and pipe.read() == ""

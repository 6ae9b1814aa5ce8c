"""What is right in a `DataLoader` is right in `Loader`: state, handles, shapes and `collate_fn`."""

import dataclasses
import multiprocessing
import os
import socket
import sqlite3
import subprocess
import sys
import tempfile
import threading
import time
import types
from collections import OrderedDict, namedtuple
from contextlib import suppress

import numpy as np
import psutil
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.utils.rnn import pack_sequence, pad_sequence
from torch.utils.data import DataLoader, TensorDataset, default_collate, get_worker_info

from dali_pipelines import DataError, Loader, Source, VideoTransform
from dali_pipelines.engine.collate_fn import on_device
from tests.support.compare import epoch, fingerprint
from tests.support.video import loader_of, row, write_video

ANY_WORKERS = pytest.mark.parametrize("workers", [0, 1, 3])
Pair = namedtuple("Pair", "first second")


class Made:
    def __init__(self, make, size=12):
        self.make, self.size, self.epoch = make, size, 0

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return self.make(self, index)


def loader(data, **options):
    return Loader(data, **{"batch_size": 4, "shuffle": False, "device": "cpu", **options})


def values(batches):
    return [
        value
        for batch in batches
        for value in (batch.tolist() if torch.is_tensor(batch) else batch)
    ]


def assert_same(got, expected):
    assert type(got) is type(expected)
    if torch.is_tensor(got):
        torch.testing.assert_close(got, expected, rtol=0, atol=0)
    elif isinstance(got, dict):
        assert list(got) == list(expected)
        assert_same(list(got.values()), list(expected.values()))
    elif isinstance(got, list | tuple):
        for pair in zip(got, expected, strict=True):
            assert_same(*pair)
    else:
        assert got == expected


@pytest.mark.parametrize("options", [{"num_workers": 0}, {}, {"worker_type": "thread"}])
def test_each_for_sees_objects_and_modules_as_they_are_then(monkeypatch, options):
    monkeypatch.setitem(sys.modules, "settings", module := types.ModuleType("settings"))
    data = Made(lambda self, _: self.epoch)
    with loader(
        data, map=lambda sample, _: sample + sys.modules["settings"].gain, **options
    ) as ours:
        for data.epoch in range(4):
            module.gain = 10 * data.epoch
            if data.epoch == 1:
                assert values([next(iter(ours))]) == [11] * 4  # and a `break`
            else:
                assert values(ours) == [11 * data.epoch] * 12


def test_a_worker_that_replaces_a_dead_one_sees_the_same_snapshot(tmp_path):
    def die_once(self, index):
        if index == 9 and not (tmp_path / "died").exists():
            (tmp_path / "died").touch()
            os._exit(1)
        return self.epoch

    batches = iter(loader(data := Made(die_once), batch_size=1, num_workers=1))
    first, data.epoch = next(batches), 1
    with pytest.warns(UserWarning, match="exit status 1"):
        assert values([first, *batches]) == [0] * 12


@ANY_WORKERS
@pytest.mark.parametrize("handle", ["file", "temporary file", "descriptor", "database"])
def test_what_the_data_set_holds_open_works(tmp_path, workers, handle):
    lines = [f"{n:04}\n" for n in range(600)]
    (path := tmp_path / "rows").write_text("".join(lines))
    database = sqlite3.connect(tmp_path / "rows.db")
    database.execute("create table rows (line)")
    database.executemany("insert into rows values (?)", zip(lines))
    database.commit()
    with open(path, "rb", 0) as file, tempfile.TemporaryFile(buffering=0) as temporary:
        temporary.write(path.read_bytes())
        path.unlink()

        def read(_, index):
            if handle == "database":
                return database.execute(
                    "select line from rows where rowid = ?", [index + 1]
                ).fetchone()[0]
            opened = temporary if handle == "temporary file" else file
            os.lseek(opened.fileno(), 5 * index, os.SEEK_SET)
            os.sched_yield()
            return (
                os.read(file.fileno(), 5) if handle == "descriptor" else opened.read(5)
            ).decode()

        assert values(loader(Made(read, 600), batch_size=50, num_workers=workers)) == lines
    database.close()


@pytest.mark.parametrize("hides_errors", [False, True])
@pytest.mark.parametrize("through", ["socket", "pipes"])
def test_no_sample_gets_the_answer_to_anothers_request(through, hides_errors):
    near, far = socket.socketpair()
    end = far if through == "socket" else subprocess.PIPE
    with far, subprocess.Popen(["cat"], stdin=end, stdout=end) as echo, near:
        requests, answers = (near, near) if through == "socket" else (echo.stdin, echo.stdout)

        def ask(number):
            with suppress(*[Exception] * hides_errors):
                os.write(requests.fileno(), b"%4d" % number)
                return int(os.read(answers.fileno(), 4))
            return -1

        data, options = Made(lambda _, n: ask(n), 600), {"batch_size": 50, "num_workers": 3}
        with pytest.warns(UserWarning, match="socket or pipe that the training process"):
            assert values(loader(data, map=lambda n, _: ask(n), **options)) == list(range(600))


@pytest.mark.filterwarnings("error::UserWarning")
def test_managers_and_queues_work_in_worker_processes():
    context = multiprocessing.get_context("fork")
    with context.Manager() as manager:
        rows, log = manager.list(range(600)), context.Queue()
        log.put(rows[0])  # Both are in use before the fork.

        def read(_, index):
            if index == 1:
                log.put(index)
            return rows[index]

        batches = iter(loader(Made(read, 600), batch_size=50, num_workers=3, timeout=20))
        first = next(batches)
        assert {log.get(timeout=20), log.get(timeout=20)} == {0, 1}
        assert values([first, *batches]) == list(range(600))


def test_a_pipe_that_is_only_read_is_noticed():
    with subprocess.Popen(["yes", "7"], stdout=subprocess.PIPE, bufsize=0) as sevens:
        data = Made(lambda *_: int(sevens.stdout.read(2).strip(b"\0") or -1))
        with pytest.warns(UserWarning, match="socket or pipe that the training process"):
            assert values(loader(data, num_workers=2)) == [7] * 12


class SlowToSend:
    def __reduce__(self):
        time.sleep(0.05)
        return int, (1,)


def test_what_workers_put_in_a_queue_last_is_not_lost():
    log = multiprocessing.get_context("fork").Queue()
    assert len(list(loader(Made(lambda *_: log.put(SlowToSend()) or 0), num_workers=2))) == 3
    assert [log.get(timeout=2) for _ in range(12)] == [1] * 12


def test_a_break_leaves_no_shared_lock_held():
    lock = multiprocessing.get_context("fork").Lock()

    def read(_, index):
        with lock:
            time.sleep(0.02)
        return index

    with loader(Made(read, 600), num_workers=2, timeout=10) as ours:
        for _ in range(3):
            assert values([next(iter(ours))]) == [0, 1, 2, 3]
            time.sleep(0.01)
    assert lock.acquire(block=False)


def test_get_worker_info_answers():
    def ask(self, _):
        info = get_worker_info()
        return info.id, info.num_workers, info.dataset is self, info.seed

    with loader([Source(Made(ask)), Source(Made(ask))], num_workers=3, batch_size=24) as ours:
        ((ids, counts, own, seeds),), ((*_, later),) = ours, ours
    assert set(ids.tolist()) <= {0, 1, 2} and set(counts.tolist()) == {3} and own.all()
    assert len(ids.unique()) == len(seeds.unique()) and not torch.isin(seeds, later).any()
    assert get_worker_info() is None


def test_with_no_workers_the_data_set_runs_on_the_calling_thread():
    def count(self, _):
        self.epoch += 1
        return threading.current_thread() is threading.main_thread() and not get_worker_info()

    assert all(values(loader(data := Made(count), num_workers=0))) and data.epoch == 12


def test_a_view_of_a_mapped_file_is_not_copied_whole(tmp_path):
    with open(tmp_path / "big", "wb") as file:
        file.truncate(2**33)
    table = torch.from_file(str(tmp_path / "big"), True, 2**33, dtype=torch.uint8).view(8, -1).T
    data = Made(lambda _, n: (table[n], [table[n], "a"], psutil.Process().memory_info().rss))
    rows, lists, memory = next(iter(loader(data)))
    assert rows.shape == (4, 8) and memory.max() < 2**32
    assert lists[0][0].untyped_storage().nbytes() == 8


def makers():
    """Functions from a sample's number to a sample, all of one shape."""
    shapes = st.lists(st.integers(0, 3), max_size=2).map(tuple) | st.just((20_000,))
    arrays = st.builds(
        lambda shape, dtype: lambda n: np.full(shape, n, dtype), shapes, st.sampled_from("Bifd?")
    ) | st.builds(
        lambda shape, dtype: lambda n: torch.full(shape, n).to(dtype),
        shapes,
        st.sampled_from([torch.int64, torch.bfloat16, torch.float32]),
    )
    scalars = st.sampled_from([int, float, bool, str, np.float32, np.int8, lambda n: b"%d" % n])
    lists = st.lists(arrays, min_size=1, max_size=3).map(lambda ms: lambda n: [m(n) for m in ms])

    def containers(inner):
        keyed = st.dictionaries(
            st.sampled_from(["a", "b", "a.b", "sample", 0, 1]), inner, max_size=3
        )
        kinds = st.sampled_from([dict, OrderedDict])
        return (
            st.builds(
                lambda ms, kind: lambda n: kind((k, m(n)) for k, m in ms.items()), keyed, kinds
            )
            | st.lists(inner, max_size=3).map(lambda ms: lambda n: tuple(m(n) for m in ms))
            | st.builds(lambda a, b: lambda n: Pair(a(n), b(n)), inner, inner)
        )

    return st.recursive(arrays | scalars | lists, containers, max_leaves=8)


@pytest.mark.parametrize(("way", "count"), [("thread", 200), ("process", 25), ("graph", 25)])
def test_random_nested_samples_are_collated_as_torch_does(way, count):
    @settings(max_examples=count)
    @given(makers(), st.integers(1, 3), st.booleans())
    def check(make, size, has_map):
        samples, worker_type = [make(n) for n in range(size)], way.replace("graph", "thread")
        with loader(
            samples, worker_type=worker_type, map=(lambda s, _: s) if has_map else None
        ) as ours:
            ours._rehearse = way == "graph"
            assert_same(list(ours), [default_collate(samples)])

    check()


def test_tensor_datasets_lists_and_classes_of_a_function():
    data = TensorDataset(torch.rand(6, 2), torch.arange(6))
    assert_same(list(loader(data)), list(DataLoader(data, 4)))
    local = namedtuple("local", "x words")
    (batch,) = loader([[torch.ones(2), n, local(n, ["a"] * n)] for n in range(2)])
    assert_same(batch, [torch.ones(2, 2), torch.arange(2), local(torch.arange(2), [[], ["a"]])])
    assert_same(loader([local(1, (2, "b"))]).sample(0), local(1, (2, "b")))
    with pytest.raises(DataError, match=r"only one of them has .*\[1\].*collate_fn"):
        list(loader([{"boxes": [np.ones(4)] * n} for n in (1, 2)]))


@dataclasses.dataclass(frozen=True, slots=True)
class Packed:
    ids: torch.Tensor
    extra: dict


@ANY_WORKERS
def test_collate_fn_gets_the_samples_as_they_are_and_may_return_anything(workers):
    def collate(samples):
        rows = [sample[0] for sample in samples]
        return Packed(pad_sequence(rows), {"names": [s[1] for s in samples], "one": rows[0][:1]})

    data = [(torch.arange(n * 9000), {n}) for n in range(1, 11)]
    got = list(loader(data, collate_fn=collate, num_workers=workers))
    for batch, expected in zip(got, DataLoader(data, 4, collate_fn=collate), strict=True):
        assert type(batch) is Packed
        assert_same([batch.ids, batch.extra], [expected.ids, expected.extra])
    assert list(loader(data, collate_fn=lambda _: None, num_workers=workers)) == [None] * 3


def test_a_random_collate_fn_is_repeatable_and_resumes():
    def mixup(samples):
        return torch.tensor(samples)[torch.randperm(len(samples))] * np.random.beta(1, 1)

    one, two = (loader(list(range(20)), collate_fn=mixup, num_workers=n) for n in (1, 2))
    whole = epoch(one)
    assert fingerprint(next(iter(two))) == whole[0]
    two.load_state_dict(two.state_dict())
    assert epoch(two) == whole[1:] and epoch(two) == epoch(one) != whole


def test_an_error_in_collate_fn_names_its_batch():
    ours = loader(Made(lambda _, n: n), collate_fn=lambda s: 1 / (s[0] - 4), on_error="skip")
    with pytest.raises(ZeroDivisionError, match="collate_fn of the batch from sample 4 on"):
        list(ours)


@pytest.mark.parametrize("worker_type", ["thread", "process"])
def test_every_loader_takes_a_collate_fn(kind, eleven, worker_type):
    options = {"train": False, "batch_size": 4, "pad": None, "worker_type": worker_type}
    with kind.open(eleven, collate_fn=list, **options) as ours:
        samples = values(ours)
        np.testing.assert_equal(samples, [ours.sample(n) for n in range(11)])
        assert (ours.stats.samples, ours.stats.batches) == (11, 3)


def test_collate_fn_gets_video_after_its_whole_transform(tmp_path):
    rows = [row(write_video(tmp_path / "a.mp4", 5), 0.2)]
    options = {"transform": VideoTransform(mean=0.5, std=0.2, dtype="float32", layout="BCTHW")}
    (expected,) = loader_of(tmp_path, rows, return_dict=True, **options)
    ((sample,),) = loader_of(tmp_path, rows, collate_fn=list, **options)
    np.testing.assert_array_equal(sample["video"], expected["video"][0])


def test_tensors_are_moved_out_of_any_object_and_the_original_is_left():
    one = torch.ones(1)
    holder = types.SimpleNamespace(packed=Packed(one, {"deep": [Pair(one, "text")]}), kind=Packed)
    batch = holder, pack_sequence([one]), types.MappingProxyType({"x": torch.ones(2)})
    (moved, sequence, mapping), tensors = on_device(batch, torch.device("meta"))
    assert moved.packed.ids.is_meta and moved.packed.extra["deep"][0].first is moved.packed.ids
    assert sequence.data.is_meta and not sequence.batch_sizes.is_meta and mapping["x"].is_meta
    assert len(tensors) == 3 and holder.packed.ids is one


@pytest.mark.filterwarnings("ignore:loading in threads")
def test_a_map_that_has_fallen_back_to_threads_runs_on_one_at_a_time():
    busy = threading.Lock()

    def alone(sample, _):
        assert busy.acquire(blocking=False)
        time.sleep(0.002)
        busy.release()
        return sample, busy  # which cannot be pickled

    assert len(list(loader(list(range(40)), map=alone, num_workers=4))) == 10

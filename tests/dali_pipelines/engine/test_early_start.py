"""Worker processes start while a slow catalog is read."""

import gc
import os
import time

import psutil
import pytest

from python_ops.workers import spares
from tests.support.compare import epoch
from tests.support.kinds import KINDS
from tests.support.servers import serve

VIDEO = KINDS["video"]


def children():
    return {child.pid for child in psutil.Process().children()}


@pytest.fixture
def slowly(tmp_path, monkeypatch):
    """Opens a loader whose manifest comes only once a process has started. Gives its id too."""
    monkeypatch.setattr(spares, "AFTER_SECONDS", 0)
    rows, before = VIDEO.write(tmp_path, 4), children()
    rows.write_text(rows.read_text().replace('"sample', f'"{tmp_path}/sample'))

    def wait(_):
        deadline = time.monotonic() + 10
        while children() == before and time.monotonic() < deadline:
            time.sleep(0.01)

    def open_loader(**options):
        with serve(tmp_path) as server:
            server.gate = wait
            loader = VIDEO.open(f"{server.url}/rows.jsonl", **options)
        return loader, children() - before

    yield open_loader
    gc.collect()
    deadline = time.monotonic() + 10
    while children() != before and time.monotonic() < deadline:
        time.sleep(0.01)
    assert children() == before


@pytest.mark.parametrize("changed", [False, True])
def test_they_load_the_samples_unless_the_environment_has_changed(
    slowly, tmp_path, monkeypatch, changed
):
    def mark(sample, _):
        return sample | {"pid": os.getpid(), "seen": os.environ.get("SET_LATER", "")}

    loader, (early,) = slowly(worker_type="process", num_workers=1, map=mark, pad=None)
    if changed:
        monkeypatch.setenv("SET_LATER", "yes")
    with loader:
        batches = list(loader)
    assert {(int(b.pop("pid")) == early, *b.pop("seen")) for b in batches} == {
        (False, "yes") if changed else (True, "")
    }
    assert epoch(batches) == epoch(VIDEO.open(tmp_path / "rows.jsonl", map=None))


def test_they_end_with_a_loader_that_was_never_iterated(slowly):
    assert slowly(worker_type="process", num_workers=1)[1]


def test_they_end_at_once_if_the_data_is_too_small_for_processes(slowly):
    assert not slowly(num_workers=2)[1]

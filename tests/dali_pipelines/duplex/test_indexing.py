"""A manifest gives the same loader, however many processes index it."""

import gzip
import json
import os
import threading
import warnings

import numpy as np
import psutil
import pytest

from dali_pipelines import DataError, Source
from python_ops.cuts.index import parallel
from python_ops.cuts.index.records import RecordMaker
from tests.support.duplex import loader_of, make_cut, recording, rows

RATE, LINES, BAD_LINES = 16000, 140, (77, 120)


@pytest.fixture(scope="module")
def manifest(tmp_path_factory):
    """Seven runs of lines, of 1 MiB each. Every cut has a further speaker of its own."""
    folder, lines = tmp_path_factory.mktemp("indexing"), []
    cut = make_cut(folder / "a.wav", np.zeros(RATE)).to_dict()
    for number in range(1, LINES + 1):
        turns = [*cut["supervisions"], {"start": 0, "duration": 1, "speaker": f"{LINES - number}"}]
        own = {"id": str(number), "supervisions": turns, "custom": {"unused": "x" * 50_000}}
        lines.append("{" if number in BAD_LINES else json.dumps(cut | own))
    (path := folder / "cuts.jsonl.gz").write_bytes(gzip.compress("\n".join(lines).encode(), 1))
    return path


@pytest.fixture
def indexed_here(monkeypatch):
    """The runs of lines that this process indexes, when others start at once."""
    runs, chunks = [], RecordMaker.chunks
    monkeypatch.setattr(parallel, "_ALONE_SECONDS", -1)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 1})
    monkeypatch.setattr(RecordMaker, "chunks", lambda *args: runs.append(1) or chunks(*args))
    return runs


def built(cuts, cache, **options):
    """The state, the warnings, and each sample's id or the place of its error."""
    before = set(psutil.Process().children())
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        loader = loader_of(cuts, cache_dir=cache, **{"num_workers": 2, **options})
    found = []
    with loader:
        for number in range(LINES):
            try:
                found.append(loader.sample(number)["sample_id"])
            except DataError as error:
                found.append(error.location)
        state = loader.state_dict()
    assert found == [f"line {n}" if n in BAD_LINES else str(n) for n in range(1, LINES + 1)]
    assert set(psutil.Process().children()) <= before
    return state, [str(warning.message) for warning in warned]


def test_other_processes_change_nothing(manifest, indexed_here, tmp_path):
    alone = built(manifest, tmp_path / "a", worker_type="thread")
    assert len(indexed_here) >= 7
    indexed_here.clear()
    assert built(manifest, tmp_path / "b") == alone
    assert len(indexed_here) == 1
    # Of the first 50 speakers, who are user, agent, and 139 down to 92, the first ten by name.
    assert str([str(n) for n in range(100, 110)]) in alone[1][0]


def test_the_work_of_a_process_that_dies_is_done_again(
    manifest, indexed_here, tmp_path, monkeypatch
):
    others, send, sent = set(psutil.Process().children()), parallel.Channel.send, []

    here = os.getpid()

    def kill_at_the_fourth(process, request):
        sent.append(1)
        if len(sent) == 4 and os.getpid() == here:
            (server,) = set(psutil.Process().children()) - others
            for child in server.children():
                child.kill()
        send(process, request)

    monkeypatch.setattr(parallel.Channel, "send", kill_at_the_fourth)
    _, (slower, _) = built(manifest, tmp_path)
    assert "indexing goes on in one process" in slower and "has ended" in slower


def test_tags_that_cannot_be_pickled_reach_the_others(manifest, indexed_here, tmp_path):
    _, warned = built(Source(manifest, tags={"lock": threading.Lock()}), tmp_path)
    assert len(indexed_here) == len(warned) == 1


def test_a_role_function_sees_every_cut_in_this_process(indexed_here, tmp_path):
    (tmp_path / "cuts.jsonl").write_text(
        json.dumps(make_cut(tmp_path / "a.wav", np.zeros(RATE)).to_dict())
    )
    seen = []
    paths = [tmp_path / "cuts.jsonl"] * 3
    loader_of(paths, input_roles=lambda cut: seen.append(cut.id) or "user", num_workers=2).close()
    assert seen == ["a"] * 3


def test_a_small_manifest_starts_no_process(manifest, tmp_path, monkeypatch):
    monkeypatch.setattr(parallel, "ForkServer", lambda *_: pytest.fail("a process was started"))
    built(manifest, tmp_path)


def test_a_track_with_a_target_but_no_recording_is_a_bad_sample(tmp_path):
    target = recording(tmp_path / "agent.wav", np.zeros(RATE))
    mixed = make_cut(tmp_path / "a.wav", np.zeros(RATE), target_audio=target).pad(2).to_dict()
    good = json.dumps(mixed)
    del mixed["tracks"][0]["cut"]["recording"]
    (tmp_path / "cuts.jsonl").write_text(f"{good}\n{json.dumps(mixed)}")
    with pytest.raises(DataError, match=r"line 2.*target_audio but no recording"):
        rows(tmp_path / "cuts.jsonl", target_sample_rate=RATE)


@pytest.mark.parametrize(("longest", "ids"), [(7, ["a_swapped", "b"]), (5, ["b"])])
def test_the_twin_of_a_dropped_asr_cut_goes_by_that_cuts_duration_too(tmp_path, longest, ids):
    turns = [(("user", "agent")[n % 2], n, 1, "20" * (n % 2)) for n in range(6)]
    target = recording(tmp_path / "agent.wav", np.zeros(6 * RATE))
    silent = make_cut(
        tmp_path / "a.wav", np.zeros(6 * RATE), turns, target_audio=target, task="asr"
    )
    cuts = [silent, make_cut(tmp_path / "b.wav", np.zeros(RATE))]
    found = rows(cuts, train=True, aug_by_swap_role=True, max_duration=longest)
    assert sorted(row["sample_id"] for row in found) == ids

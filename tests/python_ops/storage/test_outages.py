"""A server that throttles or fails is waited for, one that refuses is an error, and neither makes
a sample a bad one."""

import itertools
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from dali_pipelines.engine import options
from python_ops.storage import remote
from python_ops.storage.files import default_storage
from python_ops.storage.remote.failures import ErrorReply, diagnose, reason_in, retry_after
from tests.support.compare import epoch
from tests.support.kinds import KINDS, flat
from tests.support.servers import relocated, serve

VIDEO = KINDS["video"]
SKIP = {"on_error": "skip", "train": False, "num_workers": 1}
pytestmark = pytest.mark.filterwarnings("ignore:waiting up to")


def rows_at(url, folder, count=3):
    """A local manifest of remote videos, so that building a loader makes no request."""
    local, far = VIDEO.write(folder, count), folder / "far.jsonl"
    far.write_text(local.read_text().replace('"video_filepath": "', f'"video_filepath": "{url}/'))
    return far


def explained(store, status, code, message):
    """An error reply, as this kind of server words it."""
    xml = f"<Error><Code>{code}</Code><Message>{message}</Message><Token>hunter2</Token></Error>"
    return {
        "gs": (status, {}, {"error": {"code": status, "message": message}}),
        "hf": (status, {"X-Error-Message": message}, ""),
    }.get(store.protocol, (status, {}, xml))


def until(condition):
    deadline = time.monotonic() + 20
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


@pytest.mark.parametrize("tarred", [False, True])
def test_an_outage_of_many_tries_changes_no_batch(tmp_path, store, tarred):
    data = VIDEO.shards(tmp_path, [2]) if tarred else {"data": VIDEO.write(tmp_path, 2)}
    store.faults = iter([503, 429])
    with VIDEO.open(**relocated(data, tmp_path, store.root), **SKIP) as loader:
        store.faults = iter([500, 502, 503, 504, 429, 408] * (2 if store.protocol == "s3" else 6))
        assert epoch(loader) == epoch(VIDEO.open(**data, **SKIP))
    assert not loader.stats.skipped


@pytest.mark.parametrize("status", [202, 302, 304])
def test_a_reply_that_is_not_the_file_makes_no_bad_sample(tmp_path, server, status):
    server.gate = lambda request: (status, {})
    loader = VIDEO.open(rows_at(server.url, tmp_path), **SKIP)
    with loader, pytest.raises(OSError, match=f"HTTP status {status}"):
        epoch(loader)


def test_a_file_that_is_promised_for_later_is_waited_for(tmp_path, server):
    server.faults = iter([(202, {"Retry-After": 0})] * 6)
    with VIDEO.open(rows_at(server.url, tmp_path), **SKIP) as loader:
        assert len(epoch(loader)) == 3


def test_no_request_comes_before_retry_after(tmp_path, store):
    (tmp_path / "a").write_bytes(b"abc")
    stamp, times = remote.describe(url := f"{store.root}/a"), []
    store.before = lambda _: times.append(time.monotonic())
    for request in lambda: remote.describe(url), lambda: remote.read(url, stamp, 1, 2, 20):
        store.faults = iter([(503, {"Retry-After": 0.3})])
        times.clear()
        assert request() in (stamp, b"bc") and times[1] - times[0] >= 0.3


@pytest.mark.parametrize(
    ("headers", "seconds"),
    [
        ({"retry-after": "120"}, 120),
        (
            {
                "retry-after": "Sun, 06 Nov 1994 08:50:07 GMT",
                "date": "Sun, 06 Nov 1994 08:49:37 GMT",
            },
            30,
        ),
        ({"retry-after": "Sun, 06 Nov 1994 08:49:37 GMT"}, 0),
        ({"ratelimit": '"resolvers";r=0;t=55'}, 55),
        ({"ratelimit": '"resolvers";r=10;t=55'}, 0),
        ({"retry-after": "nan"}, 0),
        ({"retry-after": "-5"}, 0),
    ],
)
def test_the_ways_to_ask_for_a_pause(headers, seconds):
    assert retry_after(headers) == seconds


def test_any_reply_of_a_failing_server_is_understood():
    rng = random.Random(0)
    times = ["Sun, ", "06 ", "Nov ", "99999 ", "1994 ", "08:49:37 ", "GMT", "+9999", "²", ".", "-"]
    bodies = [b"[", b"]", b"{", b"}", b'"error":', b'"message":', b"null", b"1", b"<Code>", b"\xff"]
    for _ in range(2000):
        headers = {name: "".join(rng.choices(times, k=5)) for name in ("retry-after", "date")}
        body = b"".join(rng.choices(bodies, k=rng.randrange(6)))
        failure = diagnose(ErrorReply(503, headers, reason_in(body, headers)))
        assert failure.verdict == "passing" and failure.retry_after >= 0


@pytest.mark.parametrize(
    ("status", "code", "message"),
    [
        (403, "AccessDenied", "Request has expired"),
        (400, "ExpiredToken", "The provided token has expired."),
        (401, "Unauthorized", "Invalid Credentials"),
    ],
)
def test_a_denial_is_an_error_at_once_with_the_servers_reason(
    tmp_path, store, status, code, message
):
    denial, seen = explained(store, status, code, message), []
    store.gate = lambda request: denial if VIDEO.file(1) in request.path else None
    with (
        VIDEO.open(rows_at(store.root, tmp_path), **SKIP) as loader,
        pytest.raises(OSError, match=f"{VIDEO.file(1)}.*{status}.*{message}") as caught,
    ):
        for batch in loader:
            seen += VIDEO.ids(batch)
    assert seen == [0] and "hunter2" not in str(caught.value)
    # By HEAD and by GET, for the read-ahead and for the worker, and in the next epoch too.
    assert sum(VIDEO.file(1) in path for _, path in store.asked) <= 8


def test_a_reply_that_repeats_the_signature_does_not_show_it(server):
    server.faults = itertools.repeat((403, {}, "may not get /a?signature=hunter2 now"))
    with pytest.raises(OSError, match=r"403 \(may not get /a now\)"):
        remote.describe(f"{server.url}/a?signature=hunter2")


@pytest.mark.parametrize("store", ["http", "gs", "hf"], indirect=True)
def test_a_missing_file_is_skipped(tmp_path, store):
    manifest = rows_at(store.root, tmp_path)
    (tmp_path / VIDEO.file(1)).unlink()
    with VIDEO.open(manifest, **SKIP) as loader:
        assert flat(VIDEO.epoch_ids(loader)) == [0, 2]
    assert "no such file" in loader.stats.skipped[0].cause


@pytest.mark.parametrize("store", ["gs", "hf"], indirect=True)
def test_a_missing_bucket_or_repository_is_not_skipped(tmp_path, store):
    with pytest.raises(OSError, match="bucket does not exist|RepoNotFound"):
        list(
            VIDEO.open(
                rows_at(store.root.replace("bucket", "b2").replace("me/", "x/"), tmp_path), **SKIP
            )
        )


def test_a_missing_bucket_on_s3_is_not_skipped(tmp_path, s3):
    with pytest.raises(OSError, match="NoSuchBucket"):
        list(VIDEO.open(rows_at("s3://no-bucket", tmp_path), **SKIP))


def test_a_host_that_has_never_answered_is_an_error_at_once(tmp_path, store):
    store.stop()
    loader = VIDEO.open(rows_at(store.root, tmp_path), **SKIP, timeout=30)
    with loader, pytest.raises(OSError, match="has never answered.*onnect") as caught:
        list(loader)
    assert not isinstance(caught.value, TimeoutError)


@pytest.mark.parametrize("worker_type", ["thread", "process"])
def test_a_host_that_has_answered_is_waited_for_while_it_is_down(tmp_path, worker_type):
    """Only the training process has had an answer."""
    data = VIDEO.shards(tmp_path, [2])
    with serve(tmp_path) as first:
        far = relocated(data, tmp_path, first.url)
        loader = VIDEO.open(**far, **SKIP, worker_type=worker_type)
    with loader, ThreadPoolExecutor(1) as thread:
        batches = thread.submit(epoch, loader)
        time.sleep(2.5 if worker_type == "process" else 0.2)
        with serve(tmp_path, port=first.server_port):
            assert batches.result() == epoch(VIDEO.open(**data, **SKIP))


@pytest.mark.parametrize("read_ahead", [True, False])
def test_after_ten_minutes_it_is_an_error_with_the_servers_reason(
    tmp_path, server, monkeypatch, read_ahead
):
    monkeypatch.setattr(options, "PATIENCE_SECONDS", 0.8)
    loader = VIDEO.open(rows_at(server.url, tmp_path), **SKIP, batch_size=3)
    if not read_ahead:
        loader._kind.dataset.reads = lambda: None
    times = []
    server.before = lambda _: times.append(time.monotonic())
    server.faults = itertools.repeat((503, {}, "back soon"))
    with loader, pytest.warns(UserWarning, match=f"waiting up to .* {server.url}.*503"):
        with pytest.raises(TimeoutError, match="503.*back soon"):
            list(loader)
        # Neither the worker nor the batch's other samples wait all over again.
        assert 0.8 <= time.monotonic() - times[0] < 1.6


def test_timeout_is_also_how_long_the_manifest_is_waited_for(store):
    store.faults = itertools.repeat(503)
    with pytest.raises(TimeoutError, match="rows.jsonl cannot be read"):
        VIDEO.open(f"{store.root}/rows.jsonl", timeout=0.2)


def test_an_outage_that_only_the_read_ahead_has_met_is_no_error(tmp_path, server, monkeypatch):
    monkeypatch.setattr(options, "PATIENCE_SECONDS", 0.3)
    server.gate = lambda request: (
        (429, {"Retry-After": 9}) if VIDEO.file(5) in request.path else None
    )
    with VIDEO.open(rows_at(server.url, tmp_path, 6), **SKIP, prefetch=1) as loader:
        next(batches := iter(loader))
        until(
            lambda: all(
                t.ready.is_set() for t in list(loader._session._workers.ahead.unused.values())
            )
        )
        server.gate = lambda request: None
        assert len(list(batches)) == 5


def test_a_denial_is_not_skipped_whatever_reads_the_shard(kind, tmp_path, server):
    data = relocated(kind.shards(tmp_path, [2]), tmp_path, f"{server.url}/")
    with kind.open(**data, **SKIP) as loader, pytest.raises(OSError, match="403"):
        server.faults = itertools.repeat(403)
        list(loader)


def test_a_pause_of_over_ten_minutes_is_an_error_at_once(tmp_path, server):
    server.faults = itertools.repeat((429, {"Retry-After": 601}))
    loader = VIDEO.open(rows_at(server.url, tmp_path), **SKIP, worker_type="process")
    with loader, pytest.raises(TimeoutError, match="429.*asks for 601 s"):
        list(loader)


@pytest.mark.parametrize(
    "fault", [(503, {"Retry-After": 500}), "silence"], ids=["pause", "silence"]
)
@pytest.mark.parametrize("waiter", ["read-ahead", "worker"])
def test_closing_ends_a_wait(tmp_path, server, waiter, fault):
    before, over, waiting = set(threading.enumerate()), threading.Event(), threading.Event()
    loader = VIDEO.open(rows_at(server.url, tmp_path), **SKIP)
    if waiter == "worker":
        loader._kind.dataset.reads = lambda: None

    def fail(request):
        if VIDEO.file(1) not in request.path:
            return None
        waiting.set()
        return fault if fault != "silence" else over.wait(20)

    server.gate = fail
    next(iter(loader))
    assert waiting.wait(20)
    start = time.monotonic()
    loader.close()
    took, left = time.monotonic() - start, set(threading.enumerate()) - before
    over.set()
    assert took < 2 and not [thread for thread in left if "dali-pipelines" in thread.name]


def test_one_denial_ends_the_waits_for_other_shards(server):
    def answer(request):
        if request.path == "/0":
            until(lambda: len({path for _, path in server.asked}) == 3)
        return 403 if request.path == "/0" else (429, {"Retry-After": 200})

    server.gate = answer
    with pytest.raises(OSError, match="403"):
        default_storage().versions([f"{server.url}/{number}" for number in range(3)])

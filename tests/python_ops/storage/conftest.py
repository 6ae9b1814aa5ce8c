from contextlib import ExitStack

import fsspec
import pytest

from python_ops.storage.remote import hosts, retries
from tests.support.servers import GcsHandler, HubHandler, serve


@pytest.fixture(autouse=True)
def short_pauses(monkeypatch):
    monkeypatch.setattr(retries, "BACKOFF_SECONDS", (0.001, 0.001, 0.001, 0.01))


@pytest.fixture(autouse=True)
def no_host_has_answered(monkeypatch):
    """A port may have been that of an earlier test's server."""
    monkeypatch.setattr(hosts, "_answered", set())
    monkeypatch.setattr(hosts, "_in_order", [])


@pytest.fixture(params=["http", "s3", "gs", "hf"])
def store(request, tmp_path, monkeypatch):
    """A server of each protocol, with `tmp_path` at its `root`. `stop` takes it off its port.

    Logins are given, and telemetry is off, so that no client looks for another host.
    """
    protocol, folder, handler = request.param, tmp_path, ()
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    for name in "GCSFS_NO_TELEMETRY", "HF_HUB_DISABLE_TELEMETRY":
        monkeypatch.setenv(name, "1")
    monkeypatch.setenv("GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT", "false")  # It would use gRPC.
    if protocol == "gs":
        pytest.importorskip("gcsfs")
        handler = (GcsHandler,)
    if protocol == "hf":
        constants = pytest.importorskip("huggingface_hub.constants")
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        handler = (HubHandler,)
    if protocol == "s3":  # A plain server is enough for a bucket that is only read.
        (folder := tmp_path / ".s3").mkdir()
        (folder / "bucket").symlink_to(tmp_path)
    with ExitStack() as running:
        server = running.enter_context(serve(folder, *handler))
        server.protocol, server.stop = protocol, running.close
        server.root, settings = {
            "http": (server.url, {}),
            "s3": ("s3://bucket", {"endpoint_url": server.url, "key": "k", "secret": "s"}),
            "gs": ("gs://bucket", {"endpoint_url": server.url, "token": "anon"}),
            "hf": ("hf://datasets/me/data", {"endpoint": server.url, "token": "hf_hunter2"}),
        }[protocol]
        monkeypatch.setitem(fsspec.config.conf, protocol, settings)
        if protocol == "hf":
            server.validator, server.cdn = None, running.enter_context(serve(tmp_path))
        yield server


@pytest.fixture
def server(tmp_path):
    with serve(tmp_path) as running:
        yield running


@pytest.fixture(scope="session")
def s3():
    from moto.server import ThreadedMotoServer

    moto = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    moto.start()
    with pytest.MonkeyPatch.context() as patch:
        endpoint = f"http://127.0.0.1:{moto.get_host_and_port()[1]}"
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        patch.setitem(
            fsspec.config.conf, "s3", {"endpoint_url": endpoint, "key": "k", "secret": "s"}
        )
        filesystem = fsspec.filesystem("s3")
        filesystem.mkdir("bucket")
        yield filesystem
    moto.stop()

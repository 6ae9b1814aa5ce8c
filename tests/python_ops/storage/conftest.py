import fsspec
import pytest

from python_ops.storage import remote
from tests.support.servers import serve


@pytest.fixture(autouse=True)
def short_pauses(monkeypatch):
    monkeypatch.setattr(remote, "BACKOFF_SECONDS", (0.001,) * 5)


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

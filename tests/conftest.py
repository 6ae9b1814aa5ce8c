"""pytest-xdist imports this before it starts its workers, so torch is imported only on use."""

import gc
import os
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

# Each test gets a cache folder of its own, but downloaded models are to be kept.
_USER_CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
os.environ.setdefault("HF_HOME", str(_USER_CACHE / "huggingface"))
# Else torch's idle threads spin, on the core that another test is using.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Importing the tests makes millions of objects, and next to no garbage."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


def pytest_runtest_setup(item):
    import torch

    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        if os.environ.get("DALI_PIPELINES_REQUIRE_GPU") == "1":
            pytest.fail("DALI_PIPELINES_REQUIRE_GPU=1, but there is no GPU")
        pytest.skip("needs a GPU")


@pytest.fixture(scope="module", autouse=True)
def quick_collections():
    """Else each collection goes through all of torch, Lightning and Transformers."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def private_cache(tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("XDG_CACHE_HOME", str(folder))
    for name in "RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE":
        monkeypatch.delenv(name, raising=False)
    for name in [name for name in os.environ if name.startswith(("SLURM_", "OMPI_"))]:
        monkeypatch.delenv(name)
    return folder


@pytest.fixture
def quick_start(monkeypatch):
    """For a test that starts Python with torch in it; see quick_start/sitecustomize.py."""
    folder = Path(__file__).with_name("quick_start")
    monkeypatch.setenv("PYTHONPATH", str(folder), prepend=os.pathsep)


@pytest.fixture(scope="session")
def real_data():
    """Recordings that are not ours to distribute; see CONTRIBUTING.md."""
    if not (folder := os.environ.get("DALI_PIPELINES_TEST_DATA")):
        pytest.skip("set DALI_PIPELINES_TEST_DATA to run on real recordings")
    return Path(folder)


@pytest.fixture(scope="session")
def bpe(tmp_path_factory):
    from python_ops.synthetic.text import write_tokenizer

    return write_tokenizer(tmp_path_factory.mktemp("tokenizer"))


@pytest.fixture(scope="session", params=["video", "speech", "duplex", "lidar"])
def kind(request):
    from tests.support.kinds import KINDS

    return KINDS[request.param]


@pytest.fixture(scope="session")
def eleven(kind, tmp_path_factory):
    """Data with samples 0 to 10."""
    return kind.write(tmp_path_factory.mktemp(str(kind)), 11)

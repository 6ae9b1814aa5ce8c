import pytest

from tests.support.kinds import KINDS


@pytest.fixture(scope="session", params=KINDS)
def kind(request):
    """The engine's tests also run on `Loader`."""
    return KINDS[request.param]


@pytest.fixture(scope="session")
def eleven(kind, tmp_path_factory):
    return kind.write(tmp_path_factory.mktemp(str(kind)), 11)


@pytest.fixture(params=["thread", "process"])
def worked(kind, request):
    """A kind whose loaders have this type of worker."""
    return kind.using(request.param)

import pytest

from tests.release import data


@pytest.fixture(scope="session")
def sources(tmp_path_factory):
    """A larger and a smaller data set for each loader."""
    folder = tmp_path_factory.mktemp("release")
    return {
        "video": (
            data.write_video_manifest(folder / "videos-a.jsonl", [0, 1], 11),
            data.write_video_manifest(folder / "videos-b.jsonl", [2, 3], 4),
        ),
        "duplex": (
            data.write_cuts(folder / "cuts-a.jsonl", range(9)),
            data.write_cuts(folder / "cuts-b.jsonl", range(20, 23)),
        ),
        "lidar": (
            data.write_clips(folder / "clips-a", range(3)),
            data.write_clips(folder / "clips-b", range(5, 7)),
        ),
    }

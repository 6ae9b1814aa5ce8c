"""A state saved by commit 8c17b97 goes on with the same samples.

That release writes version 1 too, with further fields for windows, hops and the user's own data
sets. `stored/8c17b97/states.json` is laid out as `stored/states.json`, and is never regenerated.
"""

import pytest

from dali_pipelines import DuplexLoader, LidarLoader, Loader, VideoTextLoader
from tests.release.data import WordTokenizer, read_stored
from tests.release.test_states import VIDEO, describe_lidar, describe_video, mix


def open_video(sources, **options):
    sampling = {"num_frames": 2, "fps": 12.5, "max_batch_duration": 0.5}
    return VideoTextLoader(mix(sources["video"]), **sampling, **VIDEO, **options)


def open_duplex(sources, **options):
    windows = {"window": 2, "batch_size": 3}
    return DuplexLoader(mix(sources["duplex"]), tokenizer=WordTokenizer(), **windows, **options)


def open_lidar(sources, **options):
    windows = {"frames": 2, "frame_stride": 2, "hop": 1, "any_sensor": True, "batch_size": 2}
    return LidarLoader(mix(sources["lidar"]), tokenizer=True, **windows, **options)


def open_own(_, **options):
    rows, durations = [{"number": n} for n in range(23)], [1 + n % 4 for n in range(23)]
    return Loader(rows, durations=durations, max_batch_duration=8, **options)


CASES = {
    "video": (open_video, describe_video),
    "duplex": (open_duplex, lambda batch: batch["audio_data"]["sample_id"]),
    "lidar": (open_lidar, describe_lidar),
    "own": (open_own, lambda batch: batch["number"].tolist()),
}


@pytest.mark.parametrize("world_size", [2, 3])
@pytest.mark.parametrize("case", CASES)
def test_a_state_with_further_fields_continues_with_the_same_samples(case, world_size, sources):
    (open_loader, describe), released = CASES[case], read_stored("8c17b97/states.json")[case]
    for rank in range(world_size):
        ranks = {"global_rank": rank, "world_size": world_size}
        with open_loader(sources, seed=11, device="cpu", **ranks) as loader:
            loader.load_state_dict(released["state"])
            for epoch in 1, 2:
                place = f"rank {rank} of {world_size}, epoch {epoch}"
                assert [describe(batch) for batch in loader] == released[place], place

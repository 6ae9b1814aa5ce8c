"""A state saved by release 0.1.0 goes on with the same samples, augmented in the same way.

`stored/states.json` was written by commit bcce352 and is never regenerated. Each state was saved by
one of two ranks, one step into epoch 1. With it are the batches that followed on each rank, to the
end of epoch 2, at world sizes 2 and 3.
"""

import hashlib

import numpy as np
import pytest

from dali_pipelines import DuplexLoader, LidarLoader, Source, VideoTextLoader, VideoTransform
from tests.release.data import LABELS, STORED, WordTokenizer, read_stored

RELEASED = read_stored("states.json")
VIDEO = {
    "labels": LABELS,
    "return_sample_id": True,
    "transform": VideoTransform(crop=(8, 12), horizontal_flip=True),
}


def mix(paths):
    return [Source(paths[0], weight=3), Source(paths[1], weight=2)]


def open_video(sources, **options):
    return VideoTextLoader(
        mix(sources["video"]), max_batch_duration=1.2, samples_per_epoch=20, **VIDEO, **options
    )


def open_video_shards(sources, **options):
    shards = f"{STORED}/packed_video/shard-{{000000..000001}}.tar"
    return VideoTextLoader(None, tar_filepaths=shards, shuffle_n=3, **VIDEO, **options)


def open_duplex(sources, **options):
    return DuplexLoader(
        mix(sources["duplex"]),
        tokenizer=WordTokenizer(),
        max_batch_duration=10,
        aug_by_swap_role=True,
        cfg={"early_interruption_prob": 0.6, "early_interruption_overlap_tokens": 2},
        **options,
    )


def open_lidar(sources, **options):
    return LidarLoader(
        mix(sources["lidar"]),
        frames=2,
        tokenizer=True,
        batch_size=2,
        samples_per_epoch=13,
        **options,
    )


def digest(tensor):
    array = np.asarray(tensor) + 0  # Turns -0.0 into 0.0.
    return f"{array.dtype} {array.shape} {hashlib.sha256(array.tobytes()).hexdigest()[:12]}"


def describe_video(batch):
    video, video_lens, tokens, token_lens, ids = batch
    return {
        "ids": ids.tolist(),
        "lengths": video_lens.tolist(),
        # These show the first frame, the crop and the flip when the digest differs.
        "corners": video[:, 0, 0, 0].tolist(),
        "video": digest(video),
        "tokens": digest(tokens),
        "token_lengths": token_lens.tolist(),
    }


def describe_duplex(batch):
    audio = batch["audio_data"]
    lengths = "source_audio_lens", "source_token_lens", "target_token_lens"
    return {
        "ids": audio["sample_id"],
        **{key: audio[key].tolist() for key in lengths},
        **{key: digest(audio[key]) for key in ("source_audio", "source_tokens", "target_tokens")},
    }


def describe_lidar(batch):
    # The last bit of a scaled range depends on the order of the arithmetic; half metres do not.
    half_metres = (batch["video"].numpy() + 1) * 97.5 + 5
    assert np.abs(half_metres - half_metres.round()).max() < 1e-3
    return {
        "ids": batch["clip_name"],
        "window_start": batch["window_start"].tolist(),
        "half_metres": digest(half_metres.round().astype(np.uint8)),
        "loss_mask": digest(batch["loss_mask"]),
    }


CASES = {
    "video": (open_video, describe_video),
    "video_shards": (open_video_shards, describe_video),
    "duplex": (open_duplex, describe_duplex),
    "lidar": (open_lidar, describe_lidar),
}


@pytest.mark.parametrize("world_size", [2, 3])
@pytest.mark.parametrize("case", CASES)
def test_a_released_state_continues_with_the_same_batches(case, world_size, sources):
    open_loader, describe = CASES[case]
    for rank in range(world_size):
        ranks = {"global_rank": rank, "world_size": world_size}
        with open_loader(sources, seed=11, device="cpu", **ranks) as loader:
            loader.load_state_dict(RELEASED[case]["state"])
            for epoch in 1, 2:
                place = f"rank {rank} of {world_size}, epoch {epoch}"
                assert [describe(batch) for batch in loader] == RELEASED[case][place], place

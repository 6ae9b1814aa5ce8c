"""`Loader`, against PyTorch's own collation. The guarantees are tested with the engine."""

import random
import threading
import time

import numpy as np
import pytest
import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import Dataset, default_collate

from dali_pipelines import DataError, Loader, Source
from tests.support.compare import epoch

DTYPES = [
    torch.bool, torch.uint8, torch.int8, torch.uint16, torch.int32, torch.int64, torch.float16,
    torch.bfloat16, torch.float32, torch.float64, torch.complex64,
]  # fmt: skip


def only_batch(samples, rehearse=False, **options):
    with Loader(
        samples, **{"batch_size": 99, "train": False, "device": "cpu", **options}
    ) as loader:
        loader._rehearse = rehearse
        (batch,) = loader
    return batch


@pytest.mark.parametrize("worker_type", ["thread", "process"])
@pytest.mark.parametrize("rehearse", [False, True])
@pytest.mark.parametrize("size", [3, 40_000])
def test_every_dtype_is_stacked_and_padded_as_torch_would(size, rehearse, worker_type):
    fills = {"zero": 0, "one": 1}

    def values(*shape, dtype):
        return torch.randint(100, shape, generator=generator).to(dtype)

    generator = torch.Generator().manual_seed(0)
    samples = [
        {f"stacked {t}": values(2, size, dtype=t).T for t in DTYPES}
        | {f"{name} {t}": values(n * size, 2, dtype=t) for t in DTYPES for name in fills}
        for n in (1, 0, 2)
    ]
    pad = {f"{name} {t}": fill for t in DTYPES for name, fill in fills.items()}
    batch = only_batch(samples, rehearse, pad=pad, worker_type=worker_type)
    for key in samples[0]:
        rows = [sample[key] for sample in samples]
        expected = (
            torch.stack(rows)
            if key not in pad
            else pad_sequence([row.to(torch.complex128) for row in rows], True, pad[key])
        )
        assert batch[key].dtype == rows[0].dtype and batch[key].is_contiguous()
        assert torch.equal(batch[key].to(expected.dtype), expected), key
        assert key not in pad or batch[f"{key}_lens"].tolist() == [size, 0, 2 * size]


@pytest.mark.parametrize("rehearse", [False, True])
def test_numbers_become_tensors_and_the_rest_lists(rehearse):
    numbers = [
        {
            "int": n,
            "float": n / 2,
            "flag": n > 0,
            "np": np.int16(n),
            "0-d": torch.tensor(n),
            "big": np.arange(2, dtype="u1"),
        }
        for n in range(3)
    ]
    others = [
        {
            "text": "é",
            "maybe": n or None,
            "list": [n],
            "dicts": [{"a": n}],
            "huge": 2**70,
            "names": np.array(["a"]),
        }
        for n in range(3)
    ]
    odd = {"none": np.zeros((0, 4)), "swapped": np.arange(2, dtype=">i4"), "unpadded": []}
    batch = only_batch(
        [a | b | odd for a, b in zip(numbers, others, strict=True)], rehearse, pad={"unpadded": 0}
    )
    for key, expected in default_collate(numbers).items():
        torch.testing.assert_close(batch[key], expected)
    for key in others[0]:
        assert batch[key] == ([["a"]] * 3 if key == "names" else [sample[key] for sample in others])
    assert (batch["none"].shape, batch["unpadded"].shape) == ((3, 0, 4), (3, 0))
    assert batch["swapped"].tolist() == [[0, 1]] * 3


def test_a_fill_is_exact_or_refused():
    samples = [{"x": np.arange(n * 20_000)} for n in (1, 2)]
    for fill in -1, -100, 2**40 + 1:
        assert only_batch(samples, True, pad={"x": fill})["x"][0, -1] == fill
    with pytest.raises(ValueError, match="pad.*0.5.*int64"):
        only_batch(samples, pad={"x": 0.5})


@pytest.mark.parametrize(
    ("second", "pad", "said"),
    [
        ({"x": np.zeros((3, 2))}, {}, r"sample 1.*\(3, 2\).*sample 0.*\(2, 2\).*name it in pad"),
        ({"x": np.zeros((3, 3))}, {"x": 0}, "only the padded axis"),
        ({"x": np.zeros((2, 2)), "y": 1}, {}, r"only one of them has \['y'\]"),
        ({"y": 1}, {"x": 0}, "sample 1.*pad names 'x'"),
        ({"x": [1], "x_lens": 1}, {"x": 0}, "pad makes that key"),
    ],
)
def test_samples_that_do_not_fit_together_are_named_and_never_skipped(second, pad, said):
    with pytest.raises(ValueError, match=said):
        only_batch([{"x": np.zeros((2, 2))}, second], pad=pad, on_error="skip")


def test_mistakes_are_named():
    data = [{"x": 1}] * 3
    for dataset, options, said in [
        (iter(data), {}, "__len__ and __getitem__"),
        ("train.jsonl", {}, "__len__ and __getitem__"),
        (data, {"max_batch_duration": 5}, "durations=None"),
        (data, {"durations": [1, 2]}, "has 3 samples"),
        (data, {"durations": [1, np.nan, 2]}, r"durations\[1\]=nan"),
        ([Source(data), Source(data)], {"durations": [1, 2, 3]}, "each of the 2 sources"),
        ([], {}, "has no samples"),
        (torch.utils.data.ChainDataset([]), {}, "ChainDataset is an IterableDataset"),
        (data, {"collate_fn": list, "pad": {"x": 0}}, "does its own padding"),
    ]:
        with pytest.raises(ValueError, match=said):
            Loader(dataset, **options)
    with pytest.raises(TypeError, match="sample 0.*pad need samples that are dicts.*tuple"):
        only_batch([(1, 2)], pad={"x": 0})
    with pytest.raises(DataError, match="has no field 'y'"):
        only_batch(data, fields=["y"])


def test_bucketing_keeps_the_budget_and_a_state_knows_the_durations():
    lengths = np.random.default_rng(0).integers(1, 100, 60)
    data = [{"x": np.ones(n)} for n in lengths]
    options = {"max_batch_duration": 400, "pad": {"x": 0}, "device": "cpu"}
    loader = Loader(data, durations=lengths, **options)
    assert max(batch["x"].numel() for batch in loader) <= 400
    assert loader.stats.filled == lengths.sum() and 0 < loader.stats.padding_fraction < 0.2
    assert loader.dataset is data
    with pytest.raises(ValueError, match="rows was"):
        Loader(data, durations=lengths[::-1], **options).load_state_dict(loader.state_dict())


def test_tags_become_fields_and_weight_0_leaves_a_source_out():
    sources = [
        Source([{"n": n}], weight, tags={"from": f"s{n}"}) for n, weight in enumerate([1, 0, 1])
    ]
    batch = only_batch(sources, durations=[[1], [2], [3]])
    assert (batch["n"].tolist(), batch["from"]) == ([0, 2], ["s0", "s2"])


def test_neither_map_nor_the_caller_can_change_the_data_set():
    def spoil(sample, rng):
        sample["x"] += 1
        sample["words"].append("more")
        return sample

    data = [{"x": np.zeros(size), "words": []} for size in (2, 50_000)]
    loader = Loader(data, map=spoil, train=False, device="cpu")
    assert epoch(loader) == epoch(loader)
    Loader(data).sample(1)["x"] += 1
    assert not any(sample["x"].any() or sample["words"] for sample in data)


@pytest.mark.parametrize("way", ["processes", "falls back to threads"])
def test_a_data_set_may_reuse_its_buffers(way, recwarn):
    class OneBuffer:
        def __init__(self):
            self.buffer, self.list, self.handle = np.zeros(3), [0], threading.Lock()

        def __len__(self):
            return 64

        def __getitem__(self, index):
            self.buffer[:] = self.list[0] = index
            time.sleep(0.001)
            return {"x": self.buffer, "y": self.list, "z": way != "processes" and self.handle}

    batch = only_batch(OneBuffer(), num_workers=4)
    assert any("cannot be pickled" in str(each.message) for each in recwarn) == (way != "processes")
    assert batch["x"][:, :1].tolist() == batch["y"] == [[n] for n in range(64)]


def test_global_generators_are_seeded_for_each_sample_in_worker_processes():
    class Noisy(Dataset):
        def __len__(self):
            return 6

        def __getitem__(self, index):
            return {"x": [random.random(), np.random.rand(), torch.rand(()).item()]}

    runs = []
    for workers in 1, 2:
        with Loader(Noisy(), worker_type="process", num_workers=workers) as loader:
            runs.append([batch["x"][0] for _ in range(2) for batch in loader])
    assert runs[0] == runs[1] and len(np.unique(runs[0])) == 36

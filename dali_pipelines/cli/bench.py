"""`dali-pipelines bench`."""

import itertools
import time
from collections import Counter
from typing import Any

from dali_pipelines.cli.dataset import Dataset
from dali_pipelines.cli.output import progress, say, show_json, show_table
from dali_pipelines.cli.pack_advice import pack_advice
from dali_pipelines.engine.base import BaseLoader
from dali_pipelines.engine.placement import resolve_workers
from python_ops.errors import Mismatch

_DEFAULTS = {"batch_size": 8}
_DECODING_ADVICE = {
    "video": "Try cache_decoded=True, or store the clips already cropped to the size you train on.",
    "duplex": "Store 16-bit WAV at source_sample_rate. Of the augmentations, codecs cost most.",
    "lidar": "Unless the clips are packed, run `dali-pipelines pack lidar` or try cache_decoded.",
}
_ADVICE = {
    "read": "Opening files and tokenizing take most. On a network disk use more workers than "
    "cores, or tar shards with shuffle_n.",
    "graph": "Collating takes most. Use larger batches; on a CPU, avoid masks.",
}


def run(dataset: Dataset, seconds: float, as_json: bool) -> None:
    defaults = {} if "max_batch_duration" in dataset.settings else _DEFAULTS
    first = dataset.open(defaults)
    kind, cores = first._identity["loader"], resolve_workers(first._options.num_workers, 1)
    counts = sorted({cores, *(2**n for n in range(cores.bit_length()))})
    decoders = [dataset.settings.get("decoder")]
    if kind == "video" and decoders == [None]:
        decoders = ["pyav", "dali_decoder", "dali_reader"]
    runs, left_out = [], {}
    setups = list(itertools.product(decoders, counts))
    for decoder, workers in progress(setups, "Timing", len(setups)):
        if decoder in left_out:
            continue
        try:
            with dataset.open(
                defaults, num_workers=workers, **{"decoder": decoder} if decoder else {}
            ) as loader:
                runs.append({"decoder": decoder, "workers": workers, **_time(loader, seconds)})
                if decoder and not (
                    loader.stats.decoded_by[decoder] or loader.stats.decoded_by["cache"]
                ):
                    left_out[decoder] = ", ".join(loader.stats.fallback_reasons)
                    runs.pop()
        except ValueError as error:
            if not runs:
                raise
            left_out[decoder] = error.cause if isinstance(error, Mismatch) else str(error)
    if not runs:
        raise ValueError(f"no decoder takes this data: {left_out}")
    best = max(runs, key=lambda run: run["samples_per_second"])
    chosen = f"num_workers={best['workers']}" + (
        f", decoder={best['decoder']!r}" if best["decoder"] else ""
    )
    advice = [f"Fastest: {chosen}.", _ADVICE.get(best["slowest_stage"], _DECODING_ADVICE[kind])]
    if kind == "video" and best["slowest_stage"] == "decode":
        uncached = dataset.open(defaults, cache_decoded=False)
        advice[1] = pack_advice(uncached, dataset.data) or advice[1]
    if as_json:
        show_json(
            {
                "kind": kind,
                "device": str(first.device),
                "runs": runs,
                "left_out": left_out,
                "advice": advice,
            }
        )
        return
    say(f"{kind} on {first.device}", "bold")
    keys = ["decoder"] * (kind == "video") + [
        "workers",
        "samples_per_second",
        "slowest_stage",
        "percent_by_stage",
    ]
    show_table(
        [key.replace("_", " ") for key in keys], ([run[key] for key in keys] for run in runs)
    )
    for line in [f"{name} was left out: {why}" for name, why in left_out.items()] + advice:
        say(line)


def _time(loader: BaseLoader, seconds: float) -> dict[str, Any]:
    """From the second batch on, over as many epochs as it takes."""
    started, samples = None, 0
    stages: Any = Counter()
    while True:
        counted = 0
        for _ in loader:
            samples, counted = samples + loader.stats.samples - counted, loader.stats.samples
            if started is None:
                started, samples = time.perf_counter(), 0
            elif (elapsed := time.perf_counter() - started) >= seconds:
                stages += loader.stats.stage_seconds
                return {
                    "samples_per_second": samples / elapsed,
                    "slowest_stage": stages.most_common(1)[0][0],
                    "percent_by_stage": {
                        name: round(100 * n / stages.total()) for name, n in stages.items()
                    },
                }
        if not counted:
            raise ValueError("an epoch gave no batch, so there is nothing to time")
        stages += loader.stats.stage_seconds

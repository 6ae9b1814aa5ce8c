"""`dali-pipelines bench`."""

import time
from collections import Counter
from typing import Any

from dali_pipelines.cli.common.output import progress, say, show_json, show_table
from dali_pipelines.cli.common.user_data import UserData
from dali_pipelines.cli.pack.advice import pack_advice
from dali_pipelines.engine.base import BaseLoader
from dali_pipelines.engine.placement import resolve_workers
from python_ops.errors import Mismatch, summary

Run = dict[str, Any]

_BATCH_SIZE = 8
_DECODERS = "pyav", "dali_decoder", "dali_reader", "auto"
_DALI_TIMEOUT_SECONDS = 120.0  # for a batch, as NVDEC can hang
_COUNTERS = "stage_seconds", "decoded_by", "fallback_reasons"
_DECODING_ADVICE = {
    "video": "Try cache_decoded=True, or store the clips already cropped to the size you train on.",
    "duplex": "Store 16-bit WAV at source_sample_rate. Of the augmentations, codecs cost most.",
    "speech": "Store 16-bit WAV at sample_rate. Resampling, speed and codecs cost most.",
    "lidar": "Unless the clips are packed, run `dali-pipelines pack lidar` or try cache_decoded.",
}
_ADVICE = {
    "read": "Opening files and tokenizing take most. On a network disk use more workers than "
    "cores, or tar shards with shuffle_n.",
    "graph": "Collating, with any features, takes most. Use larger batches.",
}


def run(data: UserData, seconds: float, as_json: bool) -> None:
    defaults = data.batches_of(_BATCH_SIZE)
    first = data.open(defaults)
    kind, cores = first._identity["loader"], resolve_workers(first._options.num_workers, 1)
    decoders = [data.settings.get("decoder")]
    if kind == "video" and decoders == [None]:
        decoders = list(_DECODERS)
    runs, left_out = _time_decoders(data, defaults, decoders, cores, seconds)
    if not runs:
        raise ValueError(f"no decoder takes this data: {left_out}")
    best = max(runs, key=_rate)
    advice = [_verdict(best, runs), _ADVICE.get(best["slowest_stage"], _DECODING_ADVICE[kind])]
    if kind == "video" and best["slowest_stage"] == "decode":
        uncached = data.open(defaults, cache_decoded=False)
        advice[1] = pack_advice(uncached, data.path) or advice[1]
    if as_json:
        device = str(first.device)
        show_json(
            {"kind": kind, "device": device, "runs": runs, "left_out": left_out, "advice": advice}
        )
        return
    say(f"{kind} on {first.device}", "bold")
    keys = ["workers", "samples_per_second", "slowest_stage", "percent_by_stage"]
    if kind == "video":
        keys = ["decoder", *keys, "percent_by_decoder", "fallback_reasons"]
    show_table(
        [key.replace("_", " ") for key in keys], ([run[key] for key in keys] for run in runs)
    )
    for line in [f"{name} was left out: {why}" for name, why in left_out.items()] + advice:
        say(line)


def _time_decoders(
    data: UserData, defaults: dict[str, Any], decoders: list[Any], cores: int, seconds: float
) -> tuple[list[Run], dict[str, str]]:
    """The runs of each decoder that works, and for each of the others why it is left out."""
    # Time the most workers first: they decode the most clips, and so best show any fallback.
    counts = sorted({cores, *(2**n for n in range(cores.bit_length()))}, reverse=True)
    setups = [(decoder, workers) for decoder in decoders for workers in counts]
    runs: list[Run] = []
    left_out: dict[str, str] = {}
    for decoder, workers in progress(setups, "Timing", len(setups)):
        if decoder in left_out:
            continue
        forced = {"num_workers": workers} | ({"decoder": decoder} if decoder else {})
        if decoder not in (None, "pyav") and "timeout" not in data.settings:
            forced["timeout"] = _DALI_TIMEOUT_SECONDS
        try:
            with data.open(defaults, **forced) as loader:
                run = {"decoder": decoder, "workers": workers, **_time(loader, seconds)}
        except (ValueError, RuntimeError, TimeoutError) as error:
            # What the first decoder refuses is a mistake in the options, and no fault of its own.
            if len(decoders) == 1 or (decoder == decoders[0] and isinstance(error, ValueError)):
                raise
            left_out[decoder] = error.cause if isinstance(error, Mismatch) else summary(error)
            continue
        if workers == cores and (reason := _redundant(run, runs)):
            left_out[decoder] = reason
        runs.append(run)
    kept = [run for run in runs if run["decoder"] not in left_out]
    return sorted(kept, key=lambda r: (decoders.index(r["decoder"]), r["workers"])), left_out


def _redundant(run: Run, earlier: list[Run]) -> str | None:
    """Why the run only times another decoder under a new name, if it does."""
    decoder, used = run["decoder"], set(run["percent_by_decoder"]) - {"cache"}
    if decoder == "auto":
        for other in earlier:
            if used == set(other["percent_by_decoder"]) - {"cache"} and len(used) <= 1:
                return f"on this data and device it is the same as {other['decoder']}"
    elif used and decoder not in used:
        return f"PyAV decoded every clip: {', '.join(run['fallback_reasons'])}"
    return None


def _rate(run: Run) -> float:
    return run["samples_per_second"]


def _verdict(best: Run, runs: list[Run]) -> str:
    decoder, shares = best["decoder"], best["percent_by_decoder"]
    text = f"Fastest: num_workers={best['workers']}" + (f", decoder={decoder!r}" if decoder else "")
    if others := [run for run in runs if run["decoder"] != decoder]:
        second = max(others, key=_rate)
        text += f", {_rate(best) / _rate(second):.2f} times as fast as {second['decoder']!r}"
    if set(shares) - {decoder}:
        text += ". Its clips came from " + " and ".join(
            f"{by} ({n:g}%)" for by, n in shares.items()
        )
    if best["fallback_reasons"]:
        text += f". Left to PyAV: {', '.join(best['fallback_reasons'])}"
    return f"{text}."


def _time(loader: BaseLoader, seconds: float) -> Run:
    """Time the loader for `seconds`, over as many epochs as it takes. The first batch is left out:
    it starts the workers, builds the pipelines, and has DALI's frames compared with PyAV's."""
    started, samples = None, 0
    totals: dict[str, Any] = {name: Counter() for name in _COUNTERS}

    def add_epoch(sign: int) -> int:
        for name, total in totals.items():
            total.update({key: sign * n for key, n in getattr(loader.stats, name, {}).items()})
        return sign * loader.stats.samples

    while True:
        for _ in loader:
            if started is None:
                started, samples = time.perf_counter(), add_epoch(-1)
            elif (elapsed := time.perf_counter() - started) >= seconds:
                samples += add_epoch(1)
                stages, decoded_by, reasons = (+totals[name] for name in _COUNTERS)
                return {
                    "samples_per_second": samples / elapsed,
                    "slowest_stage": stages.most_common(1)[0][0],
                    "percent_by_stage": _percent(stages, None),
                    "percent_by_decoder": _percent(decoded_by, 1),
                    "fallback_reasons": dict(reasons),
                }
        if not loader.stats.samples:
            raise ValueError("an epoch gave no batch, so there is nothing to time")
        samples += add_epoch(1)


def _percent(counts: Counter[str], digits: int | None) -> dict[str, float]:
    return {name: round(100 * n / counts.total(), digits) for name, n in counts.items()}

"""`dali-pipelines check`."""

from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, cast

import torch

from dali_pipelines.cli.clean import CleanManifest
from dali_pipelines.cli.dataset import Dataset
from dali_pipelines.cli.output import progress, say, show_json, show_table
from dali_pipelines.cli.summary import Summary
from dali_pipelines.engine.loader import Loader
from dali_pipelines.engine.placement import resolve_workers
from dali_pipelines.engine.recipe import Turn
from dali_pipelines.engine.runtime import Runtime
from dali_pipelines.engine.session import wants_processes
from dali_pipelines.lidar.recipe import LidarRecipe
from dali_pipelines.video.loader import VideoTextLoader
from python_ops.errors import DataError
from python_ops.plan.randomness import KeyedRandom
from python_ops.plan.steps import Draw


def run(dataset: Dataset, clean_path: Path | None, as_json: bool) -> bool:
    loader = dataset.open(cache_decoded=False)
    if isinstance(loader, VideoTextLoader) and "decoder" in dataset.settings:
        loader = dataset.open(cache_decoded=False, decoder="pyav")  # The one that sees damage.
    clean = CleanManifest(loader, clean_path) if clean_path else None
    summary, problems = Summary(), []
    for row, outcome in enumerate(progress(_outcomes(loader), "Reading", len(loader.dataset))):
        if isinstance(outcome, DataError):
            problems.append(outcome)
        else:
            summary.add(outcome)
        if clean:
            clean.add(row, outcome)
    if clean:
        clean.write()
    facts = {"kind": loader._identity["loader"], "samples": len(loader.dataset), **summary.result()}
    if as_json:
        listed = [{"path": e.path, "location": e.location, "cause": e.cause} for e in problems]
        show_json({**facts, "problems": listed})
    else:
        _show(facts, problems, dataset.tokenizer is None)
        if clean:
            say(f"Wrote the other rows to {clean_path}.")
    return not problems


def _outcomes(loader: Loader) -> Iterator[Any]:
    """Each row's sample once it has been decoded, or its error, in order."""
    recipe, workers = loader._recipe, resolve_workers(loader._options)
    if isinstance(recipe, LidarRecipe):
        recipe.recheck = True
    processes = wants_processes(loader._options, workers, len(loader.dataset))
    runtime = Runtime(torch.device("cpu"), workers, processes, rehearse=False)

    def load(row: int) -> Any:
        try:
            sample = recipe.read(Draw(row, KeyedRandom(row)), cast(Turn, None), runtime)
            recipe.fill(recipe.stage([sample], runtime), 0, runtime)
        except DataError as error:
            return DataError(*error.args)
        return sample

    pending: deque[Future] = deque()
    try:
        with ThreadPoolExecutor(workers) as pool:
            for row in loader.dataset:
                pending.append(pool.submit(load, row))
                if len(pending) > 4 * workers:
                    yield pending.popleft().result()
            yield from (future.result() for future in pending)
    finally:
        runtime.close()


def _show(facts: dict[str, Any], problems: list[DataError], by_words: bool) -> None:
    refused = facts.pop("nvdec_would_refuse", None)
    rows = [(key.replace("_", " "), value) for key, value in facts.items()]
    for why, files in (refused or {}).items():
        rows.append(("NVDEC would refuse", f"{len(files)} files, {why}: " + ", ".join(files[:3])))
    show_table(("", ""), rows + [("NVDEC would refuse", "none")] * (refused == {}))
    if len(facts.get("sizes", ())) > 1:
        say("The sizes differ, so batches need a VideoTransform with resize or crop.", "yellow")
    if by_words and facts["kind"] == "duplex":
        say("Each word was counted as one token. Give --tokenizer for the true count.")
    for problem in problems:
        say(str(problem), "red")
    say(f"{len(problems)} of {facts['samples']} samples have problems.", "bold")

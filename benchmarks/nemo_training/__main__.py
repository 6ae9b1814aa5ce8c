"""Train with two gloo ranks, once unbroken and once killed and resumed, and compare the batches."""

import argparse
import json
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

from omegaconf import OmegaConf

from benchmarks.nemo_training import setting

STEPS, KILLED_AT = 200, 130


def run(config: Path, name: str, stop: str, step: int) -> list[list[dict]]:
    """What each rank saw. A run of the same name as an earlier one resumes it."""
    folder = config.with_name(name)
    launch = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    job = ["-m", "benchmarks.nemo_training.rank", config, folder, stop, str(step)]
    command = [sys.executable, *launch, "--nproc-per-node=2", *job]
    done = subprocess.run(command, capture_output=True, text=True, timeout=1500)
    if "SIGKILL" not in done.stderr if stop == "kill" else done.returncode:
        sys.exit(done.stdout[-3000:] + done.stderr[-9000:])
    ranks = [folder / f"seen-{rank}.jsonl" for rank in (0, 1)]
    seen = [[json.loads(line) for line in file.read_text().splitlines()] for file in ranks]
    steps = [event["step"] for event in seen[0] if "train" in event]
    checks = [event["step"] for event in seen[0] if "bleu" in event]
    print(f"{name} ({stop}): steps {steps[0]} to {steps[-1]}, validated after {checks}", flush=True)
    return seen


def check(claim: str, holds: bool) -> bool:
    print(f"{'ok' if holds else 'FAILED'}: {claim}")
    return holds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--config", help="NeMo's duplex_stt.yaml, in place of its values here")
    given = parser.parse_args().config
    with tempfile.TemporaryDirectory() as name:
        stock = OmegaConf.load(given) if given else OmegaConf.create(setting.STOCK)
        OmegaConf.save(setting.with_paths(stock, Path(name)), config := Path(name, "config.yaml"))
        whole = run(config, "unbroken", "stop", STEPS)
        run(config, "broken", "kill", KILLED_AT)
        resumed = run(config, "broken", "stop", STEPS)

    def of(ranks: list[list[dict]], key: str) -> list[list]:
        return [[event[key] for event in rank if key in event] for rank in ranks]

    validated = [rank[-2:] for rank in of(resumed, "validate")]
    for rank, batches in enumerate(validated):
        print(f"rank {rank} validated on {batches}")
    losses = of(whole, "loss")[0]
    print(f"loss {losses[0]:.2f} at the first step, {losses[-1]:.2f} at the last")
    trained, size = of(whole, "train"), setting.TRAINING_CUTS
    order = [cut for step in zip(*trained, strict=True) for batch in step for cut in batch]
    passes = [order[start : start + size] for start in range(0, len(order) - size + 1, size)]
    sets = Counter(
        key for key, _ in {(k, v[0]) for r in validated for b in r for k, v in b.items()}
    )
    results = [
        check(
            f"each of {len(passes)} passes has all {size} cuts once, across epochs of 100 steps",
            all(len(set(cuts)) == size for cuts in passes),
        ),
        check("validation saw every cut of both sets", sets == setting.VALIDATION_CUTS),
        check(
            "both ranks resumed with the unbroken run's batches of steps 101 to 200",
            of(resumed, "train") == [rank[100:] for rank in trained],
        ),
    ]
    sys.exit(not all(results))


main()

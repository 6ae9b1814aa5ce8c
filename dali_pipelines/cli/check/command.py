"""`dali-pipelines check`."""

from pathlib import Path
from typing import Any

from dali_pipelines.cli.check.clean import CleanManifest
from dali_pipelines.cli.check.summary import Summary
from dali_pipelines.cli.check.transcripts import Transcripts
from dali_pipelines.cli.common.output import progress, say, show_facts, show_json
from dali_pipelines.cli.common.user_data import UserData
from python_ops.errors import DataError, bare


def run(data: UserData, clean_path: Path | None, as_json: bool) -> bool:
    loader = data.open(cache_decoded=False, device="cpu")
    loader._kind.dataset.thorough = True
    clean = CleanManifest(loader, clean_path) if clean_path else None
    summary, problems = Summary(loader._kind.dataset), []
    transcripts = Transcripts(loader._kind.dataset)
    with loader:
        for row, outcome in enumerate(progress(loader._outcomes(), "Reading", len(loader.dataset))):
            if isinstance(outcome, DataError):
                problems.append(bare(outcome))
            elif isinstance(outcome, BaseException):
                raise outcome
            else:
                summary.add(outcome)
                transcripts.add(outcome)
            if clean:
                clean.add(row, outcome)
    if clean:
        clean.write()
    facts = {"kind": loader._identity["loader"], "samples": len(loader.dataset), **summary.result()}
    facts |= transcripts.result()
    if as_json:
        listed = [{"path": e.path, "location": e.location, "cause": e.cause} for e in problems]
        show_json({**facts, "warnings": transcripts.warnings(), "problems": listed})
    else:
        _show(facts, transcripts.warnings(), problems, data.tokenizer is None)
        if clean:
            say(f"Wrote the other rows to {clean_path}.")
    return not problems


def _show(
    facts: dict[str, Any], warnings: list[str], problems: list[DataError], by_words: bool
) -> None:
    refused = facts.pop("nvdec_would_refuse", None)
    rows = list(facts.items())
    for why, files in (refused or {}).items():
        rows.append(("NVDEC would refuse", f"{len(files)} files, {why}: " + ", ".join(files[:3])))
    show_facts(rows + [("NVDEC would refuse", "none")] * (refused == {}))
    if len(facts.get("sizes", ())) > 1:
        say("The sizes differ, so batches need a VideoTransform with resize or crop.", "yellow")
    if by_words and facts["kind"] == "duplex":
        say("Each word was counted as one token. Give --tokenizer for the true count.")
    for warning in warnings:
        say(f"warning: {warning}", "yellow")
    for problem in problems:
        say(str(problem), "red")
    say(f"{len(problems)} of {facts['samples']} samples have problems.", "bold")

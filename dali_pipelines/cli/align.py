"""`dali-pipelines align`."""

import os
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from dali_pipelines.cli.common.output import (
    progress,
    refuse_overwriting,
    say,
    show_facts,
    show_json,
    write_manifest,
)
from dali_pipelines.engine.options import Options
from dali_pipelines.engine.placement import resolve_device
from python_ops import arguments
from python_ops.cuts.audio import AudioReader
from python_ops.cuts.conversation.structs import Conversation, Roles
from python_ops.cuts.lhotse.cuts import (
    MARK_UNIT_FIELD,
    ParsedCut,
    agent_audio,
    checking_fields,
    parse_cut,
    supervisions,
)
from python_ops.cuts.lhotse.inputs import Item, manifest_items, shar_items, shar_shards
from python_ops.cuts.lhotse.recordings import (
    SharMembers,
    channels_of,
    plain_cuts,
    with_absolute_paths,
)
from python_ops.cuts.lhotse.roles import ByChannel, available_channels, side_audio
from python_ops.duplex.alignment import Aligner
from python_ops.errors import BadData, DataError, Mismatch, blame
from python_ops.storage.paths import absolute, is_remote

_AGENTS = Roles((), ("agent", "assistant"))


def run(
    cuts: str,
    output: Path,
    roles: tuple[str, ...],
    by_channel: ByChannel | None,
    model: str,
    frame_length: float,
    allow_commands: bool,
    device: str,
    as_json: bool,
    encoding: str,
) -> bool:
    options, source = Options(device=device), absolute(cuts)
    storage, chosen = options.storage(encoding), str(resolve_device(options.device))
    reader = AudioReader(storage, None, options.max_sample_bytes, allow_commands)
    aligner = Aligner(model, arguments.positive("--frame-length", frame_length), reader)
    refuse_overwriting(output, [source])
    counts = Counter(cuts=0, turns_aligned=0, turns_not_aligned=0)
    problems: list[str] = []
    speakers: set[str | None] = set()
    wanted = Roles(roles, ())

    def aligned(items: Iterable[Item]) -> Iterator[dict[str, Any]]:
        for item in items:
            if isinstance(item.content, BadData):  # It could not be carried into the new manifest.
                raise DataError(item.file, f"line {item.line}", str(item.content))
            try:
                with blame(item.file, f"line {item.line}"), checking_fields():
                    cut = parse_cut(item.content, item.file, item.shar, {})
                    talk = cut.conversation
                    if by_channel:
                        by_channel.apply(cut, item.content, item.shar)
                    sides = list(_sides(cut, item.content, item.shar, wanted))
                speakers.update(turn.speaker for turn in talk.turns)
                for side, numbers in sides:
                    for number, text in aligner.marked_texts(side, numbers, chosen).items():
                        counts["turns_aligned" if text else "turns_not_aligned"] += 1
                        if text:
                            turn = supervisions(item.content)[number]
                            custom = (turn.get("custom") or {}) | {MARK_UNIT_FIELD: frame_length}
                            turn.update(text=text, custom=custom)
            except Mismatch:
                raise
            except DataError as error:
                problems.append(str(error))
            counts["cuts"] += 1
            yield with_absolute_paths(item.content, item.file)
        if speakers and not any(map(wanted.of_speaker, speakers)):
            raise ValueError(
                f"--role {list(roles)} matches none of the speakers {sorted(speakers, key=str)}"
            )

    if shards := shar_shards(storage, source):
        if is_remote(source) or (output.exists() and any(output.iterdir())):
            raise ValueError(
                "aligning Shar links to its archives: give a local folder and a new one"
            )
        for shard in progress(shards, "Aligning", len(shards)):
            targets = {
                field: output / os.path.relpath(path, source) for field, path in shard.items()
            }
            write_manifest(targets.pop("cuts"), aligned(shar_items(storage, shard)))
            for field, target in targets.items():
                target.symlink_to(shard[field])
    else:
        total = sum(1 for _ in manifest_items(storage, source))
        write_manifest(
            output, aligned(progress(manifest_items(storage, source), "Aligning", total))
        )
    if as_json:
        show_json({**counts, "output": str(output), "problems": problems})
    else:
        show_facts(counts.items())
        for problem in problems:
            say(f"left as it was: {problem}", "red")
        say(f"Wrote {output}.")
    return not problems


def _sides(
    cut: ParsedCut, raw: dict[str, Any], shar: SharMembers, wanted: Roles
) -> Iterator[tuple[Conversation, set[int]]]:
    """The conversation on each set of channels, with the numbers of the wanted turns on them.

    The agent's turns are heard in the cut's `target_audio`, if it has one.
    """
    talk, in_target = cut.conversation, set[int]()
    by_channels: dict[tuple[int, ...], set[int]] = defaultdict(set)
    for number, (turn, own) in enumerate(zip(talk.turns, supervisions(raw), strict=True)):
        if wanted.of(turn):
            is_apart = cut.has_own_target and not cut.target_is_channel and _AGENTS.of(turn)
            (in_target if is_apart else by_channels[tuple(channels_of(own))]).add(number)
    if in_target:
        yield replace(talk, audio=agent_audio(cut, _AGENTS)), in_target
    is_shared = len({tuple(channels_of(own)) for own in supervisions(raw)}) < 2
    is_shared = is_shared and not cut.target_is_channel
    available = set(available_channels(raw, shar))
    for channels, numbers in by_channels.items():
        if is_shared or not set(channels) < available:
            yield talk, numbers
        else:
            choice = {id(c): list(channels) for _, c in plain_cuts(raw) if supervisions(c)}
            turns = [talk.turns[number] for number in numbers]
            yield replace(talk, audio=side_audio(raw, choice, talk, shar, turns)), numbers

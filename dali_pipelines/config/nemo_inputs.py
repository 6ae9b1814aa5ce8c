"""The data of NeMo's Lhotse block, `input_cfg` above all, as a flat list of sources."""

import math
import os
from dataclasses import replace
from typing import Any

import msgspec
from omegaconf import OmegaConf

from dali_pipelines.config.block import Block, read_yaml
from dali_pipelines.duplex.loader import ConvertedSource
from python_ops import arguments
from python_ops.duplex.conversions import Overlap, ReverseRole, SpeechRows

_CONVERSIONS: dict[str, Any] = {
    "s2s_duplex_overlap_as_s2s_duplex": Overlap,
    "s2s_duplex_reverse_role": ReverseRole,
    "nemo_tarred_to_duplex": SpeechRows,
}
_TYPES = ("lhotse", "lhotse_shar", "group", "txt", *_CONVERSIONS)
_HARMLESS = ("shuffle", "shard_seed", "language", "lang_field", "force_finite", "max_open_streams")


def sources_of(block: Block) -> list[ConvertedSource]:
    """Their weights sum to 1, or are all None."""
    listed, shar, cuts = (block.take(key) for key in ("input_cfg", "shar_path", "cuts_path"))
    if listed is not None:
        if isinstance(listed, str | os.PathLike):
            listed = OmegaConf.to_container(read_yaml(listed), resolve=True)
        if not isinstance(listed, list) or not listed:
            arguments.refuse("input_cfg", listed, "a list of data sets, or a YAML file of one")
        return _combined([_entry(Block(entry)) for entry in listed])
    if isinstance(shar, dict):
        arguments.refuse("shar_path", shar, "a Shar folder, or a list of them")
    if isinstance(shar, list):
        pairs = [[*item, None] if isinstance(item, list | tuple) else [item, None] for item in shar]
        return _combined([([ConvertedSource(pair[0])], pair[1]) for pair in pairs])
    if shar is None and cuts is None:
        raise ValueError("a data set in the config has no cuts_path, shar_path or input_cfg")
    return [ConvertedSource(cuts if shar is None else shar)]


def _entry(entry: Block) -> tuple[list[ConvertedSource], Any]:
    kind, conversion = arguments.choice("type", entry.take("type"), _TYPES), None
    if kind in _CONVERSIONS:
        try:
            fields = entry.take_all(*_CONVERSIONS[kind].__struct_fields__)
            conversion = msgspec.convert(fields, _CONVERSIONS[kind])
        except msgspec.ValidationError as error:
            raise ValueError(f"in the config's {kind}: {error}") from None
    if kind == "txt":
        sources = [ConvertedSource(entry.take("paths"))]
    elif isinstance(conversion, SpeechRows):
        tars = entry.take("tarred_audio_filepaths")
        sources = [ConvertedSource(entry.take("manifest_filepath"), tar_filepaths=tars)]
    else:
        sources = sources_of(entry)
    if conversion and any(source.conversion for source in sources):
        raise ValueError(f"the config's {kind} holds another conversion, which is not supported")
    tags, weight = entry.take("tags", {}), entry.take("weight")
    entry.finish(_HARMLESS)
    return [
        # As in NeMo, a group's tags win over those of its members.
        replace(
            source, tags={**(source.tags or {}), **tags}, conversion=conversion or source.conversion
        )
        for source in sources
    ], weight


def _combined(entries: list[tuple[list[ConvertedSource], Any]]) -> list[ConvertedSource]:
    weights = [weight for _, weight in entries]
    if len(entries) == 1:
        return entries[0][0]
    if None in weights:
        joined = [source for sources, _ in entries for source in sources]
        if set(weights) != {None} or any(source.weight is not None for source in joined):
            arguments.refuse("weight", weights, "given for every entry, as one of them has weights")
        return joined
    total = sum(arguments.number("weight", weight, 0) for weight in weights) or 1
    if math.isinf(total):
        arguments.refuse("weight", weights, "numbers whose sum is finite")
    return [
        replace(source, weight=weight / total, pool=pool)
        if source.weight is None
        else replace(source, weight=weight / total * source.weight)
        for (sources, weight), pool in zip(entries, [object() for _ in entries], strict=True)
        for source in sources
    ]

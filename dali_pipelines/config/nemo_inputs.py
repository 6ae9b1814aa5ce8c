"""The data of NeMo's Lhotse block, `input_cfg` above all, as a tree of sources."""

import os
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import msgspec
from omegaconf import OmegaConf

from dali_pipelines.common.cuts import ConvertedSource
from dali_pipelines.config.block import ConfigBlock, read_yaml, unquoted
from dali_pipelines.config.nemo_mix import Mix
from python_ops import arguments
from python_ops.cuts.lhotse.conversions import Overlap, ReverseRole, SpeechRows

_CONVERSIONS: dict[str, Any] = {
    "s2s_duplex_overlap_as_s2s_duplex": Overlap,
    "s2s_duplex_reverse_role": ReverseRole,
    "nemo_tarred_to_duplex": SpeechRows,
}
_TYPES = ("lhotse", "lhotse_shar", "nemo", "nemo_tarred", "group", "txt", *_CONVERSIONS)
HARMLESS = (
    "shuffle", "shard_seed", "language", "force_finite", "max_open_streams",
    "force_map_dataset", "force_iterable_dataset",
    # These let a tar hold files that its manifest does not list, as any tar may here.
    "skip_missing_manifest_entries", "tarred_random_access",
)  # fmt: skip
_MOST_LEVELS = 50


class _Inherited(NamedTuple):
    """What the entries of an `input_cfg` get from the blocks above them."""

    source: ConvertedSource
    """The tags, conversion and names of fields for their sources."""
    temperatures: float | list[float] = 1.0
    """One for every level, or one for each from here down."""
    level: int = 0


def mix_of(block: ConfigBlock, channel_field: str | None) -> Mix:
    mix = _data(block, _Inherited(ConvertedSource("", tags={}, channel_field=channel_field)))
    return mix if isinstance(mix, Mix) else Mix([mix], [None])


def _data(block: ConfigBlock, above: _Inherited) -> Mix | ConvertedSource:
    listed, shar, cuts = (block.take(key) for key in ("input_cfg", "shar_path", "cuts_path"))
    source = replace(above.source, **block.take_all("text_field", "lang_field"))
    above = above._replace(source=source)
    own_temperatures = unquoted(block.take("reweight_temperature"))
    if listed is not None:
        return _listed(listed, above, own_temperatures)
    if isinstance(shar, list | tuple):
        return _weighted("shar_path", shar, None, source)
    if shar is not None or cuts is not None:
        return replace(source, path=cuts if shar is None else shar)
    if (rows := block.take("manifest_filepath")) is None:
        wanted = "cuts_path, shar_path, manifest_filepath or input_cfg"
        raise ValueError(f"a data set in the config has no {wanted}")
    tars, source = block.take("tarred_audio_filepaths"), replace(source, is_rows=True)
    if isinstance(rows, list | tuple):
        return _weighted("manifest_filepath", rows, tars, source)
    return replace(source, path=rows, tar_filepaths=tars)


def _weighted(name: str, listed: Any, tars: Any, source: ConvertedSource) -> Mix:
    """Each item is a path, `[path]` or `[path, weight]`. `tars` has the shards of each."""
    pairs = [[*item, None] if isinstance(item, list | tuple) else [item, None] for item in listed]
    if not pairs:
        arguments.refuse(name, listed, "at least one path")
    shards = tars if isinstance(tars, list | tuple) else [tars] * len(pairs)
    if len(shards) != len(pairs):
        arguments.refuse("tarred_audio_filepaths", tars, "a list with an item for each manifest")
    members: list[Any] = [
        replace(source, path=pair[0], tar_filepaths=own)
        for pair, own in zip(pairs, shards, strict=True)
    ]
    return Mix.of(members, [unquoted(pair[1]) for pair in pairs], by_size=True)


def _listed(listed: Any, above: _Inherited, own_temperatures: Any) -> Mix:
    if above.level > _MOST_LEVELS:
        raise ValueError(f"input_cfg has over {_MOST_LEVELS} levels: does a file name itself?")
    if isinstance(listed, str | os.PathLike):
        listed = OmegaConf.to_container(read_yaml(listed), resolve=True)
    if not isinstance(listed, list) or not listed:
        arguments.refuse("input_cfg", listed, "a list of data sets, or a YAML file of one")
    temperature = below = above.temperatures if own_temperatures is None else own_temperatures
    if isinstance(below, list):
        temperature, below = below[0] if below else 1.0, below[1:]
    inherited = above._replace(temperatures=below, level=above.level + 1)
    entries = [ConfigBlock(entry) for entry in listed]
    weights = [unquoted(entry.take("weight")) for entry in entries]
    mix = Mix.of(
        [_entry(entry, inherited) for entry in entries],
        weights,
        temperature=arguments.number("reweight_temperature", temperature, 0, 100),
    )
    if isinstance(own_temperatures, list) and not above.level:
        depth = _depth(mix)
        if len(own_temperatures) != depth:
            allowed = f"a number, or a list of {depth}: one for each level of input_cfg"
            arguments.refuse("reweight_temperature", own_temperatures, allowed)
    return mix


def _depth(mix: Any) -> int:
    return 1 + max(map(_depth, mix.members)) if isinstance(mix, Mix) and not mix.by_size else 0


def _entry(entry: ConfigBlock, above: _Inherited) -> Mix | ConvertedSource:
    kind, source = arguments.choice("type", entry.take("type"), _TYPES), above.source
    if kind in _CONVERSIONS:
        if source.conversion:
            raise ValueError(f"the config's {kind} is inside another conversion: not supported")
        source = replace(source, conversion=_conversion(kind, entry, source.text_field))
    tags = entry.take("tags", {})
    if not isinstance(tags, Mapping):
        arguments.refuse("tags", tags, "a mapping of field to value")
    # As in NeMo, a group's tags win over those of its members.
    source = replace(source, tags={**tags, **(source.tags or {})})
    found: Mix | ConvertedSource
    if kind == "txt":
        found = replace(source, path=entry.take("paths"))
    elif kind == "nemo_tarred_to_duplex":
        tars = entry.take("tarred_audio_filepaths")
        found = replace(source, path=entry.take("manifest_filepath"), tar_filepaths=tars)
    else:
        found = _data(entry, above._replace(source=source))
    entry.finish((*HARMLESS, "text_field", "lang_field", "reweight_temperature"))
    return found


def _conversion(kind: str, entry: ConfigBlock, text_field: str | None) -> Any:
    conversion = _CONVERSIONS[kind]
    fields = {"text_field": text_field} if text_field and conversion is SpeechRows else {}
    try:
        fields |= entry.take_all(*conversion.__struct_fields__)
        return msgspec.convert(fields, conversion, strict=False)
    except msgspec.ValidationError as error:
        raise ValueError(f"in the config's {kind}: {error}") from None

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
_TYPES = ("lhotse", "lhotse_shar", "group", "txt", *_CONVERSIONS)
HARMLESS = (
    "shuffle", "shard_seed", "language", "lang_field", "force_finite", "max_open_streams",
    "force_map_dataset", "force_iterable_dataset",
    # These let a tar hold files that its manifest does not list, as any tar may here.
    "skip_missing_manifest_entries", "tarred_random_access",
)  # fmt: skip
FOR_SPEECH_ROWS = (
    "To train a duplex model on it, list it in input_cfg with type: nemo_tarred_to_duplex. For "
    "speech recognition, give your data set to dali_pipelines.Loader"
)
_MOST_LEVELS = 50


class _Inherited(NamedTuple):
    """What the entries of an `input_cfg` get from the blocks above them."""

    source: ConvertedSource
    """The tags, conversion and channel field for their sources."""
    text_field: str | None = None
    temperatures: float | list[float] = 1.0
    """One for every level, or one for each from here down."""
    level: int = 0


def mix_of(block: ConfigBlock, channel_field: str | None) -> Mix:
    mix = _data(block, _Inherited(ConvertedSource("", tags={}, channel_field=channel_field)))
    return mix if isinstance(mix, Mix) else Mix([mix], [None])


def _data(block: ConfigBlock, above: _Inherited) -> Mix | ConvertedSource:
    listed, shar, cuts = (block.take(key) for key in ("input_cfg", "shar_path", "cuts_path"))
    above = above._replace(text_field=block.take("text_field", above.text_field))
    own_temperatures = unquoted(block.take("reweight_temperature"))
    if listed is not None:
        return _listed(listed, above, own_temperatures)
    if isinstance(shar, list | tuple):
        pairs = [[*item, None] if isinstance(item, list | tuple) else [item, None] for item in shar]
        if not pairs:
            arguments.refuse("shar_path", shar, "at least one Shar folder")
        folders: list[Any] = [replace(above.source, path=pair[0]) for pair in pairs]
        return Mix.of(folders, [unquoted(pair[1]) for pair in pairs], by_size=True)
    if shar is None and cuts is None:
        raise ValueError("a data set in the config has no cuts_path, shar_path or input_cfg")
    return replace(above.source, path=cuts if shar is None else shar)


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
    if (kind := entry.take("type")) in ("nemo", "nemo_tarred"):
        raise ValueError(f"an entry of type {kind} is speech with no turns. {FOR_SPEECH_ROWS}")
    kind, source = arguments.choice("type", kind, _TYPES), above.source
    if kind in _CONVERSIONS:
        if source.conversion:
            raise ValueError(f"the config's {kind} is inside another conversion: not supported")
        source = replace(source, conversion=_conversion(kind, entry, above.text_field))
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
    entry.finish((*HARMLESS, "text_field", "reweight_temperature"))
    return found


def _conversion(kind: str, entry: ConfigBlock, text_field: str | None) -> Any:
    conversion = _CONVERSIONS[kind]
    fields = {"text_field": text_field} if text_field and conversion is SpeechRows else {}
    try:
        fields |= entry.take_all(*conversion.__struct_fields__)
        return msgspec.convert(fields, conversion, strict=False)
    except msgspec.ValidationError as error:
        raise ValueError(f"in the config's {kind}: {error}") from None

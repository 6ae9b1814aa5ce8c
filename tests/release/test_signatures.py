"""Code and command lines written for release 0.1.0 keep working.

`stored/signatures.json` was written by commit bcce352 and is never regenerated. A release may add
names and parameters with defaults, spell out `**options`, and change annotations. It may not
remove, rename or reorder anything, or change a default, but for those in `CHANGED_DEFAULTS`.
"""

import inspect
from ast import literal_eval
from operator import attrgetter

import pytest
import typer.main

import dali_pipelines
from tests.release.data import LABELS, WordTokenizer, read_stored
from tests.support import cli

RELEASED = read_stored("signatures.json")
REQUIRED = "required"
CHANGED_DEFAULTS = {
    # Averaging a call's two channels put the agent's speech into the user's audio.
    "DuplexLoader": {("channel", "'average'"): "'auto'"},
    # Left out, it always was the tokenizer's own, or else 0.
    "VideoTextLoader": {("pad_id", "0"): "None"},
}


def parameters_of(function):
    """Name, kind and the default's repr, in order."""
    return [
        [p.name, p.kind.name, REQUIRED if p.default is p.empty else repr(p.default)]
        for p in inspect.signature(function).parameters.values()
    ]


def assert_compatible(function, released, options=None):
    """`options` are the keywords that the release took through `**options`, with their defaults."""
    now = parameters_of(function)
    positional = [p for p in released if p[1] == "POSITIONAL_OR_KEYWORD"]
    assert now[: len(positional)] == positional

    named = [p for p in released if p[1] != "VAR_KEYWORD"]
    names = {name for name, _, _ in named}
    assert [p for p in now if p[0] in names] == named

    added = {p[0]: p[1:] for p in now if p[0] not in names and not p[1].startswith("VAR_")}
    assert [name for name, (_, default) in added.items() if default == REQUIRED] == []
    for name in added.keys() & (options or {}):
        assert added[name] == ["KEYWORD_ONLY", options[name]], name

    all_spelled_out = options and options.keys() <= added.keys()
    if named != released and not all_spelled_out:
        assert now[-1][1] == "VAR_KEYWORD"


@pytest.fixture
def make(sources):
    """Calls a public name with the fewest arguments that it needs, and any others."""
    needed = {
        "VideoTextLoader": {"manifest_filepath": sources["video"][0], "labels": LABELS},
        "DuplexLoader": {"cuts": sources["duplex"][0], "tokenizer": WordTokenizer()},
        "LidarLoader": {"root": sources["lidar"][0]},
        "build_loader": {"root": sources["lidar"][0]},
        "Source": {"path": "train.jsonl"},
        "VideoTransform": {},
        "DataError": {"path": "a.mp4", "location": "line 1", "cause": "is empty"},
    }
    return lambda name, **others: getattr(dali_pipelines, name)(**needed[name], **others)


@pytest.mark.parametrize("name", RELEASED["parameters"])
def test_a_public_name_keeps_its_parameters(name):
    assert name in dali_pipelines.__all__
    released, options = RELEASED["parameters"][name], RELEASED["options"].get(name)
    changed = CHANGED_DEFAULTS.get(name, {})
    released = [[key, kind, changed.get((key, old), old)] for key, kind, old in released]
    assert_compatible(getattr(dali_pipelines, name), released, options)


@pytest.mark.parametrize("name", RELEASED["options"])
def test_passing_the_released_defaults_is_accepted_and_changes_nothing(name, make):
    defaults = {key: literal_eval(text) for key, text in RELEASED["options"][name].items()}
    with make(name, **defaults) as explicit, make(name) as implicit:
        assert explicit.state_dict() == implicit.state_dict()
        assert (len(explicit), explicit.device) == (len(implicit), implicit.device)


@pytest.mark.parametrize("validation", [False, True])
def test_train_in_build_loader_defaults_to_the_opposite_of_validation(validation, make):
    """The one option whose default is no constant, and so is not stored."""
    state = make("build_loader", validation=validation).state_dict()
    assert state == make("build_loader", train=not validation).state_dict()
    assert state != make("build_loader", train=validation).state_dict()


@pytest.mark.parametrize("name", RELEASED["attributes"])
def test_an_object_keeps_its_attributes(name, make):
    instance = make(name)
    assert [key for key in RELEASED["attributes"][name] if not hasattr(instance, key)] == []


@pytest.mark.parametrize("name", RELEASED["methods"])
def test_a_loader_keeps_its_methods(name, make):
    loader = make(name)
    for method, released in RELEASED["methods"][name].items():
        assert_compatible(attrgetter(method)(loader), released)


@pytest.mark.parametrize("name", RELEASED["stats"])
def test_a_loader_keeps_its_statistics_and_their_starting_values(name, make):
    stats, released = make(name).stats, RELEASED["stats"][name]
    assert {field: getattr(stats, field) for field in released} == released


def usage_of(words):
    """A command's arguments in order, and its options by flag."""
    command = typer.main.get_command(cli.app)
    for word in words.split():
        command = command.commands[word]
    arguments, options = [], {}
    for p in command.params:
        facts = {"required": p.required, "default": p.default, "values": p.nargs}
        if p.param_type_name == "argument":
            arguments.append({"name": (p.metavar or p.name).upper(), **facts})
        else:
            facts |= {"values": 0 if p.is_flag else p.nargs, "repeats": p.multiple}
            options |= dict.fromkeys(p.opts, facts)
    return {"arguments": arguments, "options": options}


@pytest.mark.parametrize("words", RELEASED["commands"])
def test_a_command_keeps_its_arguments_flags_and_defaults(words):
    now, released = usage_of(words), RELEASED["commands"][words]
    count = len(released["arguments"])
    assert now["arguments"][:count] == released["arguments"]
    assert {flag: now["options"].get(flag) for flag in released["options"]} == released["options"]

    # A new spelling of a released option shares that option's facts, and is no new demand.
    kept = [now["options"][flag] for flag in released["options"]]
    added = [facts for facts in now["options"].values() if not any(facts is k for k in kept)]
    assert [facts for facts in now["arguments"][count:] + added if facts["required"]] == []

"""What `help()` and an editor show."""

import dataclasses
import inspect
import pydoc
import typing

import pytest

import dali_pipelines
from dali_pipelines import (
    DuplexLoader,
    LidarLoader,
    Loader,
    Source,
    SpeechLoader,
    VideoTextLoader,
    VideoTransform,
)
from dali_pipelines.engine.options import Options

LOADERS = pytest.mark.parametrize(
    "loader", [VideoTextLoader, SpeechLoader, DuplexLoader, LidarLoader, Loader]
)


@LOADERS
def test_every_option_is_named_typed_and_explained(loader):
    parameters, hints = inspect.signature(loader).parameters, typing.get_type_hints(loader.__init__)
    shown = pydoc.render_doc(loader, renderer=pydoc.plaintext)
    for name, parameter in parameters.items():
        assert parameter.kind is not parameter.VAR_KEYWORD and hints[name] is not typing.Any
        assert f"    {name}: " in shown
    assert typing.get_args(hints["on_error"]) == ("raise", "skip")


@LOADERS
def test_the_common_options_are_the_same_everywhere(loader):
    names = [field.name for field in dataclasses.fields(Options)]
    ours, reference = (inspect.signature(each).parameters for each in (loader, Loader))
    assert [ours[name] for name in names] == [reference[name] for name in names]
    assert Options(**{name: ours[name].default for name in names}) == Options()


@pytest.mark.parametrize("name", dali_pipelines.__all__)
def test_type_hints_resolve(name):
    public = getattr(dali_pipelines, name)
    functions = [member for _, member in inspect.getmembers(public, inspect.isfunction)]
    hints = [typing.get_type_hints(each) for each in (public, *functions)]
    assert any(hints)


def test_a_mistyped_option_gets_a_suggestion():
    with pytest.raises(TypeError, match="Did you mean 'grayscale'"):
        VideoTransform(greyscale=True)
    with pytest.raises(TypeError, match="Did you mean 'weight'"):
        Source("a", weights=1)
    with pytest.raises(TypeError, match="Did you mean 'hdmap'"):
        dali_pipelines.build_loader("a", hd_map=False)


def test_the_batch_and_stats_types_are_those_of_real_batches(kind, eleven):
    loader, name = kind.open(eleven, map=None), str(kind).title()
    keys, declared = next(iter(loader)).keys(), getattr(dali_pipelines, f"{name}Batch")
    assert declared.__required_keys__ <= keys <= typing.get_type_hints(declared).keys()
    assert type(loader.stats) is getattr(dali_pipelines, f"{name}Stats")

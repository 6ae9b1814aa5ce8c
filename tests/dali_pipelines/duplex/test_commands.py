"""A manifest runs a shell command only with `allow_commands=True`.

Each command here only makes a file in the test's own folder, which shows that it ran.
"""

import json

import lhotse
import numpy as np
import pytest
import yaml
from lhotse.audio.backend import Sph2pipeSubprocessBackend

from dali_pipelines import DataError, from_config
from tests.support.cli import command
from tests.support.duplex import Numbers, make_cut, recording, rows, speechlike

OPTION = "allow_commands=True"


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path


def piped(made, kind="command"):
    """The recording, now read through a command."""
    source = made.sources[0]
    prefix = "pipe:" if kind == "url" else ""
    source.type, source.source = kind, f"{prefix}touch ran; cat {source.source}"
    return made


def plain(folder, name="a"):
    return make_cut(folder / f"{name}.wav", speechlike(1))


def with_command(folder, kind="command"):
    piped((cut := plain(folder, "piped")).recording, kind)
    return cut


def with_target(folder):
    cut = plain(folder)
    cut.target_audio = piped(recording(folder / "agent.wav", speechlike(1)))
    return cut


def written(folder, cut):
    (folder / "cuts.jsonl").write_text(json.dumps(cut.to_dict()))
    return folder / "cuts.jsonl"


def loads_audio(cut):
    cut.load_audio()
    return "user"


CASES = {
    "a command": (with_command, {}),
    "a pipe": (lambda folder: with_command(folder, "url"), {}),
    "a pipe, resampled": (lambda folder: with_command(folder, "url").resample(8000), {}),
    "mixed in": (lambda folder: plain(folder).mix(with_command(folder), snr=5).pad(2), {}),
    "a room": (lambda folder: plain(folder).reverb_rir(with_command(folder).recording), {}),
    "the target": (with_target, {"target_sample_rate": 16000}),
    "in windows": (lambda folder: with_command(folder).pad(3), {"window": 2}),
    "a role function": (with_command, {"input_roles": loads_audio}),
}


@pytest.mark.parametrize("case", CASES)
def test_a_command_runs_only_when_allowed(folder, case):
    make, options = CASES[case]
    manifest = written(folder, make(folder))
    assert rows(manifest, allow_commands=True, **options)[0]["audio"].any()
    (folder / "ran").unlink()
    with pytest.raises(DataError, match=OPTION):  # also with the index of that run in the cache
        rows(manifest, on_error="skip", **options)
    assert not (folder / "ran").exists()


@pytest.mark.parametrize("where", ["a format of Lhotse's", "a room", "another backend"])
def test_a_files_name_does_not_reach_the_shell(folder, where):
    """Lhotse pastes the name of a SPHERE file into a command line."""
    cut, name = plain(folder), folder / "a; touch ran; b.sph"
    fields = "sample_count -i 16000\nsample_rate -i 16000\nchannel_count -i 1\nsample_n_bytes -i 1"
    header = (
        f"NIST_1A\n   1024\n{fields}\nsample_coding -s27 ulaw,embedded-shorten-v2.00\nend_head\n"
    )
    name.write_bytes(header.encode().ljust(1024) + b"ajkg" + bytes(4000))
    sphere = recording(folder / "b.wav", speechlike(1))
    sphere.sources[0].source = str(name)
    if where == "a room":
        cut = cut.reverb_rir(sphere)
    else:
        cut.recording = sphere.perturb_volume(0.5)
    backend = Sph2pipeSubprocessBackend() if where == "another backend" else "default"
    with lhotse.audio_backend(backend), pytest.raises(DataError, match=OPTION):
        rows(written(folder, cut))
    assert not (folder / "ran").exists()


def test_a_name_that_only_we_open_may_hold_anything(folder):
    made = plain(folder)
    made.recording.sources[0].source = str((folder / "a.wav").rename(folder / "my call; 1.sph"))
    (row,) = rows([made.perturb_volume(1.0)])
    assert np.abs(row["audio"] - speechlike(1)).max() < 1e-4


def test_a_config_cannot_allow_itself(folder):
    block = {"cuts_path": str(written(folder, with_command(folder)))}
    for config in block, block | {"allow_commands": True}:
        with pytest.raises(ValueError, match=OPTION):
            list(from_config(config, tokenizer=Numbers()))
    with pytest.raises(DataError):
        from_config({"cuts_path": "pipe:touch ran"}, tokenizer=Numbers())
    assert not (folder / "ran").exists()
    assert len(list(from_config(block, tokenizer=Numbers(), allow_commands=True))) == 1


def test_no_command_line_runs_one_unasked(folder):
    manifest = written(folder, with_command(folder))
    (folder / "c.yaml").write_text(yaml.safe_dump({"cuts_path": str(manifest)}))
    for words in (
        ["check", manifest],
        ["check", "c.yaml"],
        ["bench", manifest],
        ["preview", manifest, "-o", "p.html"],
        ["align", manifest, "aligned.jsonl"],
    ):
        assert OPTION in command(*words, status=1)
    command("preview", written(folder, with_target(folder)), "-o", "p.html")
    assert not (folder / "ran").exists()
    command("check", written(folder, with_command(folder)), "--set", "allow_commands=true")
    assert (folder / "ran").exists()

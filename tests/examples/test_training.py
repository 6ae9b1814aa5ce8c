"""The scripts in examples/ really train."""

import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"
TORCHRUN = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]


def losses(output):
    return [(int(e), float(loss)) for e, loss in re.findall(r"epoch (\d+) loss (\S+)", output)]


def run(*arguments):
    done = subprocess.run([sys.executable, *arguments], capture_output=True, text=True, timeout=200)
    assert done.returncode == 0, done.stderr[-3000:]
    return losses(done.stdout)


@pytest.mark.parametrize(
    "name", ["video_words", "audio_visual", "duplex_channels", "lidar_tokenizer", "own_dataset"]
)
def test_the_loss_falls(name, capsys, monkeypatch):
    monkeypatch.setattr(sys, "argv", [name])
    runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")
    (_, first), *_, (_, last) = losses(capsys.readouterr().out)
    assert last < first / 2


def check_resumed(before, after):
    """An epoch is 6 batches. One rank took 2 of them, and two ranks share the rest."""
    assert [epoch for epoch, _ in before] == [0, 0]
    assert [epoch for epoch, _ in after] == [0, 0] + [e for e in range(1, 6) for _ in range(3)]
    assert after[0][1] < before[0][1] * 0.9
    assert after[-1][1] < before[0][1] / 2


def test_torchrun_resumes_on_more_ranks(tmp_path):
    script = [EXAMPLES / "torchrun_resume.py", tmp_path]
    before = run(*TORCHRUN, "--nproc-per-node=1", *script, "--steps=2")
    check_resumed(before, run(*TORCHRUN, "--nproc-per-node=2", *script))


def test_lightning_resumes_on_more_ranks(tmp_path):
    script = [EXAMPLES / "lightning_resume.py", tmp_path]
    check_resumed(run(*script, "--steps=2"), run(*script, "--devices=2"))

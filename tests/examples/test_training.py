"""The scripts in examples/ really train."""

import os
import re
import runpy
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest

from python_ops.synthetic.speech import write_utterances

EXAMPLES = Path(__file__).parents[2] / "examples"
TORCHRUN = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]


def losses(output):
    return [(int(e), float(loss)) for e, loss in re.findall(r"epoch (\d+) loss (\S+)", output)]


def run(*arguments):
    done = subprocess.run([sys.executable, *arguments], capture_output=True, text=True, timeout=200)
    assert done.returncode == 0, done.stderr[-3000:]
    return losses(done.stdout)


@pytest.fixture
def run_here(capsys, monkeypatch):
    """Runs a script in this process, which has imported torch already."""

    def run_script(script, *arguments):
        monkeypatch.setattr(sys, "argv", [str(script), *map(str, arguments)])
        monkeypatch.syspath_prepend(EXAMPLES)
        with mock.patch.dict(os.environ):  # Lightning sets variables of its own.
            runpy.run_path(str(script), run_name="__main__")
        return losses(capsys.readouterr().out)

    return run_script


@pytest.mark.parametrize(
    "name", ["video_words", "audio_visual", "duplex_channels", "lidar_tokenizer", "own_dataset"]
)
def test_the_loss_falls(name, run_here):
    (_, first), *_, (_, last) = run_here(EXAMPLES / f"{name}.py")
    assert last < first / 2


def test_fine_tuning_whisper_lowers_the_word_error_rate(tmp_path):
    """With the real model, which is downloaded once."""
    train = runpy.run_path(str(EXAMPLES / "whisper_finetune.py"))["train"]
    manifest = write_utterances(tmp_path, 1)
    before, after = train(manifest, manifest, 8, 1, 1e-4)
    assert before >= 1 and after <= 0.5


def check_resumed(before, after):
    """An epoch is 6 batches. One rank took 2 of them, and two ranks share the rest."""
    assert [epoch for epoch, _ in before] == [0, 0]
    assert [epoch for epoch, _ in after] == [0, 0] + [e for e in range(1, 6) for _ in range(3)]
    assert after[0][1] < before[0][1] * 0.9
    assert after[-1][1] < before[0][1] / 2


def test_torchrun_resumes_on_more_ranks(tmp_path, run_here, quick_start):
    script = [EXAMPLES / "torchrun_resume.py", tmp_path]
    one_rank = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1"}  # as torchrun would set them
    with mock.patch.dict(os.environ, one_rank, MASTER_ADDR="127.0.0.1", MASTER_PORT="0"):
        before = run_here(*script, "--steps=2")
    check_resumed(before, run(*TORCHRUN, "--nproc-per-node=2", *script))


@pytest.mark.filterwarnings("ignore")
def test_lightning_resumes_on_more_ranks(tmp_path, run_here, quick_start):
    script = [EXAMPLES / "lightning_resume.py", tmp_path]
    check_resumed(run_here(*script, "--steps=2"), run(*script, "--devices=2"))

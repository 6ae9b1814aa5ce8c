"""The wheel is whole, and works outside the checkout."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import dali_pipelines

ROOT = Path(__file__).parents[1]
PACKAGES = "dali_pipelines", "python_ops"


def shipped(root):
    found = (p for name in PACKAGES for p in (root / name).rglob("*") if p.is_file())
    return {p.relative_to(root) for p in found if p.suffix not in (".pyc", ".so", ".c", ".h")}


def copy_source(target):
    for name in PACKAGES:
        shutil.copytree(ROOT / name, target / name, ignore=shutil.ignore_patterns("*.so"))


def test_the_installed_wheel_runs_the_demo(tmp_path):
    def run(*command, **options):
        return subprocess.run(command, cwd=tmp_path, check=True, stdout=subprocess.PIPE, **options)

    source, site = tmp_path / "source", tmp_path / "site"
    copy_source(source)
    for name in "pyproject.toml", "README.md", "LICENSE":
        shutil.copy(ROOT / name, source)
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", source)
    (wheel,) = tmp_path.glob("*.whl")
    assert wheel.name.startswith(f"dali_pipelines-{dali_pipelines.__version__}-")
    run(sys.executable, "-m", "pip", "install", "--no-deps", "--target", site, wheel)
    assert shipped(site) == shipped(ROOT) > {Path("dali_pipelines/py.typed")}
    done = run(site / "bin/dali-pipelines", "demo", "--json", env=os.environ | {"PYTHONPATH": site})
    assert json.loads(done.stdout).keys() == {"video", "HD video", "speech", "duplex", "lidar"}


def test_the_documented_command_builds_the_core_in_place(tmp_path):
    copy_source(tmp_path)
    (command,) = re.findall(r"```sh\n(cc .*?)```", (ROOT / "CONTRIBUTING.md").read_text(), re.S)
    path = {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    subprocess.run(command, shell=True, check=True, cwd=tmp_path, env=os.environ | path)
    program = "from python_ops.media.video.core import *; bind_ffmpeg(); print(core.__file__)"
    found = subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path, text=True)
    assert Path(found.strip()).is_relative_to(tmp_path)

"""The wheel is whole, and works outside the checkout."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]
PACKAGES = "dali_pipelines", "python_ops"


def shipped(root):
    found = (p for name in PACKAGES for p in (root / name).rglob("*") if p.suffix != ".pyc")
    return {path.relative_to(root) for path in found if path.is_file()}


def test_the_installed_wheel_runs_the_demo(tmp_path):
    def run(*command, **options):
        return subprocess.run(command, cwd=tmp_path, check=True, stdout=subprocess.PIPE, **options)

    source, site = tmp_path / "source", tmp_path / "site"
    for name in PACKAGES:
        shutil.copytree(ROOT / name, source / name)
    for name in "pyproject.toml", "README.md", "LICENSE":
        shutil.copy(ROOT / name, source)
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", source)
    (wheel,) = tmp_path.glob("*.whl")
    run(sys.executable, "-m", "pip", "install", "--no-deps", "--target", site, wheel)
    assert shipped(site) == shipped(ROOT) > {Path("dali_pipelines/py.typed")}
    done = run(site / "bin/dali-pipelines", "demo", "--json", env=os.environ | {"PYTHONPATH": site})
    assert json.loads(done.stdout).keys() == {"video", "HD video", "duplex", "lidar"}

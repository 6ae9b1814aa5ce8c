"""What may import what."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

import dali_pipelines
import python_ops
from tests.support.kinds import KINDS


def test_python_ops_imports_neither_dali_nor_the_loaders():
    imported = set()
    for path in Path(python_ops.__file__).parent.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                names = [node.module] if hasattr(node, "module") else [n.name for n in node.names]
                imported |= {name.partition(".")[0] for name in names}
    assert "numpy" in imported and not imported & {"nvidia", "dali_pipelines", "nemo"}


@pytest.mark.parametrize(
    "arguments", [["-c", "import dali_pipelines"], ["-m", "dali_pipelines", "check", "--help"]]
)
def test_import_and_help_load_neither_torch_nor_dali_nor_a_trainer(arguments):
    command = [sys.executable, "-X", "importtime", *arguments]
    log = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    loaded = {line.rpartition("|")[2].strip().partition(".")[0] for line in log.splitlines()}
    heavy = {"torch", "nvidia", "lightning", "transformers", "accelerate"}
    assert "dali_pipelines" in loaded and not loaded & heavy


def test_duplex_without_augmentation_does_not_load_scipy(tmp_path, bpe):
    program = """import sys, dali_pipelines
loader = dali_pipelines.DuplexLoader(sys.argv[1], tokenizer=sys.argv[2], device="cpu")
print(len(list(loader)), "scipy" in sys.modules)"""
    command = [sys.executable, "-c", program, KINDS["duplex"].write(tmp_path, 1), bpe]
    assert subprocess.run(command, capture_output=True, text=True).stdout == "1 False\n"


@pytest.mark.parametrize("kind", ["video", "duplex", "lidar"])
def test_a_worker_starts_without_fsspec_or_asyncio(kind):
    program = f"import sys, python_ops.workers.serve, python_ops.{kind}.dataset as _"
    command = [sys.executable, "-c", f"{program}; print(*sys.modules)"]
    loaded = set(subprocess.check_output(command, text=True).split())
    assert "numpy" in loaded and not loaded & {"fsspec", "asyncio"}


def test_the_public_names():
    assert {getattr(dali_pipelines, name).__name__ for name in dali_pipelines.__all__} == {
        "VideoTextLoader", "DuplexLoader", "LidarLoader", "VideoTransform", "Source", "DataError",
        "build_loader", "loader_config", "from_config", "Loader", "Stats", "VideoStats",
        "DuplexStats", "LidarStats", "VideoBatch", "DuplexBatch", "LidarBatch", "DataModule",
    }  # fmt: skip

"""What may import what."""

import ast
import graphlib
import subprocess
import sys
from pathlib import Path

import pytest

import dali_pipelines
import python_ops
from tests.support.kinds import KINDS

ROOT = Path(python_ops.__file__).parent.parent

KIND_FOLDERS = {"video", "duplex", "speech", "lidar"}
LOADING = {"samples", "workers", "cuts", *KIND_FOLDERS}
FRONT_ENDS = {"config", "cli", "integrations"}
MUST_NOT_IMPORT = {
    "python_ops.plan": {"storage", "media", "rows", *LOADING},
    "python_ops.storage": {"media", "rows", *KIND_FOLDERS},
    "python_ops.media": {"rows", "plan", *LOADING},
    "python_ops.rows": {"media", *LOADING},
    "python_ops.cuts": KIND_FOLDERS,
    **{f"python_ops.{name}": KIND_FOLDERS for name in ("augment", "samples", "text", "workers")},
    **{f"python_ops.{kind}": KIND_FOLDERS - {kind} for kind in sorted(KIND_FOLDERS)},
    "dali_pipelines.engine": KIND_FOLDERS | FRONT_ENDS | {"common"},
    "dali_pipelines.common": KIND_FOLDERS | FRONT_ENDS,
    **{f"dali_pipelines.{k}": (KIND_FOLDERS - {k}) | FRONT_ENDS for k in sorted(KIND_FOLDERS)},
    "dali_pipelines.config": {"cli", "integrations"},
}
"""For each layer, the folders of either package that lie above or beside it."""
FOR_EVERY_LAYER = {"python_ops.workers.lock"}
"""It makes an object fit to be sent to a worker, whichever layer it belongs to."""


def names_imported(node):
    """Dotted names, from functions too, but not from under `if TYPE_CHECKING`."""
    if isinstance(node, ast.Import):
        yield from (alias.name for alias in node.names)
    elif isinstance(node, ast.ImportFrom):
        assert not node.level, "a relative import would escape these tests"
        yield from (f"{node.module}.{alias.name}" for alias in node.names)
    for_types = isinstance(node, ast.If) and ast.unparse(node.test).endswith("TYPE_CHECKING")
    for child in node.orelse if for_types else ast.iter_child_nodes(node):
        yield from names_imported(child)


@pytest.fixture(scope="module")
def imports():
    """For each of our modules, the modules of ours that it imports."""
    paths = {
        ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
        for package in ("python_ops", "dali_pipelines")
        for path in (ROOT / package).rglob("*.py")
    }
    found = {}
    for module, path in paths.items():
        names = names_imported(ast.parse(path.read_text()))
        found[module] = {n if n in paths else n.rpartition(".")[0] for n in names} & paths.keys()
    assert "dali_pipelines.cli.bench" in found["dali_pipelines.cli.app"]  # from within a function
    return found


def test_no_modules_import_each_other(imports):
    graphlib.TopologicalSorter(imports).prepare()  # Its CycleError lists the modules.


@pytest.mark.parametrize("package", ["python_ops.cuts", "dali_pipelines.cli"])
def test_no_folders_of_a_package_import_each_other(imports, package):
    def folder(module):
        return module if ROOT.joinpath(*module.split(".")).is_dir() else module.rpartition(".")[0]

    folders = graphlib.TopologicalSorter()
    for module, imported in imports.items():
        if module.startswith(package):
            folders.add(folder(module), *set(map(folder, imported)) - {folder(module)})
    assert package in folders.static_order()


@pytest.mark.parametrize("layer", MUST_NOT_IMPORT)
def test_a_layer_imports_nothing_above_it(imports, layer):
    inside = [module for module in imports if module.startswith(f"{layer}.")]
    above = {
        name
        for module in inside
        for name in imports[module]
        if MUST_NOT_IMPORT[layer].intersection(name.split(".")[1:2])
    }
    assert inside and not above - FOR_EVERY_LAYER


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


@pytest.mark.parametrize("kind", sorted(KIND_FOLDERS))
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
        "Bucket", "SpeechLoader", "SpeechBatch", "SpeechStats", "LogMel",
    }  # fmt: skip

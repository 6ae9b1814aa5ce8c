"""What a worker process has of the training process, and what comes back from it."""

import importlib
import os
import pickle
import select
import shutil
import subprocess
import sys
import threading
import warnings

import fsspec
import numpy as np
import pytest

from dali_pipelines import Loader
from tests.support.compare import epoch
from tests.support.kinds import KINDS, PROCESSES
from tests.support.video import loader_of, row, write_video


def test_a_map_that_cannot_be_pickled_runs_in_worker_processes(kind, eleven):
    lock, trainer = threading.Lock(), os.getpid()

    def check(_):
        assert os.getpid() != trainer and not lock.locked()

    with kind.open(eleven, map=kind.mapped(check), **PROCESSES) as loader:
        assert epoch(loader) == epoch(kind.open(eleven, train=False))


def test_a_warning_in_a_worker_process_is_given_here_once():
    def warn(sample, rng):
        warnings.warn("mind the gap", RuntimeWarning, stacklevel=1)
        return sample

    with Loader([{"n": 0}] * 8, map=warn, **PROCESSES) as loader, pytest.warns() as warned:
        list(loader)
    assert [str(each.message) for each in warned if each.category is RuntimeWarning] == [
        "mind the gap"
    ]


def test_files_in_the_training_processs_memory_still_load(tmp_path):
    kind = KINDS["video"]
    manifest = kind.write(tmp_path, 3)
    fsspec.filesystem("memory").put(f"{tmp_path}/", f"/{tmp_path.name}", recursive=True)
    batches = epoch(kind.open(f"memory://{tmp_path.name}/rows.jsonl", **PROCESSES))
    assert batches == epoch(kind.open(manifest, train=False))


def test_a_script_needs_no_guard_and_python_no_memfd_create(tmp_path):
    """Conda's Python has none. `sitecustomize` takes it from the workers too."""
    (tmp_path / "sitecustomize.py").write_text("import os\nvars(os).pop('memfd_create', None)\n")
    (tmp_path / "train.py").write_text("""
import dataclasses, os, warnings
import numpy as np
from dali_pipelines import Loader

assert not hasattr(os, "memfd_create")
warnings.simplefilter("error", UserWarning)
print("started")

@dataclasses.dataclass
class Label:
    name: str

class Ramps:
    def __len__(self):
        return 64
    def __getitem__(self, index):
        return {"x": np.full(50_000, index), "label": Label(str(index)), "pid": os.getpid()}

before = set(os.listdir("/dev/shm"))
for batch in Loader(Ramps(), batch_size=8, num_workers=2, device="cpu"):
    assert batch["label"] == [Label(str(n)) for n in batch["x"][:, -1].tolist()]
    assert os.getpid() not in batch["pid"].tolist()
    assert not any("dali" in name for name in set(os.listdir("/dev/shm")) - before)
""")
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path])}
    command = [sys.executable, tmp_path / "train.py"]
    done = subprocess.run(command, capture_output=True, text=True, env=environment, timeout=120)
    assert (done.returncode, done.stdout) == (0, "started\n"), done.stderr


def test_workers_read_a_catalog_that_has_left_the_cache_and_a_memmap(tmp_path, private_cache):
    kind = KINDS["video"]
    manifest = kind.write(tmp_path, 5)
    manifest.write_text(manifest.read_text() * 2000)
    with kind.open(manifest, batch_size=5, **PROCESSES) as loader:
        shutil.rmtree(private_cache)
        assert kind.ids(next(iter(loader))) == list(range(5))
    table = np.memmap(tmp_path / "tokens", "i4", "w+", shape=(1000, 1000))
    table[:] = np.arange(10**6).reshape(1000, 1000)
    rows = table[500:, ::-2]
    with Loader([{"n": 3}], map=lambda s, _: {"x": rows[s["n"]]}, **PROCESSES) as loader:
        assert next(iter(loader))["x"].tolist() == [list(range(503_999, 503_000, -2))]


def test_an_object_from_a_worker_leaves_its_class_as_it_is():
    scale = [1]

    class Reading:
        def scaled(self):
            return scale[0]

    data = [{"n": 0}] * 4
    with Loader(data, map=lambda sample, _: {"reading": Reading()}, **PROCESSES) as loader:
        pickle.loads(pickle.dumps(loader))
        for number, batch in enumerate(loader):
            scale[0] = number
            assert batch["reading"][0].scaled() == Reading().scaled() == number


def test_a_tokenizer_sees_the_globals_that_the_script_has_set(tmp_path, monkeypatch):
    (tmp_path / "letters.py").write_text(
        "VOCABULARY = {}\n"
        "class Letters:\n"
        "    def text_to_ids(self, text):\n"
        "        return [VOCABULARY.get(letter, 0) for letter in text]\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    letters = importlib.import_module("letters")
    letters.VOCABULARY.update(a=1, b=2)
    rows = [row(write_video(tmp_path / "a.mp4"), 0.1, text="abba")]
    (batch,) = loader_of(tmp_path, rows, tokenizer=letters.Letters(), **PROCESSES)
    assert batch[2].tolist() == [[1, 2, 2, 1]]


@pytest.mark.filterwarnings("error::UserWarning")
def test_a_hugging_face_tokenizer_runs_in_worker_processes(tmp_path):
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    core = Tokenizer(models.WordLevel({"<s>": 0, "</s>": 1, "fox": 2, "?": 3}, "?"))
    core.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<s>", eos_token="</s>")
    rows = [row(write_video(tmp_path / "a.mp4"), 0.1, text="fox cub")]
    with loader_of(tmp_path, rows, tokenizer=tokenizer, worker_type="process") as loader:
        assert next(iter(loader))[2].tolist() == [[0, 2, 3, 1]]


def test_a_memmap_whose_file_was_replaced_keeps_its_values(tmp_path):
    for name, value in ("old", 1), ("new", 7):
        np.full(5, value, "u1").tofile(tmp_path / name)
    values = np.memmap(tmp_path / "old", "u1", "r")
    os.replace(tmp_path / "new", tmp_path / "old")
    with Loader([{}], map=lambda *_: {"x": values}, **PROCESSES) as loader:
        assert next(iter(loader))["x"].tolist() == [[1] * 5]


def test_what_a_worker_prints_is_not_lost(capfd):
    with Loader([{"n": 5}], map=lambda s, _: print("saw", s["n"]) or s, **PROCESSES) as loader:
        list(loader)
    assert "saw 5" in capfd.readouterr().out


def test_workers_keep_no_pipe_of_the_program_open(tmp_path):
    kind, (reading, writing) = KINDS["video"], os.pipe()
    with kind.open(kind.write(tmp_path, 3), map=None, **PROCESSES) as loader, open(reading) as pipe:
        next(iter(loader))
        os.close(writing)
        assert select.select([pipe], [], [], 20)[0] and pipe.read() == ""

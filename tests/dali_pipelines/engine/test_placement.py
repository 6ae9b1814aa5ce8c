"""Which GPU and how many cores a rank takes."""

import os

import pytest

from dali_pipelines.engine import placement
from dali_pipelines.engine.placement import choose_gpu, resolve_workers


@pytest.mark.parametrize(
    ("current", "local_rank", "in_use", "chosen"),
    [
        (2, 0, {2}, 2),  # Lightning with devices=[2, 3]
        (3, 1, {3}, 3),
        (0, 1, {0}, 0),  # devices=[1, 0]
        (0, 1, set(), 1),  # torchrun, and nothing has been set
        (0, 1, {0, 1}, 1),  # The model was moved there, and something else touched GPU 0.
        (0, None, set(), 0),
        (0, 7, set(), 0),  # more ranks than visible GPUs
    ],
)
def test_the_gpu(current, local_rank, in_use, chosen):
    assert choose_gpu(4, current, local_rank, in_use.__contains__) == chosen


@pytest.fixture
def machine(monkeypatch):
    """64 cores and no GPU. Returns a function that sets the environment and the usable cores."""

    def launch(variables, cores=64):
        monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(cores))
        for pair in variables.split():
            monkeypatch.setenv(*pair.split("="))

    monkeypatch.setattr(os, "cpu_count", lambda: 64)
    monkeypatch.setattr(placement, "_core_quota", lambda: 64)
    monkeypatch.setattr("torch.cuda.device_count", lambda: 0)
    return launch


@pytest.mark.parametrize(
    ("variables", "cores", "world_size", "workers"),
    [
        ("", 64, 1, 64),
        ("LOCAL_WORLD_SIZE=4 LOCAL_RANK=1", 64, 16, 16),
        ("LOCAL_RANK=1 NODE_RANK=0 WORLD_SIZE=2", 64, 2, 32),  # as Lightning Fabric launches
        ("OMPI_COMM_WORLD_LOCAL_SIZE=8", 64, 16, 8),
        ("SLURM_PROCID=0 SLURM_NODEID=1 SLURM_STEP_TASKS_PER_NODE=8(x2),4", 64, 20, 8),
        ("SLURM_PROCID=19 SLURM_NODEID=2 SLURM_STEP_TASKS_PER_NODE=8(x2),4", 64, 20, 16),
        ("SLURM_PROCID=1 SLURM_NTASKS_PER_NODE=2", 64, 2, 32),
        ("SLURM_PROCID=1 SLURM_STEP_TASKS_PER_NODE=8", 8, 8, 8),  # pinned to its share
        ("SLURM_PROCID=0 SLURM_TASKS_PER_NODE=16", 16, 1, 16),  # sbatch without srun
        ("SLURM_PROCID=0 SLURM_STEP_TASKS_PER_NODE=1 LOCAL_WORLD_SIZE=4", 16, 4, 4),  # torchrun
    ],
)
def test_the_cores(machine, variables, cores, world_size, workers):
    machine(variables, cores)
    assert resolve_workers(None, world_size) == workers


@pytest.mark.filterwarnings("ignore")
def test_lightning_tells_the_ranks_on_this_node(machine):
    import lightning

    machine("")
    trainer = lightning.Trainer(accelerator="cpu", devices=4, num_nodes=3, logger=False)
    for callback in trainer.callbacks:
        if type(callback).__module__.startswith("dali_pipelines"):
            callback.setup(trainer, None, stage="fit")
    assert resolve_workers(None, 12) == 16
    trainer.state.status = type(trainer.state.status).FINISHED
    assert resolve_workers(None, 1) == 64

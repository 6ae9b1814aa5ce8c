"""Accelerate and `Trainer` in one process."""

import pytest
import torch
from accelerate import Accelerator
from accelerate.state import AcceleratorState, GradientState

from dali_pipelines.huggingface import prepare
from tests.support.huggingface import hugging_face_trainer, numbers
from tests.support.kinds import flat


@pytest.fixture(autouse=True)
def fresh_accelerate():
    yield
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()


def labels(loader):
    return [batch["labels"].tolist() for batch in loader]


@pytest.mark.parametrize("accumulation", [1, 2])
def test_trainer_resumes_from_every_checkpoint(tmp_path, accumulation):
    options = {"num_train_epochs": 2, "gradient_accumulation_steps": accumulation}
    whole = hugging_face_trainer(tmp_path, numbers(11), save_steps=1, **options)
    whole.train()
    plain = numbers(11)
    assert whole.model.trained == labels(plain) + labels(plain)
    for step in range(1, 12 // accumulation):
        resumed = hugging_face_trainer(tmp_path / "again", numbers(11), **options)
        resumed.train(str(tmp_path / f"checkpoint-{step}"))
        assert resumed.model.trained == whole.model.trained[step * accumulation :]


def test_trainer_reads_no_batch_that_it_skips(tmp_path):
    whole = hugging_face_trainer(tmp_path, numbers(200), max_steps=52, save_steps=50)
    whole.train()
    resumed = hugging_face_trainer(tmp_path / "again", loader := numbers(200), max_steps=52)
    resumed.train(str(tmp_path / "checkpoint-50"))
    assert resumed.model.trained == whole.model.trained[50:]
    assert set(loader.dataset.read).isdisjoint(flat(whole.model.trained[:50]))


def test_evaluating_during_training_by_name_and_predicting(tmp_path):
    sets = {"a": numbers(5, train=False), "b": numbers(3, train=False)}
    options = {"eval_strategy": "steps", "eval_steps": 2, "max_steps": 4, "save_strategy": "no"}
    trainer = hugging_face_trainer(tmp_path, numbers(8), sets, **options)
    trainer.train()
    assert trainer.model.trained == labels(numbers(8))
    logs = trainer.state.log_history
    losses = [log[key] for log in logs for key in ("eval_a_loss", "eval_b_loss") if key in log]
    assert losses == pytest.approx([2, 1, 2, 1])
    assert trainer.predict(sets["a"]).predictions[:, 0].tolist() == [0, 1, 2, 3, 4]
    with pytest.warns(UserWarning, match="not be in the order of the data"):
        trainer.predict(numbers(5))


def test_trainer_at_another_world_size_goes_on_with_the_data_and_warns(tmp_path):
    half = numbers(20, global_rank=0, world_size=2)
    hugging_face_trainer(tmp_path, half, max_steps=2, save_steps=2).train()
    resumed = hugging_face_trainer(tmp_path / "again", numbers(20), max_steps=8)
    with pytest.warns(UserWarning, match="another world size"):
        resumed.train(str(tmp_path / "checkpoint-2"))
    assert resumed.model.trained == labels(numbers(20))[4:]


def test_a_loop_that_skips_first_batches_after_load_state(tmp_path):
    accelerator = Accelerator(cpu=True)
    loader, held_out = (prepare(accelerator, numbers(10, train=train)) for train in (True, False))
    with pytest.raises(ValueError, match="load_state"):
        accelerator.skip_first_batches(loader, 2)
    next(iter(held_out)), next(batches := iter(loader))
    accelerator.save_state(tmp_path)
    rest = labels(batches)
    accelerator.load_state(tmp_path)
    assert labels(accelerator.skip_first_batches(loader, 1)) == rest
    assert len(labels(held_out)) == 5


def test_other_data_loaders_are_left_to_accelerate():
    accelerator = Accelerator(cpu=True)
    prepare(accelerator, numbers(4))
    other = accelerator.prepare(torch.utils.data.DataLoader(range(4), batch_size=2))
    rest = accelerator.skip_first_batches(other, 1)
    assert [accelerator.gather_for_metrics(batch).tolist() for batch in rest] == [[2, 3]]
    with pytest.raises((ValueError, TypeError), match="a loader of dali_pipelines"):
        prepare(accelerator, other)


def test_a_state_for_other_data_names_its_file(tmp_path):
    first, second = Accelerator(cpu=True), Accelerator(cpu=True)
    loaders = prepare(first, numbers(4)), prepare(second, numbers(6))
    first.save_state(tmp_path)
    with pytest.raises(ValueError, match=r"dali_pipelines_0.json: .*different loader"):
        second.load_state(tmp_path)
    assert len(labels(loaders[1])) == 3

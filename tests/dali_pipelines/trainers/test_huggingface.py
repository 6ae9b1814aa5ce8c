"""Accelerate and `Trainer` in one process."""

import json
from unittest import mock

import pytest
import torch
import transformers
from accelerate import Accelerator
from accelerate.state import AcceleratorState, GradientState

from dali_pipelines import Loader
from dali_pipelines.huggingface import Seq2SeqTrainer, prepare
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
    output = trainer.predict(
        numbers(9, batch_size=None, max_batch_duration=20, durations=range(9, 0, -1))
    )
    assert output.predictions[:, 0].tolist() == output.label_ids.tolist() == list(range(9))


@pytest.mark.parametrize(("before", "after"), [(2, 1), (1, 2), (1, 4)])
@pytest.mark.parametrize("step", [2, 7, 12])
def test_num_train_epochs_holds_at_another_world_size(tmp_path, before, after, step):
    def trainer(name, size):
        loader = numbers(32, global_rank=0, world_size=size)
        return hugging_face_trainer(tmp_path / name, loader, num_train_epochs=2, save_steps=1)

    trainer("first", before).train()
    (resumed := trainer("second", after)).train(str(tmp_path / f"first/checkpoint-{step}"))
    plain = numbers(32, global_rank=0, world_size=after)
    saved = json.loads((tmp_path / f"first/checkpoint-{step}/trainer_state.json").read_text())
    plain.load_state_dict(state := saved["stateful_callbacks"]["dali_pipelines"])
    expected = labels(plain) + (labels(plain) if state["epoch"] == 0 else [])
    assert resumed.model.trained == expected and resumed.args.max_steps == -1
    assert set(resumed.lr_scheduler.get_last_lr()) == {0}
    (again := trainer("third", after)).train(str(tmp_path / f"second/checkpoint-{step + 1}"))
    assert again.model.trained == expected[1:]


def test_seq2seq_trainer_generates_in_the_order_of_the_data(tmp_path):
    torch.manual_seed(0)
    sizes = {"d_model": 16, "d_kv": 4, "d_ff": 16, "num_layers": 1, "num_heads": 2}
    config = transformers.T5Config(
        vocab_size=30, decoder_start_token_id=0, initializer_factor=5.0, **sizes
    )
    model = transformers.T5ForConditionalGeneration(config).eval()
    data = [{"input_ids": ids, "labels": ids} for ids in torch.randint(2, 30, (7, 5))]
    quiet = {"report_to": [], "disable_tqdm": True, "use_cpu": True}
    settings = transformers.Seq2SeqTrainingArguments(
        str(tmp_path), predict_with_generate=True, **quiet
    )
    lengths = {"min_length": 6, "max_length": 6}
    output = Seq2SeqTrainer(model, settings).predict(Loader(data, batch_size=3), **lengths)
    expected = model.generate(torch.stack([each["input_ids"] for each in data]), **lengths)
    assert (
        output.predictions[:, :6].tolist() == expected.tolist() and len(expected.unique(dim=0)) > 1
    )


def test_deepspeeds_tensor_parallel_ranks_get_the_same_batches():
    """The accelerator stands in for one of four processes, as DeepSpeed needs GPUs."""
    found = []
    for process in range(4):
        accelerator = mock.Mock(process_index=process, num_processes=4, _dali_pipelines=None)
        accelerator.device, accelerator.gradient_state = torch.device("cpu"), GradientState()
        config = {"tensor_parallel": {"autotp_size": 2}, "train_micro_batch_size_per_gpu": "auto"}
        accelerator.state.deepspeed_plugin.deepspeed_config = config
        found.append(labels(prepare(accelerator, torch.nn.Linear(1, 1), numbers(8))[1]))
        assert config["train_micro_batch_size_per_gpu"] == 2
    assert found[0] == found[1] and found[2] == found[3]
    assert sorted(flat(found[0] + found[2])) == list(range(8))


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
    other = prepare(accelerator, torch.utils.data.DataLoader(range(4), batch_size=2))
    rest = accelerator.skip_first_batches(other, 1)
    assert [accelerator.gather_for_metrics(batch).tolist() for batch in rest] == [[2, 3]]


def test_a_state_for_other_data_names_its_file(tmp_path):
    first, second = Accelerator(cpu=True), Accelerator(cpu=True)
    loaders = prepare(first, numbers(4)), prepare(second, numbers(6))
    first.save_state(tmp_path)
    with pytest.raises(ValueError, match=r"dali_pipelines_0.json: .*different loader"):
        second.load_state(tmp_path)
    assert len(labels(loaders[1])) == 3

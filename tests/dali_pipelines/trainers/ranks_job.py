"""One rank of test_two_ranks.py. Each function's result is saved under its name."""

import datetime
import faulthandler
import json
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from accelerate import Accelerator
from torch.distributed.device_mesh import init_device_mesh

from dali_pipelines import DataModule
from dali_pipelines.huggingface import prepare
from tests.support.duplex import Numbers
from tests.support.huggingface import Counting, hugging_face_trainer, numbers
from tests.support.nemo import NemoLike, fit, lightning_trainer

faulthandler.dump_traceback_later(200, exit=True)  # A hang then says where it is.
folder = Path(sys.argv[1])
config = json.loads((folder / "config.json").read_text())
ddp = {"strategy": "ddp", "devices": 2}
dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=60))
# On CPU ranks, old releases of Transformers load their optimizer onto "cpu:0", which torch refuses.
torch.serialization.register_package(
    99, lambda _: None, lambda storage, place: storage if place == "cpu:0" else None
)


def short_epochs():
    whole = fit(config, folder=folder / "short", **ddp)
    resumed = fit(config, folder / "short/4.ckpt", **ddp)
    return {"whole": whole.trained, "resumed": resumed.trained, "sets": whole.evaluated[-2:]}


def random_seed():
    options = {"overrides": {"seed": "trng"}, "limit_val_batches": 0, **ddp}
    whole = fit(config, folder=folder / "random", every=2, **options)
    resumed = fit(config, folder / "random/2.ckpt", **options)
    return {"whole": whole.trained, "resumed": resumed.trained}


def meshes():
    found = {}
    for shape in (1, 2), (2, 1):
        model, names = NemoLike(), ("data_parallel", "tensor_parallel")
        model._device_mesh = init_device_mesh("cpu", shape, mesh_dim_names=names)
        trainer = lightning_trainer(max_steps=2, limit_val_batches=0, **ddp)
        trainer.fit(model, DataModule(config, tokenizer=Numbers()))
        found[shape[0]] = model.trained
    return found


def gathered():
    accelerator, found = Accelerator(cpu=True), {}
    for count in 1, 9, 10, 11:
        tensors, objects = [], []
        for batch in prepare(accelerator, numbers(count, train=False)):
            tensors += accelerator.gather_for_metrics({"n": batch["labels"]})["n"].tolist()
            objects += accelerator.gather_for_metrics(batch["labels"].tolist())
        found[count] = tensors, objects
    return found


def accumulation():
    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=4)
    model, loader = accelerator.prepare(torch.nn.Linear(1, 1)), prepare(accelerator, numbers(24))
    synchronised = []
    for _ in range(2):
        for step, batch in enumerate(loader, 1):
            with accelerator.accumulate(model):
                accelerator.backward(model(batch["x"]).sum())
                synchronised += [step] * accelerator.sync_gradients
    return synchronised


def schedules():
    """The learning rate of each step, in the usual script with our loader and with PyTorch's."""
    found = []
    for loader in numbers(16), torch.utils.data.DataLoader(Counting(16), 2):
        accelerator, model, rates = Accelerator(cpu=True), torch.nn.Linear(1, 1), []
        optimizer = torch.optim.SGD(model.parameters(), 1)
        scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, len(loader) * 2)
        model, optimizer, loader, scheduler = prepare(
            accelerator, model, optimizer, loader, scheduler
        )
        for _ in range(2):
            for _ in loader:
                rates += scheduler.get_last_lr()
                optimizer.step()
                scheduler.step()
        found.append(rates)
    return found


def accelerate_state():
    accelerator, whole = Accelerator(cpu=True), []
    for batch in prepare(accelerator, numbers(20)):
        whole.append(batch["labels"].tolist())
        if len(whole) == 2:
            accelerator.save_state(folder / "state")
    accelerator.wait_for_everyone()
    accelerator = Accelerator(cpu=True)
    loader = prepare(accelerator, numbers(20))
    accelerator.load_state(folder / "state")
    return {"whole": whole, "resumed": [batch["labels"].tolist() for batch in loader]}


def hugging_face():
    options = {"num_train_epochs": 2, "save_steps": 2, "ddp_backend": "gloo"}
    whole = hugging_face_trainer(folder / "hf", numbers(19), numbers(9, train=False), **options)
    whole.train()
    metrics = whole.evaluate()
    resumed = hugging_face_trainer(folder / "hf2", numbers(19), **options)
    resumed.train(str(folder / "hf/checkpoint-2"))
    metrics["predicted"] = whole.predict(numbers(9)).label_ids.tolist()
    return {"whole": whole.model.trained, "resumed": resumed.model.trained, "metrics": metrics}


jobs = short_epochs, random_seed, meshes, gathered, accumulation, accelerate_state, hugging_face
results = {job.__name__: job() for job in (*jobs, schedules)}
(folder / f"rank{dist.get_rank()}.json").write_text(json.dumps(results))
dist.barrier()
dist.destroy_process_group()

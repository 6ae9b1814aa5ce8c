"""A toy data set and model for Accelerate and Transformers, which note the samples they see."""

import numpy as np
import torch
import transformers

from dali_pipelines import Loader
from dali_pipelines.huggingface import Trainer


class Counting:
    """A data set that notes which samples were read."""

    def __init__(self, count):
        self.count, self.read = count, []

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        self.read.append(index)
        return {"x": np.float32([index]), "labels": index, "note": "not for the model"}


def numbers(count, **options):
    return Loader(Counting(count), **{"batch_size": 2, "worker_type": "thread", **options})


class Regression(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.trained = torch.nn.Parameter(torch.ones(1)), []

    def forward(self, x, labels):
        if self.training:
            self.trained.append(labels.tolist())
        return {"loss": (x + 0 * self.weight).mean(), "logits": x}


def hugging_face_trainer(folder, train, evaluate=None, **options):
    quiet = {"report_to": [], "disable_tqdm": True, "logging_strategy": "no", "use_cpu": True}
    settings = transformers.TrainingArguments(str(folder), **quiet | options)
    return Trainer(
        Regression(), settings, train_dataset=train, eval_dataset=evaluate,
        compute_metrics=lambda result: {"labels": sorted(result.label_ids.tolist())},
    )  # fmt: skip

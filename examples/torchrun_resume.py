"""Data-parallel training that can stop at any step and go on with any number of ranks.

torchrun --standalone --nproc-per-node=2 examples/torchrun_resume.py run --steps 5
torchrun --standalone --nproc-per-node=3 examples/torchrun_resume.py run
"""

import argparse
import os
from pathlib import Path

import torch
import torch.distributed as dist
from duplex_channels import Listener, made_up_data, open_loader

EPOCHS = 6


def train(folder: Path, most_steps: int | None) -> None:
    leader, checkpoint = dist.get_rank() == 0, folder / "checkpoint.pt"
    cuts, tokenizer = folder / "cuts.jsonl", folder / "tokenizer.model"
    if leader and not tokenizer.exists():
        made_up_data(folder)
    dist.barrier()
    loader = open_loader(cuts, tokenizer)
    model = torch.nn.parallel.DistributedDataParallel(Listener(tokenizer).to(loader.device))
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    parts = {"model": model, "optimizer": optimizer, "loader": loader}

    first_epoch = steps = 0
    if checkpoint.exists():
        saved = torch.load(checkpoint, map_location="cpu", weights_only=True)
        first_epoch = saved["epoch"]
        for name, part in parts.items():
            part.load_state_dict(saved[name])

    for epoch in range(first_epoch, EPOCHS):
        loader.set_epoch(epoch)  # The epoch of a loaded state keeps its position.
        for batch in loader:
            loss = model(batch)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            if leader:  # The loader's state is the same on every rank.
                print(f"epoch {epoch} loss {loss.item():.4f}")
                states = {name: part.state_dict() for name, part in parts.items()}
                torch.save({"epoch": epoch, **states}, partial := folder / "checkpoint.partial")
                partial.replace(checkpoint)
            if (steps := steps + 1) == most_steps:
                return


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("folder", type=Path, help="for the made-up data and the checkpoint")
    parser.add_argument("--steps", type=int, help="stop after this many, as a killed job would")
    arguments = parser.parse_args()
    torch.manual_seed(0)
    if torch.cuda.is_available():
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if torch.cuda.is_available() else "gloo")
    train(arguments.folder, arguments.steps)
    dist.barrier()
    dist.destroy_process_group()

"""One rank of test_torchrun.py. It all-reduces at every step, so uneven steps would hang."""

import datetime
import faulthandler
import json
import os
import signal
import sys
from pathlib import Path

import torch
import torch.distributed as dist

from tests.support.kinds import KINDS

faulthandler.dump_traceback_later(120, exit=True)  # A hang then says where it is.
folder = Path(sys.argv[1])
cases = json.loads((folder / "cases.json").read_text())
loaders = {name: KINDS[name.split()[0]].open(**case) for name, case in cases.items()}
dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=60))
rank, resumed = dist.get_rank(), (folder / "states.json").exists()
states = json.loads((folder / "states.json").read_text()) if resumed else {}
seen = {}
for name, loader in loaders.items():
    if name in states:
        loader.load_state_dict(states[name])
    seen[name] = []
    for step, batch in enumerate(loader):
        steps = torch.tensor([step])
        dist.all_reduce(steps)
        assert steps.item() == step * dist.get_world_size()
        seen[name].append(KINDS[name.split()[0]].ids(batch))
        if name.endswith("resume") and not resumed and step == 1:
            states[name] = loader.state_dict()
            break
(folder / f"seen{dist.get_world_size()}-{rank}.json").write_text(json.dumps(seen))
if rank == 0:
    (folder / "states.json").write_text(json.dumps(states))
dist.barrier()
if not resumed:
    os.kill(os.getpid(), signal.SIGKILL)
dist.destroy_process_group()

"""Trains a small network on synthetic data until it is stopped, and prints each step.

With a folder as its argument it is a plain DDP job that resumes from a checkpoint there. With none it
is sharded by FSDP, uses HotSwap, and writes no checkpoint.
"""

import os
import sys
import time
from functools import cache
from itertools import count
from pathlib import Path

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from keelrack.torch import HotSwap
from keelrack.torch.trial.torchrun import loopback_store

_STEP_S = 0.1
_CHECKPOINT_STEPS = 10


def _network() -> torch.nn.Module:
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(8, 64), torch.nn.Tanh(), torch.nn.Linear(64, 2))


@cache
def _say_once_that_it_is_up() -> None:
    sys.stdout.write(f"process {os.getpid()} has loaded PyTorch and met the others\n")


def _train(model: torch.nn.Module, optimizer: torch.optim.Optimizer, step: int) -> None:
    time.sleep(_STEP_S)
    worker = dist.get_rank()
    x = torch.randn(64, 8, generator=torch.Generator().manual_seed(step * dist.get_world_size() + worker))
    loss = torch.nn.functional.mse_loss(model(x), x[:, :2].sin())
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    sys.stdout.write(f"step {step}: worker {worker}, process {os.getpid()}, loss {loss.item():.3f}\n")


def _build() -> tuple[torch.nn.Module, torch.optim.Optimizer]:
    from torch.distributed.fsdp import fully_shard

    _say_once_that_it_is_up()
    net = fully_shard(_network(), mesh=dist.init_device_mesh("cpu", (dist.get_world_size(),)))
    return net, torch.optim.Adam(net.parameters(), lr=0.01)


def _swap_hot() -> None:
    swap = HotSwap.of(_build, device="cpu")
    for step in swap.steps(sys.maxsize):
        with swap.attempt():
            net, optimizer = swap.parts
            _train(net, optimizer, step)


def _resume(folder: Path) -> None:
    net = _network()
    optimizer = torch.optim.Adam(net.parameters(), lr=0.01)
    checkpoint, start = folder / f"slice-{os.environ.get('KEELRACK_SLICE', 0)}.pt", 0
    vars(sys.modules["torch.distributed.rendezvous"])["TCPStore"] = loopback_store
    dist.init_process_group("gloo")
    _say_once_that_it_is_up()
    if checkpoint.exists():
        start, weights, moments = torch.load(checkpoint)
        net.load_state_dict(weights)
        optimizer.load_state_dict(moments)
    model = DistributedDataParallel(net)
    for step in count(start):
        _train(model, optimizer, step)
        if dist.get_rank() == 0 and (step + 1) % _CHECKPOINT_STEPS == 0:
            torch.save((step + 1, net.state_dict(), optimizer.state_dict()), checkpoint.with_suffix(".new"))
            checkpoint.with_suffix(".new").replace(checkpoint)


if __name__ == "__main__":
    if sys.argv[1:]:
        _resume(Path(sys.argv[1]))
    else:
        _swap_hot()

"""One worker of `keelrack bench copies`: trains a transformer under FSDP, and prints what its copies cost.

A difference of a few percent between whole steps drowns in noise. So the cost is taken from bare updates,
with no forward or backward pass, where nothing hides a copy and everything else is quick.
"""

import json
import sys
import time
from statistics import median

import torch
from torch import nn
from torch.distributed.fsdp import fully_shard

from keelrack.torch import HotSwap

_WIDTH, _LENGTH = 256, 128
_NEVER = sys.maxsize


def main(layers: int, tokens: int, rounds: int) -> None:
    def build() -> tuple[nn.Module, torch.optim.Optimizer]:
        shape = {
            "d_model": _WIDTH,
            "nhead": 4,
            "dim_feedforward": 4 * _WIDTH,
            "dropout": 0,
            "batch_first": True,
        }
        net = nn.Sequential(*(fully_shard(nn.TransformerEncoderLayer(**shape)) for _ in range(layers)))
        return fully_shard(net), torch.optim.AdamW(net.parameters())

    swap = HotSwap.of(build)
    net, optimizer = swap.parts
    x = torch.randn(tokens // _LENGTH, _LENGTH, _WIDTH)

    def time_steps(count: int, copy_every: int, *, whole: bool) -> tuple[float, float]:
        """The median time from one step's start to the next, and the part of that between the steps."""
        swap._copy_every, starts, ends = copy_every, [], []
        for _ in swap.steps(count + 2):
            starts.append(time.perf_counter())
            with swap.attempt():
                if whole:
                    net(x).square().mean().backward()
                else:
                    for parameter in net.parameters():
                        parameter.grad = parameter.detach()
                optimizer.step()
                optimizer.zero_grad()
            ends.append(time.perf_counter())
        steps, pauses = (
            [b - a for a, b in zip(times[1:], starts[2:], strict=False)] for times in (starts, ends)
        )
        return median(steps), median(pauses)

    step_s, _ = time_steps(rounds, _NEVER, whole=True)
    copied_step_s, pause_s = time_steps(rounds, 1, whole=True)
    bare_s, _ = time_steps(5 * rounds, _NEVER, whole=False)
    copied_s, _ = time_steps(5 * rounds, 1, whole=False)
    figures = {
        "parameters": sum(each.numel() for each in net.parameters()),
        "memory": swap._copies.bytes_in_use(),
        "state": sum(len(blob.memory) for blob in swap._copies.take(swap._parts).blobs),
        "step_s": step_s,
        "copied_step_s": copied_step_s,
        "pause_s": pause_s,
        "cost_s": copied_s - bare_s,
    }
    sys.stdout.write(json.dumps(figures) + "\n")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))

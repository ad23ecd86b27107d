"""One worker of `keelrack bench copies`: trains a transformer under FSDP, and prints what its copies cost.

A difference of a few percent between whole steps drowns in noise. So the cost is taken from bare updates,
with no forward or backward pass, where nothing hides a copy and everything else is quick.
"""

import sys
import time
from operator import sub
from statistics import median

import msgspec
import torch
from torch import nn
from torch.distributed.fsdp import fully_shard

from keelrack.replay.bench.figures import Figure
from keelrack.torch import HotSwap

_WIDTH, _LENGTH = 256, 128
_NEVER = sys.maxsize
_AIM_PERCENT = 5


def main(layers: int, tokens: int, rounds: int) -> None:
    def build() -> tuple[nn.Module, torch.optim.Optimizer]:
        stack = (
            nn.TransformerEncoderLayer(_WIDTH, 4, 4 * _WIDTH, 0, batch_first=True) for _ in range(layers)
        )
        net = nn.Sequential(*map(fully_shard, stack))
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
        return median(map(sub, starts[2:], starts[1:])), median(map(sub, starts[2:], ends[1:]))

    step_s, _ = time_steps(rounds, _NEVER, whole=True)
    copied_step_s, pause_s = time_steps(rounds, 1, whole=True)
    bare_s, _ = time_steps(5 * rounds, _NEVER, whole=False)
    copied_s, _ = time_steps(5 * rounds, 1, whole=False)
    cost_s, memory = copied_s - bare_s, swap._copies.bytes_in_use()
    share = cost_s / min(step_s, copied_step_s)  # noise must not flatter it
    state = sum(len(blob.memory) for blob in swap._copies.take(swap._parts).blobs)
    model = f"{sum(each.numel() for each in net.parameters()) / 1e6:.1f} million parameters"
    figures = [
        Figure(f"{model}: a worker's state", state / 2**20, "MiB"),
        Figure(f"{model}: host memory for copies", memory / 2**20, "MiB"),
        Figure(f"{model}: a step without a copy", step_s * 1e3, "ms"),
        Figure(f"{model}: a step with a copy", copied_step_s * 1e3, "ms"),
        Figure(f"{model}: the pause for the snapshot", pause_s * 1e3, "ms"),
        Figure(f"{model}: a whole copy", cost_s * 1e3, "ms"),
        Figure(f"{model}: its share of a step", share * 100, "%", _AIM_PERCENT),
    ]
    sys.stdout.write(f"figures: {msgspec.json.encode(figures).decode()}\n")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))

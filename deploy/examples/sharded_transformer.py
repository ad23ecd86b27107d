"""A small transformer with tensor parallelism inside each slice and FSDP across slices, through lost nodes.

    keelrack submit --nodes 4 --slice-size 2 --recovery hot --warm-spares -- \\
        torchrun --standalone --nnodes 1 sharded_transformer.py --checkpoints /shared/run-1

No worker holds the whole model, and no two hold the same shard. The checkpoints serve only when the whole job
has to start again. The text is synthetic.
"""

import argparse
import hashlib
import os
import time
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from keelrack import rank
from keelrack.torch import HotSwap

WORDS, LENGTH, HEAD_WIDTH = 64, 16, 8
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.before_attention, self.before_mlp = nn.LayerNorm(width), nn.LayerNorm(width)
        self.query, self.key, self.value, self.out = (nn.Linear(width, width) for _ in range(4))
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        normed, layers = self.before_attention(x), (self.query, self.key, self.value)
        heads = (layer(normed).unflatten(-1, (-1, HEAD_WIDTH)).transpose(1, 2) for layer in layers)
        attended = nn.functional.scaled_dot_product_attention(*heads, is_causal=True)
        x = x + self.out(attended.transpose(1, 2).flatten(2))
        return x + self.down(nn.functional.gelu(self.up(self.before_mlp(x))))


def build() -> tuple[nn.Module, torch.optim.Optimizer]:
    """This runs in every worker at the start, and again after each swap."""
    slices = int(os.environ["KEELRACK_NUM_SLICES"])
    per_slice = dist.get_world_size() // slices  # ranks count through the slices in order
    mesh = init_device_mesh(DEVICE, (slices, per_slice), mesh_dim_names=("data", "tensor"))
    torch.manual_seed(0)
    width = 2 * per_slice * HEAD_WIDTH
    net = nn.Sequential(nn.Embedding(WORDS, width), Block(width), Block(width), nn.Linear(width, WORDS))
    plan = {name: ColwiseParallel() for name in ("query", "key", "value", "up")}
    plan |= {name: RowwiseParallel() for name in ("out", "down")}
    for block in net[1:3]:
        fully_shard(parallelize_module(block, mesh["tensor"], plan), mesh=mesh["data"])
    fully_shard(net, mesh=mesh["data"])
    return net, torch.optim.AdamW(net.parameters(), lr=0.003, foreach=False)


def save(folder: Path, step: int, parts: tuple[nn.Module, torch.optim.Optimizer]) -> None:
    weights, moments = get_state_dict(*parts)
    dcp.save({"weights": weights, "moments": moments}, checkpoint_id=folder / str(step))
    rank.checkpointed()


def load(folder: Path, parts: tuple[nn.Module, torch.optim.Optimizer]) -> int:
    """Gives the number of steps in the latest checkpoint. One that is complete has its `.metadata`."""
    if step := max((int(each.parent.name) for each in folder.glob("*/.metadata")), default=0):
        weights, moments = get_state_dict(*parts)
        dcp.load({"weights": weights, "moments": moments}, checkpoint_id=folder / str(step))
        set_state_dict(*parts, model_state_dict=weights, optim_state_dict=moments)
    return step


def main(steps: int, step_s: float, checkpoints: Path | None, save_every: int) -> None:
    swap = HotSwap.of(build, resume=lambda parts: load(checkpoints, parts) if checkpoints else 0)
    for step in swap.steps(steps):
        net, optimizer = swap.parts
        with swap.attempt():
            if checkpoints and step and step % save_every == 0:
                save(checkpoints, step, swap.parts)
            # A slice's workers read the same batch. Each text counts up from a random word.
            stream = step * int(os.environ["KEELRACK_NUM_SLICES"]) + int(os.environ["KEELRACK_SLICE"])
            first = torch.randint(WORDS, (8, 1), generator=torch.Generator().manual_seed(stream))
            text = ((first + torch.arange(LENGTH + 1)) % WORDS).to(DEVICE)
            loss = nn.functional.cross_entropy(net(text[:, :-1]).flatten(0, 1), text[:, 1:].flatten())
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            time.sleep(step_s)
            say(f"step {step}: worker {swap.rank}, process {os.getpid()}, loss {loss.item():.3f}")

    shards = repr([each.to_local().tolist() for each in swap.parts[0].parameters()])
    say(f"worker {swap.rank} ends with weights {hashlib.sha256(shards.encode()).hexdigest()[:16]}")


def say(line: str) -> None:
    print(f"{line}\n", end="", flush=True)  # in one write, as a node's workers share their output


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description="Train a small sharded transformer through the loss of nodes."
    )
    parser.add_argument("--steps", type=int, default=600)
    parser.add_argument("--step-s", type=float, default=0.1)
    parser.add_argument("--checkpoints", type=Path, help="a folder that all nodes share")
    parser.add_argument("--save-every", type=int, default=100)
    main(**vars(parser.parse_args()))

"""Training loops of many kinds, for the workers of `forked.py`. With PLAIN set they run on PyTorch alone.

A fault is `[worker, step, point, how, delay_s]`. The worker that first passes that point in that step is
frozen or killed so long after it. The points of a join have "start" or "swap" as their step.
"""

import json
import os
import random
import signal
import threading
from contextlib import nullcontext, suppress
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

from keelrack.torch import HotSwap, copies, group

STEPS = 8


def me():
    return int(os.environ["KEELRACK_RANK"]) * int(os.environ["LOCAL_WORLD_SIZE"]) + int(
        os.environ["LOCAL_RANK"]
    )


class Plain:
    """HotSwap's names, with no recovery."""

    def __init__(self, module=None, *_, copy_every=1, **options):
        size = int(os.environ["KEELRACK_NUM_NODES"]) * int(os.environ["LOCAL_WORLD_SIZE"])
        dist.init_process_group("gloo", init_method=f"file://{Path.cwd()}/store", rank=me(), world_size=size)
        self.model = module and DistributedDataParallel(module, **options)

    @classmethod
    def of(cls, build, **_):
        swap = cls()
        swap.parts = build()
        return swap

    def steps(self, total, start=0):
        yield from range(start, total)
        dist.barrier()

    attempt = nullcontext


def helper():
    return Plain if os.environ.get("PLAIN") else HotSwap


def note(name, line):
    with open(name, "a") as file:
        file.write(f"{line}\n")


def be_lost(how="freeze"):
    Path(f"lost-{os.environ['KEELRACK_NODE']}").touch()
    os.kill(os.getpid(), signal.SIGSTOP if how == "freeze" else signal.SIGKILL)


def first_time(name):
    with suppress(FileExistsError):
        Path(name).touch(exist_ok=False)
        return True
    return False


def finish(swap, result):
    Path(f"result-{me()}").write_text(json.dumps(result))
    if isinstance(swap, HotSwap):
        note(f"{os.environ['KEELRACK_NODE']}.ended", swap._group.members["generation"])


class Faults:
    def __init__(self, faults):
        self._faults = [] if os.environ.get("PLAIN") else faults
        for owner, name in (
            (group.ProcessGroups, "meet"),
            (group.ProcessGroups, "form"),
            (copies.Copies, "send"),
        ):
            self._before(owner, name)

    def point(self, step, name):
        if step is None:
            step = "swap" if any(Path().glob("lost-*")) else "start"
        for index, (worker, *when, how, delay_s) in enumerate(self._faults):
            if worker == me() and when == [step, name] and first_time(f"fault-{index}"):
                timer = threading.Timer(delay_s, be_lost, [how])
                timer.daemon = True
                timer.start() if delay_s else be_lost(how)

    def _before(self, owner, name):
        method = getattr(owner, name)
        setattr(owner, name, lambda *arguments: (self.point(None, name), method(*arguments))[1])


class Samples:
    """A worker's own place in the data."""

    def __init__(self, stream):
        self.at = 1000 * stream

    def __next__(self):
        self.at += 1
        x = torch.randn(8, 6, generator=torch.Generator().manual_seed(self.at))
        return x, x.sin()

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.at = state["at"]


class Experts(nn.Module):
    """Each worker has an expert of its own, and sends an equal share of its rows to every expert."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(10 + me())
        self.expert = nn.Linear(6, 6)

    def forward(self, x):
        from torch.distributed._functional_collectives import all_to_all_single_autograd as exchange

        size, world = dist.get_world_size(), dist.group.WORLD
        shares = [len(x)] * size
        answers = exchange(
            self.expert(exchange(x.repeat(size, 1), shares, shares, world)), shares, shares, world
        )
        return answers.view(size, *x.shape).mean(0)


def network(habits):
    torch.manual_seed(0)
    layers = [nn.Linear(6, 12), nn.Tanh(), nn.Linear(12, 6), nn.Dropout(0.2 * ("dropout" in habits))]
    return nn.Sequential(*layers, *[nn.BatchNorm1d(6)] * ("batch_norm" in habits), nn.Linear(6, 6))


def shard(net, layout):
    """Gives the model, and the number of this worker's stream of data."""
    size = dist.get_world_size()
    if layout in ("fsdp", "tensor"):
        mesh = init_device_mesh("cpu", (size,))
    elif layout in ("hsdp", "tensor_and_data"):
        mesh = init_device_mesh("cpu", (2, size // 2), mesh_dim_names=("outer", "inner"))
    plan = {"0": ColwiseParallel(), "2": RowwiseParallel()}
    match layout:
        case "fsdp" | "hsdp":
            fully_shard(net[0], mesh=mesh)
            return fully_shard(net, mesh=mesh), me()
        case "tensor":
            return parallelize_module(net, mesh, plan), 0
        case "tensor_and_data":
            parallelize_module(net, mesh["inner"], plan)
            return fully_shard(net, mesh=mesh["outer"]), mesh["outer"].get_local_rank()
        case "experts":
            return nn.Sequential(DistributedDataParallel(net), Experts()), me()
        case "zero":
            return DistributedDataParallel(net), me()
        case "pipeline":
            return net, 0


def companions(net, layout, habits, stream):
    parameters = list(net.parameters())
    if layout == "zero":
        from torch.distributed.optim import ZeroRedundancyOptimizer

        optimizers = [ZeroRedundancyOptimizer(parameters, torch.optim.Adam, lr=0.01)]
    elif "two_optimizers" in habits:
        optimizers = [torch.optim.AdamW(parameters[::2], 0.01), torch.optim.SGD(parameters[1::2], 0.05, 0.9)]
    else:
        optimizers = [torch.optim.SGD(parameters, 0.05, 0.9)]
    schedule = torch.optim.lr_scheduler.MultiStepLR(optimizers[0], [2, 5], 0.5)
    scaler = torch.amp.GradScaler(
        "cpu", growth_interval=3, enabled="scaler" in habits and layout.startswith("ddp")
    )
    torch.manual_seed(1 + stream), random.seed(stream)
    return schedule, scaler, Samples(stream), optimizers


def holding_back(model, holds):
    if hasattr(model, "set_requires_gradient_sync"):
        model.set_requires_gradient_sync(not holds)
    return model.no_sync() if holds and hasattr(model, "no_sync") else nullcontext()


def train(layout, habits=(), faults=(), copy_every=1, one_keeper=False):
    note("starts", me())
    point = Faults(faults).point
    if one_keeper:  # as with a model of any real size
        copies._KEEPERS = 1

    def build():
        point(None, "build")
        # PyTorch's trial pass gives later stages uninitialised memory, which would get into their statistics.
        own = [each for each in habits if each != "batch_norm" or layout != "pipeline" or me() == 0]
        net, stream = shard(network(own), layout)
        stages = None
        if layout == "pipeline":
            from torch.distributed.pipelining import PipelineStage, ScheduleGPipe

            stage = PipelineStage(net, me(), dist.get_world_size(), torch.device("cpu"))
            stages = ScheduleGPipe(stage, 2, loss_fn=nn.functional.mse_loss)
        return net, stages, *companions(net, layout, habits, stream)

    if layout.startswith("ddp"):
        net, stages = network(habits), None
        if layout == "ddp_with_expert":
            DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(net, ["2.weight", "2.bias"])
            torch.manual_seed(10 + me()), net[2].reset_parameters()
        schedule, scaler, samples, optimizers = companions(net, layout, habits, me())
        options = {"copy_every": copy_every, "find_unused_parameters": "find_unused" in habits}
        swap = helper()(net, *optimizers, schedule, scaler, samples, **options)
    else:
        swap = helper().of(build, copy_every=copy_every)

    for step in swap.steps(STEPS):
        if not layout.startswith("ddp"):
            net, stages, schedule, scaler, samples, optimizers = swap.parts
        model = swap.model if layout.startswith("ddp") else net
        updates = "accumulation" not in habits or step % 3 == 1
        x, y = next(samples)
        with swap.attempt():
            note("steps", f"{me()} {step}")
            point(step, "start")
            if stages:
                last = me() == dist.get_world_size() - 1
                stages.step(*[x] * (me() == 0), target=y if last else None)
            else:
                with holding_back(model, not updates and "no_sync" in habits):
                    scaler.scale(nn.functional.mse_loss(model(x), y) * (1 + random.random())).backward()
            point(step, "backward")
            if updates:
                for optimizer in optimizers:
                    scaler.unscale_(optimizer)
                    dist.all_reduce(torch.ones(1))
                    scaler.step(optimizer)
                point(step, "updated")
                scaler.update(), net.zero_grad()
        point(step, "voted")
        schedule.step()

    state = (net if layout.startswith("ddp") else swap.parts[0]).state_dict().values()
    finish(
        swap,
        [value for each in state for value in getattr(each, "to_local", each.detach)().flatten().tolist()],
    )

"""Small programs for `test_helper.py`, each of which shows one thing about `keelrack.torch`."""

import os
import time
from datetime import timedelta
from pathlib import Path
from types import SimpleNamespace

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn

from keelrack import rank
from keelrack.torch import HotSwap, copies, group
from tests.training.loops import be_lost, finish, first_time, me, note, shard


def counter(**options):
    """A model whose one weight counts its updates."""
    net = nn.Linear(1, 1, bias=False)
    nn.init.zeros_(net.weight)
    optimizer = torch.optim.SGD(net.parameters(), lr=1)
    swap = HotSwap(net, optimizer, **options)

    def update():
        swap.model(torch.tensor([-1.0])).backward()
        optimizer.step(), optimizer.zero_grad()

    return swap, update, net.weight


def wait_for(name):
    while not Path(name).exists():
        time.sleep(0.01)


def counting(copy_every=1, saves_at_a_stop=False, one_keeper=False):
    """Six steps, of which the fourth waits for the test."""
    if one_keeper:
        copies._KEEPERS = 1
    swap, update, weight = counter(copy_every=copy_every)
    note("starts", swap.rank)
    for step in swap.steps(6):
        with swap.attempt():
            note("steps", f"{me()} {step}")
            if step == 3:
                swap._copies.sending.result()
                note("waiting", me())
                if me() != 0:  # worker 0 waits inside a collective
                    wait_for("go")
            update()
        if saves_at_a_stop and rank.stop_requested():
            return
    finish(swap, weight.item())


def in_epochs():
    swap, update, weight = counter()
    for epoch in range(3):
        for step in swap.steps(3):
            with swap.attempt():
                if (me(), epoch, step) == (0, 1, 1) and first_time("fault"):
                    be_lost()
                update()
    finish(swap, weight.item())


def accumulating_across_epochs():
    swap, update, weight = counter(find_unused_parameters=True)
    for _ in swap.steps(1):
        with swap.attempt(), swap.model.no_sync():
            swap.model(torch.tensor([-1.0])).backward()
    for _ in swap.steps(1):
        with swap.attempt():
            if me() == 1 and first_time("fault"):
                be_lost()
            update()
    finish(swap, weight.item())


def breaking_out():
    swap, update, weight = counter()
    for step in swap.steps(100):
        with swap.attempt():
            if (me(), step) == (1, 3) and first_time("fault"):
                be_lost()
            update()
        if step == 3:
            break
    note("endings", weight.item())
    finish(swap, weight.item())


def with_a_checkpoint_on_one_worker():
    swap, update, weight = counter()
    if me() == 1:
        nn.init.constant_(weight, 102)
    for _ in swap.steps(4, start=2 * me()):
        with swap.attempt():
            update()
    finish(swap, weight.item())


def loading_after_the_build():
    def build():
        return (count := torch.zeros(())), "a part with no state", SimpleNamespace(twice={"a": count})

    swap = HotSwap.of(build)
    swap.parts[0].fill_(100 + me())
    for step in swap.steps(6, start=2):
        with swap.attempt():
            if (me(), step) == (1, 4) and first_time("fault"):
                be_lost()
            swap.parts[0].add_(1)
    finish(swap, swap.parts[0].item())


def checkpointing():
    """Worker 1 is lost while it writes its shard of step 2."""

    class Interrupted(dcp.FileSystemWriter):
        def write_data(self, *arguments):
            if me() == 1 and first_time("fault"):
                be_lost()
            return super().write_data(*arguments)

    swap = HotSwap.of(lambda: shard(nn.Sequential(nn.Linear(2, 2)), "fsdp")[0])
    for step in swap.steps(4):
        with swap.attempt():
            if step == 2:
                dcp.save(swap.parts.state_dict(), storage_writer=Interrupted("saved"))
            for parameter in swap.parts.parameters():
                parameter.detach().fill_(step + 1)
    dcp.load(state := {"0.bias": torch.zeros(2)}, checkpoint_id="saved", no_dist=True)
    finish(swap, state["0.bias"].tolist())


def stand_in_for_nccl():
    """An aborted collective returns junk with no error: to the worker that aborts, and to its neighbour."""
    swap = HotSwap.of(lambda: torch.zeros(()))
    for step in swap.steps(4):
        with swap.attempt():
            if step == 2 and first_time(f"aborted-{me()}"):
                swap._copies.sending.result()
                note("waiting", me())
                wait_for("abort")
                while me() == 0 and not swap._group.is_outdated:
                    time.sleep(0.01)
                gradient = torch.tensor(1e9)
            else:
                dist.all_reduce(gradient := torch.ones(()))
            swap.parts.add_(gradient)
            note("seen", f"{me()} {swap.parts.item():.0f}")
        if swap._verdict:
            note("committed", f"{swap.parts.item():.0f}")
    finish(swap, swap.parts.item())


def stand_in_for_a_gpu():
    """What HotSwap asks of PyTorch on a GPU, with gloo in NCCL's place."""
    calls, form = [], dist.init_process_group
    torch.cuda.synchronize = lambda: calls.append("synchronize")
    group.c10d._abort_process_group = lambda: (calls.append("abort"), dist.destroy_process_group())

    def init_process_group(backend, device_id, **options):
        calls.append(
            f"{backend} on {device_id}, error handling {os.environ['TORCH_NCCL_ASYNC_ERROR_HANDLING']}"
        )
        form("gloo", **options)

    dist.init_process_group = init_process_group
    ours = group.ProcessGroups(torch.device("cuda:0"), timedelta(minutes=5))
    ours.leave(), ours.meet(None), ours.form()
    ours._timeout = timedelta(0)
    ours.time_step(starts=True)
    while "abort" not in calls:
        time.sleep(0.01)
    try:
        ours.vote()
    except group.Broken as error:
        calls.append(str(error))
    finish(None, calls)


def stuck_in_gloo():
    """Leaving the connections whole stands for a message that gloo has lost track of."""
    group.cut, group._STUCK_S = lambda *_, **__: None, 0.2
    counting()


def replicas():
    """Gives the host memory that copies take, in units of the model."""
    net = nn.Linear(1024, 1024)
    swap = HotSwap(net, optimizer := torch.optim.SGD(net.parameters(), lr=1))
    for _ in swap.steps(6):
        with swap.attempt():
            swap.model(torch.randn(1024)).sum().backward()
            optimizer.step(), optimizer.zero_grad()
    finish(swap, swap._copies.bytes_in_use() / (4 * 1024 * 1024))


def misuse(kind):
    def raising(error, **options):
        swap, _, _ = counter(**options)
        for _ in swap.steps(1):
            with swap.attempt():
                raise error

    def inside_a_group(make):
        swap, _, weight = counter()
        next(swap.steps(1))
        HotSwap(make(swap), torch.optim.SGD([weight]))

    def loop_over(part):
        swap = HotSwap.of(lambda: (nn.Linear(1, 1), part))
        next(swap.steps(1))

    misuses = {
        "bug": lambda: raising(RuntimeError("shapes differ")),
        "abandoned": lambda: raising(dist.DistError("reset"), timeout=timedelta(seconds=2)),
        "no attempt": lambda: list(counter()[0].steps(2)),
        "early": lambda: counter()[0].model,
        "never": lambda: counter(copy_every=0),
        "sharded": lambda: inside_a_group(lambda _: shard(nn.Sequential(nn.Linear(2, 2)), "fsdp")[0]),
        "wrapped": lambda: inside_a_group(lambda swap: swap.model),
        "no parts": lambda: HotSwap.of(lambda: None),
        "iterator": lambda: loop_over(iter(range(5))),
        "closure": lambda: loop_over(SimpleNamespace(state_dict=lambda: [lambda: 1], load_state_dict=print)),
    }
    try:
        misuses.get(kind, counter)()
    except Exception as error:
        finish(None, " ".join([repr(error), *getattr(error, "__notes__", [])]))

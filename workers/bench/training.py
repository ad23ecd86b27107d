"""The benchmarks that run real PyTorch jobs. They train on synthetic data, each on a trial cluster."""

import os
import time
from collections.abc import Sequence
from pathlib import Path

import msgspec

from keelrack.events.schema import CommandSucceeded, NodeFailed, Recovery, Swap
from keelrack.replay.bench.figures import Figure
from keelrack.workers.bench.nodes import Nodes, PrintedStep, python
from keelrack.workers.bench.trial import (
    JOB_ENV,
    TORCHRUN,
    TORCHRUN_ON_EACH_NODE,
    TRAINER,
    Trial,
    free_ports,
    open_trial,
    read_records,
    require_torch,
)

_MODES: dict[str, tuple[Recovery, bool]] = {  # the recovery, and whether the spare is warm
    "hot": ("hot", True),
    "hot, cold spare": ("hot", False),
    "restart": ("restart", False),
    "slice": ("slice", False),
}
_HOT_AIM = 0.4  # of what torchrun alone takes
_RESTART_AIM_S = 5
_TOKENS = 4096  # a worker's batch; the least that a GPU is commonly given


async def copies(scratch: Path, quick: bool) -> list[Figure]:
    """What HotSwap's copies cost in time and memory, for two models of which one is ten times the other.

    Two nodes share each model under FSDP, so that every byte of their state has to travel.
    """
    require_torch()
    tokens, rounds = (128, 1) if quick else (_TOKENS, 7)
    figures: list[Figure] = []
    for layers in (1, 10):
        async with open_trial(scratch / f"copies-{layers}", {"r1": ["n1", "n2"]}) as trial:
            command = python("keelrack.torch.trial.copy_cost", str(layers), str(tokens), str(rounds))
            await trial.submit("bench", command, nodes=2, spares=0, recovery="hot")
            printed = await trial.printed("^figures: (.*)")
            figures += msgspec.json.decode(printed[0], type=list[Figure])
    return figures


async def recovery(scratch: Path, quick: bool, silence_s: float) -> list[Figure]:
    """The time from a frozen node to the next training step, in each mode and without Keelrack."""
    require_torch()
    figures: list[Figure] = []
    for name, (mode, is_warm) in _MODES.items():
        racks = {"r1": [f"n{index}" for index in range(1, 6 if mode == "slice" else 4)]}
        async with open_trial(scratch / f"{mode}-{is_warm}", racks, silence_s=silence_s) as trial:
            figures += await _with_keelrack(trial, name)
    with Nodes(scratch / "torchrun") as nodes:
        figures += await _with_torchrun_alone(nodes, quick)
    stalls = {figure.name.removesuffix(": freeze to next step"): figure.value for figure in figures}
    aim = None if quick else _HOT_AIM  # it holds for torchrun's default settings
    return [
        *figures,
        Figure("hot against torchrun alone", stalls["hot"] / stalls["torchrun alone"], "", at_most=aim),
        Figure("Load average over five minutes", os.getloadavg()[1], ""),
    ]


async def _with_keelrack(trial: Trial, name: str) -> list[Figure]:
    """A slice has two nodes, and the first of them is frozen: it holds the store, so it is the worst case."""
    mode, is_warm = _MODES[name]
    command = (
        (*TORCHRUN_ON_EACH_NODE, *TRAINER) if mode == "hot" else (*TORCHRUN, *TRAINER, str(trial.folder))
    )
    submitted = time.time()
    size = 4 if mode == "slice" else 2
    layout = await trial.submit(
        "bench", command, nodes=size, slice_size=2, spares=int(is_warm), recovery=mode, warm_spares=is_warm
    )
    await trial.stepped(layout, 11)  # past the first save
    lost, survivor = layout[:2]
    if is_warm:
        await trial.printed("stands by")
    cold_s = trial.steps_of(survivor)[0].at - submitted

    frozen = await _freeze_between_saves(trial, lost)
    decided = await trial.first_command(Swap)
    newcomer = (await trial.layout("bench", without=lost))[0]
    await trial.stepped([newcomer])
    first = trial.steps_of(newcomer)[0]
    latest = {type(record.event): record.time_ms / 1e3 for record in await read_records(trial.client)}
    detected, confirmed = latest[NodeFailed], latest[CommandSucceeded]
    loaded = max(line.at for line in trial.lines if "has loaded PyTorch" in line.text)
    repeated = _steps_lost(trial.steps_of(lost), first)
    aim_s = None if mode == "hot" else cold_s + _RESTART_AIM_S
    return [
        Figure(f"{name}: cold start", cold_s, "s"),
        Figure(f"{name}: detection", detected - frozen, "s"),
        Figure(f"{name}: decision", decided - detected, "s"),
        Figure(f"{name}: start", loaded - decided, "s"),
        Figure(f"{name}: the agents' part of the start", confirmed - decided, "s"),
        Figure(f"{name}: rejoin", first.at - loaded, "s"),
        Figure(f"{name}: detection to next step", first.at - detected, "s", at_most=aim_s),
        Figure(f"{name}: freeze to next step", first.at - frozen, "s"),
        Figure(f"{name}: work lost", repeated, "steps", at_most=0 if mode == "hot" else None),
    ]


async def _with_torchrun_alone(nodes: Nodes, quick: bool) -> list[Figure]:
    """Its best case: a spare already waits at the rendezvous, and the lost node does not hold the store."""
    # Without this, PyTorch 2.13 tells the workers' address only in the first round, and a spare never starts.
    env = JOB_ENV | {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}
    rendezvous = ("--rdzv-backend", "c10d", "--rdzv-endpoint", f"127.0.0.1:{free_ports(1)[0]}")
    size = ("--nnodes", "2", "--nproc-per-node", "1", "--max-restarts", "3")

    def start(node: str) -> None:
        # It drops a node after three missed heartbeats, which are 5 s apart by default.
        settings = f"is_host={node == 'host'}" + (",keep_alive_interval=1" if quick else "")
        argv = (*TORCHRUN, *rendezvous, *size, "--rdzv-conf", settings, *TRAINER, str(nodes.folder))
        nodes.start(node, argv, env)

    start("host")
    start("lost")
    await nodes.stepped(["host", "lost"])
    start("spare")
    await nodes.until(
        "the spare to reach the rendezvous",
        lambda: any(process.net_connections() for process in nodes.processes("spare")),
    )
    frozen = await _freeze_between_saves(nodes, "lost")
    await nodes.stepped(["spare"])
    first = nodes.steps_of("spare")[0]
    return [
        Figure("torchrun alone: freeze to next step", first.at - frozen, "s"),
        Figure("torchrun alone: work lost", _steps_lost(nodes.steps_of("lost"), first), "steps"),
    ]


async def _freeze_between_saves(nodes: Nodes, node: str) -> float:
    """The trainer saves every 10 steps, and the freeze takes two more."""
    await nodes.until("a step between checkpoints", lambda: nodes.steps_of(node)[-1].number % 10 in (2, 3))
    return await nodes.freeze_in_mid_step(node)


def _steps_lost(before: Sequence[PrintedStep], first: PrintedStep) -> int:
    """The steps that the lost node had finished and its replacement makes again."""
    return sum(step.number >= first.number for step in before)

"""Measures the time from a frozen node to the next training step, in each recovery mode and without Keelrack.

The jobs are real PyTorch processes that train on synthetic data, each on a trial cluster of its own.
"""

import os
import tempfile
import time
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

from keelrack.events.schema import CommandSucceeded, NodeFailed, Recovery, Swap
from keelrack.replay.bench.figures import Figure
from keelrack.workers.bench.nodes import Nodes, Step
from keelrack.workers.bench.trial import (
    JOB_ENV,
    TORCHRUN,
    TORCHRUN_ON_EACH_NODE,
    TRAINER,
    Trial,
    free_ports,
    open_trial,
    own_environment,
    require_torch,
)
from keelrack.workers.hosting.service import configure_logs

_MODES: dict[str, tuple[Recovery, bool]] = {  # the recovery, and whether the spare is warm
    "hot": ("hot", True),
    "hot, cold spare": ("hot", False),
    "restart": ("restart", False),
    "slice": ("slice", False),
}
_STEPS_BEFORE = 11
_HOT_AIM = 0.4  # of what torchrun alone takes
_RESTART_AIM_S = 5


async def measure(silence_s: float) -> list[Figure]:
    require_torch()
    configure_logs("error", "text")
    figures: list[Figure] = []
    with tempfile.TemporaryDirectory(prefix="keelrack-bench-") as scratch:
        for name, (mode, is_warm) in _MODES.items():
            folder = Path(scratch, f"{mode}-{is_warm}")
            racks = {"r1": [f"n{index}" for index in range(1, 6 if mode == "slice" else 4)]}
            async with open_trial(folder, racks, silence_s=silence_s) as trial:
                figures += await _with_keelrack(trial, name, folder)
        figures += await _with_torchrun_alone(Path(scratch, "torchrun"))
    stalls = {figure.name.removesuffix(": freeze to next step"): figure.value for figure in figures}
    return [
        *figures,
        Figure("hot against torchrun alone", stalls["hot"] / stalls["torchrun alone"], "", at_most=_HOT_AIM),
        Figure("Load average over five minutes", os.getloadavg()[1], ""),
    ]


async def _with_keelrack(trial: Trial, name: str, checkpoints: Path) -> list[Figure]:
    """A slice has two nodes, and the first of them is frozen: it holds the store, so it is the worst case."""
    nodes, (mode, is_warm) = trial.nodes, _MODES[name]
    command = (*TORCHRUN_ON_EACH_NODE, *TRAINER) if mode == "hot" else (*TORCHRUN, *TRAINER, str(checkpoints))
    submitted = time.time()
    size = 4 if mode == "slice" else 2
    layout = await trial.submit(
        "bench", command, nodes=size, slice_size=2, spares=int(is_warm), recovery=mode, warm_spares=is_warm
    )
    await nodes.stepped(layout, _STEPS_BEFORE)
    lost, survivor = layout[:2]
    if is_warm:
        await nodes.standing_by()
    await _two_steps_before_halfway(nodes, lost)
    await nodes.in_mid_step(lost)
    cold_s = nodes.steps_of(survivor)[0].line.at - submitted

    frozen = nodes.freeze(lost)
    decided = await trial.first_command(Swap)
    newcomer = (await trial.layout("bench", without=lost))[0]
    await nodes.stepped([newcomer])
    first = nodes.steps_of(newcomer)[0]
    latest = {type(record.event): record.time_ms / 1e3 for record in await trial.records()}
    detected, confirmed = latest[NodeFailed], latest[CommandSucceeded]
    loaded = max(line.at for line in nodes.lines if "has loaded PyTorch" in line.text)
    aim_s = None if mode == "hot" else cold_s + _RESTART_AIM_S
    return [
        Figure(f"{name}: cold start", cold_s, "s"),
        Figure(f"{name}: detection", detected - frozen, "s"),
        Figure(f"{name}: decision", decided - detected, "s"),
        Figure(f"{name}: start", loaded - decided, "s"),
        Figure(f"{name}: the agents' part of the start", confirmed - decided, "s"),
        Figure(f"{name}: rejoin", first.line.at - loaded, "s"),
        Figure(f"{name}: detection to next step", first.line.at - detected, "s", at_most=aim_s),
        Figure(f"{name}: freeze to next step", first.line.at - frozen, "s"),
        Figure(
            f"{name}: work lost",
            _steps_lost(nodes.steps_of(lost), first),
            "steps",
            at_most=0 if mode == "hot" else None,
        ),
    ]


async def _with_torchrun_alone(folder: Path) -> list[Figure]:
    """Its best case: a spare already waits at the rendezvous, and the lost node does not hold the store."""
    # Without this, PyTorch 2.13 tells the workers' address only in the first round, and a spare never starts.
    env = own_environment() | JOB_ENV | {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}
    nodes = Nodes(folder)
    rendezvous = ("--rdzv-backend", "c10d", "--rdzv-endpoint", f"127.0.0.1:{free_ports(1)[0]}")
    size = ("--nnodes", "2", "--nproc-per-node", "1", "--max-restarts", "3")
    with ExitStack() as stack:

        def start(node: str) -> None:
            role = ("--rdzv-conf", f"is_host={node == 'host'}")
            argv = (*TORCHRUN, *rendezvous, *size, *role, *TRAINER, str(folder))
            stack.enter_context(nodes.running(node, argv, env))

        start("host")
        start("lost")
        await nodes.stepped(["host", "lost"])
        start("spare")
        await nodes.until(
            "the spare to reach the rendezvous",
            lambda: any(process.net_connections() for process in nodes.processes("spare")),
        )
        await _two_steps_before_halfway(nodes, "lost")
        await nodes.in_mid_step("lost")
        frozen = nodes.freeze("lost")
        await nodes.stepped(["spare"])
    first = nodes.steps_of("spare")[0]
    return [
        Figure("torchrun alone: freeze to next step", first.line.at - frozen, "s"),
        Figure("torchrun alone: work lost", _steps_lost(nodes.steps_of("lost"), first), "steps"),
    ]


async def _two_steps_before_halfway(nodes: Nodes, node: str) -> None:
    """The trainer saves every 10 steps."""
    await nodes.until("a step between checkpoints", lambda: nodes.steps_of(node)[-1].number % 10 in (2, 3))


def _steps_lost(before: Sequence[Step], first: Step) -> int:
    """The steps that the lost node had finished and its replacement makes again."""
    return sum(step.number >= first.number for step in before)

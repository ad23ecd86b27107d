"""The story of `keelrack demo --torch`: a real PyTorch job on real agents loses a node, and trains on."""

import sys
import tempfile
from pathlib import Path
from typing import Any

from keelrack.cli.demo.stage import Narrator
from keelrack.cli.render.terminal import say
from keelrack.events.errors import KeelrackError
from keelrack.events.schema import Swap
from keelrack.workers.bench.nodes import Line
from keelrack.workers.bench.trial import TRAINER, Trial, open_trial, require_torch
from keelrack.workers.hosting.service import configure_logs

_SILENCE_S = 20  # the default, which a stalled job does not wait for
_STEPS = 3


async def show_hot_swap(narrator: Narrator) -> dict[str, Any]:
    require_torch()
    configure_logs("error", "text")
    narrator.chapter("Three agents start on this machine, and a job sharded by FSDP trains on two of them")
    with tempfile.TemporaryDirectory(prefix="keelrack-demo-") as scratch:
        async with open_trial(Path(scratch), {"r1": ["n1", "n2", "n3"]}, silence_s=_SILENCE_S) as trial:
            return await _tell(trial, narrator)


async def _tell(trial: Trial, narrator: Narrator) -> dict[str, Any]:
    nodes, screen = trial.nodes, narrator.console

    def show(*lines: Line) -> None:
        for line in lines:
            say(screen, f"  [{line.node}] {line.text}", "dim")

    say(screen, "It uses real PyTorch on the CPU and synthetic data, and writes no checkpoint.")
    say(screen, "Each node has half of the model. The third node is a warm spare.")
    job: dict[str, Any] = {"nodes": 2, "slice_size": 2, "spares": 1, "recovery": "hot", "warm_spares": True}
    lost, survivor = await trial.submit("train", (sys.executable, *TRAINER), **job)
    await nodes.stepped([lost, survivor], 20)
    await nodes.standing_by()
    await nodes.in_mid_step(lost)
    frozen = nodes.freeze(lost)
    show(*(step.line for node in (lost, survivor) for step in nodes.steps_of(node)[-_STEPS:]))

    narrator.chapter(f"Node {lost}, which holds rank 0, freezes")
    say(screen, f"It closes no connection, so {survivor} is stuck in a collective, and says so.")
    swapped = await trial.first_command(Swap)
    newcomer, _ = await trial.layout("train", without=lost)
    say(screen, f"  After {swapped - frozen:.1f} s, {newcomer} takes the rank of {lost}.", "green")

    narrator.chapter(f"Node {newcomer} gets the lost half from the copy that {survivor} has kept")
    await nodes.stepped([newcomer], _STEPS + 1)
    resumed = nodes.steps_of(newcomer)[:_STEPS]
    steps, numbers = nodes.steps_of(survivor), [step.number for step in resumed]
    show(*(line for line in nodes.lines if line.node == newcomer and line.text.startswith("keelrack:")))
    show(*(step.line for step in [*resumed, *steps] if step.number in numbers))

    (process, *others), repeated = {step.process for step in steps}, len(steps) - steps[-1].number - 1
    if others:
        raise KeelrackError(f"the rank on {survivor} was meant to keep its process")
    pause_s = resumed[0].line.at - frozen
    cost = f"lost {repeated} finished step" if repeated else "lost no step"
    say(screen)
    say(screen, f"Training paused for {pause_s:.1f} s. Node {survivor} kept process {process} and {cost}.")
    say(screen, "To do the same in your own job, see docs/pytorch.md.")
    return {"pause_s": pause_s, "survivor_process": process, "resumed_at_step": numbers[0]}

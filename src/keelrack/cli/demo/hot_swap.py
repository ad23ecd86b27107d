"""The story of `keelrack demo --torch`: a real PyTorch job on real agents loses a node, and trains on."""

import sys
from pathlib import Path
from typing import Any

from keelrack.cli.demo.narrator import Narrator
from keelrack.events.errors import KeelrackError
from keelrack.events.schema import Swap
from keelrack.workers.bench.nodes import Printed
from keelrack.workers.bench.trial import TRAINER, open_trial, require_torch

_STEPS = 3


async def show_hot_swap(narrator: Narrator, scratch: Path) -> dict[str, Any]:
    def show(*lines: Printed) -> None:
        for line in lines:
            narrator.say(f"  [{line.node}] {line.text}", "dim")

    require_torch()
    narrator.chapter("Three agents start on this machine, and a job sharded by FSDP trains on two of them")
    narrator.say("It uses real PyTorch on the CPU and synthetic data, and writes no checkpoint.")
    narrator.say("Each node has half of the model. The third node is a warm spare.")
    async with open_trial(scratch, {"r1": ["n1", "n2", "n3"]}) as trial:
        job: dict[str, Any] = {"nodes": 2, "slice_size": 2, "spares": 1, "recovery": "hot"}
        lost, survivor = await trial.submit("train", (sys.executable, *TRAINER), **job, warm_spares=True)
        await trial.stepped([lost, survivor], 20)
        await trial.printed("stands by")
        frozen = await trial.freeze_in_mid_step(lost)
        show(*trial.steps_of(lost)[-_STEPS:], *trial.steps_of(survivor)[-_STEPS:])

        narrator.chapter(f"Node {lost}, which holds rank 0, freezes")
        narrator.say(f"It closes no connection, so {survivor} is stuck in a collective, and says so.")
        swapped = await trial.first_command(Swap)
        newcomer, _ = await trial.layout("train", without=lost)
        narrator.say(f"  After {swapped - frozen:.1f} s, {newcomer} takes the rank of {lost}.", "green")

        narrator.chapter(f"Node {newcomer} gets the lost half from the copy that {survivor} has kept")
        await trial.stepped([newcomer], _STEPS + 1)
    resumed, steps = trial.steps_of(newcomer)[:_STEPS], trial.steps_of(survivor)
    show(*(line for line in trial.lines if line.node == newcomer and line.text.startswith("keelrack:")))
    show(*resumed, *(step for step in steps if resumed[0].number <= step.number <= resumed[-1].number))

    (process, *others), repeated = {step.process for step in steps}, len(steps) - steps[-1].number - 1
    if others:
        raise KeelrackError(f"the rank on {survivor} was meant to keep its process")
    pause_s = resumed[0].at - frozen
    cost = f"lost {repeated} finished step" if repeated else "lost no step"
    narrator.say()
    narrator.say(f"Training paused for {pause_s:.1f} s. Node {survivor} kept process {process} and {cost}.")
    narrator.say("To do the same in your own job, see docs/jobs/pytorch.md.")
    return {"pause_s": pause_s, "survivor_process": process, "resumed_at_step": resumed[0].number}

"""The demo's story. It chooses only the events; what follows from them is up to the scheduler."""

import anyio

from keelrack.cli.demo.stage import Stage
from keelrack.cli.render import print_explanation
from keelrack.events import clock
from keelrack.events.schema import (
    Defrag,
    JobCompleted,
    NodeFailed,
    NodeRecovered,
    Place,
    PolicyChanged,
    RackRegistered,
    Relocate,
    SettingsChange,
    Swap,
)
from keelrack.events.words import listing, node_list

_RACKS = 10
_RACK_NODES = 18
_BIG_JOB = "pretrain"
_RACK_SCALE_JOB = "finetune"


async def tell(stage: Stage) -> None:
    await _land(stage)
    first = await _swap(stage)
    others = await _relocate(stage)
    await _fragment(stage, [first, *others])
    await _defragment(stage)


async def _land(stage: Stage) -> None:
    stage.narrator.chapter("A 128-node job lands on whole racks")
    stage.say(f"A synthetic cluster of {_RACKS} NVL72 racks, {_RACK_NODES} nodes each, joins over NATS.")
    for number in range(1, _RACKS + 1):
        nodes = tuple(f"r{number:02}-n{node:02}" for node in range(1, _RACK_NODES + 1))
        await stage.client.send(RackRegistered(rack=f"r{number:02}", nodes=nodes))
    await stage.client.submit(_BIG_JOB, nodes=128, team="llm", priority=10)
    await stage.settle(_BIG_JOB)
    await stage.report(Place)
    await stage.show_racks()


async def _swap(stage: Stage) -> str:
    stage.narrator.chapter("A node fails, and a spare takes its rank")
    node = await _fail(stage, rank=2, reason="Xid 79, GPU has fallen off the bus")
    await stage.report(Swap)
    await stage.show_racks()
    return node


async def _relocate(stage: Stage) -> list[str]:
    stage.narrator.chapter("The rack runs out of spares, and its slice relocates")
    second = await _fail(stage, rank=7, reason="Xid 48, double-bit ECC error")
    await stage.report(Swap)
    third = await _fail(stage, rank=11, reason="Xid 119, GSP timeout")
    await stage.report(Relocate)
    await stage.show_racks()
    return [second, third]


async def _fail(stage: Stage, rank: int, reason: str) -> str:
    node = (await stage.client.job(_BIG_JOB)).slices[0].nodes[rank]
    stage.say(f"{node} fails: {reason}.")
    await stage.client.send(NodeFailed(node=node, reason=reason))
    await stage.settle(_BIG_JOB)
    return node


async def _fragment(stage: Stage, broken: list[str]) -> None:
    stage.narrator.chapter("Small jobs come and go, and leave the cluster fragmented")
    stage.say(f"{node_list(broken)} are repaired, and six movable jobs arrive.")
    for node in broken:
        await stage.client.send(NodeRecovered(node=node))
    last_on_rack = {}
    jobs = [f"eval-{number}" for number in range(1, 7)]
    for job in jobs:
        await stage.client.submit(job, nodes=6, team="research", movable=True)
        last_on_rack[(await stage.settle(job)).slices[0].rack] = job
    await stage.report(Place)
    finished = [job for job in jobs if job not in last_on_rack.values()]
    for job in finished:
        await stage.client.send(JobCompleted(job=job))
    stage.say(f"{listing(finished)} finish.")
    await stage.show_racks()


async def _defragment(stage: Stage) -> None:
    stage.narrator.chapter("A rack-scale job waits, and defrag frees a rack for it")
    await stage.client.submit(_RACK_SCALE_JOB, nodes=16, team="llm")
    explanation = await stage.client.explain(_RACK_SCALE_JOB)
    print_explanation(stage.narrator.console, explanation, clock.now_ms())
    await anyio.sleep(stage.narrator.pause_s)
    stage.say("")
    stage.say("The demo will not sit out those delays: it sets defrag_after_s and min_run_s to 0.")
    await stage.client.send(PolicyChanged(settings=SettingsChange(defrag_after_s=0, min_run_s=0)))
    await stage.settle(_RACK_SCALE_JOB)
    await stage.report(Defrag)
    await stage.show_racks()

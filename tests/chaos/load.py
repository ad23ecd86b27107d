"""Synthetic traffic that keeps a small cluster full and breaking, with a ledger of what was acknowledged."""

import random
import sys
import time
from collections import deque
from dataclasses import dataclass, field
from itertools import count

import anyio
import msgspec
import nats.errors
import nats.js.errors

from keelrack.events import schema
from keelrack.events.codec import encode
from keelrack.events.errors import Unavailable
from keelrack.events.jetstream.inbox import publish_event, publish_events
from keelrack.events.jetstream.notices import follow_notices

RACKS = {f"r{rack}": tuple(f"r{rack}-n{node}" for node in range(18)) for rack in range(12)}
NODES = [node for nodes in RACKS.values() for node in nodes]
REAL_NODES = ("agent-1", "agent-2")
WITNESS = "witness"
# Short delays, so that every kind of command comes up. The command timeout keeps its 600 s: a short one
# would hide a lost command by issuing another.
SETTINGS = schema.SettingsChange(
    spares=2, defrag_after_s=1, min_run_s=0, repair_wait_s=2, failure_grace_s=1, quarantine_failures=0
)
FLOOD_JOBS = 250  # the servers sync each write, so this is a backlog of several seconds
_JOBS_EACH = 7
_DOWN_EACH = 3
_MOST_UNDECIDED = 100  # for each publisher, or a slow machine would never see the end of its backlog


@dataclass
class Ledger:
    """Events are known by (source, id). A source whose name starts with `once` never sends one again."""

    sent: list = field(default_factory=list)
    acknowledged: list = field(default_factory=list)
    verdicts: dict = field(default_factory=dict)  # event -> the record numbers that its verdicts named
    sent_at: dict = field(default_factory=dict)  # these two by the true clock
    heard_at: dict = field(default_factory=dict)
    alarms: list = field(default_factory=list)


# It dates its heartbeat itself, as the kernel would if the whole machine's clock were stepped.
_RANK = """
import os, sys, time
with open(sys.argv[1], "a") as starts:
    print(os.getpid(), file=starts)
while True:
    os.utime(os.environ["KEELRACK_HEARTBEAT_FILE"], (time.time(), time.time()))
    time.sleep(5)
"""


def witness(starts):
    """A sound job on the real agents. A step of a day would overrun both its limits, if it counted."""
    run = schema.Run(command=(sys.executable, "-c", _RANK, str(starts)), hang_after_s=120)
    return schema.JobSubmitted(
        job=WITNESS, nodes=len(REAL_NODES), priority=9, movable=False, time_limit_s=3 * 3600, run=run
    )


def story(name, seed):
    """One publisher's events. It never looks at the cluster, so a few are rejected, as in life."""
    chance, jobs, down = random.Random(f"{seed} {name}"), [], []
    for number in count():
        if len(jobs) > _JOBS_EACH:
            job = jobs.pop(chance.randrange(len(jobs) // 2))
            if chance.random() < 0.3:
                yield schema.JobCompleted(job=job, outcome=chance.choice(["succeeded", "failed"]))
            yield schema.JobCancelled(job=job)
        elif len(down) > _DOWN_EACH:
            yield down.pop(0)
        elif (roll := chance.random()) < 0.5:
            jobs.append(f"{name}-{number}")
            yield _job(jobs[-1], chance)
        elif roll < 0.75:
            down.append(schema.NodeRecovered(node=chance.choice(NODES), fault=name))
            yield schema.NodeFailed(node=down[-1].node, fault=name)
        elif roll < 0.8:
            down.append(schema.NodeUncordoned(node=chance.choice(NODES)))
            yield schema.NodeCordoned(node=down[-1].node, drain=True)
        elif jobs:
            yield schema.JobUpdated(job=chance.choice(jobs), priority=chance.randrange(3))


def _job(name, chance):
    nodes = chance.choice([1, 1, 1, 2, 2, 4, 4, 8, 16, 18, 32])
    return schema.JobSubmitted(
        job=name,
        nodes=nodes,
        gpus=chance.choice([None, 1, 2]) if nodes == 1 else None,
        priority=chance.randrange(3),
        preemptible=chance.random() < 0.3,
        movable=chance.random() < 0.6,
        time_limit_s=chance.choice([None, None, 2, 30]),
    )


async def send(cluster, ledger, source, event):
    """Publish under a new id, and return the event's key if it was acknowledged."""
    key = (source, str(len(ledger.sent)))
    event = msgspec.structs.replace(event, source=source, id=key[1])
    ledger.sent.append(key)
    ledger.sent_at[key] = time.time()
    try:
        if source.startswith("once"):  # with no message id, so that the server can hide no repeat
            await cluster.js.publish(cluster.subject("events", schema.type_of(event)), encode(event))
        else:
            await publish_event(cluster, event)
    except (Unavailable, TimeoutError, OSError, nats.errors.Error, nats.js.errors.Error):
        return None
    ledger.acknowledged.append(key)
    return key


async def flood(cluster, ledger, number):
    """One sender's file: many submissions, a fault that must not pass them, and their cancellations."""
    source = f"flood-{number}"
    jobs = [f"{source}-{each}" for each in range(FLOOD_JOBS)]
    node = NODES[number % len(NODES)]
    events = [
        *(schema.JobSubmitted(job=job, user="flooder", held=True) for job in jobs),
        schema.NodeFailed(node=node, fault="flood"),
        *(schema.JobCancelled(job=job) for job in jobs),
        schema.NodeRecovered(node=node, fault="flood"),
    ]
    keys = [(source, str(index)) for index in range(len(events))]
    ledger.sent += keys
    ledger.sent_at |= dict.fromkeys(keys, time.time())
    await publish_events(
        cluster, (msgspec.structs.replace(each, source=source, id=str(n)) for n, each in enumerate(events))
    )
    ledger.acknowledged += keys


async def publish(cluster, ledger, source, seed, rate, enough):
    undecided = deque()
    for event in story(source, seed):
        next_at = anyio.current_time() + 1 / rate
        # Said again under a new id until one is acknowledged, so that the story holds through an outage.
        while not enough.is_set() and not (key := await send(cluster, ledger, source, event)):  # noqa: ASYNC110
            await anyio.sleep(0.2)
        if enough.is_set():
            return
        undecided.append(key)
        if len(undecided) > _MOST_UNDECIDED:
            oldest = undecided.popleft()
            with anyio.move_on_after(30):  # if it was lost, the checks will say so
                while oldest not in ledger.verdicts:  # noqa: ASYNC110
                    await anyio.sleep(0.1)
        await anyio.sleep_until(next_at)


async def listen(cluster, ledger, *, task_status):
    async with follow_notices(cluster) as notices:
        task_status.started()
        async for heard in notices:
            if heard.id and isinstance(heard.notice, schema.Accepted | schema.Reject | schema.Duplicate):
                ledger.verdicts.setdefault((heard.source, heard.id), set()).add(heard.seq)
                ledger.heard_at.setdefault((heard.source, heard.id), time.time())
            elif isinstance(heard.notice, schema.Alarm):
                ledger.alarms.append(heard.notice.reason)

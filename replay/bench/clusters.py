"""Synthetic clusters in known conditions, built through the reducer."""

from collections.abc import Iterable
from random import Random
from typing import Any

from keelrack.core import State, initial_state, next_deadline_ms, step
from keelrack.events.errors import KeelrackError
from keelrack.events.schema import (
    Alarm,
    BaseCommand,
    ClockTicked,
    CommandSucceeded,
    Decision,
    Event,
    JobCompleted,
    JobSubmitted,
    RackRegistered,
)

START_MS = 1_767_225_600_000
RACK_NODES = 18
TEAMS = 50


class Cluster:
    """A state with workers that confirm every command at once."""

    def __init__(self, racks: int) -> None:
        self.state: State = initial_state()
        self.now_ms = START_MS
        for rack in range(racks):
            nodes = tuple(f"rack{rack:04}-node{node:02}" for node in range(RACK_NODES))
            labels = {"hall": f"h{rack // 100}", "spine": f"s{rack // 10}", "gpu": "ab"[rack % 2]}
            self.send(RackRegistered(rack=f"rack{rack:04}", nodes=nodes, labels=labels))

    def step(self, event: Event) -> tuple[Decision, ...]:
        self.state, decisions = step(self.state, event, self.now_ms)
        if decisions and isinstance(decisions[-1], Alarm):
            raise KeelrackError(f"the policy broke during the benchmark: {decisions[-1].reason}")
        return decisions

    def send(self, event: Event) -> None:
        """The event, with the confirmations and ticks that follow from it."""
        events = [event]
        while events:
            events += [
                CommandSucceeded(job=each.job, generation=each.generation)
                for each in self.step(events.pop(0))
                if isinstance(each, BaseCommand)
            ]
            deadline_ms = next_deadline_ms(self.state)
            if not events and deadline_ms is not None and deadline_ms <= self.now_ms:
                events.append(ClockTicked())

    def send_all(self, events: Iterable[Event]) -> None:
        for event in events:
            self.send(event)


def half_full(racks: int) -> Cluster:
    """Half of the nodes in use, by jobs of 1 to 16 nodes."""
    cluster, chance = Cluster(racks), Random(1)
    while cluster.state.idle_nodes > racks * RACK_NODES // 2:
        nodes = chance.choice((1, 2, 4, 8, 16, 16))
        cluster.send(JobSubmitted(job=f"running{cluster.state.submissions}", nodes=nodes))
    return cluster


def fragmented(racks: int) -> Cluster:
    """Filled with movable jobs of 1 to 4 nodes, of which a third have ended, but never a whole rack's."""
    cluster, chance = Cluster(racks), Random(2)
    while cluster.state.idle_nodes > 4:
        nodes = chance.choice((1, 2, 2, 4))
        cluster.send(JobSubmitted(job=f"small{cluster.state.submissions}", nodes=nodes, movable=True))
    for number in range(racks):
        stays = cluster.state.racks[number].stays
        cluster.send_all(JobCompleted(job=stay.job) for stay in stays[2:] if chance.random() < 0.45)
    cluster.now_ms += 3_600_000
    return cluster


def mixed_job(name: str, chance: Random) -> JobSubmitted:
    """One of 10 sizes, preemptible or not, with one of 3 priorities, 8 teams and many time limits."""
    sizes: list[dict[str, Any]] = [{"gpus": n} for n in (1, 2)]
    sizes += [{"nodes": n} for n in (1, 2, 4, 8, 16, 32, 64, 128)]
    return JobSubmitted(
        job=name,
        priority=chance.randrange(3),
        team=f"team{chance.randrange(8)}",
        preemptible=chance.random() < 0.3,
        time_limit_s=chance.randrange(3_600, 172_800),
        **chance.choices(sizes, (8, 4, 8, 6, 4, 3, 4, 2, 1, 0.5))[0],
    )


def team_job(name: str, chance: Random) -> JobSubmitted:
    """Of 1 to 64 nodes, for one of `TEAMS` teams, with one of 5 priorities. Some need certain racks."""
    return JobSubmitted(
        job=name,
        nodes=chance.choices((1, 2, 4, 8, 16, 32, 64), (2, 1, 1, 1, 3, 1, 1))[0],
        priority=chance.randrange(5),
        team=f"team{chance.randrange(TEAMS)}",
        preemptible=chance.random() < 0.3,
        time_limit_s=3_600 * chance.choice((1, 4, 24)),
        selector={"gpu": chance.choice("ab")} if chance.random() < 0.3 else {},
    )

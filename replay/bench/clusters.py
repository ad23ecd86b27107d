"""Synthetic clusters in known conditions, built through the reducer."""

from collections import deque
from collections.abc import Callable
from random import Random
from time import thread_time_ns
from typing import Any

from keelrack.core import initial_state, next_deadline_ms, step
from keelrack.core.books.decisions import confirmation
from keelrack.events import schema
from keelrack.events.errors import KeelrackError

START_MS = 1_767_225_600_000
RACK_NODES = 18
TEAMS = 50

Watcher = Callable[[int, schema.Event, tuple[schema.Decision, ...], float], object]


class Cluster:
    """A state with workers that confirm every command at once. `watch` sees each step, with its µs of CPU."""

    def __init__(self, racks: int, watch: Watcher | None = None) -> None:
        self.state, self.now_ms, self.watch = initial_state(), START_MS, watch
        for rack in range(racks):
            nodes = tuple(f"rack{rack:04}-node{node:02}" for node in range(RACK_NODES))
            labels = {"hall": f"h{rack // 100}", "spine": f"s{rack // 10}", "gpu": "ab"[rack % 2]}
            self.send(schema.RackRegistered(rack=f"rack{rack:04}", nodes=nodes, labels=labels))

    @property
    def waiting(self) -> int:
        return len(self.state.jobs) - self.state.placed_jobs

    def send(self, event: schema.Event) -> None:
        """The event, with the confirmations and ticks that follow from it."""
        events = deque([event])
        while events:
            event, began = events.popleft(), thread_time_ns()
            self.state, decisions = step(self.state, event, self.now_ms)
            if self.watch:
                self.watch(self.now_ms, event, decisions, (thread_time_ns() - began) / 1000)
            if decisions and isinstance(decisions[-1], schema.Alarm):
                raise KeelrackError(f"the policy broke during the benchmark: {decisions[-1].reason}")
            events += [confirmation(each) for each in decisions if isinstance(each, schema.BaseCommand)]
            deadline_ms = next_deadline_ms(self.state)
            if not events and deadline_ms is not None and deadline_ms <= self.now_ms:
                events.append(schema.ClockTicked())

    def configure(self, **settings: Any) -> None:
        self.send(schema.PolicyChanged(settings=schema.SettingsChange(**settings)))


def half_full(racks: int) -> Cluster:
    """Half of the nodes in use, by jobs of 1 to 16 nodes."""
    cluster, chance = Cluster(racks), Random(1)
    while cluster.state.idle_nodes > racks * RACK_NODES // 2:
        nodes = chance.choice((1, 2, 4, 8, 16, 16))
        cluster.send(schema.JobSubmitted(job=f"running{cluster.state.submissions}", nodes=nodes))
    return cluster


def fragmented(racks: int) -> Cluster:
    """Filled with movable jobs of 1 to 4 nodes, of which a third have ended, but never a whole rack's."""
    cluster, chance = Cluster(racks), Random(2)
    while cluster.state.idle_nodes > 4:
        nodes = chance.choice((1, 2, 2, 4))
        cluster.send(schema.JobSubmitted(job=f"small{cluster.state.submissions}", nodes=nodes, movable=True))
    for number in range(racks):
        for stay in cluster.state.racks[number].stays[2:]:
            if chance.random() < 0.45:
                cluster.send(schema.JobCompleted(job=stay.job))
    cluster.now_ms += 3_600_000
    return cluster


def mixed_job(name: str, chance: Random) -> schema.JobSubmitted:
    """One of 10 sizes, preemptible or not, with one of 3 priorities, 8 teams and many time limits."""
    sizes: list[dict[str, Any]] = [{"gpus": n} for n in (1, 2)]
    sizes += [{"nodes": n} for n in (1, 2, 4, 8, 16, 32, 64, 128)]
    return schema.JobSubmitted(
        job=name,
        priority=chance.randrange(3),
        team=f"team{chance.randrange(8)}",
        preemptible=chance.random() < 0.3,
        time_limit_s=chance.randrange(3_600, 172_800),
        **chance.choices(sizes, (8, 4, 8, 6, 4, 3, 4, 2, 1, 0.5))[0],
    )


def team_job(name: str, chance: Random) -> schema.JobSubmitted:
    """Of 1 to 64 nodes, for one of `TEAMS` teams, with one of 5 priorities. Some need certain racks."""
    return schema.JobSubmitted(
        job=name,
        nodes=chance.choices((1, 2, 4, 8, 16, 32, 64), (2, 1, 1, 1, 3, 1, 1))[0],
        priority=chance.randrange(5),
        team=f"team{chance.randrange(TEAMS)}",
        preemptible=chance.random() < 0.3,
        time_limit_s=3_600 * chance.choice((1, 4, 24)),
        selector={"gpu": chance.choice("ab")} if chance.random() < 0.3 else {},
    )

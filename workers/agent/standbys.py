"""Which idle nodes run a job's command ahead of need, as its warm spares. Nothing here does any I/O.

The scheduler counts a rack's spares and does not name them, and a swap takes the rack's first idle node. So
the first idle nodes stand by, each for every job on the rack that has asked for it. The scheduler knows
nothing of this: it lends or places such a node as any other, and the agent then kills the standby.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from itertools import islice

from msgspec import structs

from keelrack.core.bits import members, union
from keelrack.core.books.jobs import Job
from keelrack.core.books.state import State
from keelrack.workers.agent import verdicts
from keelrack.workers.agent.protocol import AgentOrder, Heard, Timeline
from keelrack.workers.runtime.launch import nodes_of


def orders(state: State, heard: Mapping[str, Heard], timeline: Timeline) -> Iterator[tuple[str, AgentOrder]]:
    """What each node must be told, for it to have just the standbys that it should."""
    wanted = _wanted(state)
    for node, (_, _, standbys, _) in heard.items():
        jobs = wanted.get(node, {})
        for each in standbys:
            job = jobs.pop(each.job, None) or _called_up(state, each.job, node)
            known = timeline.knows(each.epoch, each.restored_ms, each.generation)
            ahead = known and each.generation > state.generation  # ordered by an executor that knows more
            if not (
                ahead or each.phase == "stopping" or (known and job and job.submitted_ms == each.submitted_ms)
            ):
                yield node, verdicts.stop_in_its_own_timeline(each)
        for job in jobs.values():
            assert job.orders.command is not None
            as_of_now = structs.replace(
                job.orders.command, generation=state.generation, slices=job.layout[:1]
            )
            gpus = state.racks[state.nodes[node].rack].gpus
            yield (
                node,
                AgentOrder(
                    timeline=timeline,
                    command=as_of_now,
                    submitted_ms=job.submitted_ms,
                    standby=True,
                    gpus_per_node=(gpus,),
                ),
            )


def _called_up(state: State, name: str, node: str) -> Job | None:
    """The job, if its command is on its way to this node."""
    job = state.jobs.get(name)
    return job if job is not None and node in nodes_of(job.layout) else None


def _wanted(state: State) -> dict[str, dict[str, Job]]:
    wanted: dict[str, dict[str, Job]] = defaultdict(dict)
    for job in verdicts.placed_jobs(state):
        spec = job.spec
        if not (spec.warm_spares and job.running and job.stint.announced and spec.run and spec.run.command):
            continue
        for part in job.layout if spec.on_node is None and job.layout[0].gpus is None else ():
            rack = state.rack_named(part.rack)
            idle = (
                rack.usable
                & ~rack.occupied
                & ~union(hold.nodes for hold in rack.holds if hold.job != job.name)
            )
            names = (rack.nodes[position] for position in members(idle))
            for node in islice((name for name in names if name not in spec.exclude), max(1, rack.spares)):
                wanted[node][job.name] = job
    return wanted

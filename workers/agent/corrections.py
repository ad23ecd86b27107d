"""The orders that no command brings: stale ranks end, and warm spares come and go. No I/O is done here.

The scheduler counts a rack's spares and does not name them, and a swap takes the rack's first idle node. So
the first idle nodes stand by, each for every job on the rack that has asked for it. The scheduler knows
nothing of this: it lends or places such a node as any other, and the agent then kills the warm spare.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from itertools import islice

from msgspec import structs

from keelrack.core.bits import members, union
from keelrack.core.books.jobs import Job
from keelrack.events.schema import Stop
from keelrack.workers.agent.protocol import AgentOrder, JournalTimeline, LastReport, RankReport
from keelrack.workers.agent.view import ClusterView
from keelrack.workers.runtime.launch import nodes_of
from keelrack.workers.runtime.stopping import missed_stop


def stop_for(view: ClusterView, node: str, rank: RankReport) -> Stop | None:
    """The stop that a stale rank has missed, or None if the rank belongs on its node.

    Its generation says "as of this one": it can never outrank a command that is yet to be issued.
    """
    state, job = view.state, view.state.jobs.get(rank.job)
    if rank.generation > state.generation:
        return None  # the agent has heard of a command before this replica has
    if job is not None and job.unconfirmed and _is_ordered(job, node) and not view.counts_as_left(node):
        return None  # the command is on its way, and tells the rank the true reason and its grace
    if job is None or not _belongs(job, node, rank):
        return missed_stop(rank.job, state.generation)
    if rank.generation < job.placement.restart_generation and job.placement.recovery != "slice":
        return missed_stop(rank.job, job.placement.restart_generation - 1)
    return None


def stop_in_its_own_timeline(rank: RankReport, *, no_grace: bool = False) -> AgentOrder:
    """The order that ends just this rank, and none that a later command may have put in its place."""
    stop = missed_stop(rank.job, rank.generation)
    return AgentOrder(timeline=JournalTimeline(rank.epoch, rank.restored_ms), command=stop, no_grace=no_grace)


def _is_ordered(job: Job, node: str) -> bool:
    """Whether the job's newest command names this node."""
    command = job.orders.command
    return command is not None and (
        node in command.leaving or any(node in part.nodes for part in command.slices)
    )


def _belongs(job: Job, node: str, rank: RankReport) -> bool:
    if job.layout and rank.phase != "stopping" and rank.generation == job.generation:
        return True  # the usual case, without a search through thousands of nodes
    return any(node in part.nodes for part in job.layout)


def warm_spare_orders(
    view: ClusterView, answering: Mapping[str, LastReport]
) -> Iterator[tuple[str, AgentOrder]]:
    """What each node must be told, for it to have just the warm spares that it should."""
    state, timeline, wanted = view.state, view.agents.timeline, _wanted(view)
    for node, heard in answering.items():
        jobs = wanted[node]
        for each in heard.standbys:
            job, is_wanted = state.jobs.get(each.job), jobs.pop(each.job, None) is not None
            # Once the job's layout has the node, the command that gives the spare its rank is on its way.
            stays = (
                job and job.submitted_ms == each.submitted_ms and (is_wanted or node in nodes_of(job.layout))
            )
            ahead = each.generation > state.generation  # ordered by an executor that knows more
            if each.phase != "stopping" and not (timeline.knows(each) and (stays or ahead)):
                yield node, stop_in_its_own_timeline(each)
        for job in jobs.values():
            assert job.orders.command is not None
            order = AgentOrder(
                timeline=timeline,
                command=structs.replace(
                    job.orders.command, generation=state.generation, slices=job.layout[:1]
                ),
                submitted_ms=job.submitted_ms,
                standby=True,
                gpus_per_node=(state.racks[state.nodes[node].rack].gpus,),
            )
            yield node, order


def _wanted(view: ClusterView) -> defaultdict[str, dict[str, Job]]:
    """For each node, the jobs for which it should stand by."""
    wanted: defaultdict[str, dict[str, Job]] = defaultdict(dict)
    for job in view.placed_jobs():
        spec = job.spec
        if not (
            spec.warm_spares and job.running and job.placement.announced and spec.run and spec.run.command
        ):
            continue
        for part in job.layout if spec.on_node is None and job.layout[0].gpus is None else ():
            rack = view.state.rack_named(part.rack)
            held = union(hold.nodes for hold in rack.holds if hold.job != job.name)
            idle = (rack.nodes[position] for position in members(rack.usable & ~rack.occupied & ~held))
            for node in islice((name for name in idle if name not in spec.exclude), max(1, rack.spares)):
                wanted[node][job.name] = job
    return wanted

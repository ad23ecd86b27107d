"""Puts what agents report into the supervisor's terms. Nothing here does any I/O."""

from collections.abc import Mapping
from typing import Literal

from keelrack.core.books.jobs import Job
from keelrack.workers.agent.protocol import Heard, Pulse, RankReport
from keelrack.workers.runtime.launch import nodes_of
from keelrack.workers.runtime.supervisor import Observation


def observation(node: str, rank: RankReport, pulse: Pulse | None = None, later_s: float = 0) -> Observation:
    """`later_s` is added to the pulse's ages, as if nothing had happened since the report."""

    def aged(ago_s: float | None) -> float | None:
        return None if ago_s is None else ago_s + later_s

    return Observation(
        node=node,
        phase=_phase(rank),
        born=rank.born,
        exit_code=rank.exit_code,
        detail=rank.error or "",
        restart_request=rank.restart_request,
        stalled=rank.stalled,
        started_ago_s=pulse.started_ago_s + later_s if pulse else 0,
        progress_ago_s=aged(pulse.progress_ago_s) if pulse else None,
        checkpoint_ago_s=aged(pulse.checkpoint_ago_s) if pulse else None,
    )


def observations(job: Job, heard: Mapping[str, Heard], now: float | None = None) -> list[Observation]:
    """All the job's ranks, as last reported or aged until `now`. One that has missed a command is lost."""
    lost, found = dict(job.lost), []
    for node in nodes_of(job.layout):
        last = heard.get(node)
        rank = last.report.rank_of(job.name) if last else None
        if last is None or rank is None or rank.generation < job.generation or node in lost:
            found.append(Observation(node=node, phase="lost"))
        else:
            later_s = 0 if now is None else now - last.at
            found.append(observation(node, rank, last.report.pulse_of(job.name), later_s))
    return found


def _phase(rank: RankReport) -> Literal["starting", "running", "succeeded", "crashed", "lost"]:
    match rank.phase:
        case "waiting" | "stopping":
            return "starting"
        case "exited" | "refused":
            return "succeeded" if rank.exit_code == 0 else "crashed"
        case _:
            return rank.phase

"""How the policy acts: each function records one decision and enters it in the draft."""

from keelrack.core.books.decisions import enter_decision, left_behind
from keelrack.core.books.jobs import Job
from keelrack.core.books.safety import check_command
from keelrack.core.books.state import Draft
from keelrack.events.schema import (
    Command,
    Defrag,
    Hold,
    Notice,
    Place,
    Recheck,
    Release,
    Relocate,
    Slice,
    Stop,
    StopReason,
    Swap,
)

MOST_DECISIONS = 256


def spent(draft: Draft) -> bool:
    """Whether this step has decided enough. If so, an immediate tick is asked for to go on."""
    if len(draft.decisions) < MOST_DECISIONS:
        return False
    recheck(draft, draft.now_ms)
    return True


def notify(draft: Draft, notice: Notice) -> None:
    draft.decisions.append(notice)
    enter_decision(draft, notice)


def recheck(draft: Draft, at_ms: int | None) -> None:
    if at_ms is not None and (draft.recheck_ms is None or at_ms < draft.recheck_ms):
        notify(draft, Recheck(at_ms=at_ms))


def hold(draft: Draft, name: str, wanted: Hold | None) -> None:
    """Make `wanted` the job's hold, saying nothing if it already is."""
    if wanted != draft.jobs[name].hold:
        notify(draft, wanted or Release(job=name))


def place(draft: Draft, job: Job, layout: tuple[Slice, ...], reason: str) -> None:
    generation = draft.generation + 1
    command = Place(
        job=job.name,
        generation=generation,
        reason=reason,
        slices=layout,
        restart_generation=generation,
        run=job.spec.run,
    )
    _issue(draft, command)


def swap(draft: Draft, job: Job, index: int, failed: str, to: Slice, reason: str) -> None:
    """Put the one node of `to` in the place of `failed`, in the slice at `index`."""
    nodes = tuple([to.nodes[0] if node == failed else node for node in job.layout[index].nodes])
    layout = with_slices(job.layout, {index: Slice(to.rack, nodes, to.gpus)})
    command = Swap(
        job=job.name,
        generation=draft.generation + 1,
        reason=reason,
        slices=layout,
        leaving=_leaving(job, layout),
        restart_generation=job.restart_generation,
        run=job.spec.run,
        failed=failed,
        replacement=to.nodes[0],
    )
    _issue(draft, command)


def relocate(draft: Draft, job: Job, layout: tuple[Slice, ...], reason: str) -> None:
    generation = draft.generation + 1
    command = Relocate(
        job=job.name,
        generation=generation,
        reason=reason,
        slices=layout,
        leaving=_leaving(job, layout),
        restart_generation=generation,
        run=job.spec.run,
    )
    _issue(draft, command)


def defrag(draft: Draft, job: Job, layout: tuple[Slice, ...], for_job: str | None) -> None:
    generation = draft.generation + 1
    command = Defrag(
        job=job.name,
        generation=generation,
        reason="moved to keep a rack free" if for_job is None else f"moved to make room for {for_job}",
        slices=layout,
        leaving=_leaving(job, layout),
        restart_generation=generation,
        run=job.spec.run,
        for_job=for_job,
    )
    _issue(draft, command)


def stop(
    draft: Draft, job: Job, reason: StopReason, detail: str, for_job: str | None = None, backoff_s: int = 0
) -> None:
    command = Stop(
        job=job.name,
        generation=draft.generation + 1,
        reason=reason,
        slices=(),
        leaving=_leaving(job, ()),
        detail=detail,
        for_job=for_job,
        backoff_s=backoff_s,
    )
    _issue(draft, command)


def with_slices(layout: tuple[Slice, ...], changes: dict[int, Slice]) -> tuple[Slice, ...]:
    return tuple([changes.get(index, part) for index, part in enumerate(layout)])


def _leaving(job: Job, layout: tuple[Slice, ...]) -> tuple[str, ...]:
    groups = (*(left.slices for left in job.leaving), left_behind(job.layout, layout))
    return tuple([node for parts in groups for part in parts for node in part.nodes])


def _issue(draft: Draft, command: Command) -> None:
    check_command(draft, command)
    draft.decisions.append(command)
    enter_decision(draft, command)

"""The end of a job, and what it means for the jobs that were submitted to run `after` it."""

from msgspec.structs import replace

from keelrack.core.books import strikes, use
from keelrack.core.books.job_ledger import change_job, count_job, drop_job, put_job
from keelrack.core.books.jobs import Ended, Job, Wait
from keelrack.core.books.state import Books, Draft
from keelrack.events.schema import JobEnded, Outcome

_DEPENDENTS_AT_ONCE = 128  # one job can have any number, and the rest are told on the following events


def end(draft: Draft, job: Job, outcome: Outcome, reason: str) -> None:
    drop_job(draft, job)
    count_job(draft, job, -1)
    use.charge(draft, job, -job.gpus, -1, ended=True)
    if outcome == "succeeded":
        strikes.forgive(draft, job)
    spec, placement = job.spec, job.placement
    if spec.run is not None or spec.after or spec.after_any or spec.exclude:
        spec = replace(spec, run=None, after=(), after_any=(), exclude=())
    placed_ms = placement.placed_ms if job.generation else None
    past = job.number, draft.now_ms, job.exit_code, placement.attempts, placement.restarts
    ended = Ended(spec, outcome, reason, job.submitted_ms, placed_ms, job.generation, *past)
    draft.ended = draft.ended.add(job.name, ended)
    draft.tell(JobEnded, job, outcome=outcome, exit_code=job.exit_code, reason=reason)
    for awaited, _ in job.wait.awaits:
        draft.dependents = draft.dependents.remove((awaited, job.number, job.name))
    if first_dependent(draft, job.number):
        draft.untold = draft.untold.add((job.number, job.name, outcome))


def submit_dependent(draft: Draft, job: Job) -> None:
    """Each name in `after` and `after_any` stands for the run that has it, or that had it last."""
    names = dict.fromkeys((*job.spec.after, *job.spec.after_any))
    awaits = tuple((draft.jobs[name].number, name) for name in names if name in draft.jobs)
    over = ((name, draft.ended.get(name)) for name in job.spec.after if name not in draft.jobs)
    failed = next(((name, each.outcome) for name, each in over if each and each.outcome != "succeeded"), None)
    job = replace(job, wait=replace(job.wait, awaits=awaits))
    put_job(draft, None, job)
    for awaited, _ in awaits:
        draft.dependents = draft.dependents.add((awaited, job.number, job.name))
    if failed is not None:
        _cancel_after(draft, job.name, *failed)


def tell_dependents(draft: Draft) -> None:
    for _ in range(_DEPENDENTS_AT_ONCE):
        if (first := draft.untold.first()) is None:
            return
        number, name, outcome = first
        if (entry := first_dependent(draft, number)) is None:
            draft.untold = draft.untold.remove(first)
        elif outcome != "succeeded" and name in draft.jobs[entry[2]].spec.after:
            _cancel_after(draft, entry[2], name, outcome)
        else:
            job = draft.jobs[entry[2]]
            awaits = tuple(each for each in job.wait.awaits if each[0] != number)
            draft.dependents = draft.dependents.remove(entry)
            change_job(draft, job, wait=replace(joining(draft, job), awaits=awaits))


def joining(draft: Draft, job: Job) -> Wait:
    """Time spent blocked is no waiting time, or a held job could save up a place at the front."""
    now_ms = draft.now_ms
    return replace(job.wait, since_ms=now_ms, queued_ms=now_ms, queued_generation=draft.generation)


def first_dependent(books: Books, number: int) -> tuple[int, int, str] | None:
    entry = next(books.dependents.since((number,)), None) if books.dependents else None
    return entry if entry is not None and entry[0] == number else None


def _cancel_after(draft: Draft, name: str, awaited: str, outcome: Outcome) -> None:
    reason = f"it was to run after {awaited}, which did not succeed ({outcome.replace('_', ' ')})"
    end(draft, draft.jobs[name], "cancelled", reason)

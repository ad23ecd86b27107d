"""How long a job is expected to run, learnt from what its user's jobs have done lately.

Ann's four jobs of one size and limit have run for 40 minutes in all, and three have ended. With a first guess
of an hour, which counts as three more jobs, her next is expected to take (40 + 3 * 60) / (3 + 3) minutes.
"""

from keelrack.core.books.jobs import Job
from keelrack.core.books.racks import NEVER_MS, Stay
from keelrack.core.books.state import Account, Books, Review
from keelrack.core.books.use import EVERYONE, UNUSED, faded

_FIRST_GUESS_S = 7_200
_GUESS_WEIGHT = 3


def kind_of_job(user: str | None, nodes: int, gpus: int | None, limit_s: int | None) -> str:
    """The name of the account of jobs like this one. Limits within a factor of two count as alike."""
    return f"{nodes} {gpus or 0} {(limit_s or 0).bit_length()} {user or ''}"


def estimate_s(books: Books, job: Job) -> int:
    """For the job's next start."""
    spec = job.spec
    return estimate_for(books.review, spec.user, spec.nodes, spec.gpus, spec.time_limit_s)


def estimate_for(review: Review, user: str | None, nodes: int, gpus: int | None, limit_s: int | None) -> int:
    """A user's other jobs can raise the first guess, but only jobs of the same kind can lower it."""

    def refined(guess_s: float, account: Account, weight: int = 1) -> float:
        use = faded(review.use.get(account, UNUSED), review.at_ms)
        mean_s = (use.run_s + weight * guess_s) / (use.ended + weight)
        return min(limit_s or NEVER_MS, max(use.least_s, mean_s))

    guess_s = refined(_FIRST_GUESS_S, EVERYONE) if limit_s is None else limit_s / 2
    guess_s = max(guess_s, refined(guess_s, ("user", user or "")))
    return 1 + int(refined(guess_s, ("kind", kind_of_job(user, nodes, gpus, limit_s)), _GUESS_WEIGHT) - 0.5)


def expected_end_ms(job: Job, at_ms: int) -> int:
    """Of a placed job, as seen at that time: its limit, or else its estimate or twice what it has run."""
    if job.spec.time_limit_s is not None:
        return job.limit_ms
    placed_ms = job.placement.placed_ms
    return placed_ms + max(1000 * (job.placement.estimate_s or _FIRST_GUESS_S), 2 * (at_ms - placed_ms))


def stays_until_ms(books: Books, stay: Stay) -> int:
    if stay.until_ms != NEVER_MS:
        return stay.until_ms
    return expected_end_ms(books.jobs[stay.job], books.review.at_ms)

"""Accounts of recent use, on which the fair order and the estimates of run times rest. Old use fades.

Accounts change with every start and end, and fade all the time. The queue reads them only as they stood at
the latest *review*. So between two reviews its order stands still, and nothing needs to be worked out twice.
"""

from heapq import nsmallest

from immutables import Map

from keelrack.core.books.jobs import Job
from keelrack.core.books.state import Account, Draft, Review, Use

FADE_S = 4 * 86_400  # use fades to 37% in this time, so it halves in under three days
EVERYONE: Account = ("all", "")
UNUSED = Use(0, 0, 0)
MOST_ACCOUNTS = 20_000

_DAY_MS = 86_400_000
_FORGOTTEN_MS = 40 * _DAY_MS  # by when an idle account has faded to one part in 20,000
_MANY_JOBS, _FAR_LONGER, _LONG_S = 10, 200, 3_600
_REVIEW_MS_PER_JOB = 100  # a review costs more the more jobs there are, so then it comes less often
LONGEST_REVIEW_MS = 300_000


def charge(draft: Draft, job: Job, gpus: int, runs: int = 0, ended: bool = False) -> None:
    """The job holds that many more GPUs from now on, or fewer. `runs` is 1 at a start and -1 at a stop."""
    if not gpus or not job.placement.attempts:  # the first release counted neither attempts nor use
        return
    now_ms, (team, user), kind = draft.now_ms, job.owner, job.placement.kind
    names = [EVERYONE, ("team", team)]
    if kind is not None:
        names += ("user", user or ""), ("kind", kind)
    else:  # the second release learnt no run times
        names, runs, ended = names if user is None else [*names, ("user", user)], 0, False
    with draft.use.mutate() as accounts:
        for account in names:
            use = faded(accounts.get(account, UNUSED), now_ms)
            hidden_s = _hidden_s(use, job) if runs < 0 and account[0] == "kind" else 0
            runs_so_far = use.run_s, use.running + runs, use.ended + ended, max(use.least_s, hidden_s)
            accounts[account] = Use(use.gpu_s, use.gpus + gpus, now_ms, *runs_so_far)
        draft.use = accounts.finish()
    if draft.before_policy_3:
        draft.review = Review(now_ms, draft.use)


def _hidden_s(use: Use, job: Job) -> float:
    """How long the job ran, if it was a long one behind many tiny ones of its kind; else 0."""
    ran_s = (use.at_ms - job.placement.placed_ms) / 1000
    if ran_s < _LONG_S or use.ended < _MANY_JOBS:
        return 0
    others_s = use.run_s - FADE_S * (1 - _left(ran_s / FADE_S))
    return ran_s if ran_s * use.ended > _FAR_LONGER * others_s else 0


def faded(use: Use, at_ms: int) -> Use:
    """The account at a later time."""
    if use.at_ms == at_ms or use is UNUSED:
        return use
    left = _left((at_ms - use.at_ms) / (1000 * FADE_S))
    added_s = FADE_S * (1 - left)
    gpu_s, run_s = use.gpu_s * left + use.gpus * added_s, use.run_s * left + use.running * added_s
    return Use(gpu_s, use.gpus, at_ms, run_s, use.running, use.ended * left, use.least_s * left)


def _left(x: float) -> float:
    """Very nearly exp(-x). Plain arithmetic gives the same bits on every machine, which `exp` does not."""
    if x > 1 / 32:
        half = _left(x / 2)
        return half * half
    return (2 - x) / (2 + x)


def review_if_due(draft: Draft) -> None:
    every_ms = min(LONGEST_REVIEW_MS, _REVIEW_MS_PER_JOB * len(draft.jobs))
    if draft.now_ms - draft.review.at_ms >= every_ms:
        review(draft)


def review(draft: Draft) -> None:
    new_day = draft.now_ms // _DAY_MS != draft.review.at_ms // _DAY_MS
    if (new_day or len(draft.use) > MOST_ACCOUNTS) and not draft.before_policy_3:
        _forget(draft)
    draft.review = Review(draft.now_ms, draft.use)
    draft.elect = True


def _forget(draft: Draft) -> None:
    """Owners who are long gone, and the longest gone of the others if there are too many."""
    idle = [(use.at_ms, account) for account, use in draft.use.items() if not use.gpus]
    gone = [each for each in idle if each[0] < draft.now_ms - _FORGOTTEN_MS]
    if len(draft.use) - len(gone) > MOST_ACCOUNTS:
        gone = nsmallest(len(draft.use) - MOST_ACCOUNTS * 3 // 4, idle)
    with draft.use.mutate() as accounts:
        for _, account in gone:
            del accounts[account]
        draft.use = accounts.finish()
    oldest_ms = draft.now_ms - 1000 * draft.settings.quarantine_window_s
    draft.failures = Map({owner: times for owner, times in draft.failures.items() if times[-1] > oldest_ms})

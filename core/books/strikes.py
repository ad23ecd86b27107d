"""Evidence against nodes: the owners whose jobs have failed on each since a job last succeeded there."""

from keelrack.core.books.jobs import Job
from keelrack.core.books.state import Books, Draft, Strike

_MOST_STRIKES = 16  # that are kept for a node, and for an owner


def strike(draft: Draft, job: Job) -> None:
    """An owner counts once, so that one broken script, however often it runs, is one piece of evidence."""
    now_ms, oldest_ms = draft.now_ms, _oldest_ms(draft)
    owner = ("", job.spec.user) if job.spec.user else job.owner  # a user is one owner, in whatever team
    for node in filter(draft.nodes.__contains__, job.nodes):
        recent = {each.owner: each for each in draft.strikes.get(node, ()) if each.at_ms > oldest_ms}
        own = Strike(owner, now_ms, 1 + (recent.pop(owner).jobs if owner in recent else 0))
        draft.strikes = draft.strikes.set(node, (*recent.values(), own)[-_MOST_STRIKES:])
    draft.failures = draft.failures.set(owner, (*draft.failures.get(owner, ()), now_ms)[-_MOST_STRIKES:])


def witnesses(books: Books, node: str) -> int:
    """How many owners' failures point to the node. Those of an owner who mostly fails elsewhere do not."""
    oldest_ms = _oldest_ms(books)
    return sum(
        2 * each.jobs >= sum(at_ms > oldest_ms for at_ms in books.failures.get(each.owner, ()))
        for each in books.strikes.get(node, ())
    )


def _oldest_ms(books: Books) -> int:
    return books.now_ms - 1000 * books.settings.quarantine_window_s


def forgive(draft: Draft, job: Job) -> None:
    for node in job.nodes if draft.strikes else ():
        forget(draft, node)


def forget(draft: Draft, node: str) -> None:
    if node in draft.strikes:
        draft.strikes = draft.strikes.delete(node)

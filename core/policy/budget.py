"""The bound on one step's work. It is counted and never timed, so that a replay stops at the same place.

A unit is about one look at one rack. A step that has spent its budget records where it got to and asks for
an immediate tick, so that other events, such as a failed node, get their turn in between.
"""

from keelrack.core.books.state import Draft

STEP_WORK = 1500
FRONT_WORK = 900  # on top of that, for the jobs at the front of the queue
SEARCH_WORK = 400  # a search that has done this much settles for the best that it has found
MOST_DECISIONS = 192  # notices too


def begin(draft: Draft) -> None:
    """Entering the event was work too, but it must leave enough for repairs."""
    draft.work = min(draft.touched_racks.bit_count(), STEP_WORK // 2)


def spent(draft: Draft, at_front: bool = False) -> bool:
    return draft.work >= STEP_WORK + at_front * FRONT_WORK or not may_decide(draft)


def may_decide(draft: Draft) -> bool:
    """What a search has found is carried out even if the search used up the work."""
    return len(draft.decisions) < MOST_DECISIONS

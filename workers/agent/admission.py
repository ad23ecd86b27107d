"""Opens and closes the faults of a node whose agent answers. Nothing here does any I/O.

A node is kept out while its agent says that it is broken or that a hook has failed, and after any repair
until its health check has passed. The agent remembers how far the node has come, so an executor need not.
"""

from collections.abc import Collection

from keelrack.events.schema import NodeFailed, NodeRecovered
from keelrack.workers.agent.protocol import AgentReport, Hint

# The faults that agents' executors open and close.
SILENT, BROKEN, UNKNOWN_WORK, HOOK, UNCHECKED = "silent", "agent", "unknown_work", "hook", "unchecked"

_LONGEST_REASON = 500
_MUST_PASS = "it must pass the health check once its other faults have closed"


def admit(
    report: AgentReport, faults: Collection[str], broken: str | None, *, stale: bool
) -> tuple[list[NodeFailed | NodeRecovered], Hint | None]:
    """What the scheduler and the agent have yet to be told. `broken` is a reason to fail the node.

    A `stale` node, such as one that still runs a replaced rank, has not recovered yet. `unchecked` opens only
    beside another fault, and that one closes only afterwards. So a repair leaves no gap for a job.
    """
    standing = report.standing
    reasons = {HOOK: report.hook_failure}  # of the faults that should be open, and None for the others
    hint: Hint | None = None
    if standing is not None and set(faults) - {HOOK, UNCHECKED}:
        if standing == "suspect":
            reasons[UNCHECKED] = _MUST_PASS
        else:
            hint = "suspect"
        stale |= standing != "suspect" or UNCHECKED not in faults
    elif standing == "suspect":
        hint = "repaired"
    elif standing != "checking":
        reasons[UNCHECKED] = None
    if broken is not None:
        reasons[BROKEN] = broken[:_LONGEST_REASON]
    elif not stale:
        reasons |= {SILENT: None, BROKEN: None}
    return [
        each for fault, why in reasons.items() for each in set_fault(report.node, faults, fault, why)
    ], hint


def set_fault(
    node: str, faults: Collection[str], fault: str, reason: str | None
) -> list[NodeFailed | NodeRecovered]:
    """The event, if one is needed, that opens the fault for this reason, or with None closes it."""
    if reason is None:
        return [NodeRecovered(node=node, fault=fault)] if fault in faults else []
    return [] if fault in faults else [NodeFailed(node=node, fault=fault, reason=reason)]

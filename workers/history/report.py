"""Gathers the figures of `keelrack report`. Each is a view of report.sql, and nothing is worked out here."""

from pathlib import Path
from typing import Any

from keelrack.events.errors import BadInput
from keelrack.workers.history.period import Period
from keelrack.workers.history.query import Limits, Sandbox

VIEWS = (
    "fleet_use",
    "daily_use",
    "team_use",
    "user_use",
    "metadata_use",
    "monthly_fleet",
    "training_time",
    "waits_by_size",
    "waits_by_cause",
    "waste_by_cause",
    "trade_offs",
    "failures_by_kind",
    "suspect_nodes",
)

_LIMITS = Limits(seconds=600)


def gather(database: Path, period: Period) -> dict[str, Any]:
    """The rows of each view by its name, and the one row of `period`."""
    with Sandbox(database, _LIMITS, period=period) as sandbox:
        if not (covered := sandbox.fetch("FROM period")):
            raise BadInput("the history has no records, so there is nothing to report")
        if covered[0]["starts_at"] >= covered[0]["ends_at"]:
            (known,) = sandbox.fetch("FROM coverage")
            raise BadInput(
                f"the history covers no time in {period.spelled()}; "
                f"it goes from {known['starts_at']:%Y-%m-%d %H:%M} "
                f"to {known['ends_at']:%Y-%m-%d %H:%M} {period.time_zone}"
            )
        for view in ("losses", "job_use"):  # most of the others read these, so they are worked out once
            sandbox.run(f"CREATE TEMP TABLE {view} AS FROM {view}")
        asked = {"period": covered[0], "price": period.price, "group_by": period.group_by}
        return asked | {view: sandbox.fetch(f"FROM {view}") for view in VIEWS}

"""The figures of a journal's past beside those of the same past with a change."""

from collections.abc import Sequence

from msgspec import Struct

from keelrack.core import POLICY_VERSION, State
from keelrack.events.schema import Record, SettingsChange
from keelrack.replay.simulator.figures import Figures, measure
from keelrack.replay.simulator.ledger import Ledger
from keelrack.replay.whatif.alteration import Alteration, Change
from keelrack.replay.whatif.comparison import first_departure
from keelrack.replay.whatif.past import Past
from keelrack.replay.whatif.rerun import Watch, rerun
from keelrack.replay.workloads.scenario import Costs


class WhatIf(Struct, frozen=True, kw_only=True):
    """Compare `changed` with `unchanged`, which is the past under today's policy.

    That equals `recorded`, unless the policy now gives other commands from record `departs_at` on.
    """

    settings: SettingsChange
    added_racks: int
    costs: Costs
    recorded: Figures
    unchanged: Figures
    changed: Figures
    change: Change = Change()
    departs_at: int | None = None


def weigh(past: Past, change: Change, watch: Watch | None = None) -> WhatIf:
    """`watch` sees the records of the run with the change."""
    Alteration(past, change)  # a mistyped name should not have to wait for the first run
    is_none = change == Change()
    again: list[Record] = []

    def keep(before: State, record: Record) -> None:
        again.append(record)
        if watch and is_none:
            watch(before, record)

    # The policy that decided these records would only decide them again, which doubles the time.
    repeats = not is_none and all(record.policy == POLICY_VERSION for record in past.records)
    plain = past.ledger if repeats else rerun(past, Change(), keep)
    ledgers = past.ledger, plain, plain if is_none else rerun(past, change, watch)
    recorded, unchanged, changed = measure_alike(past, ledgers)
    return WhatIf(
        settings=change.settings,
        added_racks=change.add_racks,
        costs=past.costs,
        recorded=recorded,
        unchanged=unchanged,
        changed=changed,
        change=change,
        departs_at=None if repeats else first_departure(past.records, again),
    )


def measure_alike(past: Past, ledgers: Sequence[Ledger]) -> list[Figures]:
    """Figures over one window, from the past's first submission until the last of the runs has ended."""
    end_ms = max(ledger.now_ms for ledger in ledgers)
    for ledger in ledgers:
        ledger.close(end_ms)
    return [measure(ledger, like=past.ledger) for ledger in ledgers]

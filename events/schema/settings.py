"""The policy's settings, and a change to some of them."""

from typing import Literal

from msgspec import Struct, structs

from keelrack.events.schema.fields import (
    Count,
    Levels,
    Name,
    NodeCount,
    OutageCount,
    Percent,
    PositiveSeconds,
    QueueOrder,
    Recovery,
    Seconds,
    SpareCount,
)


class SettingsChange(Struct, frozen=True, kw_only=True, omit_defaults=True, forbid_unknown_fields=True):
    """The settings to change. One that is absent or null stays as it is."""

    slice_size: NodeCount | None = None
    spares: SpareCount | None = None
    paused: bool | None = None
    movable_by_default: bool | None = None
    failure_grace_s: Seconds | None = None
    lend_spares: bool | None = None
    repair_wait_s: Seconds | None = None
    command_timeout_s: PositiveSeconds | None = None
    defrag: bool | None = None
    defrag_after_s: Seconds | None = None
    defrag_max_nodes: Count | None = None
    keep_free_racks: Count | None = None
    min_run_s: Seconds | None = None
    checkpoint_wait_s: Seconds | None = None
    hold_s: Seconds | None = None
    quarantine_failures: OutageCount | None = None
    quarantine_window_s: Seconds | None = None
    quarantine_s: Seconds | None = None
    quarantine_max_percent: Percent | None = None
    levels: Levels | None = None
    order: QueueOrder | None = None
    known_teams_only: bool | None = None
    default_recovery: Literal["none", Recovery] | None = None
    max_stop_grace_s: Seconds | None = None
    short_jobs_first: bool | None = None
    abandoned_journal: Name | None = None


class Settings(Struct, frozen=True, kw_only=True):
    """The settings in force. Journals record only changes, so these defaults are part of the format."""

    slice_size: int = 16
    spares: int = 2
    paused: bool = False
    movable_by_default: bool = False
    failure_grace_s: int = 60
    lend_spares: bool = True
    repair_wait_s: int = 300
    command_timeout_s: int = 600
    defrag: bool = True
    defrag_after_s: int = 60
    defrag_max_nodes: int = 64
    keep_free_racks: int = 0
    min_run_s: int = 600
    checkpoint_wait_s: int = 600
    hold_s: int = 43_200
    quarantine_failures: int = 3
    quarantine_window_s: int = 86_400
    quarantine_s: int = 86_400
    quarantine_max_percent: int = 10
    levels: tuple[str, ...] = ()
    order: QueueOrder = "fair"
    known_teams_only: bool = False
    default_recovery: Literal["none", Recovery] = "none"
    max_stop_grace_s: int = 900
    short_jobs_first: bool = False
    abandoned_journal: str = ""

    def changed(self, change: SettingsChange) -> "Settings":
        given = {name: value for name, value in structs.asdict(change).items() if value is not None}
        return structs.replace(self, **given)

"""The rows of tables.sql, which says what each column means. Times are milliseconds since 1970."""

from typing import Any

from msgspec import Struct

from keelrack.events.schema import Outcome, Slice
from keelrack.events.schema.fields import Recovery
from keelrack.events.schema.reports import JobState, NodeState


class Row(Struct, frozen=True, gc=False):
    pass


class Coverage(Row, frozen=True):
    first_seq: int = 1
    last_seq: int = 0
    starts_at: int | None = None
    ends_at: int | None = None
    journal: str | None = None


class EventRow(Row, frozen=True):
    seq: int
    time: int
    type: str | None
    status: str
    rejection: str | None
    job_id: int | None
    job: str | None
    node: str | None
    rack: str | None
    source: str | None
    id: str | None
    event: Any


class CommandRow(Row, frozen=True, kw_only=True):
    generation: int
    seq: int
    type: str
    job_id: int
    job: str
    reason: str
    detail: str | None
    slices: tuple[Slice, ...]
    leaving: tuple[str, ...]
    failed: str | None
    replacement: str | None
    for_job_id: int | None
    for_job: str | None
    issued_at: int
    confirmed_at: int | None = None
    failed_at: int | None = None
    cause: str | None


class NoticeRow(Row, frozen=True):
    seq: int
    time: int
    type: str
    job_id: int | None
    job: str | None
    notice: Any


class JobRow(Row, frozen=True, kw_only=True):
    job_id: int
    job: str
    team: str
    priority: int
    nodes: int
    gpus: int | None
    slice_size: int | None
    spares: int | None
    preemptible: bool
    movable: bool | None
    time_limit_s: int | None
    checkpoint_interval_s: int | None
    selector: dict[str, str]
    same: str | None
    spread: bool
    run: Any
    submitted_at: int
    state: JobState = "waiting"
    outcome: Outcome | None = None
    placed_at: int | None = None
    started_at: int | None = None
    ended_at: int | None = None
    user: str | None = None
    recovery: Recovery | None = None
    exit_code: int | None = None
    whole_nodes: bool
    group: str | None
    max_running: int | None
    max_disrupted: int | None
    after: tuple[str, ...]
    after_any: tuple[str, ...]
    exclude: tuple[str, ...]
    warm_spares: bool
    metadata: dict[str, Any] | None
    estimate_s: int | None = None


class MaintenanceRow(Row, frozen=True):
    seq: int
    name: str
    node: str | None
    rack: str | None
    planned_at: int
    starts_at: int
    ends_at: int | None
    cancelled_at: int | None = None
    began_at: int | None = None
    ended_at: int | None = None


# The rows below hold for a stretch of time. A Timeline adds when each began and ended.


class JobStretch(Row, frozen=True):
    job_id: int
    job: str
    state: JobState


class WaitStretch(Row, frozen=True):
    job_id: int
    job: str
    cause: str


class Allocation(Row, frozen=True):
    job_id: int
    job: str
    team: str
    node: str
    rack: str
    gpus: int


class NodeStretch(Row, frozen=True):
    node: str
    rack: str
    state: NodeState
    gpus: int


class Fault(Row, frozen=True):
    node: str
    fault: str
    rack: str
    reason: str
    kind: str
    in_maintenance: bool


class TeamStretch(Row, frozen=True):
    team: str
    gpus_used: int
    quota_gpus: int | None
    cap_gpus: int | None
    max_time_limit_s: int | None


class RackStretch(Row, frozen=True):
    rack: str
    labels: dict[str, str]
    gpus_per_node: int
    is_free: bool
    gpus_used: int
    down_nodes: int
    busy_nodes: int
    lent_nodes: int
    cordoned_nodes: int
    quarantined_nodes: int
    held_nodes: int
    spare_nodes: int
    free_nodes: int
    nodes: int


class Capacity(Row, frozen=True):
    down_nodes: int
    busy_nodes: int
    lent_nodes: int
    cordoned_nodes: int
    quarantined_nodes: int
    held_nodes: int
    spare_nodes: int
    free_nodes: int
    nodes: int
    down_gpus: int
    busy_gpus: int
    lent_gpus: int
    cordoned_gpus: int
    quarantined_gpus: int
    held_gpus: int
    spare_gpus: int
    free_gpus: int
    gpus: int
    gpus_used: int
    slices_fit: int
    slice_size: int
    racks: int
    free_racks: int
    placed_jobs: int
    waiting_jobs: int

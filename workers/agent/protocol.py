"""What agents and their executors say to each other, over plain NATS with no stream."""

import zlib
from typing import Annotated, Literal, NamedTuple, TypeVar

import msgspec
from msgspec import Meta, Struct, structs

from keelrack.events.schema import Command, Outcome
from keelrack.workers.agent.accounts import Need
from keelrack.workers.runtime import supervisor
from keelrack.workers.runtime.logs.protocol import node_token

T = TypeVar("T")

Epoch = Annotated[str, Meta(pattern=r"\A[0-9A-Za-z]{1,64}\Z")]  # it becomes part of file names
Phase = Literal["waiting", "running", "exited", "refused", "lost", "stopping"]
# A `suspect` node has a fault that is not yet mended. Then it is `checking`, until its health check passes.
Standing = Literal["suspect", "checking", "fit"]
# What an executor may say in a ping. With `unheard`, an earlier ping got no answer.
Hint = Literal["suspect", "repaired", "unheard"]
Address = tuple[str, int]

BEACON_EVERY_S = 1.0

_OBSERVED: dict[Phase, supervisor.Phase] = {
    "waiting": "starting",
    "stopping": "starting",
    "running": "running",
    "exited": "crashed",  # unless with 0
    "refused": "crashed",
    "lost": "lost",
}


class Subjects(Struct, frozen=True):
    """A node's name is one token of the subject, so NATS permissions can tie an agent to its node."""

    cluster: str

    def of(self, node: str, verb: Literal["order", "ping", "report", "twin"]) -> str:
        return f"keelrack.{self.cluster}.agents.{node_token(node)}.{verb}"

    @property
    def reports(self) -> str:
        return f"keelrack.{self.cluster}.agents.*.report"

    @property
    def beacon(self) -> str:
        """No node's token looks like this one."""
        return f"keelrack.{self.cluster}.agents.%all.ping"


class Stamp(Struct, frozen=True, kw_only=True):
    """The command that something goes back to: its timeline, and its generation there."""

    epoch: Epoch
    restored_ms: int = 0
    generation: int


class JournalTimeline(Struct, frozen=True, omit_defaults=True):
    """The line of history in which a generation counts. `epoch` is the journal's id.

    A restore keeps that id, and hands out again the generations that came after its backup. So it begins a
    new timeline, which shares with the earlier one only what happened up to `restored_generation`.
    """

    epoch: Epoch
    restored_ms: int = 0
    restored_generation: int = 0

    def knows(self, stamp: Stamp) -> bool:
        shared = stamp.restored_ms == self.restored_ms or stamp.generation <= self.restored_generation
        return stamp.epoch == self.epoch and shared

    def label(self, generation: int) -> str:
        """For the names of files, in which a lost generation must not pass for the one that repeats it."""
        is_new = self.restored_ms and generation > self.restored_generation
        return f"{self.epoch}r{self.restored_ms}" if is_new else self.epoch


class AgentOrder(Struct, frozen=True):
    """A command, the same for each of its nodes.

    Without `addresses` an agent only makes way: it ends what must end. With them it also starts its rank.
    `key` is the secret that the job's ranks share. It comes with the addresses.
    A `standby` order has the node run the job's command with no rank, as a warm spare.
    """

    timeline: JournalTimeline
    command: Command
    submitted_ms: int = 0  # with its name, this tells a job from all others, also across a restore
    standby: bool = False
    no_grace: bool = False  # another has taken the rank's place, and must not have its checkpoint overwritten
    gpus_per_node: tuple[int, ...] = ()  # one for each slice
    addresses: tuple[str, ...] | None = None  # one for each rank
    base_port: int = 0
    key: str = ""
    start: int = 0  # the generation at which the whole job last started, by which its logs go


class Pulse(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """A rank's signs of life. They are ages, so the clocks of two machines are never compared."""

    started_ago_s: float  # since it started, or was told of new members
    progress_ago_s: float | None = None
    checkpoint_ago_s: float | None = None


class RankReport(Stamp, frozen=True, kw_only=True, omit_defaults=True):
    """One job on one node, under the newest command that the node has seen for it.

    `born` is the generation under which the rank's process started. A `stalled` rank says that a peer holds
    up its step. One that is `late` says nothing, but its steps have stopped coming at their usual pace.
    """

    job: str
    submitted_ms: int = 0
    phase: Phase
    standby: bool = False
    pid: int | None = None
    exit_code: int | None = None
    error: str | None = None
    needs: Need | None = None
    born: int = 0
    restart_request: str = ""
    stalled: bool = False
    tells_of_stalls: bool = False
    late: bool = False
    warned: bool = False  # of the time limit
    progressed: bool = False  # these two only make the agent report at once; the pulse has the times
    checkpointed_at: float | None = None
    pulse: Pulse | None = None

    @property
    def is_at_work(self) -> bool:
        return self.pid is not None or self.phase == "running"

    @property
    def is_troubled(self) -> bool:
        """Whether it fares as a rank does whose peer has died."""
        return self.stalled or self.late or bool(self.exit_code)

    def observed(self, node: str, later_s: float = 0) -> supervisor.Observation:
        """In the supervisor's terms. `later_s` is added to the ages, as if nothing had happened since."""
        ages = structs.asdict(self.pulse) if self.pulse else {}
        return supervisor.Observation(
            node=node,
            phase="succeeded" if self.exit_code == 0 else _OBSERVED[self.phase],
            born=self.born,
            exit_code=self.exit_code,
            detail=self.error or "",
            restart_request=self.restart_request,
            stalled=self.stalled,
            **{name: ago_s + later_s for name, ago_s in ages.items() if ago_s is not None},
        )


class AgentReport(Struct, frozen=True, kw_only=True):
    """A heartbeat, and the answer to every order and ping. Jobs that have left the node are not in it.

    `serial` orders the reports of one `life` of the agent. `fault` says why the node cannot take work.
    """

    node: str
    life: str
    serial: int
    address: str
    base_port: int
    ranks: tuple[RankReport, ...]
    fault: str | None = None
    standing: Standing | None = None  # None with no health check
    hook_failure: str | None = None
    offers: tuple[Need, ...] = ()
    witness_port: int = 0
    leaving: bool = False  # the agent is being stopped, and its ranks run on
    swap_grace_s: float = 0
    clock_steps: int = 0  # in this life
    last_clock_step_s: float = 0.0

    def rank_of(self, job: str) -> RankReport | None:
        return next((rank for rank in self.ranks if rank.job == job), None)


class LastReport(NamedTuple):
    """An agent's last report, and when it came by the executor's monotonic clock.

    Warm spares, and ranks that the cluster's timeline does not know, are kept apart from the report's.
    """

    report: AgentReport
    at: float
    standbys: tuple[RankReport, ...] = ()
    unknown: tuple[RankReport, ...] = ()


class ReportReceipt(Struct, frozen=True):
    """Says that a report was heard. While the executor `fails_silent` nodes, it does so after `grace_s`."""

    grace_s: float
    fails_silent: bool
    witnesses: tuple[Address, ...]


class EndingNote(Struct, frozen=True, array_like=True):
    """How a job ended. Its nodes keep this for a cluster that is restored from an earlier backup."""

    job: str
    submitted_ms: int
    outcome: Outcome
    epoch: Epoch
    restored_ms: int
    generation: int  # the cluster's at that time


class Ping(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """An agent answers with its report, but not to a `receipt` or an `ending`.

    To `recall` it answers with the endings that the restore of that timeline may have lost.
    """

    hint: Hint | None = None
    receipt: ReportReceipt | None = None
    ending: EndingNote | None = None
    recall: JournalTimeline | None = None
    warn: tuple[str, int] | None = None  # a job, and its process that is due to hear of the time limit


class JobKey(Struct, frozen=True):
    """A node's key for a job. Until it is `agreed`, it is only that node's proposal."""

    secret: str
    agreed: bool = False


class OrderResult(Struct, frozen=True, kw_only=True):
    """`superseded`: the node has seen a newer command. `clear`: all that had to end has ended."""

    report: AgentReport
    superseded: bool = False
    clear: bool = False
    error: str | None = None  # why the order could not be understood
    checkpoint_ago_s: float | None = None  # of the order's job, even if its rank has gone
    key: JobKey | None = None


def pack(message: AgentOrder | list[EndingNote]) -> bytes:
    """Every node gets the whole layout, and node names and addresses shrink about tenfold."""
    return zlib.compress(msgspec.json.encode(message))


def unpack(body: bytes, kind: type[T]) -> T:
    return msgspec.json.decode(zlib.decompress(body), type=kind)

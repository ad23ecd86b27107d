"""What agents, their executors and `keelrack logs` say to each other, over plain NATS with no stream."""

import re
import zlib
from typing import Annotated, Literal, NamedTuple

import msgspec
from msgspec import Meta, Struct

from keelrack.events.owners import user_token
from keelrack.events.schema import Command

Epoch = Annotated[str, Meta(pattern=r"\A[0-9A-Za-z]{1,64}\Z")]  # it becomes part of file names
Phase = Literal["waiting", "running", "exited", "refused", "lost", "stopping"]
# A `suspect` node has a fault that is not yet mended. Then it is `checking`, until its health check passes.
Standing = Literal["suspect", "checking", "fit"]
# What an executor may say in the body of a ping. With `unheard`, an earlier ping got no answer.
Word = Literal["suspect", "repaired", "heard", "unheard"]


class Subjects(Struct, frozen=True):
    """A node's name is one token of the subject, so NATS permissions can tie an agent to its node."""

    cluster: str

    def of(self, node: str, verb: Literal["order", "ping", "report", "read", "twin"]) -> str:
        token = re.sub(rb"[^A-Za-z0-9_-]", lambda found: b"%%%02X" % found[0][0], node.encode())
        return f"keelrack.{self.cluster}.agents.{token.decode()}.{verb}"

    @property
    def reports(self) -> str:
        return f"keelrack.{self.cluster}.agents.*.report"

    @property
    def beacon(self) -> str:
        """No node's token looks like this one."""
        return f"keelrack.{self.cluster}.agents.%all.ping"

    @property
    def find_logs(self) -> str:
        return f"keelrack.{self.cluster}.agents.logs"

    def find_logs_as(self, user: str | None) -> str:
        """A user asks under their own name, and is told only of their own runs. None is a trusted reader."""
        return self.find_logs if user is None else f"{self.find_logs}.user.{user_token(user)}"

    def read_as(self, node: str, user: str | None) -> str:
        return self.of(node, "read") + ("" if user is None else f".{user_token(user)}")


class Order(Struct, frozen=True, kw_only=True):
    """A command, the same for each of its nodes.

    Without `addresses` an agent only makes way: it ends what must end. With them it also starts its rank.
    `epoch` is the cluster's id: the generations of an earlier cluster of its name mean nothing now.
    `key` is the secret that the job's ranks share. It comes with the addresses.
    """

    epoch: Epoch
    command: Command
    gpus_per_node: tuple[int, ...] = ()  # one for each slice
    addresses: tuple[str, ...] | None = None  # one for each rank
    base_port: int = 0
    key: str = ""
    start: int = 0  # the generation at which the whole job last started, by which its logs go


class RankReport(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """One job on one node, under the newest command that the node has seen for it.

    `born` is the generation under which the rank's process started.
    """

    job: str
    epoch: Epoch
    generation: int
    phase: Phase
    pid: int | None = None
    exit_code: int | None = None
    error: str | None = None
    born: int = 0
    restart_request: str = ""
    stalled: bool = False
    progressed: bool = False  # these two only make the agent report at once; the pulse has the times
    checkpointed_at: float | None = None


class Pulse(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """A rank's signs of life. They are ages, so the clocks of two machines are never compared."""

    job: str
    started_ago_s: float  # since it started, or was told of new members
    progress_ago_s: float | None = None
    checkpoint_ago_s: float | None = None


class Fitness(Struct, frozen=True):
    """What a node's hooks have found. With no health check it has no `standing`."""

    standing: Standing | None
    failure: str | None


class Report(Struct, frozen=True, kw_only=True):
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
    fitness: Fitness | None = None
    wants_word: bool = False  # it will end its ranks unless it hears from an executor
    pulses: tuple[Pulse, ...] = ()
    swap_grace_s: float = 0
    clock_steps: int = 0  # in this life
    last_clock_step_s: float = 0.0

    def rank_of(self, job: str) -> RankReport | None:
        return next((rank for rank in self.ranks if rank.job == job), None)

    def pulse_of(self, job: str) -> Pulse | None:
        return next((pulse for pulse in self.pulses if pulse.job == job), None)


class Heard(NamedTuple):
    """An agent's last report, and when it came by the executor's monotonic clock."""

    report: Report
    at: float


class JobKey(Struct, frozen=True):
    """A node's key for a job. Until it is `agreed`, it is only that node's proposal."""

    secret: str
    agreed: bool = False


class Answer(Struct, frozen=True, kw_only=True):
    """`superseded`: the node has seen a newer command. `clear`: all that had to end has ended."""

    report: Report
    superseded: bool = False
    clear: bool = False
    error: str | None = None  # why the order could not be understood
    checkpoint_ago_s: float | None = None  # of the order's job, even if its rank has gone
    key: JobKey | None = None


class FindLogs(Struct, frozen=True):
    job: str


class Log(Struct, frozen=True, kw_only=True):
    """One rank's output on one node. `start` is the generation at which the whole job last started."""

    node: str
    epoch: Epoch
    start: int
    rank: int
    ranks: int
    since: int  # the generation that brought the rank to this node
    size: int
    written: float
    replaced: str | None = None  # the node whose rank this one took over


class ReadLog(Struct, frozen=True):
    job: str
    log: Log
    offset: Annotated[int, Meta(ge=0, le=2**62)]


class Piece(Struct, frozen=True):
    """Part of a log, sent as MessagePack. It starts later than was asked if older output has been dropped."""

    offset: int
    data: bytes


def pack(order: Order) -> bytes:
    """Every node gets the whole layout, and node names and addresses shrink about tenfold."""
    return zlib.compress(msgspec.json.encode(order))


def unpack(body: bytes) -> Order:
    return msgspec.json.decode(zlib.decompress(body), type=Order)

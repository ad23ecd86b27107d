"""Tells an agent when its node is cut off, so that its ranks end before others take their place.

An executor gives a receipt for every report. When receipts stop, either this node is cut off, or NATS or the
executors are down, and then no rank may be harmed. To tell which, the agent asks a few witnesses: agents of
other racks, which the receipts name. It reaches them over TCP, without NATS.

    No witness can be reached.                   This node is alone, and is about to be failed.
    A witness has had its receipts all along.    Only this node has lost NATS, and is about to be failed.
    Witnesses answer, and miss theirs too.       It is an outage. Nobody is failed, so the ranks run on.

Every doubt falls on the side of the ranks. A witness counts only if it has answered before, or a firewall
between the nodes would turn an outage into the end of all jobs. One that refuses the connection has been
reached, since only its agent is stopped. And it takes several rounds, in which an agent that was itself
frozen gets its next receipt.

When many nodes lose NATS together, the executor fails none of them, but it takes most of the grace to notice.
So a witness's receipt proves something only if it came after this node's limit ran out. To have one that
fresh, a witness that is being asked sends its reports more often.
"""

import asyncio
import math
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import NoReturn

import anyio
import msgspec
import structlog
from anyio.abc import SocketStream
from msgspec import Struct
from nats.aio.msg import Msg

from keelrack.events.jetstream.cluster import Cluster
from keelrack.workers.agent.protocol import Address, ReportReceipt, Subjects

_SHARE_OF_GRACE = 0.85  # the ranks are gone before the node is failed
_ROUNDS = 3
_IDLE_S = 0.25
_MISSED_S = 5.0  # two moves fit in the time for which an agent may be silent
_QUICK_MOVES = 6  # after these, it is more likely that no executor runs
_SLOW_MOVE_S = 60.0

_log = structlog.get_logger()


class Beacon:
    """Tells an agent that its NATS server is cut off from the executors, so that it can move to another.

    Agents may not use JetStream, so they cannot probe it as other services do. Instead every executor
    publishes an empty message each second, which the servers copy to all agents.
    """

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._heard_at: float | None = None
        self._moves = 0
        self._unheard = False

    @property
    def is_lost(self) -> bool:
        return self._heard_at is not None and time.monotonic() - self._heard_at > _MISSED_S

    async def listen(self) -> None:
        await self._cluster.nc.subscribe(Subjects(self._cluster.name).beacon, cb=self._hear)

    def unheard(self) -> None:
        """An executor misses this agent's reports, so messages pass one way only."""
        self._unheard = True

    async def move_if_lost(self) -> None:
        unheard, self._unheard = self._unheard, False
        stay_s = _MISSED_S if self._moves < _QUICK_MOVES else _SLOW_MOVE_S
        if await self._cluster.leave_if_silent(self._heard_at or 0.0, 0 if unheard else _MISSED_S, stay_s):
            self._moves += 1

    async def _hear(self, _: Msg) -> None:
        self._heard_at, self._moves = time.monotonic(), 0


class Testimony(Struct, frozen=True):
    """A witness had its last receipt `heard_ago_s` ago, and the first of an unbroken series `since_s` ago."""

    since_s: float = 0
    heard_ago_s: float = 0


class Isolation:
    """With a `limit_s`, the operator wants the ranks ended after so long, whatever witnesses would say."""

    def __init__(self, limit_s: float | None) -> None:
        self._fixed_s = limit_s
        self._receipt = ReportReceipt(math.inf, fails_silent=False, witnesses=())
        self._heard_at = time.monotonic()
        self._series_from: float | None = None
        self._proven: set[Address] = set()
        self._rounds: list[list[Testimony]] = []  # the latest, since the last receipt
        self._round_began = self._testified_at = -math.inf

    def heard(self, receipt: ReportReceipt) -> None:
        now = time.monotonic()
        if not receipt.fails_silent:
            self._series_from = None
        elif self._series_from is None or self._silent_s > self._limit_s / 2:
            self._series_from = now
        self._receipt, self._heard_at, self._rounds = receipt, now, []

    @property
    def report_every_s(self) -> float:
        """Reports bring receipts, so they come faster while this agent or one that asks it misses one."""
        limit_s = min(self._limit_s, self._fixed_s or math.inf)
        if 0.4 * limit_s < self._silent_s < limit_s or time.monotonic() - self._testified_at < limit_s / 4:
            return limit_s / 16
        return limit_s / (4 if self._fixed_s else 3)

    @property
    def verdict(self) -> str | None:
        """Why the ranks must end, if they must."""
        limit_s, silent_s = self._fixed_s or self._limit_s, self._silent_s
        if silent_s <= limit_s:
            return None
        unheard = f"no executor was heard for {limit_s:g} s"
        if self._fixed_s:
            return unheard
        if len(self._rounds) < _ROUNDS:
            return None
        if not any(self._rounds):
            return f"{unheard}, and no other node could be reached"
        overrun_s = self._round_began - self._heard_at - limit_s
        if any(each.since_s > 0.75 * limit_s and each.heard_ago_s < overrun_s for each in self._rounds[-1]):
            return f"{unheard}, though other nodes hear one"
        return None

    async def testify(self, stream: SocketStream) -> None:
        """Answer another agent. Nothing is read, and nothing is told but these two ages."""
        self._testified_at = now = time.monotonic()
        since_s = 0 if self._series_from is None else now - self._series_from
        async with stream:
            with suppress(anyio.BrokenResourceError, OSError):
                await stream.send(msgspec.json.encode(Testimony(since_s, self._silent_s)))

    async def consult_witnesses(self, has_ranks: Callable[[], bool]) -> NoReturn:
        tried: tuple[Address, ...] = ()
        tried_at = -math.inf
        while True:
            began, witnesses = time.monotonic(), self._receipt.witnesses
            self._proven.intersection_update(witnesses)
            if self._silent_s > self._limit_s / 2:
                if self._proven and has_ranks():
                    rounds = self._rounds  # a receipt that comes meanwhile makes this round void
                    rounds[:] = [*rounds[1 - _ROUNDS :], list((await self._ask(self._proven)).values())]
                    self._round_began, pause_s = began, self._limit_s / (8 if len(rounds) < _ROUNDS else 16)
                    await anyio.sleep(max(0, began + pause_s - time.monotonic()))
                    continue
                self._rounds = []
            elif witnesses != tried or began - tried_at > self._limit_s:
                answers = await self._ask(set(witnesses) - self._proven)
                self._proven |= {address for address, said in answers.items() if said != Testimony()}
                if witnesses != tried and witnesses and not self._proven:
                    _log.warning("no witness answers, so if this node is cut off its ranks will run on")
                tried, tried_at = witnesses, began
            await anyio.sleep(min(_IDLE_S, self._limit_s / 16))

    async def _ask(self, witnesses: Iterable[Address]) -> dict[Address, Testimony]:
        answers = {}

        async def ask(address: Address) -> None:
            if (said := await testimony_of(address)) is not None:
                answers[address] = said

        with anyio.move_on_after(self._limit_s / 8):
            async with anyio.create_task_group() as tasks:
                for address in witnesses:
                    tasks.start_soon(ask, address)
        return answers

    @property
    def _limit_s(self) -> float:
        return _SHARE_OF_GRACE * self._receipt.grace_s

    @property
    def _silent_s(self) -> float:
        return time.monotonic() - self._heard_at


async def testimony_of(witness: Address) -> Testimony | None:
    """None if its machine cannot be reached. One that is reached and has no agent has nothing to tell."""
    try:
        reader, writer = await asyncio.open_connection(*witness)
    except ConnectionRefusedError:
        return Testimony()
    except OSError:
        return None
    try:
        return msgspec.json.decode(await reader.read(256), type=Testimony)
    except (OSError, msgspec.DecodeError):
        return Testimony()
    finally:
        writer.close()

"""A site's programs around jobs: the prolog, the epilog and the health check. One runs at a time.

A hook runs under a keeper, as a rank does, and what is owed is on disk. So an agent may restart at any time.
"""

import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

import msgspec
import structlog
from msgspec import Struct, structs

from keelrack.events import clock
from keelrack.events.errors import BadInput
from keelrack.workers.agent.environment import Host
from keelrack.workers.agent.keeper import Launch
from keelrack.workers.agent.node import Node
from keelrack.workers.agent.protocol import Fitness, RankReport, Standing
from keelrack.workers.agent.rank import Observation, Rank
from keelrack.workers.hosting.disk import write_atomically

Kind = Literal["prolog", "epilog", "check", "admission"]  # an admission is the check of a repaired node

_STOP_GRACE_S = 5.0  # dcgmi needs a moment to call off its tests
_KILL_WAIT_S = 30.0
_LOG_BYTES = 1 << 20
_QUOTED_BYTES = 300

_log = structlog.get_logger()


class Hook(Struct, frozen=True):
    program: Path
    limit_s: float


class SiteHooks(Struct, frozen=True, kw_only=True):
    """`interval_s` is the pause between checks, and before another try after a failure."""

    prolog: Hook | None = None
    epilog: Hook | None = None
    check: Hook | None = None
    interval_s: float = 300


class _Stay(Struct, frozen=True, kw_only=True):
    """A job that is owed an epilog. `since` is the epoch and generation at which it came."""

    gpus: tuple[int, ...]
    since: tuple[str, int]
    prepared: bool = False
    over: bool = False
    exit_code: int | None = None


class _Run(Struct, frozen=True, kw_only=True):
    kind: Kind
    job: str | None
    started: float
    busy: tuple[str, ...]  # the jobs that were here when it started


class _Record(Struct, frozen=True, kw_only=True):
    standing: Standing = "checking"  # a new node has yet to prove itself
    failure: str | None = None
    stays: dict[str, _Stay] = {}
    run: _Run | None = None


class Hooks:
    def __init__(self, site: SiteHooks, node: Node, folder: Path, host: Host) -> None:
        self._site, self._node, self._host = site, node, host
        self._folder = folder.resolve() / "hooks"
        self._folder.mkdir(exist_ok=True)
        self._process = Rank(self._folder)
        self._record = _read_record(self._folder / "state.json")
        self._check_at = self._admission_at = self._epilog_at = 0.0  # when each may next run
        self._giving_way = False

    @property
    def fitness(self) -> Fitness:
        record = self._record
        return Fitness(record.standing if self._site.check else None, record.failure)

    def may_start(self, job: str) -> bool:
        stay = self._record.stays.get(job)
        return stay is not None and stay.prepared and not stay.over

    def placed(self, job: str, epoch: str, generation: int) -> None:
        """A job that is placed anew is a new job to the hooks, though it has the name of one that is here."""
        stay = self._record.stays.get(job)
        if stay is not None and stay.since != (epoch, generation):
            self._change_stay(job, over=True)

    def suspect(self) -> None:
        """The node has a fault of another kind. Checks wait until that is mended."""
        self._change(standing="suspect")

    def repaired(self) -> None:
        if self._record.standing == "suspect":
            self._change(standing="checking")
            self._admission_at = 0.0

    def settle(self) -> None:
        """Note what has ended, and start the hook that is due. Never waits."""
        ranks = {rank.job: rank for rank in self._node.ranks()}
        self._follow_stays(ranks)
        if self._record.run is not None:
            self._watch(self._record.run, ranks)
        while self._record.run is None and (due := self._next(ranks)) is not None:
            self._begin(*due, ranks)

    def _follow_stays(self, ranks: Mapping[str, RankReport]) -> None:
        for job, stay in self._record.stays.items():
            if self._node.gpus_of(job) != stay.gpus:
                self._change_stay(job, over=True)
            elif not stay.over and ranks[job].phase != "stopping":
                self._change_stay(job, exit_code=ranks[job].exit_code)
        for job, rank in ranks.items():
            if job not in self._record.stays and rank.pid and rank.phase != "stopping":
                self._add_stay(rank, prepared=True)  # it began before the agent had hooks

    def _next(self, ranks: Mapping[str, RankReport]) -> tuple[Kind, str | None] | None:
        record, now = self._record, time.monotonic()
        over = [job for job, stay in record.stays.items() if stay.over]
        if gone := [job for job in over if self._node.is_clear(job)]:
            return ("epilog", gone[0]) if now >= self._epilog_at else None
        if record.failure or self.fitness.standing in ("suspect", "checking"):
            leaving = any(rank.phase == "stopping" for rank in ranks.values())
            too_early = leaving or now < self._admission_at or self.fitness.standing == "suspect"
            return None if too_early else ("admission", None)
        for job in ranks:
            if self._is_arriving(job) and self._node.is_clear(job):
                return "prolog", job
        return ("check", None) if self._site.check and now >= self._check_at else None

    def _is_arriving(self, job: str) -> bool:
        stay = self._record.stays.get(job)
        return bool(self._node.gpus_of(job)) and (stay is None or not (stay.prepared or stay.over))

    def _begin(self, kind: Kind, job: str | None, ranks: Mapping[str, RankReport]) -> None:
        if kind == "prolog" and job is not None:
            self._add_stay(ranks[job], prepared=False)
        run = _Run(kind=kind, job=job, started=time.time(), busy=self._busy(ranks))
        if (hook := self._hook(kind)) is None:
            self._passed(run)
            return
        launch = Launch(
            argv=(str(hook.program),),
            env=self._host.inherited() | self._variables(run),
            user=None,
            stop_grace_s=_STOP_GRACE_S,
            log_bytes=_LOG_BYTES,
        )
        self._process.forget()
        self._output(kind).unlink(missing_ok=True)
        self._change(run=run)
        self._process.start(launch, self._output(kind))

    def _busy(self, ranks: Mapping[str, RankReport]) -> tuple[str, ...]:
        """The jobs that may have a process here."""
        return tuple(job for job, rank in ranks.items() if self.may_start(job) or rank.phase == "stopping")

    def _variables(self, run: _Run) -> dict[str, str]:
        """Nothing of a job's own environment: the hook may run as root."""
        found = {
            "KEELRACK_HOOK": run.kind,
            "KEELRACK_NODE": self._node.name,
            "KEELRACK_BUSY": "1" if run.busy else "0",
        }
        if run.job is not None:
            stay = self._record.stays[run.job]
            found |= {"KEELRACK_JOB": run.job, "KEELRACK_GPUS": ",".join(map(str, stay.gpus))}
            if stay.exit_code is not None:
                found["KEELRACK_EXIT_CODE"] = str(stay.exit_code)
        return found

    def _watch(self, run: _Run, ranks: Mapping[str, RankReport]) -> None:
        seen, hook = self._process.observe(), self._hook(run.kind)
        limit_s = hook.limit_s if hook else 0
        late_s = clock.wall.age_s(run.started) - limit_s
        if seen.alive:
            self._giving_way |= hook is None or self._is_in_the_way(run, ranks)
            if self._giving_way or late_s > 0:
                self._process.stop(_STOP_GRACE_S)
            if late_s > _KILL_WAIT_S:  # as one does that hangs in a GPU driver
                self._failed(run, "outlasts SIGKILL")
            return
        if self._giving_way or seen.phase == "absent" or (seen.phase == "lost" and late_s <= 0):
            pass  # it proved nothing, and so it is still due
        elif seen.exit_code == 0:
            self._passed(run)
        else:
            self._failed(run, _how_it_failed(seen, limit_s) + self._last_words(run.kind))
        self._giving_way = False
        self._change(run=None)

    def _is_in_the_way(self, run: _Run, ranks: Mapping[str, RankReport]) -> bool:
        """A swap must not wait for the routine check of its spare, nor a job share its GPUs with one."""
        if run.kind == "check":
            leaving = any(stay.over for stay in self._record.stays.values())
            return leaving or self._record.standing != "fit" or any(map(self._is_arriving, ranks))
        return run.kind == "admission" and self._record.standing == "suspect"

    def _passed(self, run: _Run) -> None:
        if run.job is None:
            self._check_at = time.monotonic() + self._site.interval_s
            if run.kind == "admission" and self.fitness.standing != "suspect":
                self._change(standing="fit", failure=None)
        elif run.kind == "prolog":
            self._change_stay(run.job, prepared=True)
        else:
            self._change(stays={job: stay for job, stay in self._record.stays.items() if job != run.job})

    def _failed(self, run: _Run, how: str) -> None:
        name = f"the {run.kind} for job {run.job!r}" if run.job is not None else "the health check"
        failure = f"{name} {how}"
        if failure != self._record.failure:
            _log.error("a hook failed", cause=failure, output=str(self._output(run.kind)))
        self._admission_at = time.monotonic() + self._site.interval_s
        if run.kind == "epilog":
            self._epilog_at = self._admission_at
        self._change(failure=failure)

    def _last_words(self, kind: Kind) -> str:
        lines = self._output(kind).read_bytes()[-4 * _QUOTED_BYTES :].decode(errors="replace").splitlines()
        said = [line.strip() for line in lines if line.strip() and not line.startswith("keelrack: ")]
        return f": {said[-1][:_QUOTED_BYTES]}" if said else ""

    def _hook(self, kind: Kind) -> Hook | None:
        return {"prolog": self._site.prolog, "epilog": self._site.epilog}.get(kind, self._site.check)

    def _output(self, kind: Kind) -> Path:
        return self._folder / f"{kind}.log"

    def _add_stay(self, rank: RankReport, *, prepared: bool) -> None:
        stay = _Stay(
            gpus=self._node.gpus_of(rank.job), since=(rank.epoch, rank.generation), prepared=prepared
        )
        self._change(stays=self._record.stays | {rank.job: stay})

    def _change_stay(self, job: str, **changes: Any) -> None:
        stays = self._record.stays
        self._change(stays=stays | {job: structs.replace(stays[job], **changes)})

    def _change(self, **changes: Any) -> None:
        if (record := structs.replace(self._record, **changes)) != self._record:
            write_atomically(self._folder / "state.json", msgspec.json.encode(record))
            self._record = record


def _how_it_failed(seen: Observation, limit_s: float) -> str:
    if seen.error is not None:
        return f"did not run ({seen.error})"
    if seen.exit_code is None:
        return f"did not end within {limit_s:g} s"
    return f"exited with {seen.exit_code}" if seen.exit_code > 0 else f"was ended by signal {-seen.exit_code}"


def _read_record(path: Path) -> _Record:
    try:
        return msgspec.json.decode(path.read_bytes(), type=_Record)
    except FileNotFoundError:
        return _Record()
    except msgspec.DecodeError as error:
        raise BadInput(f"{path} is damaged ({error}); remove it, and the node is checked anew") from None

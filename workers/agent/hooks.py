"""A site's programs around jobs: the prolog, the epilog and the health check. One runs at a time.

A hook runs under a keeper, as a rank does, and what is owed is on disk. So an agent may restart at any time.

Epilogs go first, since they clean up. Next, a node that has failed a hook or been repaired must pass the
check, which is then called its admission. Then come prologs, and last the routine check, which gives way
to all others. A rank starts only once its prolog has passed, and each prolog is followed by an epilog.
"""

import time
from pathlib import Path
from typing import Any, Literal

import msgspec
import structlog
from msgspec import Struct, structs

from keelrack.events import clock
from keelrack.workers.agent.keeper import Launch
from keelrack.workers.agent.node import NodeRanks
from keelrack.workers.agent.options import AgentOptions
from keelrack.workers.agent.process import KeptProcess, ProcessState, read_stored
from keelrack.workers.agent.protocol import Hint, RankReport, Standing
from keelrack.workers.hosting.disk import write_atomically
from keelrack.workers.runtime.supervisor import exit_words

Kind = Literal["prolog", "epilog", "check", "admission"]  # an admission is the check of a repaired node

_STOP_GRACE_S = 5.0  # dcgmi needs a moment to call off its tests
_KILL_WAIT_S = 30.0
_LOG_BYTES = 1 << 20
_QUOTED_BYTES = 300

_log = structlog.get_logger()


class _Visit(Struct, frozen=True):
    """A job that is owed an epilog. `since` is the epoch and generation at which it came."""

    gpus: tuple[int, ...]
    since: tuple[str, int]
    prepared: bool = False
    over: bool = False
    exit_code: int | None = None


class _Run(Struct, frozen=True):
    kind: Kind
    job: str | None
    started: float


class _Record(Struct, frozen=True, kw_only=True):
    standing: Standing = "checking"  # a new node has yet to prove itself
    failure: str | None = None
    visits: dict[str, _Visit] = msgspec.field(default_factory=dict, name="stays")  # as stored
    run: _Run | None = None


class Hooks:
    def __init__(self, options: AgentOptions, node: NodeRanks) -> None:
        self._options, self._node = options, node
        self._programs = {  # each with its time limit
            "prolog": (options.prolog, options.prolog_limit_s),
            "epilog": (options.epilog, options.epilog_limit_s),
            "check": (options.health_check, options.health_limit_s),
            "admission": (options.health_check, options.health_limit_s),
        }
        self._folder = options.folder.resolve() / "hooks"
        self._folder.mkdir(exist_ok=True)
        self._path, self._process = self._folder / "state.json", KeptProcess(self._folder)
        self._record = (
            read_stored(self._path, _Record, "remove it, and the node is checked anew") or _Record()
        )
        self._ranks: dict[str, RankReport] = {}  # as `settle` last saw them
        self._check_at = self._admission_at = self._epilog_at = 0.0  # when each may next run
        self._giving_way = False

    @property
    def standing(self) -> Standing | None:
        return self._record.standing if self._options.health_check else None

    @property
    def failure(self) -> str | None:
        return self._record.failure

    def may_start(self, job: str) -> bool:
        visit = self._record.visits.get(job)
        return visit is not None and visit.prepared and not visit.over

    def placed(self, job: str, epoch: str, generation: int) -> None:
        """A job that is placed anew is a new job to the hooks, though it has the name of one that is here."""
        visit = self._record.visits.get(job)
        if visit is not None and visit.since != (epoch, generation):
            self._change_visit(job, over=True)

    def hear(self, hint: Hint) -> None:
        """A `suspect` node has a fault of another kind. Checks wait until that is `repaired`."""
        if hint == "suspect":
            self._change(standing="suspect")
        elif hint == "repaired" and self._record.standing == "suspect":
            self._change(standing="checking")
            self._admission_at = 0.0

    def settle(self) -> None:
        """Note what has ended, and start the hook that is due. Never waits."""
        self._ranks = ranks = {rank.job: rank for rank in self._node.ranks()}
        for job, visit in self._record.visits.items():
            if self._node.gpus_of(job) != visit.gpus:
                self._change_visit(job, over=True)
            elif not visit.over and ranks[job].phase != "stopping":
                self._change_visit(job, exit_code=ranks[job].exit_code)
        for job, rank in ranks.items():
            if job not in self._record.visits and rank.pid and rank.phase != "stopping":
                self._add_visit(rank, prepared=True)  # it began before the agent had hooks
        if self._record.run is not None:
            self._watch(self._record.run)
        while self._record.run is None and (due := self._next()) is not None:
            self._begin(_Run(*due, started=time.time()))

    def _next(self) -> tuple[Kind, str | None] | None:
        now, over = time.monotonic(), [job for job, visit in self._record.visits.items() if visit.over]
        if gone := [job for job in over if self._node.is_clear(job)]:
            return ("epilog", gone[0]) if now >= self._epilog_at else None
        if self.failure or self.standing in ("suspect", "checking"):
            leaving = any(rank.phase == "stopping" for rank in self._ranks.values())
            too_early = leaving or now < self._admission_at or self.standing == "suspect"
            return None if too_early else ("admission", None)
        for job in self._ranks:
            if self._is_arriving(job) and self._node.is_clear(job):
                return "prolog", job
        return ("check", None) if self._options.health_check and now >= self._check_at else None

    def _is_arriving(self, job: str) -> bool:
        visit = self._record.visits.get(job)
        return bool(self._node.gpus_of(job)) and (visit is None or not (visit.prepared or visit.over))

    def _begin(self, run: _Run) -> None:
        if run.kind == "prolog" and run.job is not None:
            self._add_visit(self._ranks[run.job], prepared=False)
        if (program := self._programs[run.kind][0]) is None:
            self._passed(run)
            return
        argv, env = (str(program.absolute()),), self._options.inherited() | self._variables(run)
        launch = Launch(argv=argv, env=env, user=None, stop_grace_s=_STOP_GRACE_S, log_bytes=_LOG_BYTES)
        self._process.forget()
        self._output(run.kind).unlink(missing_ok=True)
        self._change(run=run)
        self._process.start(launch, self._output(run.kind))

    def _variables(self, run: _Run) -> dict[str, str]:
        """Nothing of a job's own environment: the hook may run as root."""
        busy = any(self.may_start(job) or rank.phase == "stopping" for job, rank in self._ranks.items())
        found = {"KEELRACK_HOOK": run.kind, "KEELRACK_NODE": self._node.name, "KEELRACK_BUSY": str(int(busy))}
        if run.job is not None:
            visit = self._record.visits[run.job]
            found |= {"KEELRACK_JOB": run.job, "KEELRACK_GPUS": ",".join(map(str, visit.gpus))}
            if visit.exit_code is not None:
                found["KEELRACK_EXIT_CODE"] = str(visit.exit_code)
        return found

    def _watch(self, run: _Run) -> None:
        seen, (program, limit_s) = self._process.observe(), self._programs[run.kind]
        late_s = clock.wall.age_s(run.started) - limit_s
        if seen.alive:
            self._giving_way |= program is None or self._is_in_the_way(run)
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

    def _is_in_the_way(self, run: _Run) -> bool:
        """A swap must not wait for the routine check of its spare, nor a job share its GPUs with one."""
        if run.kind == "check":
            leaving = any(visit.over for visit in self._record.visits.values())
            return leaving or self._record.standing != "fit" or any(map(self._is_arriving, self._ranks))
        return run.kind == "admission" and self._record.standing == "suspect"

    def _passed(self, run: _Run) -> None:
        if run.job is None:
            self._check_at = time.monotonic() + self._options.health_interval_s
            if run.kind == "admission" and self.standing != "suspect":
                self._change(standing="fit", failure=None)
        elif run.kind == "prolog":
            self._change_visit(run.job, prepared=True)
        else:
            self._change(visits={job: visit for job, visit in self._record.visits.items() if job != run.job})

    def _failed(self, run: _Run, how: str) -> None:
        name = f"the {run.kind} for job {run.job!r}" if run.job is not None else "the health check"
        failure = f"{name} {how}"
        if failure != self._record.failure:
            _log.error("a hook failed", cause=failure, output=str(self._output(run.kind)))
        self._admission_at = time.monotonic() + self._options.health_interval_s
        if run.kind == "epilog":
            self._epilog_at = self._admission_at
        self._change(failure=failure)

    def _last_words(self, kind: Kind) -> str:
        lines = self._output(kind).read_bytes()[-4 * _QUOTED_BYTES :].decode(errors="replace").splitlines()
        said = [line.strip() for line in lines if line.strip() and not line.startswith("keelrack: ")]
        return f": {said[-1][:_QUOTED_BYTES]}" if said else ""

    def _output(self, kind: Kind) -> Path:
        return self._folder / f"{kind}.log"

    def _add_visit(self, rank: RankReport, *, prepared: bool) -> None:
        visit = _Visit(self._node.gpus_of(rank.job), (rank.epoch, rank.generation), prepared)
        self._change(visits=self._record.visits | {rank.job: visit})

    def _change_visit(self, job: str, **changes: Any) -> None:
        visits = self._record.visits
        self._change(visits=visits | {job: structs.replace(visits[job], **changes)})

    def _change(self, **changes: Any) -> None:
        if (record := structs.replace(self._record, **changes)) != self._record:
            write_atomically(self._path, msgspec.json.encode(record))
            self._record = record


def _how_it_failed(seen: ProcessState, limit_s: float) -> str:
    if seen.error is not None:
        return f"did not run ({seen.error})"
    return f"did not end within {limit_s:g} s" if seen.exit_code is None else exit_words(seen.exit_code)

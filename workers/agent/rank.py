"""One job's rank on this node: what was last ordered, kept on disk, and the process that follows from it.

Orders only change the record. `end_what_must_go` and `start_if_due` then bring the process into line, and are
called again and again. Every change is on disk before any process is touched, so the agent may die at any
line. A command takes the record through these steps:

    adopt        `spec` says what belongs here. If the present process may not stay, `ending` has its GPUs.
    introduce    `env` says who the peers are. Without it nothing starts, so the first round only ends things.
    start        Once `ending` is empty, a process starts, and `born` is the command's generation.
    leave        `spec` is None. The record stays, to refuse the job's late commands.
"""

import os
import signal
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct, structs

from keelrack.events import clock
from keelrack.events.errors import BadInput
from keelrack.events.schema import LayoutCommand, Place, Run, Stop, Swap
from keelrack.workers.agent import logfiles
from keelrack.workers.agent.accounts import CannotRun, Need
from keelrack.workers.agent.environment import Host
from keelrack.workers.agent.keeper import Fate, Launch
from keelrack.workers.agent.process import KeptProcess, ProcessState, read_stored
from keelrack.workers.agent.protocol import AgentOrder, JobKey, Phase, Pulse, RankReport, Stamp
from keelrack.workers.agent.rank_folder import Pace, RankFolder, touched_ago_s, touched_at
from keelrack.workers.hosting.disk import write_atomically
from keelrack.workers.runtime import launch, stopping, supervisor

VERSION = 1
RECORD = "tenancy.json"
_STANDBY_LOG = "standby.log"

_KILL_WAIT_S = 120.0  # freeing much pinned memory takes a while


class RankSpec(Struct, frozen=True, kw_only=True):
    """A rank that belongs here. `start` is the generation at which the whole job last started.

    A `standby` is a warm spare, whose `rank` means nothing.
    """

    rank: int
    ranks: int
    gpus: tuple[int, ...]
    start: int
    since: int
    run: Run
    user: str | None = None
    team: str = "default"
    submitted_ms: int = 0
    standby: bool = False
    label: str = ""  # of the timeline, for its logs


class _Record(Stamp, frozen=True, kw_only=True):
    version: int = VERSION
    job: str
    epoch: str = ""
    generation: int = 0
    spec: RankSpec | None = msgspec.field(default=None, name="seat")  # as stored by every release
    ending: tuple[int, ...] = ()  # the GPUs of a process that has to go
    env: dict[str, str] | None = None  # known once the members' addresses are; never holds secrets
    error: str | None = None
    needs: Need | None = None  # goes with `error`
    key: JobKey | None = None  # on disk, since a newcomer may get it from an agent that has restarted
    warning: stopping.StopRequest | None = None  # for the process that has to go; with none it is killed
    warm: bool = False  # the process started as a warm spare, and has yet to be given a rank
    born: int = 0  # the generation under which the rank's process started
    started_at: float = 0  # when it did, or was told of new members


def spec_of(order: AgentOrder, command: LayoutCommand, node: str) -> RankSpec | None:
    nodes = launch.nodes_of(command.slices)
    if not (order.standby or node in nodes):
        return None
    index = next((index for index, part in enumerate(command.slices) if node in part.nodes), 0)
    start = order.start or command.restart_generation
    return RankSpec(
        rank=0 if order.standby else nodes.index(node),
        ranks=len(nodes),
        gpus=command.slices[index].gpus or tuple(range(order.gpus_per_node[index])),
        start=start,
        since=command.generation,
        run=command.run or Run(),
        user=command.user,
        team=command.secrets_team,
        submitted_ms=order.submitted_ms,
        standby=order.standby,
        label=order.timeline.label(start),
    )


def _place(spec: RankSpec) -> object:
    return spec.rank, spec.gpus, spec.run, spec.standby


def _stamp(order: AgentOrder) -> dict[str, Any]:
    """The changes to the record by which it goes back to this order."""
    timeline = order.timeline
    return {
        "epoch": timeline.epoch,
        "restored_ms": timeline.restored_ms,
        "generation": order.command.generation,
    }


class Rank:
    def __init__(self, folder: Path, job: str, host: Host) -> None:
        self._folder, self._host = folder, host
        self._process, self._files, self._pace = KeptProcess(folder), RankFolder(folder), Pace()
        self._cut_pid: int | None = None
        self._ending_since: float | None = None
        self.record = read_record(folder) or _Record(job=job)

    @property
    def present(self) -> bool:
        return self.record.spec is not None or bool(self.record.ending)

    @property
    def is_standby(self) -> bool:
        return self.record.spec is not None and self.record.spec.standby

    @property
    def is_at_work(self) -> bool:
        """Whether a rank runs here that nobody has told to stop."""
        has_rank = self.record.spec is not None and not self.is_standby
        return has_rank and (self.report().phase == "running" or self._process.observe().alive)

    @property
    def stuck(self) -> bool:
        """Whether a process has outlasted SIGKILL, as one does that hangs in a GPU driver."""
        since, warning = self._ending_since, self.record.warning
        grace_s = max(self._host.stop_grace_s, warning.grace_s if warning else 0)
        return since is not None and time.monotonic() - since > grace_s + _KILL_WAIT_S

    @property
    def log(self) -> Path | None:
        return self._log(self.record.spec) if self.record.spec else None

    def adopt(self, order: AgentOrder, command: LayoutCommand, spec: RankSpec) -> None:
        """Take a newer layout. A rank that keeps its place in the same run also keeps its log and its key."""
        old, key, stays = self.record, JobKey(launch.new_job_key()), False
        known = old.spec if order.timeline.knows(old) else None
        if known and old.warm and not old.ending:
            same_job = (known.submitted_ms, known.gpus) == (spec.submitted_ms, spec.gpus)
            stays = same_job and not isinstance(command, Place) and self._process.observe().alive
        elif known and _place(known) == _place(spec):
            stays = self._stays(command, known)
            if stays or known.start == spec.start:
                spec = structs.replace(spec, start=known.start, since=known.since, label=known.label)
                key = old.key or key
        ending = {} if stays else self._ending(command)
        self._change(**_stamp(order), spec=spec, key=key, env=None, error=None, **ending)
        if not stays:
            self._launch_or_refuse(spec)  # refuse now, before any rank of the job has started

    def stand_by(self, order: AgentOrder, command: LayoutCommand, spec: RankSpec, node: str) -> None:
        """Run the job's command ahead of need."""
        env = launch.standby_environment(
            command, node, **self._surroundings(spec), assignment_path=str(self._files.assignment)
        )
        self._change(**_stamp(order), spec=spec, env=env)
        for path in (self._folder / _STANDBY_LOG, self._files.members):
            path.unlink(missing_ok=True)  # it may be of another's job of this name

    def reconsider(self, order: AgentOrder, command: LayoutCommand) -> None:
        """Until the members are told, a rank that was to stay may yet have to start again.

        It may have left together with a drained peer, or its slice may have lost another rank. And a rank
        whose peers have agreed on another key could never join them.
        """
        record = self.record
        if record.spec and record.born and not record.warm and record.env is None:
            stranger = order.key and record.key and record.key.agreed and record.key.secret != order.key
            if stranger or not self._stays(command, record.spec):
                self._change(**self._ending(command))

    def introduce(self, order: AgentOrder, command: LayoutCommand, node: str) -> bool:
        """Note whose rank it is, and tell it of its peers if the order does. False if there is no rank."""
        if (spec := self.record.spec) is None or spec.standby:
            return False
        if spec.since == command.generation:  # it has a new log
            if spec.user is not None:
                logfiles.note(self._folder, spec.label, spec.since, "owner", spec.user)
            if isinstance(command, Swap) and command.failed != command.replacement == node:
                logfiles.note(self._folder, spec.label, spec.since, "replaced", command.failed)
        if order.addresses is not None and self.record.env is None:
            members = launch.members_of(command, order.addresses, order.base_port)
            self._files.write_members(
                members, has_process=not self.record.ending and self._process.observe().alive
            )
            env = launch.launch_environment(command, members, spec.rank, **self._surroundings(spec))
            self._change(env=env, key=JobKey(order.key, agreed=True), started_at=time.time())
        return True

    def leave(self, order: AgentOrder | None = None) -> None:
        """With no `order`, another job needs the GPUs, so this one has missed its stop."""
        record = self.record
        ending = self._ending(order.command if order else stopping.missed_stop(record.job, record.generation))
        if order and order.no_grace:
            ending["warning"] = None
        if self.log is not None:
            with suppress(OSError):
                os.utime(self.log)  # output is kept from now on, however long ago it was written
        self._change_anyway(
            **_stamp(order) if order else {}, spec=None, key=None, env=None, error=None, **ending
        )

    def end_what_must_go(self) -> None:
        if not self.record.ending:
            return
        if self._process.observe().alive:
            self._ending_since = self._ending_since or time.monotonic()
            if self.record.warm or (warning := self.record.warning) is None:
                self._process.kill()
                return
            self._files.ask_to_stop(structs.replace(warning, deadline=time.time() + warning.grace_s))
            self._process.stop(warning.grace_s, signal.Signals[f"SIG{warning.signal}"])
        else:
            self._ending_since = None
            self._process.forget()
            self._files.assignment.unlink(missing_ok=True)
            self._change_anyway(ending=(), warning=None, warm=False)

    def cut_short(self, reason: str) -> None:
        """End the rank with no grace. It then counts as lost, as after a reboot, and the job is repaired."""
        if (pid := self._process.observe().pid) is not None:
            self._process.kill()
            if pid != self._cut_pid and self.record.spec is not None:
                self._cut_pid = pid
                self._say(self.record.spec, reason)

    def warn(self, pid: int) -> None:
        if (seen := self.running()) is not None and seen.pid == pid:
            self._process.warn()

    def start_if_due(self) -> None:
        record, spec = self.record, self.record.spec
        if spec is None or record.ending or record.error or record.env is None:
            return
        seen, is_called_up = self._process.observe(), record.warm and not spec.standby
        if is_called_up and seen.alive:
            self._files.assign(self._variables())
            with suppress(FileNotFoundError):
                (self._folder / _STANDBY_LOG).replace(self._log(spec))
            self._change(warm=False, born=record.generation, started_at=time.time())
        elif is_called_up or seen.phase == "absent":
            self._start(spec)

    def running(self) -> Fate | None:
        """The process of a rank that is at work, and has not been told to stop."""
        return None if self.record.ending or self.record.warm else self._process.observe().running

    def launch_of(self, spec: RankSpec) -> Launch:
        return self._host.launch(spec.run, spec.user, spec.team, self._variables())

    def report(self) -> RankReport:
        record, seen = self.record, self._process.observe()
        phase: Phase
        if record.ending:
            phase = "stopping"
        elif record.error:
            phase = "refused"
        elif record.spec is not None and record.env is not None and not record.spec.run.command:
            phase = "running"  # the job only holds its nodes
        elif seen.phase == "absent" or seen.phase == "starting" or (record.warm and not self.is_standby):
            phase = "waiting"
        else:
            phase = seen.phase
        working = phase == "running" and not record.warm
        return RankReport(
            job=record.job,
            epoch=record.epoch,
            restored_ms=record.restored_ms,
            submitted_ms=record.spec.submitted_ms if record.spec else 0,
            standby=self.is_standby or (record.warm and record.spec is None),
            generation=record.generation,
            phase=phase,
            pid=seen.pid,
            exit_code=seen.exit_code if phase == "exited" else None,
            error=record.error or seen.error,
            needs=record.needs if record.error else None,
            born=record.born,
            restart_request=self._files.restart_request() if phase == "exited" and seen.exit_code else "",
            stalled=working and self._files.is_stalled(),
            tells_of_stalls=working and self._files.tells_of_stalls(),
            late=working and self._is_late(),
            warned=seen.running is not None and seen.running.warned,
            progressed=working and touched_at(self._files.heartbeat) is not None,
            checkpointed_at=touched_at(self._files.checkpoint) if working else None,
            pulse=self._pulse(seen),
        )

    def _pulse(self, seen: ProcessState) -> Pulse | None:
        """None until a process has started under this spec: the files would speak of an earlier one."""
        record, spec = self.record, self.record.spec
        if spec is None or record.ending or record.env is None or record.warm or not record.born:
            return None
        if spec.run.image and seen.phase == "starting":  # the time that a pull takes is no hang
            return None
        return Pulse(
            started_ago_s=clock.wall.age_s(
                max(record.started_at, seen.running.entered_at if seen.running else 0)
            ),
            progress_ago_s=touched_ago_s(self._files.heartbeat),
            checkpoint_ago_s=touched_ago_s(self._files.checkpoint),
        )

    def _is_late(self) -> bool:
        """Only signs that the job has named as its steps have a pace. Output at large comes and goes."""
        run = self.record.spec.run if self.record.spec else Run()
        has_steps = run.progress == "heartbeat" or run.progress_pattern is not None
        return has_steps and self._pace.is_late(touched_at(self._files.heartbeat))

    def _surroundings(self, spec: RankSpec) -> dict[str, Any]:
        """What this node adds to a command, for the rank's variables."""
        grace_s = stopping.grace_of(spec.run, self._host.stop_grace_s)
        return {"gpus": spec.gpus, "files": self._files.paths, "grace_s": grace_s}

    def _stays(self, command: LayoutCommand, spec: RankSpec) -> bool:
        seen = self.report().observed(launch.nodes_of(command.slices)[spec.rank])
        return not self.record.ending and supervisor.stays(command, spec.rank, seen)

    def _ending(self, cause: LayoutCommand | Stop) -> dict[str, Any]:
        """The changes to the record by which the present process, if there is one, has to go."""
        spec = self.record.spec
        if self.record.ending or spec is None:
            return {"born": 0}
        warning = stopping.stop_request(
            cause, spec.run, default_grace_s=self._host.stop_grace_s, now=time.time()
        )
        return {"born": 0, "ending": spec.gpus, "warning": warning}

    def _variables(self) -> dict[str, str]:
        key = self.record.key
        return (self.record.env or {}) | ({launch.JOB_KEY: key.secret} if key else {})

    def _launch_or_refuse(self, spec: RankSpec) -> Launch | None:
        try:
            return self.launch_of(spec)
        except CannotRun as refusal:
            self._change(error=str(refusal), needs=refusal.needs)
            self._say(spec, str(refusal))
            return None

    def _start(self, spec: RankSpec) -> None:
        if not spec.run.command or (how := self._launch_or_refuse(spec)) is None:
            return
        self._files.reset(how.user)
        self._process.forget()
        self._pace = Pace()
        self._change(born=self.record.generation, warm=spec.standby, started_at=time.time())
        self._process.start(how, self._log(spec))

    def _log(self, spec: RankSpec) -> Path:
        label = spec.label or self.record.epoch
        name = logfiles.name_of(label, spec.start, spec.rank, spec.ranks, spec.since)
        return self._folder / (_STANDBY_LOG if spec.standby else name)

    def _say(self, spec: RankSpec, remark: str) -> None:
        with logfiles.open_for_append(self._log(spec)) as log:
            log.write(f"keelrack: {remark}\n".encode())

    def _change_anyway(self, **changes: Any) -> None:
        """Endings take effect even if they cannot be stored: it may be this rank that fills the disk."""
        self.record = structs.replace(self.record, **changes)
        self._change()

    def _change(self, **changes: Any) -> None:
        record = structs.replace(self.record, **changes)
        self._folder.mkdir(exist_ok=True)
        self._folder.chmod(0o711)  # a rank of another user must reach the members file
        write_atomically(self._folder / RECORD, msgspec.json.encode(record))
        self.record = record


def read_record(folder: Path) -> _Record | None:
    path = folder / RECORD
    record = read_stored(path, _Record, "end that job's processes and remove its folder")
    if record and record.version != VERSION:
        raise BadInput(f"{path} was written by a newer agent (version {record.version}); upgrade this one")
    return record

"""All the ranks of one node. Generations are checked here, where the work runs.

Orders come late, twice or not at all, and from any executor. Two rules make that harmless. An order that is
older than the last one for its job is refused, even after the job has left. And no process starts while one
that has to go is on any of its GPUs.
"""

import hashlib
import os
import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import msgspec

from keelrack.events import clock
from keelrack.events.errors import BadInput
from keelrack.events.schema import LayoutCommand
from keelrack.workers.agent import logfiles
from keelrack.workers.agent.environment import Host
from keelrack.workers.agent.protocol import AgentOrder, EndingNote, JournalTimeline, RankReport
from keelrack.workers.agent.rank import Rank, RankSpec, read_record, spec_of
from keelrack.workers.agent.rank_folder import RankFolder, touched_ago_s
from keelrack.workers.hosting.disk import try_lock, write_atomically

_MOST_RECALLED = 10_000  # so many endings fit in one message


class UnknownWork(Exception):
    """A rank is in an order's way, and the cluster that gave the order knows nothing of it."""


def folder_name(name: str) -> str:
    """A name may be `..` or hold slashes. The readable part is for people; the digest keeps names apart."""
    readable = re.sub(r"[^A-Za-z0-9_]+", "-", name).strip("-")[:48] or "x"
    return f"{readable}-{hashlib.sha256(name.encode()).hexdigest()[:16]}"


class NodeRanks:
    """Takes over the folder, and with it the ranks that an earlier agent left running.

    `present` has, by job, the ranks that belong here or have yet to end.
    """

    def __init__(self, name: str, cluster: str, folder: Path, host: Host) -> None:
        self.name, self._host = name, host
        self._jobs = folder.resolve() / "jobs"
        self._jobs.mkdir(parents=True, exist_ok=True)
        self._jobs.chmod(0o711)  # owners pass through, and cannot list it
        self._lock = _claim(folder, f"node {name} of cluster {cluster}")
        self.present: dict[str, Rank] = {}
        for each in filter(Path.is_dir, self._jobs.iterdir()):
            if (record := read_record(each)) and (rank := Rank(each, record.job, host)).present:
                self.present[record.job] = rank

    def close(self) -> None:
        os.close(self._lock)

    def folder_of(self, job: str) -> Path:
        return self._jobs / folder_name(job)

    def obey(self, order: AgentOrder) -> bool:
        """Take an order, unless a newer one has come before. The work itself happens in `settle`."""
        command = order.command
        rank = self.present.get(command.job) or Rank(self.folder_of(command.job), command.job, self._host)
        known = order.timeline.knows(rank.record)
        seen = rank.record.generation if known else 0
        if command.generation < seen:
            return False
        if not isinstance(command, LayoutCommand) or (spec := spec_of(order, command, self.name)) is None:
            is_news = command.generation > seen or rank.record.spec is not None
            if is_news and (known or not rank.is_at_work):
                rank.leave(order)
            return True
        if spec.standby:  # the node was idle as of the order's generation, but may have been given work since
            others = [each for each in self.present.values() if not each.is_standby]
            if rank.present or any(each.is_at_work or _is_newer(each, order) for each in others):
                return False
            rank.stand_by(order, command, spec, self.name)
            self.present[command.job] = rank
            return True
        if command.generation == seen:
            rank.reconsider(order, command)
        elif self._evict_for(order, spec):
            self.present[command.job] = rank
            rank.adopt(order, command, spec)
        else:
            return False
        return rank.introduce(order, command, self.name)

    def settle(self, may_start: Callable[[str], bool] = lambda job: True) -> None:
        """Bring the processes a step closer to the orders. Never waits."""
        for rank in self.present.values():
            rank.end_what_must_go()
        self.present = {job: rank for job, rank in self.present.items() if rank.present}
        for job, rank in self.present.items():
            if self.is_clear(job) and may_start(job):
                rank.start_if_due()

    def is_clear(self, job: str) -> bool:
        """Whether every process has gone that this job's latest order wants gone."""
        wanted = set(self.gpus_of(job))
        ending = {name: rank.record.ending for name, rank in self.present.items()}
        return not ending.get(job) and all(map(wanted.isdisjoint, ending.values()))

    def gpus_of(self, job: str) -> tuple[int, ...]:
        """None at all if the job does not belong here."""
        spec = self.present[job].record.spec if job in self.present else None
        return spec.gpus if spec else ()

    def ranks(self) -> tuple[RankReport, ...]:
        return tuple(rank.report() for rank in self.present.values() if rank.present)

    def checkpoint_ago_s(self, job: str) -> float | None:
        return touched_ago_s(RankFolder(self.folder_of(job)).checkpoint)

    def check_disk(self) -> None:
        """Raise OSError if orders could not be stored."""
        write_atomically(self._jobs / "probe", bytes(4096))

    def note_ending(self, ending: EndingNote) -> None:
        """After a restore, the note keeps a finished job from running again. Each job of a name has one."""
        if (folder := self.folder_of(ending.job)).is_dir():
            logfiles.write_once(folder / f"{ending.submitted_ms}.ended", msgspec.json.encode(ending))

    def recall(self, timeline: JournalTimeline) -> list[EndingNote]:
        """The endings that came after the backup. The earliest go first, being those of the backup's jobs."""
        lost = []
        for path in self._jobs.glob("*/*.ended"):
            with suppress(FileNotFoundError, msgspec.DecodeError):
                ending = msgspec.json.decode(path.read_bytes(), type=EndingNote)
                is_ours = (ending.epoch, ending.restored_ms) == (timeline.epoch, timeline.restored_ms)
                if not is_ours and ending.generation >= timeline.restored_generation:
                    lost.append(ending)
        return sorted(lost, key=lambda each: each.submitted_ms)[:_MOST_RECALLED]

    def prune(self, keep_s: float) -> None:
        """Forget jobs, logs and all, that left long ago."""
        present = {self.folder_of(job): rank.log for job, rank in self.present.items()}
        before = clock.wall.unstepped_s() - keep_s
        for folder in filter(Path.is_dir, self._jobs.iterdir()):
            if folder not in present and folder.stat().st_mtime < before:
                RankFolder(folder).discard(folder)
                continue
            # A name that is used every day never leaves for long.
            for file in (*folder.glob("*.log"), *folder.glob("*.ended")):
                if file != present.get(folder) and file.stat().st_mtime < before:
                    file.unlink()
            logfiles.drop_notes(folder, before)

    def _evict_for(self, order: AgentOrder, spec: RankSpec) -> bool:
        """The scheduler books no GPU twice, so of two jobs on one GPU the older has missed its stop.

        That holds only for work that it knows of. Warm spares always give way.
        """
        job = order.command.job
        rivals = [
            each
            for name, each in self.present.items()
            if each.record.spec and (name == job or set(each.record.spec.gpus) & set(spec.gpus))
        ]
        if any(not order.timeline.knows(each.record) and each.is_at_work for each in rivals):
            raise UnknownWork
        if any(_is_newer(each, order) and not each.is_standby for each in rivals):
            return False
        for rival in rivals:
            if rival.record.job != job:
                rival.leave()
        return True


def _is_newer(rank: Rank, order: AgentOrder) -> bool:
    return order.timeline.knows(rank.record) and rank.record.generation > order.command.generation


def _claim(folder: Path, owner: str) -> int:
    """Ranks in another node's folder would be taken for stale ones of this node, and ended."""
    lock = try_lock(folder / "agent.lock")
    if lock is None:
        raise BadInput(f"another agent is using {folder}; stop it, or give this one its own --dir")
    logfiles.write_once(folder / "owner", owner.encode())
    if (found := (folder / "owner").read_text(errors="replace")) != owner:
        os.close(lock)
        raise BadInput(f"{folder} belongs to {found!r}, not to {owner!r}; give this agent its own --dir")
    return lock

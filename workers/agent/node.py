"""All the jobs of one node. Generations are checked here, where the work runs."""

import hashlib
import os
import re
from collections.abc import Callable
from pathlib import Path

from keelrack.events import clock
from keelrack.events.errors import BadInput
from keelrack.events.schema import LayoutCommand, Swap
from keelrack.workers.agent import accounts, endings, logfiles
from keelrack.workers.agent.protocol import AgentOrder, Ending, JobKey, Pulse, RankReport, Timeline, Warn
from keelrack.workers.agent.signs import Signs, touched_ago_s, trash_of
from keelrack.workers.agent.tenancy import RankSpec, Rules, Tenancy, read_record, spec_of
from keelrack.workers.hosting.disk import try_lock, write_atomically
from keelrack.workers.runtime import launch


class UnknownWork(Exception):
    """A rank is in an order's way, and the cluster that gave the order knows nothing of it."""


def folder_name(name: str) -> str:
    """A name may be `..` or hold slashes. The readable part is for people; the digest keeps names apart."""
    readable = re.sub(r"[^A-Za-z0-9_]+", "-", name).strip("-")[:48] or "x"
    return f"{readable}-{hashlib.sha256(name.encode()).hexdigest()[:16]}"


class Node:
    """Takes over the folder, and with it the ranks that an earlier agent left running."""

    def __init__(self, name: str, cluster: str, folder: Path, rules: Rules) -> None:
        self.name, self._rules = name, rules
        self._jobs = folder.resolve() / "jobs"
        self._jobs.mkdir(parents=True, exist_ok=True)
        self._jobs.chmod(0o711)  # owners pass through, and cannot list it
        self._lock = _claim(folder, f"node {name} of cluster {cluster}")
        self._present: dict[str, Tenancy] = {}
        for each in self._jobs.iterdir():
            record = read_record(each) if each.is_dir() else None
            if record is not None and (tenancy := Tenancy(each, record.job, rules)).present:
                self._present[record.job] = tenancy

    def close(self) -> None:
        os.close(self._lock)

    def folder_of(self, job: str) -> Path:
        return self._jobs / folder_name(job)

    def tenancy_of(self, job: str) -> Tenancy | None:
        return self._present.get(job)

    def obey(self, order: AgentOrder) -> bool:
        """Take an order, unless a newer one has come before. The work itself happens in `settle`."""
        command = order.command
        tenancy = self._present.get(command.job) or Tenancy(
            self.folder_of(command.job), command.job, self._rules
        )
        known, spec = tenancy.is_known_to(order.timeline), spec_of(order, self.name)
        seen = tenancy.record.generation if known else 0
        if command.generation < seen:
            return False
        if spec is None:
            is_news = command.generation > seen or tenancy.record.spec is not None
            if is_news and (known or not tenancy.is_at_work):
                tenancy.leave(order)
            return True
        assert isinstance(command, LayoutCommand)
        if spec.standby:
            return self._stand_by(tenancy, order, spec)
        if command.generation > seen:
            if not self._evict_for(order, spec):
                return False
            self._present[command.job] = tenancy
            tenancy.adopt(order, spec)
        else:
            tenancy.reconsider(order)
        if tenancy.record.spec is None or tenancy.is_standby:
            return False
        self._note_origin(command, tenancy.record.spec)
        if order.addresses is not None:
            members = launch.members_of(command, order.addresses, order.base_port)
            tenancy.introduce(command, members, order.key)
        return True

    def settle(self, may_start: Callable[[str], bool] = lambda job: True) -> None:
        """Bring the processes a step closer to the orders. Never waits."""
        for tenancy in self._present.values():
            tenancy.end_what_must_go()
        self._present = {job: tenancy for job, tenancy in self._present.items() if tenancy.present}
        for job, tenancy in self._present.items():
            if self.is_clear(job) and may_start(job):
                tenancy.start_if_due()

    def is_clear(self, job: str) -> bool:
        """Whether every process has gone that this job's latest order wants gone."""
        if (tenancy := self._present.get(job)) is None:
            return True
        wanted = set(tenancy.record.spec.gpus if tenancy.record.spec else ())
        in_the_way = any(wanted.intersection(other.record.ending) for other in self._present.values())
        return not tenancy.record.ending and not in_the_way

    def gpus_of(self, job: str) -> tuple[int, ...]:
        """None at all if the job does not belong here."""
        spec = self._present[job].record.spec if job in self._present else None
        return spec.gpus if spec else ()

    def key_of(self, job: str) -> JobKey | None:
        return self._present[job].record.key if job in self._present else None

    def warn(self, warn: Warn) -> None:
        if (tenancy := self._present.get(warn.job)) is not None:
            tenancy.warn(warn.pid)

    def note_ending(self, ending: Ending) -> None:
        endings.note(self.folder_of(ending.job), ending)

    def recall(self, timeline: Timeline) -> list[Ending]:
        return endings.recall(self._jobs, timeline)

    def cut_ranks_short(self, reason: str) -> None:
        for tenancy in self._present.values():
            tenancy.cut_short(reason)

    def ranks(self) -> tuple[RankReport, ...]:
        return tuple(tenancy.report() for tenancy in self._present.values() if tenancy.present)

    def pulses(self) -> tuple[Pulse, ...]:
        return tuple(pulse for tenancy in self._present.values() if (pulse := tenancy.pulse()))

    def checkpoint_ago_s(self, job: str) -> float | None:
        return touched_ago_s(Signs(self.folder_of(job)).checkpoint)

    def stuck_job(self) -> str | None:
        return next((job for job, tenancy in self._present.items() if tenancy.stuck), None)

    def check_disk(self) -> None:
        """Raise OSError if orders could not be stored."""
        write_atomically(self._jobs / "probe", bytes(4096))

    def prune(self, keep_s: float) -> None:
        """Forget jobs, logs and all, that left long ago."""
        present = {self.folder_of(job): tenancy.log for job, tenancy in self._present.items()}
        before = clock.wall.unstepped_s() - keep_s
        for folder in filter(Path.is_dir, self._jobs.iterdir()):
            if folder not in present and folder.stat().st_mtime < before:
                accounts.discard(folder, trash_of(folder))
                continue
            # A name that is used every day never leaves for long.
            for file in (*folder.glob("*.log"), *folder.glob("*.ended")):
                if file != present.get(folder) and file.stat().st_mtime < before:
                    file.unlink()
            logfiles.drop_notes(folder, before)

    def _note_origin(self, command: LayoutCommand, spec: RankSpec) -> None:
        """Whose output a new log holds, and from which node its rank came."""
        if spec.since != command.generation:
            return
        folder = self.folder_of(command.job)
        if spec.user is not None:
            logfiles.note_owner(folder, spec.label, spec.since, spec.user)
        if isinstance(command, Swap) and command.failed != command.replacement == self.name:
            logfiles.note_replaced(folder, spec.label, spec.since, command.failed)

    def _stand_by(self, tenancy: Tenancy, order: AgentOrder, spec: RankSpec) -> bool:
        """The node was idle as of the order's generation. It may have been given work since."""
        ranks = [each for each in self._present.values() if not each.is_standby]
        if tenancy.present or any(each.is_at_work or _is_newer(each, order) for each in ranks):
            return False
        tenancy.stand_by(order, spec, self.name)
        self._present[order.command.job] = tenancy
        return True

    def _evict_for(self, order: AgentOrder, spec: RankSpec) -> bool:
        """The scheduler books no GPU twice, so of two jobs on one GPU the older has missed its stop.

        That holds only for work that it knows of. Warm spares always give way.
        """
        job = order.command.job
        rivals = [
            each
            for name, each in self._present.items()
            if each.record.spec and (name == job or set(each.record.spec.gpus) & set(spec.gpus))
        ]
        if any(not each.is_known_to(order.timeline) and each.is_at_work for each in rivals):
            raise UnknownWork
        if any(_is_newer(each, order) and not each.is_standby for each in rivals):
            return False
        for rival in rivals:
            if rival.record.job != job:
                rival.leave()
        return True


def _is_newer(tenancy: Tenancy, order: AgentOrder) -> bool:
    return tenancy.is_known_to(order.timeline) and tenancy.record.generation > order.command.generation


def _claim(folder: Path, owner: str) -> int:
    """Ranks in another node's folder would be taken for stale ones of this node, and ended."""
    lock = try_lock(folder / "agent.lock")
    if lock is None:
        raise BadInput(f"another agent is using {folder}; stop it, or give this one its own --dir")
    label = folder / "owner"
    if not label.exists():
        write_atomically(label, owner.encode())
    elif (found := label.read_text(errors="replace")) != owner:
        os.close(lock)
        raise BadInput(f"{folder} belongs to {found!r}, not to {owner!r}; give this agent its own --dir")
    return lock

"""A job's record: its newest command, and which pod stands for each rank. Pods follow from it alone."""

import hashlib
from collections.abc import Iterable, Sequence
from typing import Literal, Self

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from keelrack.events.jetstream.streams import Description
from keelrack.events.schema import Command, JobCompleted, LayoutCommand, Place, Stop, Swap
from keelrack.workers.kubernetes.pods import RankPod, RankState
from keelrack.workers.runtime import launch, supervisor

RECORD_VERSION = 1

_REMAINS_PER_COMMAND = 4
_MOST_REMAINS = 12

PHASES: dict[RankState, supervisor.Phase] = {
    "starting": "starting",
    "unschedulable": "starting",
    "unpulled": "starting",
    "stuck": "starting",
    "running": "running",
    "ending": "lost",  # until it is known whether it was evicted
    "succeeded": "succeeded",
    "failed": "crashed",
    "evicted": "lost",
    "rejected": "crashed",
}


class Remains(Struct, frozen=True):
    """What is kept of a rank that died under `generation`, since its output goes with its pod."""

    uid: str
    rank: int
    ranks: int
    node: str
    generation: int
    cause: str
    last_words: str
    born: int = 0
    restart: int = 0


class JobRecord(Struct, frozen=True, kw_only=True):
    """`starts` has, for each rank, the generation that its pod is named after; `restart` is the service's.

    `done` lists ranks that have succeeded, and `blocked` nodes on which a rank may not start. `stuck` has,
    by a pod's uid, when it first failed to start. The members file changes only once the ranks that leave
    have ended, so that they can finish a step with their peers; the new ones are then `introduced`.

    A failure is held in doubt from `doubted_s`. The `report` is stored before it is published and
    `reported` after, so that a crash loses neither. `cleared` says that nothing but this record is left.

    `journal`, as restored at `restored_ms`, issued the command. `unknown` says that the scheduler does not
    know of it. `submission` tells the job from others of its name and id, and `finished` is how it ended for
    good. `audit` explains these.
    """

    version: int = RECORD_VERSION
    command: Command
    accepted_s: float
    journal: str = ""
    restored_ms: int = 0
    unknown: bool = False
    user: str | None = None
    submission: str = ""
    finished: Literal["succeeded", "failed"] | None = None
    restart: int = 0
    digits: int = 1  # of the ranks in host names
    starts: tuple[int, ...] = ()
    done: tuple[int, ...] = ()
    blocked: tuple[str, ...] = ()
    stuck: dict[str, float] = {}
    introduced: bool = True
    confirmed: bool = False
    confirmed_s: float = 0
    doubted_s: float | None = None
    outcome: Literal["succeeded", "failed"] | None = None
    report: JobCompleted | None = None
    reported: bool = False
    ended_s: float | None = None
    cleared: bool = False
    remains: tuple[Remains, ...] = ()

    @property
    def generation(self) -> int:
        return self.command.generation

    @property
    def nodes(self) -> list[str]:
        return launch.nodes_of(self.command.slices)

    def wants(self, pod: RankPod) -> bool:
        """Whether it is the pod that stands for its rank."""
        return pod.rank < len(self.starts) and self.starts[pod.rank] == pod.generation

    @property
    def ending(self) -> JobCompleted:
        """What to tell the scheduler of the record's `outcome`."""
        report = self.report or JobCompleted(job=self.command.job, outcome=self.outcome or "failed")
        return replace(report, generation=self.generation, id=f"{self.generation}-{report.outcome}")

    def is_of(self, journal: Description) -> bool:
        """A stored record may name no journal."""
        return self.journal in ("", journal.id)

    def is_in(self, journal: Description) -> bool:
        """Whether the journal has the record's command, which it lacks if it was restored to before that."""
        kept = journal.restored_ms == self.restored_ms or self.generation <= journal.restored_generation
        return self.is_of(journal) and kept

    def word_in(self, journal: Description) -> str:
        """The `abandoned_journal` that gives the record up. Each restore has its own, since settings last."""
        return f"{journal.id}-{journal.restored_ms}" if self.is_of(journal) else self.journal

    def has_finished(self, command: Command) -> bool:
        """Whether the command would start work that has already ended for good."""
        is_same = isinstance(command, LayoutCommand) and self.submission == _submission(command)
        return is_same and self.finished is not None

    def ended_by(self, report: JobCompleted, now_s: float) -> Self:
        record = replace(self, outcome=report.outcome, report=report)
        return (
            replace(record, finished="succeeded", ended_s=now_s) if report.outcome == "succeeded" else record
        )

    def given_up(self, now_s: float) -> "JobRecord":
        job, job_id = self.command.job, self.command.job_id
        stop = Stop(job=job, job_id=job_id, generation=self.generation + 1, reason="cancelled", slices=())
        return JobRecord(command=stop, accepted_s=now_s, ended_s=now_s, unknown=True, journal=self.journal)

    def remains_with(self, dead: Iterable[RankPod]) -> tuple[Remains, ...]:
        """The record's remains, and those of the first of its ranks among these pods to have died."""
        known = {each.uid for each in self.remains}
        # Once there are many, the peers that crashed in its wake must not push the first to die out.
        room = _REMAINS_PER_COMMAND - sum(each.generation == self.generation for each in self.remains)
        new = [pod for pod in dead if self.wants(pod) and pod.uid not in known]
        added = (
            Remains(
                uid=pod.uid,
                rank=pod.rank,
                ranks=len(self.starts),
                node=pod.node,
                generation=self.generation,
                cause=pod.cause,
                last_words=pod.last_words,
                born=pod.generation,
                restart=self.restart,
            )
            for pod in sorted(new, key=lambda pod: pod.finished_s)[: max(room, 0)]
        )
        return (*self.remains, *added)[-_MOST_REMAINS:]


def accept(
    old: JobRecord | None, command: Command, pods: Sequence[RankPod], now_s: float, journal: Description
) -> JobRecord:
    """The record under a command that is newer than `old`, whatever commands were missed in between."""
    issued = {
        "command": command,
        "accepted_s": now_s,
        "journal": journal.id,
        "restored_ms": journal.restored_ms,
    }
    if old and old.has_finished(command):
        # The command crossed the report of success on the way, or the journal was restored since.
        again = replace(old, **issued, unknown=False, outcome=old.finished)
        if old.finished == "failed":
            reason = "it had failed or been stopped for good before the journal was restored"
            again = replace(again, report=JobCompleted(job=command.job, outcome="failed", reason=reason))
        return replace(again, confirmed=False, reported=False, cleared=False)
    new = replace(JobRecord(command=command, accepted_s=now_s), **issued)
    failed = command.failed if isinstance(command, Swap) else None
    # If a place was missed, the record is that of an earlier job of the name, and maybe another user's.
    if old and (isinstance(command, Place) or old.command.job_id != command.job_id):
        old = None
    if old:
        remains = old.remains_with(pod for pod in pods if pod.node == failed or pod.state == "failed")
        new = replace(new, remains=remains, user=old.user, submission=old.submission, finished=old.finished)
    if isinstance(command, Stop):
        if not command.requeued and not new.finished:
            new = replace(new, finished="succeeded" if command.reason == "completed" else "failed")
        return replace(new, ended_s=now_s)
    new = replace(new, user=command.user, submission=_submission(command), finished=None, introduced=False)
    nodes, generation = new.nodes, command.generation
    if old and len(old.starts) == len(nodes) and len(fresh := _to_start(command, old, pods)) < len(nodes):
        return replace(
            new,
            restart=old.restart,
            digits=old.digits,
            starts=tuple(generation if rank in fresh else born for rank, born in enumerate(old.starts)),
            done=tuple(rank for rank in old.done if rank not in fresh),
            blocked=tuple(node for node in old.blocked if node in nodes and node != failed),
        )
    # A new service, so that no rank finds a peer's old address in a cache.
    return replace(
        new, restart=generation, digits=len(str(len(nodes) - 1)), starts=(generation,) * len(nodes)
    )


def _to_start(command: LayoutCommand, old: JobRecord, pods: Sequence[RankPod]) -> set[int]:
    phases = {pod.rank: PHASES[pod.state] for pod in pods if old.wants(pod)}
    phases |= dict.fromkeys(old.done, "succeeded")
    ranks = [
        supervisor.Observation(node=node, born=old.starts[rank], phase=phases.get(rank, "starting"))
        for rank, node in enumerate(old.nodes)
    ]
    return supervisor.to_start(command, ranks)


def _submission(command: LayoutCommand) -> str:
    """A restored journal gives its next ids a second time, so an id alone may stand for other work."""
    parts = (command.job_id, command.user, len(launch.nodes_of(command.slices)), command.run)
    return hashlib.sha256(msgspec.json.encode(parts, order="sorted")).hexdigest()[:32]

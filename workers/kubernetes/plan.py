"""Compares a job's pods with its record, and says what follows. No I/O, and the time is an argument.

Nothing starts while an old pod may still run, since it may hold the very GPUs or answer to the same rank.
Only a pod on a lost node is not waited for. It is abandoned instead, which keeps that node out of use.
"""

from collections.abc import Callable, Sequence

from msgspec import Struct
from msgspec.structs import replace

from keelrack.events.schema import Run, Stop
from keelrack.workers.executor.protocol import CommandError
from keelrack.workers.kubernetes.nodes import LiveNode
from keelrack.workers.kubernetes.options import KubernetesOptions
from keelrack.workers.kubernetes.pods import RankPod
from keelrack.workers.kubernetes.record import PHASES, JobRecord
from keelrack.workers.runtime.stopping import StopRequest, stop_request
from keelrack.workers.runtime.supervisor import Observation

# How long a pod may outlive its rank's container before an injected sidecar is taken to be the cause.
_SIDECAR_S = 30
_BEGUN = ("running", "ending", "failed")


class PodPlan(Struct, frozen=True, kw_only=True):
    """What to do now, and how the record's command stands.

    `leaving` are the pods that have yet to get off their nodes, and `starting` the ranks that do not run
    yet. With neither, the command is in force. A running pod is warned a moment before it is deleted.
    """

    warn: Sequence[RankPod] = ()
    delete: Sequence[RankPod] = ()
    abandon: Sequence[RankPod] = ()
    create: Sequence[int] = ()
    tell: Sequence[RankPod] = ()
    leaving: Sequence[RankPod] = ()
    starting: Sequence[int] = ()
    failure: CommandError | None = None

    @property
    def in_force(self) -> bool:
        return not self.leaving and not self.starting


class PodSurvey:
    """One job's pods, as listed after its record was read."""

    def __init__(
        self,
        pods: Sequence[RankPod],
        node: Callable[[str], LiveNode],
        options: KubernetesOptions,
        now_s: float,
    ) -> None:
        self.node, self._options, self._now_s = node, options, now_s
        self.pods = sorted(map(self._as_far_as_known, pods), key=lambda pod: pod.rank)

    def revise(self, record: JobRecord) -> JobRecord:
        """The record with what the pods have done since it was written."""
        if isinstance(record.command, Stop) or record.outcome:
            return record
        ranks = self._ranks(record)
        dead = (pod for pod in ranks.values() if pod.state in ("failed", "evicted"))
        done = {*record.done, *(rank for rank, pod in ranks.items() if pod.state == "succeeded")}
        # A pod's status does not say when a pull first failed.
        stuck = {
            pod.uid: record.stuck.get(pod.uid, self._now_s)
            for pod in ranks.values()
            if pod.state in ("unpulled", "stuck") or (pod.state == "starting" and pod.uid in record.stuck)
        }
        record = replace(record, remains=record.remains_with(dead), done=tuple(sorted(done)), stuck=stuck)
        blocked = tuple(
            node
            for rank, node in enumerate(record.nodes)
            if rank not in done and self._is_blocked(record, node, ranks.get(rank))
        )
        return replace(record, blocked=blocked)

    def observe(self, record: JobRecord) -> list[Observation]:
        """The ranks of a job that has started, as the supervisor wants them."""
        ranks, done = self._ranks(record), set(record.done)

        def observe(rank: int, node: str) -> Observation:
            pod = ranks.get(rank)
            if rank in done:
                return Observation(node=node, phase="succeeded")
            if node in record.blocked:
                return Observation(node=node, phase="lost")
            if pod is None:
                return Observation(node=node, phase="starting")
            return Observation(
                node=node,
                phase="crashed" if self._cannot_start(record, pod) else PHASES[pod.state],
                exit_code=pod.exit_code,
                detail=pod.detail,
                restart_request=pod.restart_request,
            )

        return [observe(rank, node) for rank, node in enumerate(record.nodes)]

    def running(self, record: JobRecord) -> list[RankPod]:
        return [pod for pod in self._ranks(record).values() if pod.state == "running"]

    def plan(self, record: JobRecord) -> PodPlan:
        unwanted = [pod for pod in self.pods if self._is_unwanted(record, pod)]
        lost = {pod.name for pod in unwanted if pod.abandoned or self.node(pod.node).lost}
        leaving = [pod for pod in unwanted if pod.name not in lost and self._is_in_the_way(record, pod)]
        staying = [pod for pod in unwanted if pod.deadline_s is None]
        listening = {pod.name for pod in staying if pod.signal and pod.state == "running"} - lost
        plan = PodPlan(
            warn=[pod for pod in staying if pod.name in listening and not pod.stop],
            delete=[pod for pod in staying if pod.name not in listening or self._was_warned(pod)],
            abandon=[pod for pod in unwanted if pod.name in lost and not pod.abandoned and not pod.released],
            leaving=leaving,
        )
        if overdue := next(filter(self._is_overdue, leaving), None):
            reason = f"pod {overdue.name} still runs long after its grace period"
            plan = replace(plan, failure=CommandError(reason, overdue.node))
        if isinstance(record.command, Stop) or record.outcome:
            return plan
        ranks, nodes = self._ranks(record), record.nodes
        begun = {*record.done, *(rank for rank, pod in ranks.items() if pod.state in _BEGUN)}
        plan = replace(plan, starting=[rank for rank in range(len(nodes)) if rank not in begun])
        plan = replace(plan, failure=plan.failure or self._failure_to_start(record, plan))
        if leaving:
            return plan
        made = {pod.rank for pod in self.pods if record.wants(pod)}
        missing = [rank for rank in plan.starting if rank not in made and nodes[rank] not in record.blocked]
        return replace(
            plan,
            create=[rank for rank in missing if not self.node(nodes[rank]).lost],
            tell=[pod for pod in ranks.values() if pod.members != str(record.generation) and not pod.ended],
        )

    def stop_request(self, record: JobRecord, pod: RankPod) -> StopRequest:
        run = Run(stop_signal=pod.signal or "TERM")
        return stop_request(record.command, run, default_grace_s=pod.grace_s, now=self._now_s)

    def _as_far_as_known(self, pod: RankPod) -> RankPod:
        """A kubelet that evicts a pod reports the container's end first, and the reason with the last phase.

        An injected sidecar keeps that phase from coming. An eviction would end the sidecar within the grace.
        """
        outlived = pod.has_sidecar and self._now_s > pod.finished_s + pod.grace_s + _SIDECAR_S
        is_early = pod.state in ("succeeded", "failed") and not pod.released and not outlived
        return replace(pod, state="ending") if is_early else pod

    def _was_warned(self, pod: RankPod) -> bool:
        stop = pod.stop
        return stop is not None and self._now_s >= stop.deadline - stop.grace_s + self._options.warning_s

    def _ranks(self, record: JobRecord) -> dict[int, RankPod]:
        """A pod that is being deleted does not count: its exit code tells of SIGTERM, not of the job."""
        return {pod.rank: pod for pod in self.pods if record.wants(pod) and pod.deadline_s is None}

    def _is_blocked(self, record: JobRecord, node: str, pod: RankPod | None) -> bool:
        """Whether the rank needs another node."""
        live = self.node(node)
        barred = bool(live.foreign_pod) or live.tainted
        if pod is None:
            # A running job's pod that vanishes from a cordoned node was evicted, and must not come back.
            drained = live.node.cordoned and (record.confirmed or node in record.blocked)
            # Peers that already run would never notice a new pod, so it takes a repair to bring one.
            missed = record.confirmed and len(record.starts) > 1
            return barred or drained or missed
        if pod.state == "unschedulable":
            # Until the job has run, the cause may be the template, which no other node would mend.
            return barred or (record.confirmed and self._cannot_start(record, pod))
        return pod.state == "evicted"

    def _is_unwanted(self, record: JobRecord, pod: RankPod) -> bool:
        if not record.wants(pod):
            # One that is no older than the record comes of a newer record, read by another executor.
            return pod.generation < record.generation
        if record.ended_s is None:
            return False
        if pod.released:
            return record.reported and self._now_s >= record.ended_s + self._options.keep_finished_s
        return self._now_s >= record.ended_s + _SIDECAR_S

    def _is_in_the_way(self, record: JobRecord, pod: RankPod) -> bool:
        """A stop waits even for pods that have ended, unless somebody's finalizer keeps them for ever."""
        return not pod.released or (isinstance(record.command, Stop) and not self._is_overdue(pod))

    def _is_overdue(self, pod: RankPod) -> bool:
        return pod.deadline_s is not None and self._now_s > pod.deadline_s + self._options.stuck_stop_s

    def _failure_to_start(self, record: JobRecord, plan: PodPlan) -> CommandError | None:
        for pod in self._ranks(record).values():
            if self._cannot_start(record, pod) and pod.node not in record.blocked:
                reason = f"rank {pod.rank} (pod {pod.name} on {pod.node}): {pod.detail}"
                return CommandError(reason, pod.node if pod.node_at_fault else None)
        late, limit_s = plan.starting, self._options.start_timeout_s
        if not late or plan.leaving or self._now_s <= record.accepted_s + limit_s:
            return None
        return CommandError(
            f"{len(late)} of {len(record.starts)} ranks had not started after {limit_s:g} s, "
            f"among them rank {late[0]} on {record.nodes[late[0]]}"
        )

    def _cannot_start(self, record: JobRecord, pod: RankPod) -> bool:
        if pod.state not in ("unpulled", "stuck", "unschedulable"):
            return pod.state == "rejected"
        first_error_s = record.stuck.get(pod.uid, pod.created_s)
        # The status shows the error all through the next pull, which may take longer than the first did.
        retry_s = 2 * (first_error_s - pod.created_s) if pod.state == "unpulled" else 0
        return self._now_s >= first_error_s + retry_s + self._options.stuck_start_s

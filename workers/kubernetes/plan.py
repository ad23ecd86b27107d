"""Compares a job's pods with its record, and says what follows. No I/O, and the time is an argument."""

from collections.abc import Callable, Sequence

from msgspec import Struct
from msgspec.structs import replace

from keelrack.events.schema import Run, Stop
from keelrack.workers.kubernetes.options import KubernetesOptions
from keelrack.workers.kubernetes.pods import RankPod
from keelrack.workers.kubernetes.record import PHASES, JobRecord, with_remains
from keelrack.workers.runtime.stopping import StopRequest, stop_request
from keelrack.workers.runtime.supervisor import Observation

# How long a pod may outlive its rank's container before an injected sidecar is taken to be the cause.
_SIDECAR_S = 30


class Site(Struct, frozen=True, kw_only=True):
    """A node, as a place for a rank. `occupied`: somebody else's pod holds GPUs there."""

    lost: bool = False
    occupied: bool = False
    unschedulable: bool = False
    tainted: bool = False


class Failure(Struct, frozen=True):
    reason: str
    node: str | None = None


class PodPlan(Struct, frozen=True, kw_only=True):
    """What to do now, and how the record's command stands.

    `leaving` are the pods that have yet to get off their nodes, and `starting` the ranks that do not run
    yet. With neither, the command is in force. A running pod is warned a moment before it is deleted.
    """

    warn: tuple[RankPod, ...] = ()
    delete: tuple[RankPod, ...] = ()
    abandon: tuple[RankPod, ...] = ()
    create: tuple[int, ...] = ()
    tell: tuple[RankPod, ...] = ()
    leaving: tuple[RankPod, ...] = ()
    starting: tuple[int, ...] = ()
    failure: Failure | None = None

    @property
    def in_force(self) -> bool:
        return not self.leaving and not self.starting


class Survey:
    """One job's pods, as listed after its record was read."""

    def __init__(
        self,
        key: str,
        pods: Sequence[RankPod],
        site: Callable[[str], Site],
        options: KubernetesOptions,
        now_s: float,
    ) -> None:
        self._key, self._site, self._options, self._now_s = key, site, options, now_s
        self._pods = {pod.name: self._as_far_as_known(pod) for pod in pods}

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
            if pod.state == "stuck" or (pod.state == "starting" and pod.uid in record.stuck)
        }
        record = replace(record, remains=with_remains(record, dead), done=tuple(sorted(done)), stuck=stuck)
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
        unwanted = self._unwanted(record)
        lost = [pod for pod in unwanted if pod.abandoned or self._site(pod.node).lost]
        left = {pod.name for pod in lost}
        leaving = [pod for pod in unwanted if pod.name not in left and self._is_in_the_way(record, pod)]
        staying = [pod for pod in unwanted if pod.deadline_s is None]
        listening = {pod.name for pod in staying if pod.signal and pod.state == "running"} - left
        plan = PodPlan(
            warn=tuple(pod for pod in staying if pod.name in listening and not pod.stop),
            delete=tuple(pod for pod in staying if pod.name not in listening or self._was_warned(pod)),
            abandon=tuple(pod for pod in lost if not pod.abandoned and not pod.released),
            leaving=tuple(leaving),
            failure=next(filter(None, map(self._failure_to_stop, leaving)), None),
        )
        if isinstance(record.command, Stop) or record.outcome:
            return plan
        ranks, done = self._ranks(record), set(record.done)
        places = list(enumerate(zip(record.nodes, record.pod_names(self._key), strict=True)))
        # Nothing starts while an old pod runs: it may hold the very GPUs, or answer to the same rank.
        create = [
            rank
            for rank, (node, name) in places
            if not leaving and name not in self._pods and rank not in done
            if node not in record.blocked and not self._site(node).lost
        ]
        begun = done | {rank for rank, pod in ranks.items() if pod.state in ("running", "ending", "failed")}
        hopeless = [
            pod
            for pod in ranks.values()
            if self._cannot_start(record, pod) and pod.node not in record.blocked
        ]
        untold = (pod for pod in ranks.values() if pod.members != str(record.generation) and not pod.ended)
        return replace(
            plan,
            create=tuple(create),
            tell=() if leaving else tuple(untold),
            starting=tuple(rank for rank, _ in places if rank not in begun),
            failure=plan.failure or next(map(_failure_to_start, hopeless), None),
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
        if pod.stop is None:
            return False
        return self._now_s >= pod.stop.deadline - pod.stop.grace_s + self._options.warning_s

    def _ranks(self, record: JobRecord) -> dict[int, RankPod]:
        """A pod that is being deleted does not count: its exit code tells of SIGTERM, not of the job."""
        found = (self._pods.get(name) for name in record.pod_names(self._key))
        return {pod.rank: pod for pod in found if pod and pod.deadline_s is None}

    def _is_blocked(self, record: JobRecord, node: str, pod: RankPod | None) -> bool:
        """Whether the rank needs another node."""
        site = self._site(node)
        if pod is None:
            # A running job's pod that vanishes from a cordoned node was evicted, and must not come back.
            drained = site.unschedulable and (record.confirmed or node in record.blocked)
            # Peers that already run would never notice a new pod, so it takes a repair to bring one.
            missed = record.confirmed and len(record.starts) > 1
            return site.occupied or site.tainted or drained or missed
        if pod.state == "unschedulable":
            # Until the job has run, the cause may be the template, which no other node would mend.
            return site.occupied or site.tainted or (record.confirmed and self._cannot_start(record, pod))
        return pod.state == "evicted"

    def _unwanted(self, record: JobRecord) -> list[RankPod]:
        wanted = set(record.pod_names(self._key))
        age_s = self._now_s - record.ended_s if record.ended_s is not None else None

        def is_unwanted(pod: RankPod) -> bool:
            if pod.name not in wanted:
                # One that is no older than the record comes of a newer record, read by another executor.
                return pod.generation < record.generation
            if age_s is None:
                return False
            if pod.released:
                return record.reported and age_s >= self._options.keep_finished_s
            return age_s >= _SIDECAR_S

        return list(filter(is_unwanted, self._pods.values()))

    def _is_in_the_way(self, record: JobRecord, pod: RankPod) -> bool:
        """A stop waits even for pods that have ended, unless somebody's finalizer keeps them for ever."""
        return not pod.released or (isinstance(record.command, Stop) and not self._is_overdue(pod))

    def _is_overdue(self, pod: RankPod) -> bool:
        return pod.deadline_s is not None and self._now_s > pod.deadline_s + self._options.stuck_stop_s

    def _failure_to_stop(self, pod: RankPod) -> Failure | None:
        if not self._is_overdue(pod):
            return None
        return Failure(f"pod {pod.name} still runs long after its grace period", pod.node)

    def _cannot_start(self, record: JobRecord, pod: RankPod) -> bool:
        if pod.state not in ("stuck", "unschedulable"):
            return pod.state == "rejected"
        first_error_s = record.stuck.get(pod.uid, pod.created_s)
        # The status shows the error all through the next pull, which may take longer than the first did.
        retry_s = 2 * (first_error_s - pod.created_s) if "ImagePull" in pod.detail else 0
        return self._now_s >= first_error_s + retry_s + self._options.stuck_start_s


def _failure_to_start(pod: RankPod) -> Failure:
    reason = f"rank {pod.rank} (pod {pod.name} on {pod.node}): {pod.detail}"
    return Failure(reason, pod.node if pod.node_at_fault else None)

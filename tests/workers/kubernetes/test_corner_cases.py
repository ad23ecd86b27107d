"""Cases that are hard to stage on live servers, put to the pure parts."""

import pytest
from lightkube.resources.core_v1 import Pod
from msgspec.structs import replace

from keelrack.core import initial_state, step
from keelrack.core.queries.views import status
from keelrack.events.jetstream.streams import Description
from keelrack.events.schema import ClockTicked, NodeCordoned, NodeFailed, Place, Reject, Slice, Stop, Swap
from keelrack.workers.intake.kubernetes_nodes import CLIQUE_LABEL, KubernetesNode
from keelrack.workers.kubernetes import names
from keelrack.workers.kubernetes.nodes import LiveNode, NodeComparison
from keelrack.workers.kubernetes.options import KubernetesOptions
from keelrack.workers.kubernetes.plan import PodSurvey
from keelrack.workers.kubernetes.pods import ForeignPod, RankPod, read_pod
from keelrack.workers.kubernetes.record import accept
from keelrack.workers.runtime.supervisor import ending

JOURNAL = Description("journal", simulated=False)
SOUND = LiveNode(node=KubernetesNode(name="n", domain=None, labels={}, gpus=4, faults={}))
OPTIONS = KubernetesOptions()
PLACE = Place(job="j", generation=1, restart_generation=1, reason="", slices=(Slice("a", ("n0", "n1")),))
SWAP = Swap(
    job="j",
    generation=2,
    restart_generation=1,
    reason="",
    slices=(Slice("a", ("n0", "n2")),),
    failed="n1",
    replacement="n2",
    recovery="hot",
)


def pod(rank, generation, state, **fields):
    name = names.pod_name("k", rank, generation)
    identity = {"name": name, "uid": name, "key": "k", "rank": rank, "generation": generation}
    fields.setdefault("released", state in ("succeeded", "failed"))
    return RankPod(**identity, node=f"n{rank}", state=state, created_s=0, **fields)


def survey(*pods, now_s=0):
    return PodSurvey(pods, lambda _: SOUND, OPTIONS, now_s)


def running(*commands):
    record = None
    for command in commands:
        record = accept(record, command, (), 0, JOURNAL)
    return replace(record, confirmed=True)


def judged(record, *pods, now_s=0):
    seen = survey(*pods, now_s=now_s)
    record = seen.revise(record)
    report = ending(record.command, seen.observe(record))
    return record.ended_by(report, now_s) if report else record


def test_a_swap_after_a_missed_restart_starts_every_rank():
    assert running(PLACE, SWAP).starts == (1, 2)
    assert running(PLACE, replace(SWAP, generation=4, restart_generation=3)).starts == (4, 4)


def test_a_swap_that_crosses_the_report_of_success_starts_nothing():
    pods = [pod(rank, 1, "succeeded", released=True) for rank in (0, 1)]
    finished = replace(judged(running(PLACE), *pods), reported=True)
    crossed = accept(finished, SWAP, pods, 0, JOURNAL)
    plan = survey(*pods).plan(crossed)
    assert plan.in_force and not plan.create
    assert (crossed.outcome, crossed.reported, crossed.generation) == ("succeeded", False, 2)


def test_an_exit_counts_only_once_it_cannot_be_an_eviction():
    for state in ("succeeded", "failed"):
        pods = [pod(rank, 1, state, released=False) for rank in (0, 1)]
        assert judged(running(PLACE), *pods, now_s=3600).outcome is None
        assert survey(*pods).plan(running(PLACE)).in_force


@pytest.mark.parametrize(
    ("first_error_s", "state", "given_up_s"),
    [(2, "unpulled", 96), (300, "unpulled", 990), (300, "stuck", 390)],
)
def test_patience_counts_from_a_pods_first_error_and_allows_for_another_pull(
    first_error_s, state, given_up_s
):
    stuck = pod(0, 1, state)
    record = survey(stuck, now_s=first_error_s).revise(replace(running(PLACE), confirmed=False))
    for now_s in (given_up_s - 1, given_up_s):
        later = survey(stuck, now_s=now_s)
        assert bool(later.plan(later.revise(record)).failure) == (now_s == given_up_s)


def test_a_swap_that_restarts_the_job_starts_nothing_either_once_it_has_succeeded():
    finished = replace(
        running(replace(PLACE, job_id=7)), outcome="succeeded", finished="succeeded", done=(0, 1)
    )
    swap = replace(SWAP, recovery="restart", restart_generation=2, job_id=7)
    assert accept(finished, swap, (), 0, JOURNAL).starts == (1, 1)
    assert accept(finished, replace(swap, job_id=8), (), 0, JOURNAL).starts == (2, 2)


def test_a_finished_slice_stays_finished_and_a_slice_with_a_crashed_rank_starts_whole():
    slices = (Slice("a", ("n0", "n1")), Slice("b", ("n2", "n3")), Slice("c", ("n4", "n5")))
    place = replace(PLACE, slices=slices, recovery="slice", slice_generations=(1, 1, 1))
    repaired = (Slice("a", ("n0", "n6")), *slices[1:])
    swap = replace(SWAP, slices=repaired, recovery="slice", slice_generations=(2, 1, 1), replacement="n6")
    pods = [pod(2, 1, "succeeded"), pod(3, 1, "succeeded"), pod(4, 1, "failed")]
    record = accept(replace(running(place), done=(2, 3)), swap, pods, 0, JOURNAL)
    assert (record.starts, record.done) == ((2, 2, 1, 1, 2, 2), (2, 3))


def test_a_rank_that_succeeded_is_not_run_again_when_its_pod_is_collected():
    record = survey(pod(0, 1, "succeeded"), pod(1, 1, "running")).revise(running(PLACE))
    assert not survey(pod(1, 1, "running")).plan(record).create
    assert judged(record, pod(1, 1, "succeeded")).outcome == "succeeded"


def test_a_pod_that_exits_cleanly_on_being_deleted_has_not_succeeded():
    deleted = [pod(rank, 1, "succeeded", deadline_s=30) for rank in (0, 1)]
    assert judged(running(PLACE), *deleted).outcome != "succeeded"


def test_an_executor_with_an_old_record_leaves_newer_pods_alone():
    assert not survey(pod(0, 1, "running"), pod(1, 2, "running")).plan(running(PLACE)).delete


def test_a_sidecar_that_outlives_its_rank_is_ended():
    pods = [pod(0, 1, "succeeded", released=False, has_sidecar=True), pod(1, 1, "succeeded")]
    assert judged(running(PLACE), *pods, now_s=60).outcome is None
    record = judged(running(PLACE), *pods, now_s=61)
    assert record.outcome == "succeeded" and not survey(*pods, now_s=61).plan(record).delete
    assert survey(*pods, now_s=91).plan(record).delete == [pods[0]]


def test_a_finalizer_delays_a_stop_but_not_for_ever_and_blames_no_node():
    record = accept(None, Stop(job="j", generation=3, reason="cancelled", slices=()), (), 0, JOURNAL)
    held = pod(0, 1, "failed", released=True, deadline_s=0)
    assert not survey(held).plan(record).in_force
    late = survey(held, now_s=OPTIONS.stuck_stop_s + 1).plan(record)
    assert late.in_force and late.failure is None


def test_claims_and_mig_slices_count_as_gpus_but_a_daemons_claim_does_not():
    def read(owners=(), **spec):
        metadata = {"name": "p", "namespace": "theirs", "ownerReferences": list(owners)}
        spec = {"nodeName": "n0", "containers": [{"name": "c"}], **spec}
        return read_pod(Pod.from_dict({"metadata": metadata, "spec": spec}), "default", "ours")

    mig = [{"name": "c", "resources": {"limits": {"nvidia.com/mig-1g.10gb": "1"}}}]
    daemon = {"apiVersion": "apps/v1", "kind": "DaemonSet", "name": "imex", "uid": "1"}
    assert read(initContainers=mig) == read(resourceClaims=[{"name": "x"}]) == ForeignPod("theirs/p", "n0")
    assert read([daemon], resourceClaims=[{"name": "x"}]) is None
    assert read() is None


class Feed:
    """The comparison against the real reducer, with racks a, b and c of three nodes each."""

    def __init__(self):
        self.state, self.now_ms = initial_state(), 0
        self.nodes = {}
        for name in (f"{rack}{index}" for rack in "abc" for index in range(3)):
            self.set(name)
        self.send()

    def set(self, name, faults=(), labelled=True, **live):
        labels = {CLIQUE_LABEL: name[0]} if labelled else {}
        domain, faults = next(iter(labels), None), {f"kubernetes/{fault}": "" for fault in faults}
        node = KubernetesNode(name=name, domain=domain, labels=labels, gpus=4, faults=faults)
        self.nodes[name] = LiveNode(node=node, **live)

    def decide(self, event):
        self.state, decisions = step(self.state, event, self.now_ms)
        assert not any(isinstance(decision, Reject) for decision in decisions)

    def due(self, register=True):
        return NodeComparison(self.nodes, status(self.state, self.now_ms).racks, register).events()

    def send(self):
        events = self.due()
        for event in events:
            self.decide(event)
        assert not self.due()
        return events

    def states(self):
        return {
            node.node: node.state for rack in status(self.state, self.now_ms).racks for node in rack.nodes
        }


def test_a_silent_rack_fails_but_a_silent_fleet_is_only_closed():
    feed = Feed()
    for name in list(feed.nodes):
        feed.set(name, ["NotReady"], silent=True)
    assert {type(event) for event in feed.send()} == {NodeCordoned}
    for name in list(feed.nodes)[3:]:
        feed.set(name)
    assert [event.node for event in feed.send() if isinstance(event, NodeFailed)] == ["a0", "a1", "a2"]
    assert list(feed.states().values()) == ["down"] * 3 + ["free"] * 6


def test_the_wrong_kubernetes_cluster_removes_and_fails_nothing():
    feed = Feed()
    feed.nodes.clear()
    feed.send()
    assert list(feed.states().values()) == ["cordoned"] * 9


def test_a_rack_whose_nodes_are_all_deleted_is_down():
    feed = Feed()
    del feed.nodes["a0"], feed.nodes["a1"], feed.nodes["a2"]
    feed.send()
    assert list(feed.states().values()) == ["down"] * 3 + ["free"] * 6


def test_a_node_that_loses_its_label_stays_in_its_rack_closed():
    feed = Feed()
    feed.set("a0", labelled=False)
    feed.send()
    assert feed.states()["a0"] == "cordoned"


def test_a_remediators_uncordon_does_not_end_a_quarantine():
    feed = Feed()
    for _ in range(3):
        feed.set("a0", ["GpuMemWatch"], closed="unschedulable")
        feed.send()
        feed.set("a0")
        feed.send()
    assert feed.states()["a0"] == "cordoned"
    feed.now_ms = 1000 * feed.state.settings.quarantine_s + 1
    feed.decide(ClockTicked())
    feed.send()
    assert feed.states()["a0"] == "free"


def test_a_crash_while_nodes_join_leaves_no_rack_closed_and_no_unfit_node_open():
    for sent in range(1, 6):
        feed = Feed()
        feed.set("d0")
        feed.set("d1", closed="busy")
        for event in feed.due()[:sent]:
            feed.decide(event)
            assert feed.states().get("d1") != "free"
        feed.send()
        assert (feed.states()["d0"], feed.states()["d1"]) == ("free", "cordoned")


def test_without_inventory_only_health_is_sent():
    feed = Feed()
    feed.set("d0")
    feed.set("a0", ["NotReady"])
    assert [type(event) for event in feed.due(register=False)] == [NodeFailed]

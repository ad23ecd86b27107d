import json

import pytest
import yaml

from keelrack.events.errors import BadInput
from keelrack.events.schema import NodeCordoned, NodeFailed
from keelrack.workers.intake.inventory import read_inventory
from keelrack.workers.intake.kubernetes_nodes import CLIQUE_LABEL, DOMAIN_LABELS, read_node
from keelrack.workers.intake.node_signs import NodeRules


def node(name, labels, gpus="4", conditions=None, **spec):
    status = {
        "allocatable": {"nvidia.com/gpu": gpus} if gpus else {},
        "conditions": [{"type": kind, "status": value} for kind, value in (conditions or {}).items()],
    }
    return {"metadata": {"name": name, "labels": labels}, "spec": spec, "status": status}


def read(*nodes, **options):
    return read_inventory(json.dumps({"kind": "List", "items": nodes}, indent=1), "f", **options)


def members(inventory):
    return {rack.rack: " ".join(rack.nodes) for rack in inventory.racks}


def test_the_whole_clique_value_names_the_rack():
    cliques = {"n10": "u1.7", "n2": "u1.7", "n3": "u1.8", "n4": "u2.7"}
    inventory = read(*(node(n, {CLIQUE_LABEL: c}) for n, c in cliques.items()), node("cpu", {}, gpus=None))
    assert members(inventory) == {"u1.7": "n2 n10", "u1.8": "n3", "u2.7": "n4"}
    assert list(inventory.unplaced) == ["cpu"]


@pytest.mark.parametrize("label", DOMAIN_LABELS)
def test_each_makers_label(label):
    assert members(read(node("a", {label: "x"}), node("b", {label: "y"}))) == {"x": "a", "y": "b"}


def test_a_node_whose_fabric_is_not_ready_is_no_rack_of_its_own():
    cloud = {"ds.coreweave.com/nvlink.domain": "d1"}
    inventory = read(node("a", cloud | {CLIQUE_LABEL: "u.1"}), node("b", cloud))
    assert members(inventory) == {"u.1": "a"}
    assert "fabric is not ready" in inventory.unplaced["b"]


def test_levels_are_the_labels_that_a_racks_nodes_agree_on():
    layer = "topology.k8s.aws/network-node-layer-"
    shared = {CLIQUE_LABEL: "u", f"{layer}1": "far", f"{layer}2": "near"}
    inventory = read(node("a", shared | {f"{layer}3": "x"}), node("b", shared | {f"{layer}3": "y"}))
    assert inventory.racks[0].labels == {f"{layer}1": "far", f"{layer}2": "near"}
    assert inventory.levels == (f"{layer}2", f"{layer}1")


def test_gpu_counts():
    rack = {CLIQUE_LABEL: "u"}
    short = read(node("a", rack, "8"), node("b", rack, "7"))
    assert short.racks[0].gpus_per_node == 8
    assert [(event.node, event.fault) for event in short.health] == [("b", "kubernetes/GpusMissing")]
    assert read(node("a", rack, gpus=None), gpus_per_node=2).racks[0].gpus_per_node == 2


@pytest.mark.parametrize(
    ("conditions", "faults"),
    [
        ({"Ready": "True", "GpuMemWatch": "False", "EtcdIsVoter": "True"}, []),
        ({"Ready": "Unknown"}, ["NotReady"]),
        ({"SysLogsXIDError": "True", "KernelDeadlock": "True"}, ["SysLogsXIDError", "KernelDeadlock"]),
        ({"GpuDriverReady": "True"}, []),
    ],
)
def test_conditions(conditions, faults):
    assert list(read_node(node("a", {}, conditions=conditions)).faults) == [f"kubernetes/{f}" for f in faults]


def test_faults_and_cordons_come_apart_from_racks():
    inventory = read(node("a", {CLIQUE_LABEL: "u"}, conditions={"Ready": "False"}, unschedulable=True))
    assert members(inventory) == {"u": "a"}
    assert [type(event) for event in inventory.health] == [NodeFailed, NodeCordoned]


def test_yaml_a_single_node_and_a_pasted_prompt():
    one = node("a", {CLIQUE_LABEL: "u"})
    listed = {"apiVersion": "v1", "items": [one]}
    pasted = f"$ kubectl get nodes -o json\n{json.dumps(listed)}", f"```yaml\n{yaml.dump(listed)}```\n"
    for text in yaml.dump(listed), json.dumps(one), *pasted:
        assert members(read_inventory(text, "f")) == {"u": "a"}


def test_yaml_says_the_same_of_a_cordoned_and_faulty_node_as_json():
    nodes = [node("a", {CLIQUE_LABEL: "u"}, conditions={"Ready": "False"}, unschedulable=True)]
    nodes.append(node("b", {CLIQUE_LABEL: "u"}, unschedulable=False))
    assert read_inventory(yaml.dump({"items": nodes}), "f") == read(*nodes)


def test_a_sites_own_label():
    assert members(read(node("a", {"rack": "r1", CLIQUE_LABEL: "u"}), rack_label="rack")) == {"r1": "a"}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (json.dumps({"items": [node("cpu", {})]}), r"no racks: .*\(cpu\).*--rack-label"),
        (json.dumps({"items": [node("a", {}) | {"kind": "Pod"}]}), "item 1: 'a' is a Pod"),
        (json.dumps({"items": [node("a", {}, gpus="many")]}), "'many' GPUs"),
        ('{"items": []}', "no nodes"),
        ('{"items": [\n{"metadata": ', "line 2: not valid JSON.*cut off"),
        ('{"items": [{"metadata": {"name": "\\ud800"}}]}', "half a character"),
        ('{"a":' * 200_000, "nests too deeply"),
    ],
    ids=range(7),
)
def test_a_bad_list(text, message):
    with pytest.raises(BadInput, match=message):
        read_inventory(text, "f")


def closed(inventory):
    return {event.node: type(event) for event in inventory.health}


@pytest.mark.parametrize(
    ("condition", "bad", "effect"),
    [
        *(
            (name, "True", NodeFailed)
            for name in ("DcgmiHealth", "EthernetStateCheck", "XIDErrors", "GPUMissing")
        ),
        *((name, "False", NodeFailed) for name in ("AcceleratedHardwareReady", "KernelReady", "GPUHealthy")),
        ("UnhealthyNvidiaDevicePlugin", "True", NodeCordoned),
    ],
)
def test_each_clouds_conditions(condition, bad, effect):
    statuses = ("True", "False", "Unknown")
    inventory = read(*(node(each, {CLIQUE_LABEL: "u"}, conditions={condition: each}) for each in statuses))
    assert closed(inventory) == {bad: effect}
    assert f"{condition}=Unknown on 1 node" in inventory.notes[0]


def test_a_condition_that_is_not_known_is_shown_and_a_site_can_give_it_a_meaning():
    nodes = [node(kind, {CLIQUE_LABEL: "u"}, conditions={kind: "True"}) for kind in ("FanBroken", "GpuXid")]
    assert "FanBroken=True on 1 node" in read(*nodes).notes[0]
    inventory = read(*nodes, rules=NodeRules(faults={"FanBroken": True}, ignored=frozenset({"GpuXid"})))
    assert (closed(inventory), inventory.notes) == ({"FanBroken": NodeFailed}, ())


@pytest.mark.parametrize(
    ("labels", "gpus"),
    [
        ({}, "0"),
        ({"nvidia.com/gpu.count": "4"}, None),
        ({"nvidia.com/gpu.replicas": "4", "nvidia.com/gpu.product": "GB200-SHARED"}, "16"),
        ({"cloud.google.com/gke-gpu-sharing-strategy": "time-sharing"}, "16"),
        ({"nvidia.com/gpu.product": "GB200-MIG-1g.23gb", "nvidia.com/gpu.count": "28"}, "28"),
        ({"nvidia.com/mig.config": "all-balanced"}, "2"),
    ],
)
def test_a_node_without_whole_gpus_is_closed_and_leaves_its_rack_as_it_is(labels, gpus):
    usual = {CLIQUE_LABEL: "u", "nvidia.com/gpu.product": "GB200", "nvidia.com/mig.strategy": "single"}
    inventory = read(
        node("a", usual | {"nvidia.com/mig.config": "all-disabled"}), node("b", usual | labels, gpus)
    )
    assert closed(inventory) == {"b": NodeCordoned}
    assert (inventory.racks[0].gpus_per_node, inventory.racks[0].labels) == (
        4,
        {"nvidia.com/gpu.product": "GB200"},
    )


def test_taints():
    taints = {
        "nvidia.com/gpu": "NoSchedule",
        "sku": "NoSchedule",
        "xid": "NoExecute",
        "hint": "PreferNoSchedule",
    }
    nodes = [
        node(key, {CLIQUE_LABEL: "u"}, taints=[{"key": key, "effect": how}]) for key, how in taints.items()
    ]
    assert list(closed(read(*nodes))) == ["sku", "xid"]
    assert list(closed(read(*nodes, rules=NodeRules(tolerated=frozenset({"sku"}))))) == ["xid"]

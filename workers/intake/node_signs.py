"""What a Kubernetes node's conditions, taints and labels say of its fitness for work."""

import re
from collections.abc import Iterable, Mapping
from typing import Literal, Self

from msgspec import Struct

from keelrack.events.errors import BadInput

GPU_RESOURCE = "nvidia.com/gpu"
DEDICATED_TAINT = "keelrack/dedicated"
USUAL_TAINTS = (GPU_RESOURCE, DEDICATED_TAINT, "kubernetes.io/arch")  # GKE taints Arm nodes, and Grace is Arm

# A node that "closes" gets no new work, and what runs there is left alone.
Meaning = Literal["sound", "fault", "closes", "unknown"]

# NVSentinel's, OCI's and AKS's checks start with the name of what they check.
_HARDWARE = re.compile(r"G(?:pu|PU)[A-Z]|SysLogs|(?i:nvlink|nvswitch|rdma|infiniband|s?xid)|IBLink|Ethernet")
_FAULT_IF_TRUE = {
    "NetworkUnavailable",
    # node-problem-detector, and GKE's and AKS's additions to it
    *("KernelDeadlock", "ReadonlyFilesystem", "XfsShutdown", "CperHardwareErrorFatal"),
    *("ContainerRuntimeUnhealthy", "KubeletUnhealthy", "ReadOnlyRootFileSystem"),
    *("FilesystemCorruptionProblem", "KubeletProblem", "ContainerRuntimeProblem"),
    *("DcgmiHealth", "Rocminfo", "IpAddress"),  # OCI
    *("NebiusGPUError", "NebiusBootDiskIOError"),
}
_FAULT_IF_FALSE = {  # EKS's node monitoring agent
    *("AcceleratedHardwareReady", "KernelReady", "NetworkingReady", "StorageReady", "ContainerRuntimeReady")
}
_CLOSES_IF_TRUE = {
    *("DiskPressure", "MemoryPressure", "PIDPressure"),
    *("UnhealthyNvidiaDevicePlugin", "GPUClockThrottling"),  # AKS
    *("RebootScheduled", "RedeployScheduled", "TerminateScheduled", "PreemptScheduled"),
    "NodeHasPcieErrors",  # OCI counts corrected errors too
}
_TRUE_ON_SOUND_NODES = {"EtcdIsVoter", "SysctlChanged"}
_GOOD_NEWS = re.compile(r"(?<!Not)(?<!Un)(?:Ready|Healthy|Available)\Z")
_MIG_LAYOUT = re.compile(r"[0-9]g\.[0-9]+gb|all-enabled|all-balanced")
_HYPERPOD_HEALTH = "sagemaker.amazonaws.com/node-health-status"


class NodeRules(Struct, frozen=True, kw_only=True):
    """A site's exceptions. `faults` gives, by condition, the status that is a fault.

    `tolerated` are the keys of taints that close no node. With None, the caller judges taints itself.
    """

    faults: Mapping[str, bool] = {}
    ignored: frozenset[str] = frozenset()
    tolerated: frozenset[str] | None = frozenset()

    @classmethod
    def of_flags(cls, faults: Iterable[str], ignored: Iterable[str], tolerated: Iterable[str] = ()) -> Self:
        statuses = {}
        for text in faults:
            condition, _, status = text.partition("=")
            if status.lower() not in ("", "true", "false"):
                raise BadInput(f"--fault-condition takes TYPE, TYPE=True or TYPE=False, not {text!r}")
            statuses[condition] = status.lower() != "false"
        return cls(faults=statuses, ignored=frozenset(ignored), tolerated=frozenset(tolerated))

    def meaning(self, condition: str, status: str) -> Meaning:
        """A check that could not run says `Unknown`, which fails no node unless it is `Ready` itself."""
        if condition == "Ready":
            return "sound" if status.lower() == "true" else "fault"
        if condition in self.ignored or condition in _TRUE_ON_SOUND_NODES - self.faults.keys():
            return "sound"
        bad = self.faults.get(condition, _GOOD_NEWS.search(condition) is None)
        if status.lower() == str(not bad).lower():
            return "sound"
        if status.lower() != str(bad).lower():
            return "unknown"
        if condition in _CLOSES_IF_TRUE and condition not in self.faults:
            return "closes"
        listed = condition in self.faults or condition in _FAULT_IF_TRUE | _FAULT_IF_FALSE
        return "fault" if listed or _HARDWARE.match(condition) else "unknown"

    def is_closing_taint(self, key: str, effect: str) -> bool:
        if self.tolerated is None or effect == "PreferNoSchedule":
            return False
        return key not in USUAL_TAINTS and key not in self.tolerated


def how_divided(labels: Mapping[str, str], resources: Mapping[str, str | int]) -> str | None:
    """How the node's GPUs are cut up, if they are. What it then offers is not a number of GPUs."""
    offered = {name for name, amount in resources.items() if str(amount) != "0"}
    product = labels.get("nvidia.com/gpu.product", "")
    if (
        any(name.startswith("nvidia.com/mig-") for name in offered)
        or "-MIG-" in product
        or _MIG_LAYOUT.search(labels.get("nvidia.com/mig.config", ""))
        or labels.get("cloud.google.com/gke-gpu-partition-size")
    ):
        return "its GPUs are divided by MIG"
    if (
        f"{GPU_RESOURCE}.shared" in offered
        or product.endswith("-SHARED")
        or labels.get("nvidia.com/gpu.replicas", "1") not in ("", "0", "1")
        or labels.get("nvidia.com/gpu.sharing-strategy", "none") not in ("", "none")
        or labels.get("cloud.google.com/gke-gpu-sharing-strategy")
    ):
        return "its GPUs are shared by time slicing or MPS"
    return None


def closing_label(labels: Mapping[str, str]) -> str | None:
    health = labels.get(_HYPERPOD_HEALTH, "")
    return f"HyperPod calls it {health}" if health.startswith("Unschedulable") else None

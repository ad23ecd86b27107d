"""What an operator can choose about the Kubernetes executor."""

from pathlib import Path

from msgspec import Struct, field

from keelrack.workers.intake.node_signs import NodeRules


class KubernetesOptions(Struct, frozen=True, kw_only=True):
    """docs/operating/kubernetes.md explains those that have a flag."""

    kubeconfig: Path | None = None
    kube_context: str | None = None
    namespace: str | None = None
    image: str | None = None
    pod_template: Path | None = None
    pod_owners: Path | None = None
    kube_secret: str = "keelrack-secrets"
    compute_domain: bool = False
    rack_labels: tuple[str, ...] = ()
    node_rules: NodeRules = field(default_factory=NodeRules)
    register_racks: bool = True
    start_timeout_s: float = 1800
    keep_finished_s: float = 600

    # A kubelet retries a first failed pull after 10, 20 and 40 seconds, which outlasts a registry's hiccup.
    stuck_start_s: float = 90
    # A kubelet updates no file of a pod that is being deleted, so the stop request goes this far ahead.
    warning_s: float = 1
    # How long past its grace period a pod may still run before its node gets the blame.
    stuck_stop_s: float = 300
    # How long a crash goes unreported while a peer's kubelet is silent. Kubernetes notices within a minute.
    dead_node_s: float = 120
    remember_s: float = 86_400
    # Nothing announces a change that others make in the scheduler, such as a `keelrack uncordon`.
    recheck_nodes_s: float = 10

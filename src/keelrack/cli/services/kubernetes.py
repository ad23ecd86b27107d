"""The flags of `--executor kubernetes`."""

import os
from contextlib import AbstractAsyncContextManager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

if TYPE_CHECKING:
    from keelrack.events.jetstream.cluster import Cluster
    from keelrack.workers.executor.protocol import Executor


def _option(flag: str, about: str, **details: Any) -> click.Option:
    return click.Option([flag], help=f"Kubernetes: {about}", **details)


# What is not given takes its default from KubernetesOptions.
EXECUTOR_OPTIONS = [
    _option(
        "--kubeconfig",
        "the cluster to use. Default: KUBECONFIG, else the pod's service account.",
        type=click.Path(path_type=Path),
    ),
    _option("--kube-context", "a context of the kubeconfig, instead of its current one.", metavar="NAME"),
    _option("--namespace", "where jobs' pods go. Default: the context's.", metavar="NAME"),
    _option("--image", "the image of jobs that name none."),
    _option("--pod-template", "a Pod manifest that every rank starts from.", type=click.Path(path_type=Path)),
    _option("--pod-owners", "a YAML file of each owner's user and groups.", type=click.Path(path_type=Path)),
    _option(
        "--kube-secret",
        "jobs' secrets are in the Secrets NAME.user.USER and NAME.team.TEAM. Default: keelrack-secrets.",
        metavar="NAME",
    ),
    _option("--compute-domain", "give each job of several nodes a ComputeDomain.", is_flag=True),
    _option("--rack-label", "a node label that names racks, in place of the known ones.", multiple=True),
    _option("--fault-condition", "a node condition that is a fault.", multiple=True, metavar="TYPE[=False]"),
    _option("--ignore-condition", "a node condition that never is.", multiple=True, metavar="TYPE"),
    _option("--no-inventory", "register no racks; still report health and cordons.", is_flag=True),
    _option(
        "--pod-start-timeout",
        "how long pods may take to start. Default: 1800.",
        type=click.IntRange(1, 10**7),
        metavar="SECONDS",
    ),
    _option(
        "--keep-finished",
        "how long a successful job's pods stay, for their logs. Default: 600.",
        type=click.IntRange(0, 10**7),
        metavar="SECONDS",
    ),
]


def open_executor(cluster: "Cluster", **flags: Any) -> "AbstractAsyncContextManager[Executor]":
    from keelrack.workers.intake.node_signs import NodeRules
    from keelrack.workers.kubernetes.options import KubernetesOptions
    from keelrack.workers.kubernetes.service import open_kubernetes

    chosen = {
        "kubeconfig": flags["kubeconfig"] or _kubeconfig_of_environment(),
        "context": flags["kube_context"],
        "namespace": flags["namespace"],
        "image": flags["image"],
        "pod_template": flags["pod_template"],
        "pod_owners": flags["pod_owners"],
        "secret": flags["kube_secret"],
        "compute_domain": flags["compute_domain"],
        "rack_labels": flags["rack_label"],
        "node_rules": NodeRules.of_flags(flags["fault_condition"], flags["ignore_condition"]),
        "register_racks": not flags["no_inventory"],
        "start_timeout_s": flags["pod_start_timeout"],
        "keep_finished_s": flags["keep_finished"],
    }
    options = KubernetesOptions(**{name: value for name, value in chosen.items() if value is not None})
    return open_kubernetes(cluster, options)


def _kubeconfig_of_environment() -> Path | None:
    from keelrack.events.errors import BadInput

    paths = [path for path in os.environ.get("KUBECONFIG", "").split(os.pathsep) if path]
    if len(paths) > 1:
        raise BadInput("KUBECONFIG names several files, which are not merged; choose one with --kubeconfig")
    return Path(paths[0]) if paths else None

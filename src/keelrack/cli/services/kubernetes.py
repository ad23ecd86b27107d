"""The flags of `--executor kubernetes`."""

import os
from contextlib import AbstractAsyncContextManager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from keelrack.events.errors import BadInput

if TYPE_CHECKING:
    from keelrack.events.jetstream.cluster import Cluster
    from keelrack.workers.executor.protocol import Executor


def _option(flag_and_field: str, about: str, **details: Any) -> click.Option:
    return click.Option(flag_and_field.split(), help=f"Kubernetes: {about}", **details)


# Each sets the field of KubernetesOptions that has its name, or the name that follows it.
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
    _option(
        "--rack-label rack_labels",
        "a node label that names racks, in place of the known ones.",
        multiple=True,
    ),
    _option("--fault-condition", "a node condition that is a fault.", multiple=True, metavar="TYPE[=False]"),
    _option("--ignore-condition", "a node condition that never is.", multiple=True, metavar="TYPE"),
    _option("--no-inventory", "register no racks; still report health and cordons.", is_flag=True),
    _option(
        "--pod-start-timeout start_timeout_s",
        "how long pods may take to start. Default: 1800.",
        type=click.IntRange(1, 10**7),
        metavar="SECONDS",
    ),
    _option(
        "--keep-finished keep_finished_s",
        "how long a successful job's pods stay, for their logs. Default: 600.",
        type=click.IntRange(0, 10**7),
        metavar="SECONDS",
    ),
]


def open_executor(cluster: "Cluster", **flags: Any) -> "AbstractAsyncContextManager[Executor]":
    from keelrack.workers.intake.node_signs import NodeRules
    from keelrack.workers.kubernetes.options import KubernetesOptions
    from keelrack.workers.kubernetes.service import open_kubernetes

    flags["kubeconfig"] = flags["kubeconfig"] or _kubeconfig_of_environment()
    flags["node_rules"] = NodeRules.of_flags(flags.pop("fault_condition"), flags.pop("ignore_condition"))
    flags["register_racks"] = not flags.pop("no_inventory")
    options = KubernetesOptions(**{name: value for name, value in flags.items() if value is not None})
    return open_kubernetes(cluster, options)


def _kubeconfig_of_environment() -> Path | None:
    paths = [path for path in os.environ.get("KUBECONFIG", "").split(os.pathsep) if path]
    if len(paths) > 1:
        raise BadInput("KUBECONFIG names several files, which are not merged; choose one with --kubeconfig")
    return Path(paths[0]) if paths else None

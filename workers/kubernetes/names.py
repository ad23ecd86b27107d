"""Names and labels of the objects that the executor makes. Running pods depend on them: never change one."""

import hashlib
import re
from typing import Any

Manifest = dict[str, Any]

MANAGED_BY = "app.kubernetes.io/managed-by"
CLUSTER = "keelrack/cluster"
JOURNAL = "keelrack/journal"
JOB = "keelrack/job"  # as a label, for people; as an annotation, the exact name
KEY = "keelrack/key"
RANK = "keelrack/rank"
NODE = "keelrack/node"  # an annotation: where the pod belongs, even before it is bound
GENERATION = "keelrack/generation"
SERVICE = "keelrack/service"
ABANDONED = "keelrack/abandoned"
MEMBERS = "keelrack/members"
STOP = "keelrack/stop"  # an annotation: the stop request, which the pod reads as a file
WARN_AT = "keelrack/warn-at"  # an annotation: when the probe is to warn the rank of the time limit
SIGNAL = "keelrack/signal"  # an annotation: the stop signal, on a pod whose hook sends it
PROBED = "keelrack/probed"  # an annotation: the readiness probe is Keelrack's

_LABEL_VALUE = re.compile(r"[A-Za-z0-9]([-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?")


def key_of(cluster: str, text: str) -> str:
    """A DNS label that stands for any text: what is readable of it, then a hash of all of it."""
    readable = re.sub(r"[^a-z0-9]+", "-", text.lower()).strip("-")
    if not readable[:1].isalpha():  # a service's name starts with a letter
        readable = f"job-{readable}"
    digest = hashlib.sha256(f"{cluster}\0{text}".encode()).hexdigest()
    return f"{readable[:24].rstrip('-')}-{digest[:12]}"


def cluster_labels(cluster: str) -> dict[str, str]:
    return {MANAGED_BY: "keelrack", CLUSTER: _label_value(cluster, cluster)}


def selector(cluster: str, key: str) -> dict[str, str]:
    return {**cluster_labels(cluster), KEY: key}


def job_metadata(cluster: str, job: str, journal: str) -> Manifest:
    labels = {**selector(cluster, key_of(cluster, job)), JOB: _label_value(cluster, job), JOURNAL: journal}
    return {"labels": labels, "annotations": {JOB: job}}


def is_ours(cluster: str, labels: dict[str, str] | None) -> bool:
    return cluster_labels(cluster).items() <= (labels or {}).items()


def pod_name(key: str, rank: int, generation: int) -> str:
    """A rank that starts again gets a new name, so it need not wait for a lost node to let go of the old."""
    return f"{key}-r{rank}-g{generation}"


def service_name(key: str, restart_generation: int) -> str:
    """Also the ComputeDomain's and the job key's. All last until the whole job starts again."""
    return f"{key}-g{restart_generation}"


def hostname(rank: int, digits: int) -> str:
    """torchrun's c10d rendezvous numbers nodes by their sorted names, so those must sort as the ranks do."""
    return f"rank-{rank:0{digits}}"


def secret_name(prefix: str, kind: str, owner: str) -> str:
    """Of a user or a team. A name that Kubernetes would refuse is hashed, and can equal no plain one."""
    if re.fullmatch(r"[a-z0-9]+([-.][a-z0-9]+)*", owner):
        return f"{prefix}.{kind}.{owner}"
    return f"{prefix}.{kind}-{hashlib.sha256(owner.encode()).hexdigest()[:32]}"


def permit_key(rank: int, generation: int) -> str:
    return f"permit-{rank}-{generation}"


def _label_value(cluster: str, text: str) -> str:
    return text if _LABEL_VALUE.fullmatch(text) else key_of(cluster, text)

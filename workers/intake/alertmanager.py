"""Alertmanager's webhook. Most alerts are not about a node's hardware, and those change nothing."""

import re
from collections.abc import Iterator
from typing import Any

from keelrack.workers.intake.alert_names import topic_of, words_of
from keelrack.workers.intake.documents import Folded, convert, fold_keys
from keelrack.workers.intake.findings import (
    FaultChange,
    HealthRules,
    Ignored,
    Reading,
    digest,
    fault_name,
    occurrence_at,
    read_time,
)
from keelrack.workers.intake.xid import is_sxid, mentioned_xids, read_xid, why_no_fault

# dcgm-exporter's `hostname` can be its pod's name, so a label that says "node" comes first.
_NODE_LABELS = ("node", "nodename", "kubernetesnode", "k8snodename", "hostname", "host", "instance")
_PORT = re.compile(r":[0-9]+\Z")
_XID_LABELS = ("xid", "sxid", "xidcode", "xiderror")
_MILD = ("warning", "warn", "info", "informational", "notice", "none")


class _Alert(Folded):
    labels: dict[str, str | int]
    status: str | None = None
    annotations: dict[str, str] | None = None
    starts_at: str | None = None
    ends_at: str | None = None
    fingerprint: str | None = None


class _Webhook(Folded):
    alerts: list[dict[str, Any]]
    status: str = "firing"
    common_labels: dict[str, str | int] | None = None
    truncated_alerts: int = 0


def read_webhook(document: dict[str, Any], rules: HealthRules) -> Iterator[Reading]:
    """Each alert is a fault of its own, which closes when that alert is resolved."""
    webhook: _Webhook = convert(document, _Webhook, "an Alertmanager webhook")
    if webhook.truncated_alerts > 0:
        cut = "Alertmanager cut the alert from its webhook; set max_alerts to 0"
        yield Ignored(cut, understood=False, times=webhook.truncated_alerts)
    for index, raw in enumerate(webhook.alerts, 1):
        alert: _Alert = convert(raw, _Alert, f"alert {index}")
        given = fold_keys((webhook.common_labels or {}) | alert.labels)
        labels = {key: str(value) for key, value in given.items()}
        name = labels.get("alertname", "an unnamed alert")
        notes = [note for key, note in (alert.annotations or {}).items() if "runbook" not in key.lower()]
        text = " ".join([labels.get("errmsg", ""), *notes]).strip()
        status = (alert.status or webhook.status).lower()
        if ignored := _why_ignored(name, labels, text, status, rules):
            yield ignored
        elif status not in ("firing", "resolved"):
            yield Ignored(f"{name} is neither firing nor resolved", understood=False)
        elif not (node := _node(labels, rules)):
            yield Ignored(f"{name} has no label that names a node; give --node-label", understood=False)
        else:
            code = _labelled_xid(name, labels)
            reason = f"{name}{'' if code is None else f', Xid {code}'}{': ' if text else ''}{text}"
            yield FaultChange(
                source="alertmanager",
                node=node,
                fault=fault_name("alert", name, alert.fingerprint or digest(sorted(labels.items()))),
                reason=reason if status == "firing" else None,
                occurrence=occurrence_at(alert.starts_at),
                time=read_time(alert.starts_at if status == "firing" else alert.ends_at),
            )


def _why_ignored(
    name: str, labels: dict[str, str], text: str, status: str, rules: HealthRules
) -> Ignored | None:
    """None if the alert is a fault. The first rule that fits decides."""
    marked, severity = labels.get("keelrack", "").lower(), labels.get("severity", "").lower()
    if marked == "ignore":
        return Ignored(f"{name} is labelled keelrack=ignore")
    if name in rules.ignored_alerts:
        return Ignored(f"{name} is ignored at this site")
    if marked == "fail" or name in rules.alerts:
        return None
    if (topic := topic_of(name)) == "monitoring":
        return Ignored(f"{name} is about the monitoring, not the node")
    labelled, said = _labelled_xid(name, labels), f"{words_of(name)}: {text}"
    xids = [] if labelled is None else [(labelled, said)]
    # A mild alert about something else may only warn of an Xid to come.
    about_xids = "xid" in name.lower() or severity not in _MILD
    if not xids and ((topic != "other" and about_xids) or read_xid(text)):
        xids = mentioned_xids(said)
    if xids and labelled is None and status == "resolved":
        return None  # unlike its labels, an alert's text can change while it fires
    if xids:
        # No table lists the SXids, so a site that calls one critical is believed.
        urgent = severity not in _MILD or None
        reasons = [
            why_no_fault(code, about, rules, urgent if is_sxid(code) else None) for code, about in xids
        ]
        return min(filter(None, reasons), key=lambda each: each.understood) if all(reasons) else None
    if topic == "other":
        return Ignored(f"{name} is not about GPU hardware")
    if topic == "wear":
        return Ignored(f"{name} is about errors that the hardware corrects")
    if severity in _MILD:
        return Ignored(f"{name} has the severity {severity}")
    if topic == "GPUs":
        return Ignored(f"{name} names no fault that Keelrack knows; --alert makes it one", understood=False)
    return None


def _labelled_xid(name: str, labels: dict[str, str]) -> int | None:
    """`err_code` is a common label, and holds an Xid only on dcgm-exporter's series."""
    from_dcgm = re.search("xid|gpu|dcgm", name, re.I) or labels.keys() & {"gpu", "pcibusid", "modelname"}
    codes = (labels.get(label, "") for label in (*_XID_LABELS, *(["errcode"] if from_dcgm else [])))
    return next((int(code) for code in codes if re.fullmatch(r"[0-9]{1,5}", code)), None)


def _node(labels: dict[str, str], rules: HealthRules) -> str | None:
    for label in fold_keys({rules.node_label: None}) if rules.node_label else _NODE_LABELS:
        if value := labels.get(label):
            return _PORT.sub("", value) if label == "instance" else value
    return rules.node

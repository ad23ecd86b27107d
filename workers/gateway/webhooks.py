"""Health reports over HTTP.

The structs only describe the usual form of each report. The readers in `intake` take other spellings too.
"""

from typing import Annotated, Any, Literal

import msgspec
import structlog
import webencodings
from msgspec import Meta, Struct
from prometheus_client import Counter

from keelrack.events.schema.fields import Name
from keelrack.workers.gateway.calls import Call
from keelrack.workers.intake.breaker import HealthResult as HealthResult
from keelrack.workers.intake.health import read_health

KernelLog = Annotated[str, Meta(pattern=r"NVRM:|kernel:|^\s*$")]

_IGNORED = Counter("keelrack_health_ignored_reports", "Health reports that changed no node.", ["understood"])
_log = structlog.get_logger()


class Alert(Struct):
    labels: dict[str, str]
    status: Literal["firing", "resolved"] = "firing"
    annotations: dict[str, str] = {}


class AlertmanagerNotification(Struct):
    alerts: list[Alert]


class NVSentinelEvent(Struct, rename="camel"):
    check_name: str
    node_name: Name
    is_fatal: bool = False
    is_healthy: bool = False
    error_code: list[str] = []
    entities_impacted: list[dict[str, Any]] = []


class WebhookParameters(Struct):
    node: Annotated[Name, Meta(description="The node that a report is about if it names none.")] | None = None


async def take_report(call: Call) -> tuple[int, object]:
    """A report about a node that we don't know is no error: its sender would only try it again."""
    text, _ = webencodings.decode(await call.body(), "utf-8")
    rules = msgspec.structs.replace(call.health, node=call.request.query_params.get("node"))
    findings = read_health(text, "the body", rules)
    sent = await call.breaker.send(findings, call.client)
    for reason, times in sent.ignored.items():
        _IGNORED.labels("no" if reason in findings.not_understood else "yes").inc(times)
        if reason in findings.not_understood:  # Alertmanager shows nobody our answer
            _log.warning("a health report was not understood", reason=reason, reports=times)
    for change in sent.changes:
        if change.receipt.outcome == "rejected":
            _log.warning("a health report was rejected", node=change.event.node, reason=change.receipt.reason)
    stored = sent.held or any(change.receipt.outcome == "stored" for change in sent.changes)
    return 202 if stored else 200, sent

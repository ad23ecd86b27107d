"""NVSentinel's health events. An Xid is judged by our table, and any other error by its `isFatal`."""

import re
from collections.abc import Iterator
from itertools import product
from typing import Any

from keelrack.events.errors import BadInput
from keelrack.workers.intake.documents import Folded, convert, fold_keys
from keelrack.workers.intake.findings import (
    FaultChange,
    HealthRules,
    Ignored,
    Reading,
    fault_name,
    occurrence_at,
    read_time,
)
from keelrack.workers.intake.xid import why_no_fault

_SOURCE = "nvsentinel"
_TO_ACT_ON = ("", "0", "1", "UNSPECIFIED", "EXECUTE_REMEDIATION")
_ONLY_TO_STORE = ("2", "STORE_ONLY", "STORE_AND_ANALYSE")
# The checks that pass on one error. Those of its analyser, such as for a repeated Xid, judge a pattern.
_XID_CHECK = re.compile(r"(?:SysLogs|Gpu)?S?Xid(?:Errors?)?", re.I)
_XID_CODE = re.compile(r"(?:S?Xid[-_ ]?)?([0-9]{1,5})(?:[._].*)?", re.I)  # a sub-code may follow
_MOST_FAULTS = 4_096
_ACTIONS = {
    "2": "COMPONENT_RESET",
    "5": "CONTACT_SUPPORT",
    "6": "RUN_FIELDDIAG",
    "15": "RESTART_VM",
    "24": "RESTART_BM",
    "25": "REPLACE_VM",
    "26": "RUN_DCGMEUD",
}
# An event names one device in several ways, and the one that clears it may use fewer of them.
_IDENTIFYING = ("gpu", "pci", "gpu_uuid")


class _Event(Folded):
    """Protobuf, the exporter and NVSentinel's own store each spell its keys differently."""

    check_name: str
    node_name: str | None = None
    is_fatal: bool = False
    is_healthy: bool = False
    message: str | None = None
    recommended_action: str | int | None = None
    error_code: list[str | int] | None = None
    entities_impacted: list[dict[str, Any]] | None = None
    generated_timestamp: Any = None
    processing_strategy: str | int | None = None
    quarantine_overrides: dict[str, bool] | None = None


def unwrap(document: dict[str, Any]) -> list[Any] | None:
    """The health events in a bare event, a batch or a CloudEvent; None if the document is none of these."""
    fields = fold_keys(document)
    if isinstance(data := fields.get("data"), dict) and "specversion" in fields:
        fields = fold_keys(data)
    if "healthevent" in fields:
        return [fields["healthevent"]]
    if isinstance(events := fields.get("events"), list):
        return events
    return [fields] if fields.keys() & {"checkname", "isfatal", "ishealthy"} else None


def read_health_event(raw: Any, rules: HealthRules) -> Iterator[Reading]:
    """One fault for each check, device and code, so that an all-clear for one of them leaves the others."""
    event: _Event = convert(raw, _Event, "an NVSentinel event")
    if not (node := event.node_name or rules.node):
        raise BadInput("an NVSentinel event has no `nodeName`")
    check, overrides = event.check_name, fold_keys(event.quarantine_overrides or {})
    strategy = str(event.processing_strategy or "").upper()
    is_forced = event.is_healthy or overrides.get("force")
    if strategy not in _TO_ACT_ON:
        yield Ignored(f"{check} has the processingStrategy {strategy}", understood=strategy in _ONLY_TO_STORE)
        return
    if overrides.get("skip") and not is_forced:
        yield Ignored(f"{check} is marked to skip quarantine")
        return
    codes = [*dict.fromkeys(filter(None, map(str, event.error_code or ())))] or [""]
    ignored = {code: why for code in codes if not is_forced and (why := _why_ignored(event, code, rules))}
    yield from ignored.values()
    codes = [code for code in codes if code not in ignored]
    faults = [fault_name(_SOURCE, check, device) for device in _devices(event)]
    if len(faults) * len(codes) > _MOST_FAULTS:
        raise BadInput(f"an NVSentinel event names more than {_MOST_FAULTS:,} pairs of a device and a code")
    for fault, code in product(faults or [fault_name(_SOURCE, check)], codes):
        yield FaultChange(
            source=_SOURCE,
            node=node,
            fault=fault,
            reason=None if event.is_healthy else _reason(event),
            all_below=not (faults and code),
            code=code,
            occurrence=occurrence_at(event.generated_timestamp),
            time=read_time(event.generated_timestamp),
        )


def _why_ignored(event: _Event, code: str, rules: HealthRules) -> Ignored | None:
    if "xid" in event.check_name.lower() and (found := _XID_CODE.fullmatch(code)):
        xid = int(found[1])
        if _XID_CHECK.fullmatch(event.check_name) or xid in (*rules.ignored_xids, *rules.fatal_xids):
            return why_no_fault(xid, event.message or "", rules, event.is_fatal)
    return None if event.is_fatal else Ignored(f"{event.check_name} is not fatal")


def _devices(event: _Event) -> list[str]:
    entities = [fold_keys(entity) for entity in event.entities_impacted or ()]
    named = [(str(each.get("entitytype")).lower(), str(each.get("entityvalue")).lower()) for each in entities]
    kinds = sorted({kind for kind, _ in named})
    best = next((kind for kind in (*_IDENTIFYING, *kinds) if kind in kinds), None)
    return list(dict.fromkeys(f"{kind}:{value}" for kind, value in named if kind == best))


def _reason(event: _Event) -> str:
    codes = f" {', '.join(map(str, event.error_code))}" if event.error_code else ""
    action = str(event.recommended_action).upper()
    action = _ACTIONS.get(action, action)
    advice = f" (recommended: {action})" if action in _ACTIONS.values() else ""
    return f"{event.check_name}{codes}: {(event.message or 'fatal')[:300]}{advice}"

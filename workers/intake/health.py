"""Tells the kinds of health report apart by their content, and reads kernel logs."""

import re
import time
from collections.abc import Iterable, Iterator

from keelrack.events.errors import BadInput
from keelrack.events.textfile import located
from keelrack.events.validation import check_name
from keelrack.workers.intake import alertmanager, nvsentinel
from keelrack.workers.intake.documents import fold_keys, json_documents, json_start
from keelrack.workers.intake.findings import FaultChange, Findings, HealthRules, Ignored, Reading
from keelrack.workers.intake.xid import read_xid, why_no_fault

_EXPECTED = "expected NVSentinel events, an Alertmanager webhook or a kernel log"
_KERNEL_LINE = re.compile(
    r"NVRM:|SXid \(|kernel:|^(?:<\d>)?\[[^\]\n]*\d\] |^\d+,\d+,\d+,|^-- |^\d{4}-\d\d-\d\dT", re.I | re.M
)
_DRIVER_LINE = re.compile(r"NVRM:|nvidia-nvswitch|\bS?Xid\b", re.I)
_REPEAT_S = 60
_STAMPED = re.compile(r"(.{0,200}?\d[\d.:,]{3}.{0,200}?)(?:NVRM:|SXid)", re.I)


def read_health(text: str, name: str, rules: HealthRules) -> Findings:
    """`name` is what messages call the file. Raises BadInput if it is no health report."""
    if (start := json_start(text)) is None or _KERNEL_LINE.search(text, 0, start):
        if text.strip() and not _KERNEL_LINE.search(text):
            raise BadInput(f"{name}: not a health report; {_EXPECTED}")
        return Findings(_read_kernel_log(enumerate(text.split("\n"), 1), name, rules))
    return Findings(_read_json(text, name, rules))


def follow_kernel_log(lines: Iterable[tuple[int, str]], name: str, rules: HealthRules) -> Iterator[Findings]:
    """The findings of each line as it comes. A broken GPU repeats itself, and gets a say once a minute."""
    quiet_until: dict[object, float] = {}
    for line in lines:
        for reading in _read_kernel_log([line], name, rules):
            key = reading if isinstance(reading, Ignored) else (reading.node, reading.fault)
            if time.monotonic() >= quiet_until.get(key, 0):
                quiet_until[key] = time.monotonic() + _REPEAT_S
                yield Findings([reading])


def _read_kernel_log(lines: Iterable[tuple[int, str]], name: str, rules: HealthRules) -> Iterator[Reading]:
    """Each fault comes once, however many lines repeat it."""
    faults: dict[tuple[str, str], FaultChange] = {}
    for number, line in lines:
        if not _DRIVER_LINE.search(line) or ((xid := read_xid(line)) and xid.is_detail):
            continue
        if xid is None:
            yield Ignored("a line of NVIDIA's driver holds no Xid that Keelrack can read", understood=False)
        elif ignored := why_no_fault(xid.code, xid.text, rules):
            yield ignored
        elif not (node := rules.node or xid.host):
            raise BadInput(
                f"{name}, line {number}: Xid {xid.code} takes a node out, but the log has no host name; "
                "say which node with --node"
            )
        else:
            check_name("node", node)
            first = faults.get((node, xid.fault))
            faults[node, xid.fault] = FaultChange(
                source="kernel",
                node=node,
                fault=xid.fault,
                reason=first.reason if first else xid.reason,
                # The newest line's time, so that a log read again counts only if the fault has come back.
                occurrence=" ".join(stamp[1].split()) if (stamp := _STAMPED.match(line)) else None,
            )
    yield from faults.values()


def _read_json(text: str, name: str, rules: HealthRules) -> Iterator[Reading]:
    for line, document in json_documents(text, name):
        with located(f"{name}, line {line}"):
            for report in document if isinstance(document, list) else [document]:
                for reading in _read_report(report, rules):
                    if isinstance(reading, FaultChange):
                        check_name("node", reading.node)
                    yield reading


def _read_report(report: object, rules: HealthRules) -> Iterator[Reading]:
    if isinstance(report, dict) and "alerts" in fold_keys(report):
        return alertmanager.read_webhook(report, rules)
    if isinstance(report, dict) and (events := nvsentinel.unwrap(report)) is not None:
        return (reading for event in events for reading in nvsentinel.read_health_event(event, rules))
    raise BadInput(f"this JSON has neither `checkName` nor `alerts`; {_EXPECTED}")

"""`keelrack health`: node events from NVSentinel, Alertmanager or a kernel log."""

from typing import Any

import click
from msgspec.structs import replace
from tenacity import Retrying, retry_if_exception_type, wait_exponential

from keelrack.cli.common.cluster import call, cluster_command, note_rejections
from keelrack.cli.common.options import passed_as
from keelrack.cli.common.output import note, print_json, show, tell, wants_json
from keelrack.events.errors import KeelrackError, NoCluster, Refused, Unavailable
from keelrack.events.schema import NodeFailed
from keelrack.events.textfile import DOCUMENT_BYTES, file_name, read_lines, read_text
from keelrack.events.words import count, node_list
from keelrack.workers.intake.breaker import Breaker, HealthResult
from keelrack.workers.intake.findings import Findings, HealthRules, node_events
from keelrack.workers.intake.health import follow_kernel_log, read_health

_REMARKS = {"duplicate": " (reported before)", "stored": " (stored until a scheduler runs)"}
_ALERTS: dict[str, Any] = {"multiple": True, "metavar": "NAME"}
_XIDS: dict[str, Any] = {"multiple": True, "metavar": "CODE", "type": int}


@passed_as("rules")
@click.option("--node-label", metavar="LABEL", help="The alert label that names the node.")
@click.option("--alert", "alerts", **_ALERTS, help="An alert that always takes its node out.")
@click.option("--ignore-alert", "ignored_alerts", **_ALERTS, help="An alert that never does.")
@click.option("--fatal-xid", "fatal_xids", **_XIDS, help="An Xid or SXid that takes a node out.")
@click.option("--ignore-xid", "ignored_xids", **_XIDS, help="One that does not.")
def health_options(**rules: Any) -> HealthRules:
    return HealthRules(**rules)


@cluster_command()
@click.argument("file", type=click.Path(allow_dash=True))
@click.option(
    "--node", metavar="NAME", help="The node that a report is about if it names none, as dmesg doesn't."
)
@click.option("--publish", is_flag=True, help="Send the events instead of printing them.")
@click.option("--follow", is_flag=True, help="Act on each line of a kernel log as it comes, from `dmesg -W`.")
@health_options
def health(file: str, node: str | None, publish: bool, follow: bool, rules: HealthRules) -> None:
    """Print the node events for the health reports in FILE, one a line; `-` is standard input.

    FILE holds NVSentinel events, Alertmanager webhooks or a kernel log. A GPU's fault takes its node
    out, and an application's Xid does not.
    """
    name, rules = file_name(file), replace(rules, node=node)
    if follow:
        if node is None:
            note("without --node, a fault on a line that has no host name ends this with an error")
        rejected = sum(
            _act(each, publish, follow) for each in follow_kernel_log(read_lines(file), name, rules)
        )
    else:
        findings = read_health(read_text(file, strict=False, most_bytes=DOCUMENT_BYTES), name, rules)
        rejected = _act(findings, publish, follow)
        if findings.cleared_nodes and not publish:
            note("only --publish can find every fault from an earlier report that an all-clear closes")
        if not findings.found:
            note(f"no node fault in {name}")
    if rejected:
        raise KeelrackError(f"the scheduler rejected {count(rejected, 'event')}")


def _act(findings: Findings, publish: bool, follow: bool) -> int:
    """Send or print the events. Returns how many the scheduler rejected."""
    sent = _send(findings, follow) if publish and findings.found else HealthResult([], findings.ignored, [])
    for reason, times in sent.ignored.items():
        verb = "did not understand, and ignored," if reason in findings.not_understood else "ignored"
        note(f"{verb} {count(times, 'report')}: {reason}")
    if not publish:
        events = node_events(findings.found)
        for result in [events] if wants_json() else events:
            print_json(result)
        return 0
    if sent.held:
        nodes = node_list(dict.fromkeys(event.node for event in sent.held))
        note(f"held {count(len(sent.held), 'report')} for an operator ({nodes}); see `keelrack breaker`")
    show(sent.changes)
    rejections = []
    for change in sent.changes:
        event, outcome = change.event, change.receipt.outcome
        if outcome == "rejected":
            rejections.append(f"rejected: {change.receipt.reason}")
        else:
            what = "failed" if isinstance(event, NodeFailed) else "is clear of"
            tell(f"{event.node} {what}: {event.fault}{_REMARKS.get(outcome, '')}")
    note_rejections(rejections)
    return len(rejections)


def _send(findings: Findings, follow: bool) -> HealthResult:
    """A log that is being followed is not read again, so its faults wait for the server to come back."""
    retrying = Retrying(
        retry=retry_if_exception_type((Unavailable, NoCluster, Refused) if follow else ()),
        wait=wait_exponential(max=30),
        before_sleep=lambda last: note(f"will try again: {last.outcome and last.outcome.exception()}"),
    )
    sent: HealthResult = retrying(
        call, lambda client: Breaker(client.connection, note).send(findings, client)
    )
    return sent

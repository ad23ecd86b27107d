"""`keelrack health`: node events from NVSentinel, Alertmanager or a kernel log."""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import click

from keelrack.cli.common.calls import call, note, note_rejections
from keelrack.cli.common.connection import connection_options
from keelrack.cli.common.output import console, json_option, print_json
from keelrack.cli.render.terminal import say
from keelrack.events.errors import KeelrackError
from keelrack.events.jetstream.endpoint import Endpoint
from keelrack.events.schema import NodeFailed
from keelrack.events.textfile import DOCUMENT_BYTES, file_name, read_lines, read_text
from keelrack.events.words import count, node_list
from keelrack.workers.intake.findings import Findings, HealthRules, node_events
from keelrack.workers.intake.xid import XidRules

if TYPE_CHECKING:
    from keelrack.workers.intake.sending import HealthChange, Sent

_REMARKS = {"duplicate": " (reported before)", "stored": " (stored until a scheduler runs)"}


def health_options(command: Callable[..., Any]) -> Callable[..., Any]:
    """Add a site's rules for health reports, which the command receives as `rules`."""

    @click.option("--node-label", metavar="LABEL", help="The alert label that names the node.")
    @click.option("--alert", multiple=True, metavar="NAME", help="An alert that always takes its node out.")
    @click.option("--ignore-alert", multiple=True, metavar="NAME", help="An alert that never does.")
    @click.option(
        "--fatal-xid", multiple=True, type=int, metavar="CODE", help="An Xid or SXid that takes a node out."
    )
    @click.option("--ignore-xid", multiple=True, type=int, metavar="CODE", help="One that does not.")
    @functools.wraps(command)
    def with_rules(*args: Any, **values: Any) -> Any:
        xids = XidRules(frozenset(values.pop("fatal_xid")), frozenset(values.pop("ignore_xid")))
        rules = HealthRules(
            node=values.pop("node", None),
            node_label=values.pop("node_label"),
            alerts=frozenset(values.pop("alert")),
            ignored_alerts=frozenset(values.pop("ignore_alert")),
            xids=xids,
        )
        return command(*args, rules=rules, **values)

    return with_rules


@click.command()
@click.argument("file", type=click.Path(allow_dash=True))
@click.option(
    "--node", metavar="NAME", help="The node that a report is about if it names none, as dmesg doesn't."
)
@click.option("--publish", is_flag=True, help="Send the events instead of printing them.")
@click.option("--follow", is_flag=True, help="Act on each line of a kernel log as it comes, from `dmesg -W`.")
@health_options
@json_option
@connection_options
def health(
    file: str, publish: bool, follow: bool, rules: HealthRules, as_json: bool, endpoint: Endpoint
) -> None:
    """Print the node events for the health reports in FILE, one a line; `-` is standard input.

    FILE holds NVSentinel events, Alertmanager webhooks or a kernel log. A GPU's fault takes its node
    out, and an application's Xid does not.
    """
    from keelrack.workers.intake.health import follow_kernel_log, read_health

    def act(findings: Findings) -> int:
        sent = _send(findings, endpoint, patient=follow) if publish and findings.found else None
        for reason, times in findings.ignored.items():
            verb = "did not understand, and ignored," if reason in findings.puzzles else "ignored"
            note(f"{verb} {count(times, 'report')}: {reason}")
        if sent and sent.held:
            nodes = node_list(dict.fromkeys(event.node for event in sent.held))
            note(f"held {count(len(sent.held), 'report')} for an operator ({nodes}); see `keelrack breaker`")
        if publish:
            return _report(sent.changes if sent else [], as_json)
        events = node_events(findings.found)
        for result in [events] if as_json else events:
            print_json(result)
        return 0

    if follow:
        if rules.node is None:
            note("without --node, a fault on a line that has no host name ends this with an error")
        rejected = sum(map(act, follow_kernel_log(read_lines(file), file_name(file), rules)))
    else:
        text = read_text(file, strict=False, most_bytes=DOCUMENT_BYTES)
        rejected = act(findings := read_health(text, file_name(file), rules))
        if not publish and any(each.all_below and each.reason is None for each in findings.found):
            note("only --publish can find every fault from an earlier report that an all-clear closes")
        if not findings.found:
            note(f"no node fault in {file_name(file)}")
    if rejected:
        raise KeelrackError(f"the scheduler rejected {count(rejected, 'event')}")


def _send(findings: Findings, endpoint: Endpoint, patient: bool) -> "Sent":
    """A log that is being followed is not read again, so its faults wait for the server to come back."""
    from tenacity import Retrying, retry_if_exception, wait_exponential

    from keelrack.events.jetstream.errors import NoCluster, Refused, Unavailable
    from keelrack.workers.intake.breaker import Breaker
    from keelrack.workers.intake.sending import send_findings

    retrying = Retrying(
        retry=retry_if_exception(
            lambda error: patient and isinstance(error, Unavailable | NoCluster | Refused)
        ),
        wait=wait_exponential(max=30),
        before_sleep=lambda attempt: note(
            f"will try again: {attempt.outcome and attempt.outcome.exception()}"
        ),
    )
    sent: Sent = retrying(
        call, endpoint, lambda client: send_findings(client, Breaker(client.connection, note), findings)
    )
    return sent


def _report(changes: "list[HealthChange]", as_json: bool) -> int:
    """Returns how many were rejected."""
    if as_json:
        print_json(changes)
    rejections = []
    for change in changes:
        event, outcome = change.event, change.receipt.outcome
        if outcome == "rejected":
            rejections.append(f"rejected: {change.receipt.reason}")
        elif not as_json:
            what = "failed" if isinstance(event, NodeFailed) else "is clear of"
            say(console(), f"{event.node} {what}: {event.fault}{_REMARKS.get(outcome, '')}")
    note_rejections(rejections)
    return len(rejections)

"""`keelrack health`: node events from NVSentinel, Alertmanager or a kernel log."""

import functools
from collections.abc import Callable
from typing import Any

import click

from keelrack.cli.calls import call, note, note_rejections
from keelrack.cli.connection import connection_options
from keelrack.cli.output import console, json_option, print_json
from keelrack.cli.render.terminal import say
from keelrack.events.errors import KeelrackError
from keelrack.events.importers.findings import Findings, HealthRules, node_events
from keelrack.events.importers.xid import XidRules
from keelrack.events.jetstream.endpoint import Endpoint
from keelrack.events.schema import NodeFailed
from keelrack.events.textfile import file_name, read_lines, read_text
from keelrack.events.words import count


def health_options(command: Callable[..., Any]) -> Callable[..., Any]:
    """Add a site's rules for health reports, which the command receives as `rules`."""

    @click.option("--node-label", metavar="LABEL", help="The alert label that names the node.")
    @click.option("--alert", multiple=True, metavar="NAME", help="An alert that always takes its node out.")
    @click.option(
        "--fatal-xid", multiple=True, type=int, metavar="CODE", help="An Xid that takes a node out."
    )
    @click.option("--ignore-xid", multiple=True, type=int, metavar="CODE", help="An Xid that does not.")
    @functools.wraps(command)
    def with_rules(*args: Any, **values: Any) -> Any:
        xids = XidRules(frozenset(values.pop("fatal_xid")), frozenset(values.pop("ignore_xid")))
        rules = HealthRules(
            node=values.pop("node", None),
            node_label=values.pop("node_label"),
            alerts=frozenset(values.pop("alert")),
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
    from keelrack.events.importers.health import follow_kernel_log, read_health

    def act(findings: Findings) -> None:
        for reason, times in findings.ignored.items():
            note(f"ignored {count(times, 'report')}: {reason}")
        if publish:
            _publish(findings, endpoint, as_json)
        else:
            events = node_events(findings.found)
            for result in [events] if as_json else events:
                print_json(result)

    if follow:
        for findings in follow_kernel_log(read_lines(file), file_name(file), rules):
            act(findings)
        return
    findings = read_health(read_text(file), file_name(file), rules)
    act(findings)
    if not findings.found:
        note(f"no node fault in {file_name(file)}")


def _publish(findings: Findings, endpoint: Endpoint, as_json: bool) -> None:
    from keelrack.events.client.health import send_findings

    changes = call(endpoint, lambda client: send_findings(client, findings.found)) if findings.found else []
    if as_json:
        print_json(changes)
    rejections = []
    for change in changes:
        event, outcome = change.event, change.receipt.outcome
        if outcome == "rejected":
            rejections.append(f"rejected: {change.receipt.reason}")
        elif not as_json:
            what = "failed" if isinstance(event, NodeFailed) else "is clear of"
            remark = {"duplicate": " (reported before)", "stored": " (stored until a scheduler runs)"}
            say(console(), f"{event.node} {what}: {event.fault}{remark.get(outcome, '')}")
    if rejections:
        note_rejections(rejections)
        raise KeelrackError(f"the scheduler rejected {len(rejections):,} of {count(len(changes), 'event')}")

"""`keelrack publish`: sends an event file."""

from collections import Counter

import click

from keelrack.cli.common.cluster import call, cluster_command, note_rejections, tally
from keelrack.cli.common.output import note, show
from keelrack.events.eventfile import read_events
from keelrack.events.textfile import file_name
from keelrack.events.words import count


@cluster_command()
@click.argument("file", type=click.Path(allow_dash=True))
@click.option("--no-wait", is_flag=True, help="Return once the events are stored, without the verdicts.")
def publish(file: str, no_wait: bool) -> None:
    """Send the events in FILE, one JSON object a line; `-` is standard input.

    The whole file is checked first, so one bad line sends nothing. Exits with 1 if the scheduler
    rejects an event.
    """
    numbered = list(read_events(file))
    events = [event for _, event in numbered]
    receipts = call(lambda client: client.send_all(events, wait=not no_wait), signed=False)
    rejections = [
        {"line": line, "reason": receipt.reason}
        for (line, _), receipt in zip(numbered, receipts, strict=True)
        if receipt.outcome == "rejected"
    ]
    outcomes = Counter(receipt.outcome for receipt in receipts)
    note_rejections(
        [f"{file_name(file)}, line {each['line']}: rejected: {each['reason']}" for each in rejections]
    )
    if outcomes["stored"] and not no_wait:
        note("no scheduler answered; the events are stored, and take effect when one runs")
    counts = {outcome: outcomes[outcome] for outcome in ("accepted", "duplicate", "rejected", "stored")}
    done = f"Published {count(len(events), 'event')}{': ' if events else ''}{tally(receipts)}"
    show({"published": len(events), **counts, "rejections": rejections}, done)
    if rejections:
        raise SystemExit(1)

"""`keelrack maintenance`: plans, lists and cancels times at which nodes or racks are closed."""

from datetime import UTC, datetime, timedelta
from typing import Any

import click
from dateutil import tz

from keelrack.cli.common.cluster import call, cluster_command, send_and_report, status_if_any
from keelrack.cli.common.output import show, tell
from keelrack.cli.operate.targets import FindTargets, target_options, target_words
from keelrack.cli.render.status import print_maintenance
from keelrack.events import clock
from keelrack.events.errors import BadInput
from keelrack.events.schema import MaintenanceCancelled, MaintenancePlanned, limits, to_ms
from keelrack.events.times import parse_duration, parse_time
from keelrack.events.words import duration, instant, listing

_TYPING_TIME = timedelta(minutes=1)  # at 14:00:30, "today 14:00" is not yet a mistake


class _ListByDefault(click.Group):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        bare = not args or (args[0].startswith("-") and args[0] not in ctx.help_option_names)
        return super().parse_args(ctx, ["list", *args] if bare else args)


@cluster_command(name="list")
def list_plans() -> None:
    """Show the maintenance that is planned or under way."""
    status = call(lambda client: client.status(0))
    if status.maintenance:
        show(status.maintenance, lambda console, plans: print_maintenance(console, plans, status.time_ms))
    else:
        show([], "No maintenance is planned.")


@cluster_command()
@target_options
@click.option(
    "--start",
    required=True,
    metavar="TIME",
    help="'2027-03-01 22:00', 'tomorrow 6am UTC', 'in 2h' or 'now'. With no zone, it is this machine's time.",
)
@click.option("--end", metavar="TIME", help="When the nodes open again.  [default: when you cancel it]")
@click.option("--for", "length", metavar="DURATION", help="How long it lasts, instead of --end.")
@click.option("--name", help="What to list and cancel it by.  [default: the node or rack, and the start]")
def plan(
    find_targets: FindTargets, start: str, end: str | None, length: str | None, name: str | None
) -> None:
    """Close nodes or racks for a time, and move their work off before it starts.

    NAMES are nodes, racks, or host lists such as n[01-04].
    """
    now = datetime.fromtimestamp(clock.now_ms() // 1000, tz.tzlocal())
    starts, ends = _window(start, end, length, now)
    nodes, racks = find_targets()
    targets = [*((None, rack) for rack in racks), *((node, None) for node in nodes)]

    def name_for(target: str | None) -> str:
        if name is None:
            return f"{target}-{starts.astimezone(UTC):%Y%m%dT%H%MZ}"
        return name if len(targets) == 1 else f"{name}/{target}"

    times: dict[str, Any] = {"starts": starts.astimezone(UTC), "ends": ends and ends.astimezone(UTC)}
    events = [
        MaintenancePlanned(name=name_for(node or rack), node=node, rack=rack, **times)
        for node, rack in targets
    ]
    done = f"Planned {listing([event.name for event in events], 3)} for {target_words(nodes, racks)}"
    send_and_report(events, done)
    tell(f"  starts  {_spelled_out(starts, now)}")
    tell(f"  ends    {_spelled_out(ends, now) if ends else 'when you cancel it'}")


def _window(
    start: str, end: str | None, length: str | None, now: datetime
) -> tuple[datetime, datetime | None]:
    if end is not None and length is not None:
        raise click.UsageError("give --end or --for, not both")
    starts = parse_time(start, now)
    if starts < now - _TYPING_TIME:
        raise BadInput(f"--start {start!r} is {starts:%Y-%m-%d %H:%M %z}, which has passed; or write 'now'")
    ends = None if end is None else parse_time(end, now, after=starts)
    length_s = 0 if length is None else parse_duration(length)
    if ((ends or starts) - now).total_seconds() + length_s > limits.SECONDS:
        raise BadInput("maintenance can be planned for up to ten years ahead")
    if length is not None:
        ends = (starts.astimezone(UTC) + timedelta(seconds=length_s)).astimezone(starts.tzinfo)
    if ends is not None and to_ms(ends) <= to_ms(starts):
        raise BadInput(
            f"the end, {instant(to_ms(ends))}, must come after the start, {instant(to_ms(starts))}"
        )
    return starts, ends


def _spelled_out(time: datetime, now: datetime) -> str:
    """As it was typed, in UTC as `status` will show it, and from now: a wrong zone shows in one of them."""
    in_utc = f"{time:%z} ({instant(to_ms(time))})" if time.utcoffset() else "UTC"
    return f"{time:%a %Y-%m-%d %H:%M} {in_utc}, in {duration((to_ms(time) - to_ms(now)) / 1000)}"


@cluster_command()
@click.argument("names", metavar="NAME...", nargs=-1, required=True)
def cancel(names: tuple[str, ...]) -> None:
    """Call off maintenance, or end it early. NAME also stands for every NAME/NODE and NAME/RACK."""
    status = call(status_if_any)
    known = [each.name for each in status.maintenance] if status else []
    found: list[str] = []
    for name in names:
        parts = [each for each in known if each.startswith(f"{name}/")]
        found += parts if parts and name not in known else [name]
    events = [MaintenanceCancelled(name=name) for name in dict.fromkeys(found)]
    send_and_report(events, f"Cancelled {listing([event.name for event in events])}")


@click.group(cls=_ListByDefault, commands=[list_plans, plan, cancel])
def maintenance() -> None:
    """Plan, list or cancel maintenance. Alone, it lists.

    \b
      keelrack maintenance plan r7 --start 'sat 02:00' --for 4h --name firmware
      keelrack maintenance cancel firmware
    """

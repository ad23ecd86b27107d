"""An operator's levers: cordons, the brake, the policy's settings and teams' limits."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import click
import msgspec
from msgspec.structs import replace

from keelrack.cli.common.cluster import call, cluster_command, send_and_report, status_if_any
from keelrack.cli.common.output import note, print_columns, show
from keelrack.cli.common.values import parse_settings
from keelrack.cli.operate.targets import FindTargets, target_options, target_words
from keelrack.cli.render.lists import why_closed
from keelrack.cli.render.status import print_teams
from keelrack.events.client import AsyncClient
from keelrack.events.errors import KeelrackError
from keelrack.events.jetstream.queries import ask_settings
from keelrack.events.schema import (
    Event,
    NodeCordoned,
    NodeRecovered,
    NodeUncordoned,
    PolicyChanged,
    Settings,
    SettingsChange,
    TeamConfigured,
)
from keelrack.events.schema.reports import TeamStatus
from keelrack.events.times import parse_duration, parse_time_limit
from keelrack.events.words import duration, node_list


@cluster_command()
@target_options
@click.option("--drain", is_flag=True, help="Also move work off, stopping preemptible jobs for it.")
@click.option("--deadline", metavar="DURATION", help="With --drain: then requeue whatever is still there.")
@click.option("--reason", default="", help="Kept in the journal.")
def cordon(find_targets: FindTargets, drain: bool, deadline: str | None, reason: str) -> None:
    """Close nodes or racks to new work. NAMES are nodes, racks, or host lists such as n[01-04]."""
    if deadline is not None and not drain:
        raise click.UsageError("--deadline goes with --drain")
    deadline_s = None if deadline is None else parse_duration(deadline)
    nodes, racks = find_targets()
    order = NodeCordoned(drain=drain, reason=reason, deadline_s=deadline_s)
    events = [replace(order, rack=rack) for rack in racks] + [replace(order, node=node) for node in nodes]
    done = f"{'Draining' if drain else 'Cordoned'} {target_words(nodes, racks)}"
    if deadline_s is not None:
        done += f"; jobs that are still there in {duration(deadline_s)} go back to the queue"
    send_and_report(events, done)


@cluster_command()
@target_options
@click.option("--clear-faults", is_flag=True, help="Also close these nodes' open faults, after a repair.")
def uncordon(find_targets: FindTargets, clear_faults: bool) -> None:
    """Open nodes or racks again. For a node, this also ends a quarantine."""
    nodes, racks = find_targets()
    if clear_faults and not nodes:
        raise click.UsageError("--clear-faults needs nodes: a rack has no faults of its own")
    events: list[Event] = [*_recoveries(nodes)] if clear_faults else []
    events += [NodeUncordoned(node=node) for node in nodes]
    events += [NodeUncordoned(rack=rack) for rack in racks]
    send_and_report(events, f"Uncordoned {target_words(nodes, racks)}")
    _note_still_closed(set(nodes), racks)


def _note_still_closed(nodes: set[str], racks: list[str]) -> None:
    status, by_reason = call(status_if_any), defaultdict(list)
    for rack in status.racks if status else ():
        for node in rack.nodes:
            if node.closures and (node.node in nodes or rack.rack in racks):
                by_reason[why_closed(node)].append(node.node)
    for reason, closed in by_reason.items():
        note(f"still closed to work: {node_list(closed)} ({reason})")


def _recoveries(nodes: list[str]) -> Iterator[NodeRecovered]:
    """The faults that a node's hooks keep open are left to them, or it would get work before its check."""
    from keelrack.workers.agent.admission import HOOK, UNCHECKED

    status = call(status_if_any)
    faults = {each.node: each.faults for rack in status.racks for each in rack.nodes} if status else {}
    for node in nodes:
        closed = {"*"}
        if {HOOK, UNCHECKED}.intersection(faults.get(node, ())):
            note(f"{node} gets work once its agent's hooks have passed")
            closed = set(faults[node]) - {HOOK, UNCHECKED}
        yield from (NodeRecovered(node=node, fault=fault) for fault in sorted(closed))


@cluster_command()
def pause() -> None:
    """Pull the brake: facts are still recorded, but no command is issued and no timeout runs."""
    event = PolicyChanged(settings=SettingsChange(paused=True))
    send_and_report([event], "Paused. Running jobs carry on; nothing is started or repaired.")


@cluster_command()
def resume() -> None:
    """Release the brake."""
    send_and_report([PolicyChanged(settings=SettingsChange(paused=False))], "Resumed.")


@cluster_command()
@click.argument("pairs", metavar="[NAME=VALUE]...", nargs=-1)
@click.option("--set", "more", multiple=True, metavar="NAME=VALUE", help="The same, as `simulate` spells it.")
def policy(pairs: tuple[str, ...], more: tuple[str, ...]) -> None:
    """Show the policy's settings, after changing any that are given.

    \b
      keelrack policy spares=1 min_run_s=15m levels=spine,hall
    """
    change = parse_settings(pairs + more)

    async def work(client: AsyncClient) -> Settings:
        if pairs or more:
            await client.send(PolicyChanged(settings=change))
        return await ask_settings(client.connection)

    settings = call(work)
    defaults = msgspec.structs.asdict(Settings())
    rows = [
        [name, _setting(value), "" if value == defaults[name] else _setting(defaults[name])]
        for name, value in msgspec.structs.asdict(settings).items()
    ]
    show(settings, lambda console, _: print_columns(console, ["SETTING", "VALUE", "CHANGED FROM"], rows))


def _setting(value: object) -> str:
    return (",".join(value) if isinstance(value, tuple) else str(value).lower()) or "(none)"


@cluster_command()
@click.argument("name", required=False)
@click.option("--quota", "quota_gpus", type=int, metavar="GPUS", help="GPUs that the team is guaranteed.")
@click.option(
    "--cap", "cap_gpus", type=int, metavar="GPUS", help="The most that it may use, with borrowed ones."
)
@click.option("--members", metavar="USER,...", help="The only users who may submit to it.")
@click.option("--max-priority", type=int, help="The highest priority that its jobs may have.")
@click.option(
    "--max-time-limit",
    "max_time_limit_s",
    metavar="DURATION",
    help="The longest time limit of its jobs, and that of one that states none.",
)
@click.option("--clear", is_flag=True, help="Drop the limits that are not given, which otherwise stay.")
def team(name: str | None, clear: bool, **limits: Any) -> None:
    """Show each team's use against its share, or set the limits of the team NAME."""
    given = {field: value for field, value in limits.items() if value is not None}
    if "members" in given:
        given["members"] = tuple(filter(None, map(str.strip, given["members"].split(","))))
    if "max_time_limit_s" in given:
        given["max_time_limit_s"] = parse_time_limit(given["max_time_limit_s"])
    changing = clear or bool(given)
    if changing and name is None:
        raise click.UsageError("name the team")

    async def work(client: AsyncClient) -> list[TeamStatus]:
        async def teams() -> list[TeamStatus]:
            return [each for each in (await client.status(0)).teams if name in (None, each.team)]

        if changing and name is not None:
            old = None if clear else next(iter(await teams()), None)
            kept = {field: getattr(old, field) for field in limits if old}
            await client.send(TeamConfigured(team=name, **kept | given))
        return await teams()

    found = call(work)
    if name is not None and not (found or changing):
        raise KeelrackError(f"the team {name!r} has no limits and uses no GPUs")
    nothing = "No team has limits or uses GPUs." if name is None else f"The team {name} has no limits."
    show(found, print_teams if found else nothing)

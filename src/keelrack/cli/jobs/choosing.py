"""Which jobs a command is to change: names, groups, ids, or patterns and filters that the user confirms."""

import asyncio
import re
from collections.abc import Callable, Sequence
from typing import NamedTuple, get_args

import click

from keelrack.cli.common.cluster import call
from keelrack.cli.common.completion import complete_jobs
from keelrack.cli.common.options import passed_as
from keelrack.cli.common.output import console, note, say
from keelrack.cli.jobs.naming import Meant, Wanted, every_job, id_in, look_up
from keelrack.cli.render.lists import print_jobs
from keelrack.events import clock
from keelrack.events.client import AsyncClient
from keelrack.events.errors import Denied, KeelrackError, NoLeader
from keelrack.events.schema.listing import StateFilter
from keelrack.events.schema.reports import JobStatus
from keelrack.events.words import count

_WILDCARD = re.compile(r"[*?\[]")
_MOST_SHOWN = 20


class Choice(NamedTuple):
    words: tuple[str, ...]
    filters: Wanted
    everyone: bool
    confirmed: bool


class Target(NamedTuple):
    """With its `job_id`, an event cannot reach a later job of the name. A `named` one was typed by itself."""

    job: str
    job_id: int | None = None
    named: bool = True


@passed_as("filters")
@click.option("--owner", metavar="USER", multiple=True, help="Only this user's jobs. May be repeated.")
@click.option("--team", multiple=True, help="Only this team's jobs. May be repeated.")
@click.option("--state", multiple=True, help=f"Only these, with commas: {', '.join(get_args(StateFilter))}.")
def filter_options(owner: Sequence[str], team: Sequence[str], state: Sequence[str]) -> Wanted:
    return {"user": owner, "team": team, "state": state}  # --user is the login at NATS


@passed_as("choice")
@click.argument("jobs", metavar="[JOB]...", nargs=-1, shell_complete=complete_jobs)
@filter_options
@click.option("--everyone", is_flag=True, help="Let groups, patterns and filters take other users' jobs too.")
@click.option("-y", "--yes", is_flag=True, help="Do not ask before acting on a pattern or a filter.")
def choice_options(jobs: Sequence[str], filters: Wanted, everyone: bool, yes: bool) -> Choice:
    if not jobs and not any(filters.values()):
        raise click.UsageError(
            "give a job's or a group's name, an id, a pattern such as 'sweep-*', or a filter"
        )
    return Choice(tuple(dict.fromkeys(jobs)), filters, everyone, yes)


def choose(choice: Choice, verb: str, only: Callable[[JobStatus], bool] = lambda _: True) -> list[Target]:
    """The jobs to act on, oldest first. `only` narrows what groups, patterns and filters take."""
    filtered = any(choice.filters.values())

    async def look(client: AsyncClient) -> tuple[list[Target], list[JobStatus]]:
        targets: list[Target] = []
        patterns: list[str] = []
        meanings = await asyncio.gather(*(look_up(client, word) for word in choice.words))
        for word, meant in zip(choice.words, meanings, strict=True):
            # A job may well be called `a[1]` or `*`, and is then the only one meant.
            if not meant.runs and _WILDCARD.search(word):
                patterns.append(word)
            elif filtered or (meant.group and choice.everyone):
                patterns.append(_literal(word if meant.group else _target(word, meant).job))
            else:
                targets += _members(word, meant, client.user, only) if meant.group else [_target(word, meant)]
        return targets, await _matches(client, choice, patterns, only) if filtered or patterns else []

    try:
        targets, matches = call(look)
    except (NoLeader, Denied):  # an order that goes by names can still be stored
        if filtered or any(id_in(word) is not None or _WILDCARD.search(word) for word in choice.words):
            raise
        note("no scheduler says which names are groups, so each is taken for a job's")
        return [Target(word) for word in choice.words]
    if matches and not choice.confirmed:
        _confirm(verb, matches, len(targets))
    once = {each.job: each for each in [*map(_found, matches), *targets]}
    return sorted(once.values(), key=lambda each: each.job_id or 0)


def _literal(name: str) -> str:
    return _WILDCARD.sub(r"[\g<0>]", name)


def _found(job: JobStatus) -> Target:
    return Target(job.job, job.job_id or None, named=False)


def _target(word: str, meant: Meant) -> Target:
    """The scheduler itself says what is wrong with a name that is unknown, or whose job has ended."""
    if not meant.runs:
        return Target(word)
    (run,) = meant.runs
    if run.state == "ended" and run.job != word:
        raise KeelrackError(
            f"job {run.job!r} with the id {run.job_id} has ended ({run.outcome}); nothing was done"
        )
    return Target(run.job, run.job_id or None)


def _members(group: str, meant: Meant, user: str | None, only: Callable[[JobStatus], bool]) -> list[Target]:
    """Many users call a group `sweep`, so a bare name never reaches another's."""
    if (owner := meant.runs[0].user) not in (user, None):
        raise KeelrackError(f"the group {group!r} belongs to {owner!r}; to mean it, add --owner {owner}")
    if not (members := [_found(job) for job in meant.runs if job.state != "ended" and only(job)]):
        raise KeelrackError(f"this applies to no job of the group {group!r}; nothing was done")
    return members


async def _matches(
    client: AsyncClient, choice: Choice, patterns: list[str], only: Callable[[JobStatus], bool]
) -> list[JobStatus]:
    own = not (choice.everyone or choice.filters["user"])
    if own and client.user is None:
        raise click.UsageError("this account has no name, so say whose jobs: give --owner or --everyone")
    wanted = {**choice.filters, "name": patterns} | ({"user": [client.user or ""]} if own else {})
    found = [job for job in await every_job(client, wanted) if job.state != "ended" and only(job)]
    if not found:
        hint = f" among those of {client.user}; --everyone looks at all users' jobs" if own else ""
        raise KeelrackError(f"no job that this applies to matches{hint}")
    return found


def _confirm(verb: str, matches: list[JobStatus], others: int) -> None:
    print_jobs(terminal := console(stderr=True), matches[:_MOST_SHOWN], clock.now_ms())
    if len(matches) > _MOST_SHOWN:
        say(terminal, f"and {len(matches) - _MOST_SHOWN:,} more")
    named = f", and the {count(others, 'job')} that you named" if others else ""
    try:
        agreed = click.confirm(f"{verb} {count(len(matches), 'job')}{named}?", err=True)
    except click.Abort:
        raise KeelrackError("there was no answer, so nothing was done; in a script, give --yes") from None
    if not agreed:
        raise KeelrackError("nothing was done")

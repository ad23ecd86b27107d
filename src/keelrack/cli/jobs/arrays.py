"""Job arrays: one submission that makes a group, with a job called `NAME_INDEX` for each index."""

import asyncio
import re
import secrets
from collections.abc import Mapping, Sequence
from typing import Any

from keelrack.cli.common.output import note
from keelrack.cli.jobs.naming import ARRAY_ID, FIRST_ARRAY_ID, look_up
from keelrack.events.client import AsyncClient
from keelrack.events.errors import BadInput, Denied, NoLeader
from keelrack.events.schema import limits
from keelrack.events.words import node_list
from keelrack.workers.intake.findings import digest

_RANGE = re.compile(r"([0-9]{1,9})(?:-([0-9]{1,9})(?::(0*[1-9][0-9]{0,8}))?)?")
_MOST = limits.DEPENDENCIES  # so that a job can come after a whole array


def parse_array(text: str) -> tuple[list[int], int | None]:
    """The indices, and how many may run at once. From Slurm's `0-99`, `1,5,7`, `0-15:4` or `0-99%4`."""
    ranges, throttled, most = text.strip("[]").partition("%")
    if throttled and not re.fullmatch(r"[0-9]{1,9}", most):
        raise BadInput(
            f"after % comes how many jobs of the array may run at once, as in 0-99%4, not {text!r}"
        )
    indices: set[int] = set()
    for part in ranges.strip("[]").split(","):
        found = _RANGE.fullmatch(part.strip())
        span = found and range(int(found[1]), int(found[2] or found[1]) + 1, int(found[3] or 1))
        if not span:
            raise BadInput(f"an array's indices are written 0-99, 1,5,7 or 0-15:4, not {text!r}")
        indices.update(span[: _MOST + 1])
        if len(indices) > _MOST:
            raise BadInput(f"an array holds at most {_MOST:,} jobs, and {text[:40]} names more")
    # As in Slurm, %0 is no limit.
    return sorted(indices), min(int(most or 0), limits.CLUSTER_JOBS) or None


def members(name: str, indices: Sequence[int], fields: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """Each job's fields, by its name. They share a number that tells this array from others of its name."""
    event_id = fields.get("id")
    number = secrets.randbelow(10**9) if event_id is None else int(digest(event_id)[:7], 16)
    number += FIRST_ARRAY_ID
    shared = {"NAME": name, "ID": number, "COUNT": len(indices), "MIN": indices[0], "MAX": indices[-1]}
    jobs = {}
    for index in indices:
        variables = {
            f"KEELRACK_ARRAY_{key}": str(value) for key, value in (shared | {"INDEX": index}).items()
        }
        jobs[f"{name}_{index}"] = {
            **fields,
            "env": {**fields.get("env", {}), **variables},
            "id": event_id and f"{event_id}/{index}",
            "metadata": {**fields.get("metadata", {}), "array": name, ARRAY_ID: number},
        }
    return jobs


async def dependencies(client: AsyncClient, typed: Sequence[str]) -> tuple[str, ...]:
    """The names for `after`. A group's name stands for all its jobs, and a run's id for its name."""
    try:
        meanings = await asyncio.gather(*(_named_by(client, each) for each in typed))
        return tuple(dict.fromkeys(name for names in meanings for name in names))
    except (NoLeader, Denied):  # the job can still be stored, and is rejected later if a name is unknown
        return tuple(typed)


async def _named_by(client: AsyncClient, text: str) -> list[str]:
    runs, group = await look_up(client, text, later_wins=True)
    names = [run.job for run in runs] or [text]
    if group:
        note(f"{text} stands for {node_list(names)}")
    elif names != [text] and (await client.job(names[0])).job_id != runs[0].job_id:
        raise BadInput(f"a later run has taken the name {names[0]!r} from the job {text}; name that one")
    return names

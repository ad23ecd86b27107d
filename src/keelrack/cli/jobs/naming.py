"""What a typed JOB stands for: a name, or else a run's id."""

import re
from contextlib import suppress
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from keelrack.events.client import AsyncClient

_ID = re.compile(r"(?:id:)?([0-9]{1,16})")


def id_in(text: str) -> int | None:
    """`id:7` is for when some job is called `7`."""
    return int(found[1]) if (found := _ID.fullmatch(text)) else None


async def name_or_id(client: "AsyncClient", text: str) -> str | int:
    """A name comes first, since one may be all digits. Only text that could be an id costs a query."""
    from keelrack.events.client import UnknownJob

    if (job_id := id_in(text)) is None:
        return text
    with suppress(UnknownJob):
        return (await client.job(text)).job
    return job_id

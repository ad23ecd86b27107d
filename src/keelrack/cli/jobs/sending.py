"""What `sbatch` still calls."""

from collections.abc import Mapping, Sequence
from typing import Any

from keelrack.cli.jobs.submission import Submission, send_jobs
from keelrack.events.client import AsyncClient

__all__ = ["rehearse", "send_jobs"]


async def rehearse(
    client: AsyncClient, name: str, fields: Mapping[str, Any], indices: Sequence[int] | None, as_json: bool
) -> None:
    job = Submission(name, fields)
    job.indices = list(indices) if indices else None
    await job.rehearse(client)

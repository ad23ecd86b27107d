"""A job or an array on its way from a command line to the scheduler, for `submit` and for `sbatch`."""

import os
from collections.abc import Collection, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

from keelrack.cli.common.cluster import check_receipts, status_if_any
from keelrack.cli.common.output import console, note, show
from keelrack.cli.jobs import arrays, fitting
from keelrack.cli.jobs.task_file import refuse_obstacles, task_fields
from keelrack.cli.render import print_explanation
from keelrack.events.client import AsyncClient, Receipt
from keelrack.events.client.arguments import job_event
from keelrack.events.clock import now_ms
from keelrack.events.schema import Settings
from keelrack.events.words import count
from keelrack.replay.capacity.parallelism import Degrees
from keelrack.workers.intake.racks import NVL72_GPUS_PER_NODE
from keelrack.workers.intake.task import Task

DEPENDENCIES = ("after", "after_any")


class Submission:
    """Making one reports every mistake that shows without a server. `fit` does the rest.

    `given` has the job's fields from the command line, and `file` is what messages call the task.
    """

    def __init__(
        self,
        name: str,
        given: Mapping[str, Any],
        task: Task | None = None,
        file: str = "",
        ignore: Collection[str] = (),
        array: str | None = None,
    ) -> None:
        self.name, self._given, self._task, self._file, self._ignore = name, given, task, file, ignore
        self.fields = task_fields(task, given) if task else dict(given)
        if self.fields.get("command"):
            with suppress(OSError):  # the directory may have been removed
                self.fields["submit_dir"] = os.getcwd()
        self.indices = None
        if (array := task.array if task and array is None else array) is not None:
            self.indices, at_once = arrays.parse_array(array)
            self.fields = {"group": name, "max_running": at_once, **self.fields}
        job_event(name, self.fields)
        if task and not task.accelerators:
            refuse_obstacles(file, task.obstacles, given, ignore)

    async def fit(self, client: AsyncClient, degrees: Degrees | None = None) -> None:
        """Put GPUs, racks, the time to save, groups and ids in the terms of this cluster."""
        task, fields = self._task, self.fields
        large = fields.get("gpus", 0) > NVL72_GPUS_PER_NODE
        grace_s = task.run.stop_grace_s if task and "stop_grace_s" not in self._given else None
        # The commonest jobs are spared the question, and a team's name is worth it only if a person looks on.
        asks = degrees or large or grace_s or fields.get("exclude") or (task and task.accelerators)
        asks = asks or ("team" in fields and console(stderr=True).is_terminal)
        status = await status_if_any(client) if asks else None
        if status and "team" in fields:
            fitting.note_unknown_team(status, fields["team"])
        racks = fitting.racks_for(status, fields.get("selector", {}))
        fitting.check_gpus(fields.get("gpus", 0), racks)
        if task and task.accelerators:
            changes, obstacles = fitting.fit_task(task, fields, racks, self._ignore)
            refuse_obstacles(self._file, [*task.obstacles, *obstacles], self._given, self._ignore)
            fields.update(changes)
        if degrees:
            fields.update(fitting.fit_degrees(degrees, fields, racks, task.gpus_per_node if task else None))
        if grace_s:  # from a script's --signal, which is no reason to have the job rejected
            settings = status.settings if status else Settings()
            fields["stop_grace_s"] = min(grace_s, settings.max_stop_grace_s)
        if task and task.ignored:
            note(f"ignored in {self._file}: {'; '.join(task.ignored)}")
        if task and not task.accelerators and fields["nodes"] == 1 and "gpus" not in fields:
            note("the file asks for no GPUs, so the job gets a whole node; with one GPU it would share one")
        if fields.get("exclude"):
            fields["exclude"] = fitting.nodes_named(status, fields["exclude"])
        for kind in fields.keys() & DEPENDENCIES:
            fields[kind] = await arrays.dependencies(client, fields[kind])
        if task and task.is_singleton and (earlier := await fitting.namesakes(client, task.slurm_name)):
            fields["after_any"] = tuple(dict.fromkeys([*fields.get("after_any", ()), *earlier]))

    def jobs(self) -> dict[str, dict[str, Any]]:
        """Each job's fields, by its name."""
        return (
            arrays.members(self.name, self.indices, self.fields) if self.indices else {self.name: self.fields}
        )

    async def rehearse(self, client: AsyncClient) -> None:
        if self.indices:
            note(f"this is for the first of {count(len(self.indices), 'job')}")
        name = f"{self.name}_{self.indices[0]}" if self.indices else self.name
        show(
            await client.dry_run(name, **self.fields),
            partial(print_explanation, now_ms=now_ms(), dry_run=True),
        )


async def send_jobs(client: AsyncClient, jobs: Mapping[str, Mapping[str, Any]]) -> list[Receipt]:
    """Raises unless the scheduler took them all."""
    first, *rest = [job_event(job, fields) for job, fields in jobs.items()]
    # What the scheduler has against one, it mostly has against all, so the first goes alone.
    receipts = await client.send_all([first])
    if receipts[0].outcome != "rejected":
        receipts += await client.send_all(rest)
    check_receipts(receipts)
    return receipts

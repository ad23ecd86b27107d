"""`sbatch`, over the same reader of scripts as `keelrack submit`."""

import asyncio
import os
import secrets

import click

from keelrack.cli.common.cluster import call
from keelrack.cli.jobs.fitting import SLURM_NAME
from keelrack.cli.jobs.naming import ARRAY_ID
from keelrack.cli.jobs.slurm.lists import jobs_with
from keelrack.cli.jobs.submission import DEPENDENCIES, Submission, send_jobs
from keelrack.events.client import AsyncClient
from keelrack.events.errors import BadInput, KeelrackError
from keelrack.events.textfile import file_name, read_text
from keelrack.workers.intake.sbatch.options import SBATCH_FLAGS, SBATCH_SHORT, options_in, take_options
from keelrack.workers.intake.sbatch.reader import read_script


@click.command(context_settings={"ignore_unknown_options": True, "allow_interspersed_args": False})
@click.argument("words", metavar="[OPTION]... [SCRIPT [ARGUMENT]...]", nargs=-1, type=click.UNPROCESSED)
def sbatch(words: tuple[str, ...]) -> None:
    """Submit a script, and print its id.

    It takes the options that a script may have, also from Slurm's SBATCH_* variables, and --wrap, --parsable
    and --wait. As for `keelrack submit`, --ignore PART,... submits a script without what was refused, and so
    does KEELRACK_SBATCH_IGNORE.
    """
    rest = list(words)
    options = dict(take_options(rest, SBATCH_SHORT, SBATCH_FLAGS))
    own = options_in(os.environ, {"SBATCH_WAIT": "wait", "KEELRACK_SBATCH_IGNORE": "ignore"}, SBATCH_FLAGS)
    own |= {name: options.pop(name) for name in options.keys() & {"wrap", "parsable", "wait", "ignore"}}
    shell = {name: value for name, value in os.environ.items() if name != "SBATCH_WAIT"}
    ignore = own.get("ignore", "").split(",")
    if "wrap" in own and rest:
        raise click.UsageError("give a script or --wrap, not both")
    path, *arguments = rest or ["-"]
    file = "wrap" if "wrap" in own else file_name(path)
    text = f"#!/bin/sh\n{own['wrap']}\n" if "wrap" in own else read_text(path)
    if not text.strip():
        raise BadInput(f"{file}: the batch script is empty")
    task = read_script(text, file, {"command": arguments}, options=options, ignore=ignore, shell=shell)
    name = task.slurm_name  # Slurm's names may repeat, and those of live jobs here may not
    job = Submission(
        f"{name[:24]}-{secrets.token_hex(4)}", {"metadata": {SLURM_NAME: name}}, task, file, ignore
    )
    job.fields["env"] = {**job.fields.get("env", {}), "SLURM_JOB_NAME": name}

    async def work(client: AsyncClient) -> int:
        for kind in job.fields.keys() & DEPENDENCIES:
            job.fields[kind] = await _in_our_terms(client, job.fields[kind])
        await job.fit(client)
        if task.dry_run:
            await job.rehearse(client)
            return 0
        receipts = await send_jobs(client, jobs := job.jobs())
        number = next(iter(jobs.values()))["metadata"].get(ARRAY_ID, receipts[0].job_id)
        click.echo(number if "parsable" in own else f"Submitted batch job {number}")
        ends = await asyncio.gather(*(client.wait(each.job_id or 0) for each in receipts if "wait" in own))
        failed = [end.exit_code or 1 for end in ends if end.outcome != "succeeded"]
        return max((code if code > 0 else 1 for code in failed), default=0)

    raise SystemExit(call(work))


async def _in_our_terms(client: AsyncClient, dependencies: list[str]) -> list[str]:
    """An array's id becomes its jobs' names. Names and the ids of single jobs are understood as they are."""
    found = await jobs_with(client, [each for each in dependencies if each.replace("_", "", 1).isdigit()])
    if unknown := [text for text, jobs in found.items() if not jobs]:
        raise KeelrackError(f"no job has the id {unknown[0]}")
    names = {text: [job.job for job in jobs] for text, jobs in found.items() if text != str(jobs[0].job_id)}
    return [word for each in dependencies for word in names.get(each, [each])]

"""`keelrack cancel`."""

import click

from keelrack.cli.common.connection import connection_options
from keelrack.cli.common.output import json_option
from keelrack.cli.jobs.changes import change_jobs
from keelrack.cli.jobs.choosing import Choice, choice_options, choose
from keelrack.events.jetstream.endpoint import Endpoint
from keelrack.events.schema import JobCancelled


@click.command()
@choice_options
@click.option("--wait", is_flag=True, help="Return only when the jobs have left their nodes.")
@json_option
@connection_options
def cancel(choice: Choice, wait: bool, as_json: bool, endpoint: Endpoint) -> None:
    """Cancel jobs. A waiting one ends at once, and a placed one is stopped.

    JOB is a job's or a group's name, an id, or a quoted pattern such as 'sweep-*'. Groups, patterns and
    filters take only your own jobs, and the last two ask first.
    """
    # Newest first, so that no job starts in the room of another, or is cancelled because of another.
    targets = choose(endpoint, choice, "Cancel")[::-1]
    change_jobs(endpoint, targets, JobCancelled(job=""), "Cancelled", as_json, wait=wait)

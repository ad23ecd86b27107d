"""`keelrack scheduler` and `keelrack executor`.

Each imports its service only when it runs, or a process would show the metrics of a role that it lacks.
"""

from functools import partial
from typing import Any

import click
import structlog

from keelrack.cli.common.options import (
    Function,
    inbox_option,
    replicas_option,
    simulated_option,
    snapshot_option,
    trust_clock_option,
)
from keelrack.cli.services.executors import EXECUTORS, choose_executor, executor_options
from keelrack.cli.services.service_options import as_service
from keelrack.events.jetstream.cluster import Cluster
from keelrack.events.jetstream.endpoint import find_local_server
from keelrack.events.jetstream.streams import StreamOptions


@click.command()
@simulated_option
@replicas_option
@inbox_option
@snapshot_option
@trust_clock_option
@as_service
def scheduler(snapshot_every: int, trust_clock: bool, **streams: Any) -> Function:
    """Run a scheduler, and create the cluster if it is new.

    Run as many as you like: one leads, and the others follow the journal, ready to take over.
    """
    from keelrack.workers.scheduler.service import SchedulerOptions, run_scheduler

    return partial(
        run_scheduler, options=SchedulerOptions(StreamOptions(**streams), snapshot_every, trust_clock)
    )


@executor_options
@click.command()
@click.option(
    "--executor",
    "name",
    type=click.Choice(EXECUTORS),
    default="simulated",
    show_default=True,
    envvar="KEELRACK_EXECUTOR",
    help="What carries out the commands.",
)
@as_service
def executor(name: str, **values: Any) -> Function:
    """Take commands from the queue and carry them out. Several executors share the work."""
    from keelrack.workers.executor.service import serve_executor

    open_executor = choose_executor(name, values)

    async def serve(cluster: Cluster) -> None:
        if name != "simulated" and (local := find_local_server(cluster.endpoint.url)) and not local.token:
            structlog.get_logger().warning(
                "any user of this machine can submit jobs to this server; start `keelrack up` with --secure"
            )
        await serve_executor(cluster, open_executor)

    return serve

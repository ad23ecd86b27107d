"""What the long-running commands share: logs, metrics, and a connection that sits out any outage."""

import functools
from typing import Any

import click

from keelrack.cli.common.connection import connection_options
from keelrack.cli.common.options import (
    Function,
    passed_as,
)
from keelrack.events.jetstream.cluster import connect
from keelrack.events.jetstream.endpoint import Endpoint
from keelrack.workers.hosting.service import ServiceOptions, run_service

PORT = click.IntRange(0, 65535)


@passed_as("service")
@click.option(
    "--metrics-port",
    type=PORT,
    envvar="KEELRACK_METRICS_PORT",
    show_envvar=True,
    help="Serve /metrics, /healthz and /readyz on this port.",
)
@click.option(
    "--metrics-host",
    default="127.0.0.1",
    envvar="KEELRACK_METRICS_HOST",
    show_envvar=True,
    help="The address for that port.",
)
@click.option(
    "--log-level",
    type=click.Choice(["debug", "info", "warning", "error"], case_sensitive=False),
    default="info",
    envvar="KEELRACK_LOG_LEVEL",
    show_envvar=True,
    show_default=True,
)
@click.option(
    "--log-format",
    type=click.Choice(["text", "json"], case_sensitive=False),
    envvar="KEELRACK_LOG_FORMAT",
    show_envvar=True,
    help="Text on a terminal and JSON elsewhere, unless given.",
)
def service_options(**values: Any) -> ServiceOptions:
    return ServiceOptions(**values)


def as_service(command: Function) -> Function:
    """For a command that checks its own options, and returns the function to run on the cluster."""

    @connection_options
    @service_options
    @functools.wraps(command)
    def run(endpoint: Endpoint, service: ServiceOptions, **values: Any) -> None:
        serve = command(**values)

        async def main() -> None:
            async with connect(endpoint, patient=True) as cluster:
                await serve(cluster)

        run_service(main, service)

    return run

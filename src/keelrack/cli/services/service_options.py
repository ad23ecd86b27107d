"""What the long-running commands share: logs, metrics, and a connection that sits out any outage."""

import functools
from typing import Any

import click

from keelrack.cli.common.connection import connection_options, setting
from keelrack.cli.common.options import Function, passed_as
from keelrack.events.jetstream.cluster import connect
from keelrack.events.jetstream.endpoint import Endpoint
from keelrack.workers.hosting.service import ServiceOptions, run_service

PORT = click.IntRange(0, 65535)

_LEVELS = click.Choice(["debug", "info", "warning", "error"], case_sensitive=False)
_FORMATS = click.Choice(["text", "json"], case_sensitive=False)


@passed_as("service")
@setting("metrics_port", "Serve /metrics, /healthz and /readyz on this port.", type=PORT)
@setting("metrics_host", "The address for that port.", default="127.0.0.1")
@setting("log_level", "The least that is logged.", type=_LEVELS, default="info")
@setting("log_format", "Text on a terminal and JSON elsewhere, unless given.", type=_FORMATS)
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

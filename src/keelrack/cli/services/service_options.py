"""The options that every long-running command has: logs, and where to serve metrics."""

import functools
from collections.abc import Callable
from typing import Any

import click


def service_options(command: Callable[..., Any]) -> Callable[..., Any]:
    """Add the options, which the command receives as `service` and hands to `run_service`."""

    @click.option(
        "--metrics-port",
        type=click.IntRange(0, 65535),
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
    @functools.wraps(command)
    def with_service(*args: Any, **values: Any) -> Any:
        from keelrack.workers.hosting.service import ServiceOptions

        names = ("metrics_port", "metrics_host", "log_level", "log_format")
        service = ServiceOptions(**{name: values.pop(name) for name in names})
        return command(*args, service=service, **values)

    return with_service

"""`keelrack gateway`."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, get_args

import click

from keelrack.cli.common.connection import connection_options
from keelrack.cli.operate.health import health_options
from keelrack.cli.services.service_options import service_options
from keelrack.events.jetstream.endpoint import Endpoint
from keelrack.events.schema import type_of
from keelrack.events.schema.listing import StoryNotice
from keelrack.workers.intake.findings import HealthRules

if TYPE_CHECKING:
    from keelrack.workers.hosting.service import ServiceOptions

_FILE = click.Path(dir_okay=False, path_type=Path)


def notify_options(command: Callable[..., Any]) -> Callable[..., Any]:
    """Add the parameters `notify_url` and `notify`."""
    url = click.option(
        "--notify-url",
        envvar="KEELRACK_NOTIFY_URL",
        show_envvar=True,
        metavar="URL",
        help="Post jobs' notices there, with retries; safer in the environment.",
    )
    types = click.option(
        "--notify",
        type=click.Choice([type_of(kind) for kind in get_args(StoryNotice)]),
        multiple=True,
        default=["job_ended"],
        show_default=True,
        help="Which notices to post. May be repeated.",
    )
    return url(types(command))


@click.command()
@click.option("--host", default="127.0.0.1", show_default=True, help="Any other than loopback needs a token.")
@click.option("--port", type=click.IntRange(0, 65535), help="0 picks a free one.  [default: 8472]")
@click.option(
    "--gateway-token",
    envvar="KEELRACK_GATEWAY_TOKEN",
    show_envvar=True,
    help="What HTTP callers must send; safer in the environment.",
)
@click.option("--gateway-token-file", type=_FILE, help="The same, in a file, which is made if it is missing.")
@click.option(
    "--webhook-token",
    envvar="KEELRACK_WEBHOOK_TOKEN",
    show_envvar=True,
    help="A second token that may only report health.",
)
@click.option("--webhook-token-file", type=_FILE, help="The same, in a file, which is made if it is missing.")
@click.option(
    "--user-tokens",
    envvar="KEELRACK_USER_TOKENS",
    show_envvar=True,
    default="",
    metavar="USER:TOKEN,...",
    help="Tokens that act on one user's own jobs; safer in the environment.",
)
@notify_options
@health_options
@connection_options
@service_options
def gateway(
    host: str,
    port: int | None,
    gateway_token: str | None,
    gateway_token_file: Path | None,
    webhook_token: str | None,
    webhook_token_file: Path | None,
    user_tokens: str,
    notify_url: str | None,
    notify: tuple[str, ...],
    rules: HealthRules,
    endpoint: Endpoint,
    service: "ServiceOptions",
) -> None:
    """Serve events, status, health webhooks and the dashboard over HTTP. /openapi.json describes it."""
    from keelrack.events.jetstream.cluster import connect
    from keelrack.workers.gateway import DEFAULT_PORT, GatewayOptions, serve, stored_token
    from keelrack.workers.gateway.options import parse_user_tokens
    from keelrack.workers.hosting.service import run_service

    options = GatewayOptions(
        host=host,
        port=DEFAULT_PORT if port is None else port,
        token=stored_token(gateway_token_file) if gateway_token_file else gateway_token,
        webhook_token=stored_token(webhook_token_file) if webhook_token_file else webhook_token,
        health=rules,
        user_tokens=parse_user_tokens(user_tokens),
        notify_url=notify_url,
        notify=notify,
    )

    async def main() -> None:
        async with connect(endpoint, patient=True) as cluster:
            await serve(cluster, options)

    run_service(main, service)

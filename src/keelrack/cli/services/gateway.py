"""`keelrack gateway`."""

from functools import partial
from pathlib import Path
from typing import Any, get_args

import click

from keelrack.cli.common.options import FILE, Function
from keelrack.cli.operate.health import health_options
from keelrack.cli.services.service_options import PORT, as_service
from keelrack.events.schema import type_of
from keelrack.events.schema.listing import StoryNotice
from keelrack.workers.gateway import DEFAULT_PORT, GatewayOptions, serve, stored_token
from keelrack.workers.gateway.options import parse_user_tokens
from keelrack.workers.intake.findings import HealthRules


def notify_options(command: Function) -> Function:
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
@click.option("--port", type=PORT, default=DEFAULT_PORT, show_default=True, help="0 picks a free one.")
@click.option(
    "--gateway-token",
    envvar="KEELRACK_GATEWAY_TOKEN",
    show_envvar=True,
    help="What HTTP callers must send; safer in the environment.",
)
@click.option("--gateway-token-file", type=FILE, help="The same, in a file, which is made if it is missing.")
@click.option(
    "--webhook-token",
    envvar="KEELRACK_WEBHOOK_TOKEN",
    show_envvar=True,
    help="A second token that may only report health.",
)
@click.option("--webhook-token-file", type=FILE, help="The same, in a file, which is made if it is missing.")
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
@as_service
def gateway(
    gateway_token: str | None,
    gateway_token_file: Path | None,
    webhook_token: str | None,
    webhook_token_file: Path | None,
    user_tokens: str,
    rules: HealthRules,
    **given: Any,
) -> Function:
    """Serve events, status, health webhooks and the dashboard over HTTP. /openapi.json describes it."""
    options = GatewayOptions(
        token=stored_token(gateway_token_file) if gateway_token_file else gateway_token,
        webhook_token=stored_token(webhook_token_file) if webhook_token_file else webhook_token,
        health=rules,
        user_tokens=parse_user_tokens(user_tokens),
        **given,
    )
    return partial(serve, options=options)

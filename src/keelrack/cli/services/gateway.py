"""`keelrack gateway`."""

from functools import partial
from pathlib import Path
from typing import Any, get_args

import click

from keelrack.cli.common.connection import setting
from keelrack.cli.common.options import FILE, Function
from keelrack.cli.operate.health import health_options
from keelrack.cli.services.service_options import PORT, as_service
from keelrack.events.schema import type_of
from keelrack.events.schema.listing import StoryNotice
from keelrack.workers.gateway import DEFAULT_PORT, GatewayOptions, serve, stored_token
from keelrack.workers.gateway.options import parse_user_tokens
from keelrack.workers.intake.findings import HealthRules

_SECRET = "; safer in the environment."


def notify_options(command: Function) -> Function:
    """Add the parameters `notify_url` and `notify`."""
    url = setting("notify_url", f"Post jobs' notices there, with retries{_SECRET}", metavar="URL")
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
@setting("gateway_token", f"What HTTP callers must send{_SECRET}")
@click.option("--gateway-token-file", type=FILE, help="The same, in a file, which is made if it is missing.")
@setting("webhook_token", "A second token that may only report health.")
@click.option("--webhook-token-file", type=FILE, help="The same, in a file, which is made if it is missing.")
@setting("user_tokens", f"Tokens that act on one user's own jobs{_SECRET}", metavar="USER:TOKEN,...")
@notify_options
@health_options
@as_service
def gateway(
    gateway_token: str | None,
    gateway_token_file: Path | None,
    webhook_token: str | None,
    webhook_token_file: Path | None,
    user_tokens: str | None,
    rules: HealthRules,
    **given: Any,
) -> Function:
    """Serve events, status, health webhooks and the dashboard over HTTP. /openapi.json describes it."""
    options = GatewayOptions(
        token=stored_token(gateway_token_file) if gateway_token_file else gateway_token,
        webhook_token=stored_token(webhook_token_file) if webhook_token_file else webhook_token,
        health=rules,
        user_tokens=parse_user_tokens(user_tokens or ""),
        **given,
    )
    return partial(serve, options=options)

"""The options with which every command chooses its cluster and gets in."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from keelrack.cli.common.options import Function, passed_as
from keelrack.events.jetstream.endpoint import DEFAULT_URL, Endpoint

_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)


def setting(name: str, meaning: str, **how: Any) -> Callable[[Function], Function]:
    """An option that the variable KEELRACK_<NAME> can give too."""
    flag, variable = f"--{name.replace('_', '-')}", f"KEELRACK_{name.upper()}"
    return click.option(flag, envvar=variable, show_envvar=True, show_default=True, help=meaning, **how)


cluster_option = setting("cluster", "The cluster's name.", default="default")


@passed_as("access")
@setting("user", "NATS user.")
@setting("password", "That user's password; safer in the environment.")
@setting("token", "NATS token; safer in the environment.")
@setting("creds", "NATS credentials file.", type=_FILE)
@setting("nkey", "File with a NATS user seed.", type=_FILE)
@setting("tls_ca", "CA certificate to check the server against.", type=_FILE)
@setting("tls_cert", "Client certificate.", type=_FILE)
@setting("tls_key", "The client certificate's key.", type=_FILE)
def access_options(**access: Any) -> dict[str, Any]:
    return access


@passed_as("endpoint")
@setting("url", "NATS server, or several with commas.", default=DEFAULT_URL)
@cluster_option
@access_options
def connection_options(url: str, cluster: str, access: dict[str, Any]) -> Endpoint:
    # The owner comes with a user's credentials and is not theirs to choose, so it has no option.
    return Endpoint(url, cluster, owner=os.environ.get("KEELRACK_OWNER") or None, **access)

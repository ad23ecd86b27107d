"""How an agent is set up, and the checks of that. `keelrack agent --help` explains each option."""

import os
import pwd
import re
import shutil
import socket
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

from keelrack.events.errors import BadInput
from keelrack.events.jetstream.endpoint import Endpoint, find_local_server, state_folder
from keelrack.events.validation import check_name
from keelrack.workers.agent.accounts import is_open_to_others
from keelrack.workers.agent.containers import install_apptainer_command
from keelrack.workers.agent.environment import Host
from keelrack.workers.agent.node import folder_name


class AgentOptions(Host, frozen=True, kw_only=True):
    node: str
    folder: Path
    address: str | None
    master_port: int
    heartbeat_s: float
    keep_s: float
    swap_grace_s: float
    isolation_limit_s: float | None
    witness_port: int | None  # 0 is any that is free, and with None it is no witness
    prolog: Path | None
    epilog: Path | None
    health_check: Path | None
    prolog_limit_s: float
    epilog_limit_s: float
    health_limit_s: float
    health_interval_s: float


def check_options(
    endpoint: Endpoint, node: str | None, folder: Path | None, keep_days: int, log_mib: int, **given: Any
) -> AgentOptions:
    """The command line's values, with the defaults that depend on this machine."""
    node, address = socket.gethostname() if node is None else node, given["address"]
    check_name("--node", node)
    if address is not None and not re.fullmatch(r"[\w.:%-]{1,253}", address):
        raise BadInput(f"--address must be an IP address or a host name, not {address!r}")
    if given["run_as"] is not None:
        _check_user(given["run_as"])
    as_owners = os.geteuid() == 0 and given["run_as"] is None
    folder = folder or _default_folder(endpoint.cluster, node)
    if as_owners and not given["allow_root"]:
        _check_closed(folder, given["secrets_dir"])
    if program := given["container_command"]:
        given["container_command"] = program.absolute()
    elif apptainer := shutil.which("apptainer"):
        given["container_command"] = install_apptainer_command(os.path.abspath(apptainer), folder.resolve())
    return AgentOptions(
        **given,
        node=node,
        folder=folder,
        variables=dict(os.environ),
        credentials=_credentials_of(endpoint),
        as_owners=as_owners,
        keep_s=keep_days * 86_400,
        log_bytes=log_mib * 2**20,
    )


def _credentials_of(endpoint: Endpoint) -> tuple[str, ...]:
    """Every password and token that the agent connects with, and the files that hold its keys."""
    local = find_local_server(endpoint.url)
    found = [endpoint.password, endpoint.token, local.token if local else None]
    found += [str(path) for path in (endpoint.creds, endpoint.nkey, endpoint.tls_key) if path]
    for server in endpoint.servers:
        with suppress(ValueError):  # connecting says what is wrong with it
            url = urlsplit(server if "://" in server else f"nats://{server}")
            secret = url.password or url.username or ""
            found += [secret, unquote(secret)]
    return tuple(each for each in found if each)


def _default_folder(cluster: str, node: str) -> Path:
    """Not under the working directory: an agent that is restarted from elsewhere must find its ranks."""
    folder = state_folder() / "agents" / cluster / folder_name(node)
    # Owners cannot pass through root's home to their ranks' files. A folder that is in use may hold ranks.
    if os.geteuid() == 0 and folder.is_relative_to(os.path.expanduser("~root")) and not folder.exists():
        return Path("/var/lib/keelrack-agents", cluster, folder.name)
    return folder


def _check_closed(folder: Path, secrets_dir: Path | None) -> None:
    """Whoever can replace the agent's files is root, and whoever can enter the secrets has them all."""
    for path in (folder.resolve(), *folder.resolve().parents):
        if path.exists() and is_open_to_others(path):
            raise BadInput(
                f"--dir: a user other than root can change {path}; "
                "give the agent a folder of root's alone, such as /var/lib/keelrack-agent"
            )
    if secrets_dir is not None:
        way_in = (secrets_dir.resolve(), *secrets_dir.resolve().parents)
        for secret in secrets_dir.glob("*/*/*"):
            folders = (*secret.parents[:2], *way_in)
            if secret.lstat().st_mode & 0o004 and all(each.stat().st_mode & 0o001 for each in folders):
                raise BadInput(
                    f"--secrets-dir: every job could read {secret}; run: chmod o-rwx {secrets_dir}"
                )


def _check_user(name: str) -> None:
    try:
        pwd.getpwnam(name)
    except KeyError:
        raise BadInput(f"--run-as: this machine has no user {name!r}") from None
    if os.geteuid() != 0:
        raise BadInput("--run-as needs an agent that runs as root")

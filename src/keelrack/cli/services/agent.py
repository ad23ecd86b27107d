"""`keelrack agent`, and the options of `--executor agents`."""

import os
import re
import shutil
import socket
from contextlib import AbstractAsyncContextManager
from pathlib import Path
from typing import TYPE_CHECKING

import click

from keelrack.cli.common.connection import connection_options
from keelrack.cli.common.numbers import Seconds
from keelrack.cli.services.service_options import service_options
from keelrack.events.errors import BadInput
from keelrack.events.jetstream.endpoint import Endpoint
from keelrack.events.jetstream.local import state_folder
from keelrack.events.validation import check_name
from keelrack.workers.runtime.launch import MASTER_PORT

if TYPE_CHECKING:
    from keelrack.events.jetstream.cluster import Cluster
    from keelrack.workers.executor.protocol import Executor
    from keelrack.workers.hosting.service import ServiceOptions

_PROGRAM = click.Path(exists=True, dir_okay=False, executable=True, path_type=Path)
_LIMIT = Seconds(min=1)

EXECUTOR_OPTIONS = [
    click.Option(
        ["--silence-grace"],
        type=Seconds(min=0.5),
        default=20,
        envvar="KEELRACK_SILENCE_GRACE",
        show_default=True,
        help="agents: how long an agent may be silent before its node is failed.",
    ),
    click.Option(
        ["--mass-silence-percent"],
        type=click.IntRange(0, 100),
        default=50,
        envvar="KEELRACK_MASS_SILENCE_PERCENT",
        show_default=True,
        help="agents: if more of the nodes than this are silent, raise an alarm and fail none.",
    ),
]


def open_executor(
    cluster: "Cluster", *, silence_grace: float, mass_silence_percent: int
) -> "AbstractAsyncContextManager[Executor]":
    from keelrack.workers.agent.executor import open_agents
    from keelrack.workers.agent.silence import Silence

    return open_agents(cluster, Silence(silence_grace, mass_silence_percent))


@click.command(context_settings={"show_default": True})
@click.option(
    "--node", envvar="KEELRACK_AGENT_NODE", help="This node's name in its rack.  [default: the host name]"
)
@click.option(
    "--dir",
    "folder",
    type=click.Path(file_okay=False, path_type=Path),
    envvar="KEELRACK_AGENT_DIR",
    help="Where ranks' state and output are kept.  "
    "[default: under ~/.local/state/keelrack/agents, or for root /var/lib/keelrack-agents]",
)
@click.option(
    "--address",
    envvar="KEELRACK_AGENT_ADDRESS",
    help="Where other ranks reach this node.  [default: its address on the route to NATS]",
)
@click.option(
    "--master-port",
    type=click.IntRange(1, 65_000),
    default=MASTER_PORT,
    help="The rendezvous port of jobs whose rank 0 is here.",
)
@click.option(
    "--run-as", metavar="USER", help="Run all ranks as this user, and not as their owners. It needs root."
)
@click.option(
    "--allow-root",
    is_flag=True,
    envvar="KEELRACK_ALLOW_ROOT",
    help="Let a root agent run the jobs of root, of nobody, and with no owner.",
)
@click.option(
    "--container-command",
    type=_PROGRAM,
    help="Called with an image and a command, it runs one in the other.  [default: Apptainer, from the PATH]",
)
@click.option(
    "--secrets-dir",
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    help="Holds secrets as the files users/USER/NAME and teams/TEAM/NAME.",
)
@click.option(
    "--pass-env", metavar="NAME", multiple=True, help="Also give ranks this variable; * is a wildcard."
)
@click.option("--stop-grace", type=Seconds(min=0), default=30, help="From SIGTERM to SIGKILL.")
@click.option(
    "--swap-grace",
    type=Seconds(min=0),
    default=900,
    help="How long after a hot swap a crash is put down to it, and uses no retry.",
)
@click.option("--heartbeat", type=Seconds(min=0.05), default=5, help="Between heartbeats.")
@click.option(
    "--keep-days",
    type=click.IntRange(1, 36_500),
    default=14,
    help="How long output is kept after a job has left.",
)
@click.option(
    "--log-mib", type=click.IntRange(1, 2**30), default=1024, help="How much of each log's end is kept."
)
@click.option("--prolog", type=_PROGRAM, help="Run it before a job's rank first starts here.")
@click.option("--epilog", type=_PROGRAM, help="Run it after a job has left.")
@click.option("--health-check", type=_PROGRAM, help="Run it now and then, and after every repair.")
@click.option("--prolog-limit", type=_LIMIT, default=120, help="A prolog that takes longer has failed.")
@click.option("--epilog-limit", type=_LIMIT, default=600, help="An epilog that takes longer has failed.")
@click.option("--health-limit", type=_LIMIT, default=1800, help="A check that takes longer has failed.")
@click.option(
    "--health-interval", type=_LIMIT, default=300, help="Between checks, and after a hook has failed."
)
@click.option(
    "--isolation-limit",
    type=Seconds(min=10),
    help="Kill this node's ranks when no executor has been heard for so long, even in an outage of NATS.  "
    "[default: when witnesses show that the node is cut off]",
)
@click.option(
    "--witness-port",
    type=click.IntRange(0, 65_535),
    default=0,
    envvar="KEELRACK_WITNESS_PORT",
    help="The TCP port on --address at which other agents ask if NATS is down; 0 is any that is free.",
)
@connection_options
@service_options
def agent(
    endpoint: Endpoint,
    service: "ServiceOptions",
    node: str | None,
    folder: Path | None,
    address: str | None,
    master_port: int,
    run_as: str | None,
    allow_root: bool,
    container_command: Path | None,
    secrets_dir: Path | None,
    pass_env: tuple[str, ...],
    stop_grace: float,
    swap_grace: float,
    heartbeat: float,
    keep_days: int,
    log_mib: int,
    prolog: Path | None,
    epilog: Path | None,
    health_check: Path | None,
    prolog_limit: float,
    epilog_limit: float,
    health_limit: float,
    health_interval: float,
    isolation_limit: float | None,
    witness_port: int,
) -> None:
    """Run ranks on this node, as `keelrack executor --executor agents` orders.

    Ranks outlive the agent: stopping or restarting it ends no job.
    """
    from keelrack.events.jetstream.cluster import connect
    from keelrack.workers.agent.environment import Host
    from keelrack.workers.agent.hooks import Hook, SiteHooks
    from keelrack.workers.agent.service import AgentOptions, credentials_of, run_agent
    from keelrack.workers.agent.tenancy import Rules
    from keelrack.workers.hosting.service import run_service

    name = socket.gethostname() if node is None else node
    check_name("--node", name)
    if address is not None and not re.fullmatch(r"[\w.:%-]{1,253}", address):
        raise BadInput(f"--address must be an IP address or a host name, not {address!r}")
    if run_as is not None:
        _check_user(run_as)
    as_owners = os.geteuid() == 0 and run_as is None
    folder = folder or _default_folder(endpoint.cluster, name)
    if as_owners and not allow_root:
        _check_closed(folder, secrets_dir)
    host = Host(
        variables=dict(os.environ),
        credentials=credentials_of(endpoint),
        passed=pass_env,
        secrets_dir=secrets_dir,
        user=run_as,
        as_owners=as_owners,
        allow_root=allow_root,
        container_command=container_command.absolute() if container_command else _apptainer_command(folder),
    )
    hooks = SiteHooks(
        prolog=Hook(prolog.absolute(), prolog_limit) if prolog else None,
        epilog=Hook(epilog.absolute(), epilog_limit) if epilog else None,
        check=Hook(health_check.absolute(), health_limit) if health_check else None,
        interval_s=health_interval,
    )
    options = AgentOptions(
        node=name,
        folder=folder,
        address=address,
        base_port=master_port,
        heartbeat_s=heartbeat,
        keep_s=keep_days * 86_400,
        rules=Rules(host=host, stop_grace_s=stop_grace, swap_grace_s=swap_grace, log_bytes=log_mib * 2**20),
        hooks=hooks if prolog or epilog or health_check else None,
        isolation_limit_s=isolation_limit,
        witness_port=witness_port,
    )

    async def main() -> None:
        async with connect(endpoint, patient=True) as cluster:
            await run_agent(cluster, options)

    run_service(main, service)


def _default_folder(cluster: str, node: str) -> Path:
    """Not under the working directory: an agent that is restarted from elsewhere must find its ranks."""
    from keelrack.workers.agent.node import folder_name

    folder = state_folder() / "agents" / cluster / folder_name(node)
    # Owners cannot pass through root's home to their ranks' files. A folder that is in use may hold ranks.
    if os.geteuid() == 0 and folder.is_relative_to(os.path.expanduser("~root")) and not folder.exists():
        return Path("/var/lib/keelrack-agents", cluster, folder.name)
    return folder


def _apptainer_command(folder: Path) -> Path | None:
    from keelrack.workers.agent.containers import install_apptainer_command

    found = shutil.which("apptainer")
    return install_apptainer_command(os.path.abspath(found), folder.resolve()) if found else None


def _check_closed(folder: Path, secrets_dir: Path | None) -> None:
    """Whoever can replace the agent's files is root, and whoever can enter the secrets has them all."""
    from keelrack.workers.agent.accounts import is_open_to_others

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
    import pwd

    try:
        pwd.getpwnam(name)
    except KeyError:
        raise BadInput(f"--run-as: this machine has no user {name!r}") from None
    if os.geteuid() != 0:
        raise BadInput("--run-as needs an agent that runs as root")

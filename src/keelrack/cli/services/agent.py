"""`keelrack agent`, and the options of `--executor agents`."""

from collections.abc import Callable
from contextlib import AbstractAsyncContextManager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from keelrack.cli.common.connection import connection_options
from keelrack.cli.common.options import FOLDER, Function
from keelrack.cli.common.values import Seconds
from keelrack.cli.services.service_options import service_options
from keelrack.events.jetstream.endpoint import Endpoint
from keelrack.workers.runtime.launch import MASTER_PORT

if TYPE_CHECKING:
    from keelrack.events.jetstream.cluster import Cluster
    from keelrack.workers.executor.protocol import Executor
    from keelrack.workers.hosting.service import ServiceOptions

_PROGRAM = click.Path(exists=True, dir_okay=False, executable=True, path_type=Path)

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


def _seconds(flag: str, default: float | None, help: str, least: float = 1) -> Callable[[Function], Function]:
    """An option whose value is passed on with its unit: --stop-grace as `stop_grace_s`."""
    name = flag.removeprefix("--").replace("-", "_") + "_s"
    return click.option(flag, name, type=Seconds(min=least), default=default, help=help)


@click.command(context_settings={"show_default": True})
@click.option(
    "--node", envvar="KEELRACK_AGENT_NODE", help="This node's name in its rack.  [default: the host name]"
)
@click.option(
    "--dir",
    "folder",
    type=FOLDER,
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
@_seconds("--stop-grace", 30, "From SIGTERM to SIGKILL.", least=0)
@_seconds(
    "--swap-grace", 900, "How long after a hot swap a crash is put down to it, and uses no retry.", least=0
)
@_seconds("--heartbeat", 5, "Between heartbeats.", least=0.05)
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
@_seconds("--prolog-limit", 120, "A prolog that takes longer has failed.")
@_seconds("--epilog-limit", 600, "An epilog that takes longer has failed.")
@_seconds("--health-limit", 1800, "A check that takes longer has failed.")
@_seconds("--health-interval", 300, "Between checks, and after a hook has failed.")
@_seconds(
    "--isolation-limit",
    None,
    "Kill this node's ranks when no executor has been heard for so long, even in an outage of NATS.  "
    "[default: when witnesses show that the node is cut off]",
    least=10,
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
def agent(endpoint: Endpoint, service: "ServiceOptions", **given: Any) -> None:
    """Run ranks on this node, as `keelrack executor --executor agents` orders.

    Ranks outlive the agent: stopping or restarting it ends no job.
    """
    from keelrack.events.jetstream.cluster import connect
    from keelrack.workers.agent.options import check_options
    from keelrack.workers.agent.service import run_agent
    from keelrack.workers.hosting.service import run_service

    options = check_options(endpoint, **given)

    async def main() -> None:
        async with connect(endpoint, patient=True) as cluster:
            await run_agent(cluster, options)

    run_service(main, service)

"""`keelrack up`: every service in one process."""

import os
import shlex
from pathlib import Path
from typing import Any

import anyio
import click
import msgspec

from keelrack.cli.common.connection import access_options, cluster_option
from keelrack.cli.common.options import (
    FOLDER,
    inbox_option,
    replicas_option,
    snapshot_option,
    trust_clock_option,
)
from keelrack.cli.common.output import json_option, note, print_json
from keelrack.cli.services.executors import (
    EXECUTORS,
    choose_executor,
    executor_options,
    refuse_foreign_options,
)
from keelrack.cli.services.gateway import notify_options
from keelrack.cli.services.service_options import PORT, service_options
from keelrack.events.jetstream.endpoint import DEFAULT_PORT, DEFAULT_URL, Endpoint
from keelrack.events.jetstream.streams import StreamOptions
from keelrack.workers.gateway import GatewayOptions, serve, stored_token
from keelrack.workers.history import DATABASE
from keelrack.workers.hosting.embedded.binary import can_sync, find_nats_server
from keelrack.workers.hosting.service import ServiceOptions, run_service
from keelrack.workers.scheduler.service import SchedulerOptions
from keelrack.workers.stack import run_stack, running


class _Running(msgspec.Struct, frozen=True):
    url: str
    cluster: str
    executor: str
    gateway: str
    database: str
    gateway_token_file: str
    nats_token_file: str | None


@executor_options
@click.command()
@click.option(
    "--dir",
    "directory",
    type=FOLDER,
    default=".keelrack",
    show_default=True,
    help="Where the server's data, the history and the tokens are kept.",
)
@click.option("--port", type=PORT, help=f"The NATS port; 0 picks a free one.  [default: {DEFAULT_PORT}]")
@click.option(
    "--executor",
    type=click.Choice([*EXECUTORS, "none"]),
    default="simulated",
    show_default=True,
    help="What carries out the commands. With none, workers of your own do.",
)
@click.option("--secure", is_flag=True, help="Make the server want a token even with no real executor.")
@click.option("--gateway-port", type=PORT, help="The port of the gateway and the dashboard.")
@click.option("--url", help="Use this NATS server instead of starting one. KEELRACK_URL is ignored.")
@cluster_option
@access_options
@replicas_option
@inbox_option
@snapshot_option
@trust_clock_option
@notify_options
@service_options
@json_option
def up(
    directory: Path,
    port: int | None,
    executor: str,
    secure: bool,
    gateway_port: int | None,
    url: str | None,
    cluster: str,
    access: dict[str, Any],
    replicas: int | None,
    inbox_mib: int | None,
    snapshot_every: int,
    trust_clock: bool,
    notify_url: str | None,
    notify: tuple[str, ...],
    service: ServiceOptions,
    as_json: bool,
    **values: Any,
) -> None:
    """Run the scheduler, an executor, the projector and the gateway, until Ctrl-C.

    They get a NATS server of their own on loopback, unless --url names one. Run it again with the same
    --dir, and the cluster carries on.
    """
    if url is not None and (port is not None or secure):
        raise click.UsageError("--port and --secure are for the embedded server, which --url replaces")
    refuse_foreign_options(executor)
    streams = StreamOptions(replicas=replicas, inbox_mib=inbox_mib)
    stack = run_stack(
        directory,
        None if executor == "none" else choose_executor(executor, values),
        endpoint=None if url is None else Endpoint(url, cluster, **access),
        cluster=cluster,
        port=DEFAULT_PORT if port is None else port,
        secured=secure,
        syncing=None if url else _server_program(real_work=executor != "simulated"),
        options=SchedulerOptions(streams, snapshot_every, trust_clock),
    )
    directory.mkdir(parents=True, exist_ok=True)
    token_file = directory / "gateway-token"
    # Only a cluster whose NATS server is open to this machine anyway is read with no token.
    open_reads = url is None and not secure and executor in ("simulated", "none")
    gateway_options = GatewayOptions(
        port=gateway_port,
        token=stored_token(token_file),
        open_reads=open_reads,
        notify_url=notify_url,
        notify=notify,
    )

    async def main() -> None:
        async with stack as client, running(serve, client, gateway_options) as gateway:
            nats_token = str(directory / "nats" / "token") if url is None and client.endpoint.token else None
            database = str(directory / DATABASE)
            result = _Running(
                client.endpoint.address, cluster, executor, gateway, database, str(token_file), nats_token
            )
            if as_json:
                print_json(result)
            else:
                click.echo(_welcome(result))
            await anyio.sleep_forever()

    run_service(main, service)


def _server_program(*, real_work: bool) -> Path | None:
    """One that is to sync each write. It may have to be fetched, and here Ctrl-C still interrupts that."""
    program = find_nats_server(syncing=real_work)
    if real_work and not can_sync(program):
        risk = "a power failure can lose the last two minutes of events"
        note(f"{program} is older than 2.10 and cannot sync each write, so {risk}.")
        return None
    return program if real_work else None


def _welcome(running: _Running) -> str:
    access = f"wants the token in {running.nats_token_file}, which your own commands find by themselves"
    lines = [
        f"Keelrack is up: cluster {running.cluster}, executor {running.executor}.",
        "",
        f"  NATS       {running.url}" + (f"  ({access})" if running.nats_token_file else ""),
        f"  Dashboard  {running.gateway}  (its token, or password, is in {running.gateway_token_file})",
        f"  History    {running.database}",
        "",
        "Next, in another terminal:",
        "",
        *(f"  {step}" for step in _next_steps(running)),
        "",
        "Ctrl-C stops it.",
    ]
    return "\n".join(lines)


def _next_steps(running: _Running) -> list[str]:
    steps = []
    if running.url != DEFAULT_URL:
        steps.append(f"export KEELRACK_URL={shlex.quote(running.url)}")
    if running.cluster != "default":
        steps.append(f"export KEELRACK_CLUSTER={running.cluster}")
    register = "echo 'BlockName=r1 Nodes={}' | keelrack inventory - --publish"
    if running.executor == "agents":
        steps += [
            register.format("n01"),
            f"keelrack agent --node n01{' --allow-root' if os.geteuid() == 0 else ''} &",
            "keelrack submit --nodes 1 -- hostname",
        ]
    elif running.executor != "kubernetes":
        steps += [register.format("n[01-18]"), "keelrack submit --nodes 16 -- sleep 60"]
    return [*steps, "keelrack status"]

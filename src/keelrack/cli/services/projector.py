"""`keelrack projector`: the service that keeps the DuckDB history."""

from pathlib import Path
from typing import TYPE_CHECKING

import click

from keelrack.cli.common.connection import connection_options
from keelrack.cli.common.directory import directory_option
from keelrack.cli.services.service_options import service_options
from keelrack.events.jetstream.endpoint import Endpoint
from keelrack.workers.history import DATABASE

if TYPE_CHECKING:
    from keelrack.workers.hosting.service import ServiceOptions


@click.command()
@directory_option
@click.option(
    "--db", "database", type=click.Path(dir_okay=False, path_type=Path), help="Keep this file instead."
)
@click.option(
    "--archive",
    type=click.Path(path_type=Path),
    help="The directory that `keelrack archive` writes, for records that are no longer on the server.",
)
@click.option(
    "--interval",
    type=click.FloatRange(0.05, 3600),
    default=1.0,
    show_default=True,
    metavar="SECONDS",
    help="Time between copies, while records arrive.",
)
@click.option(
    "--parquet",
    type=click.Path(file_okay=False, path_type=Path),
    help="Also keep every table and view in this directory, as Parquet files for BI tools.",
)
@click.option(
    "--parquet-interval",
    type=click.FloatRange(0.05, 86_400),
    default=60,
    show_default=True,
    metavar="SECONDS",
    help="Time between those files, while records arrive.",
)
@connection_options
@service_options
def projector(
    directory: Path,
    database: Path | None,
    archive: Path | None,
    interval: float,
    parquet: Path | None,
    parquet_interval: float,
    endpoint: Endpoint,
    service: "ServiceOptions",
) -> None:
    """Follow the journal, and keep a DuckDB file that others can open meanwhile.

    It goes on where it stopped, and builds the file again if that is lost or out of date.
    """
    import anyio

    from keelrack.events.jetstream.cluster import connect
    from keelrack.workers.history.parquet import keep_folder
    from keelrack.workers.history.projector import run_projector
    from keelrack.workers.hosting.service import run_service

    copy = database or directory / DATABASE
    if parquet:
        parquet.mkdir(parents=True, exist_ok=True)

    async def main() -> None:
        async with connect(endpoint, patient=True) as cluster, anyio.create_task_group() as tasks:
            if parquet:
                tasks.start_soon(keep_folder, copy, parquet, parquet_interval)
            await run_projector(cluster, copy, archive=archive, interval_s=interval)

    run_service(main, service)

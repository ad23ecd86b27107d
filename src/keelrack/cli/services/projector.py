"""`keelrack projector`: the service that keeps the DuckDB history."""

from pathlib import Path

import anyio
import click

from keelrack.cli.common.options import FILE, FOLDER, Function, directory_option
from keelrack.cli.services.service_options import as_service
from keelrack.events.jetstream.cluster import Cluster
from keelrack.workers.history import DATABASE
from keelrack.workers.history.parquet import keep_folder
from keelrack.workers.history.projector import run_projector


@click.command()
@directory_option
@click.option("--db", "database", type=FILE, help="Keep this file instead.")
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
    type=FOLDER,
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
@as_service
def projector(
    directory: Path,
    database: Path | None,
    archive: Path | None,
    interval: float,
    parquet: Path | None,
    parquet_interval: float,
) -> Function:
    """Follow the journal, and keep a DuckDB file that others can open meanwhile.

    It goes on where it stopped, and builds the file again if that is lost or out of date.
    """
    copy = database or directory / DATABASE
    if parquet:
        parquet.mkdir(parents=True, exist_ok=True)

    async def serve(cluster: Cluster) -> None:
        async with anyio.create_task_group() as tasks:
            if parquet:
                tasks.start_soon(keep_folder, copy, parquet, parquet_interval)
            await run_projector(cluster, copy, archive=archive, interval_s=interval)

    return serve

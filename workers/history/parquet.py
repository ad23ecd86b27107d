"""The history as a folder of Parquet files, for tools that keep their connections open.

A connection to the DuckDB file holds on to the copy that it opened. A Parquet file is opened anew by
every query, so a query sees the latest one.
"""

import tempfile
from pathlib import Path
from typing import NoReturn

import anyio
import structlog
from anyio.to_thread import run_sync

from keelrack.events.errors import KeelrackError
from keelrack.workers.history.period import Period
from keelrack.workers.history.query import Limits, Sandbox
from keelrack.workers.history.schema import names
from keelrack.workers.history.status import read_status

log = structlog.get_logger()


def write_folder(database: Path, folder: Path, limits: Limits, period: Period) -> int:
    """Write each table and view, and return their number. No file is replaced until all are whole."""
    folder.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.absolute(), prefix=".") as scratch:
        files = {name: Path(scratch, f"{name}.partial") for name in names()}
        with Sandbox(database, limits, period=period, parquet=list(files.values())) as sandbox:
            for name, file in files.items():
                sandbox.write_parquet(f"FROM {name}", file)
        for name, file in files.items():
            file.replace(folder / f"{name}.parquet")
    return len(files)


async def keep_folder(database: Path, folder: Path, interval_s: float) -> NoReturn:
    """Write the folder again whenever the projector's copy has changed, at most once in each interval."""
    written = None
    while True:
        if (status := read_status(database)) and (status.journal, status.last_seq) != written:
            try:
                await run_sync(write_folder, database, folder, Limits(seconds=3_600), Period())
                written = status.journal, status.last_seq
            except (KeelrackError, OSError) as error:
                log.error("the Parquet files cannot be written; trying again", cause=str(error))
        await anyio.sleep(interval_s if status else min(interval_s, 1))

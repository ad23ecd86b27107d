"""Starts the demo's services, keeps what they wrote, and checks it."""

import shlex
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any

import anyio
import click

from keelrack.cli.common.options import FOLDER
from keelrack.cli.common.output import json_option, print_columns, show
from keelrack.cli.demo.hot_swap import show_hot_swap
from keelrack.cli.demo.narrator import Narrator
from keelrack.cli.demo.story import PATIENCE_S, Story
from keelrack.events.client import AsyncClient
from keelrack.events.errors import BadInput, KeelrackError
from keelrack.events.words import count
from keelrack.replay.journal.files import read_journal
from keelrack.replay.journal.verify import verify
from keelrack.workers.bench.trial import projected
from keelrack.workers.history import DATABASE
from keelrack.workers.history.query import fetch
from keelrack.workers.hosting.service import configure_logs
from keelrack.workers.stack import run_stack
from keelrack.workers.transfer.export import export_journal

_JOURNAL = "journal.jsonl"
_SOURCE = "demo"
_QUERY = """\
SELECT job, count(DISTINCT rack) AS racks_used, count(DISTINCT node) AS nodes_used,
       count(*) FILTER (valid_to IS NULL) AS nodes_now
FROM allocations
GROUP BY job HAVING nodes_now > 0 ORDER BY nodes_used DESC, job"""


@click.command()
@click.option(
    "--dir",
    "directory",
    type=FOLDER,
    default="keelrack-demo",
    show_default=True,
    help=f"Where to leave {_JOURNAL} and {DATABASE}.",
)
@click.option(
    "--torch", is_flag=True, help="Instead, show a hot swap in a real PyTorch job. It leaves no files."
)
@json_option
def demo(directory: Path, torch: bool, as_json: bool) -> None:
    """Watch a job land, survive failures and make room for another, on a made-up cluster.

    NATS, the scheduler and the history are the real ones; only the nodes are simulated. The demo
    starts a server of its own, whatever KEELRACK_URL says.
    """
    configure_logs("error", "text")
    # The server's data starts empty each time, so that the story does too.
    with tempfile.TemporaryDirectory(prefix="keelrack-demo-") as scratch:
        if torch:
            show(anyio.run(show_hot_swap, Narrator(), Path(scratch)))
        else:
            show(_show_cluster(Narrator(), Path(scratch), directory))


def _show_cluster(narrator: Narrator, scratch: Path, directory: Path) -> dict[str, Any]:
    journal, database = directory / _JOURNAL, directory / DATABASE
    if (found := [path for path in (journal, database) if path.exists()]) and not _is_from_a_demo(journal):
        raise BadInput(f"{found[0]} is not from a demo and would be overwritten; choose another --dir")
    directory.mkdir(parents=True, exist_ok=True)
    commands = anyio.run(_perform, narrator, scratch)
    shutil.move(scratch / _JOURNAL, journal)  # an export would not replace another demo's
    shutil.copyfile(scratch / DATABASE, database)

    narrator.chapter("The history is in DuckDB")
    for line in _QUERY.splitlines():
        narrator.say(line, "dim")
    rows = fetch(database, _QUERY)
    print_columns(narrator.console, list(rows[0]), ([str(cell) for cell in row.values()] for row in rows))

    narrator.chapter("The journal replays")
    result = verify(read_journal(journal))
    if difference := result.difference:
        raise KeelrackError(f"{difference.where}: a replay decides record {difference.seq} differently")
    narrator.say(f"Verified {count(result.passed, 'record')}: run again, the policy decides each the same.")

    narrator.say()
    narrator.say("Look further:", "bold")
    narrator.say(f"  keelrack status --journal {shlex.quote(str(journal))}")
    narrator.say(f"  keelrack replay {shlex.quote(str(journal))} --job pretrain")
    narrator.say(f"  keelrack replay {shlex.quote(str(journal))} --serve")
    narrator.say(f"  keelrack sql --db {shlex.quote(str(database))} 'SELECT * FROM commands'")
    files = {"journal": str(journal), "database": str(database)}
    return files | {"commands": commands, "rows": rows, "verified_records": result.passed}


def _is_from_a_demo(journal: Path) -> bool:
    with suppress(BadInput, StopIteration):
        event = next(read_journal(journal).records).event
        return event is not None and event.source == _SOURCE
    return False


async def _perform(narrator: Narrator, scratch: Path) -> dict[str, int]:
    async with run_stack(scratch) as cluster, AsyncClient.over(cluster, source=_SOURCE) as client:
        commands = await Story(client, narrator).tell()
        await projected(scratch / DATABASE, await export_journal(cluster, scratch / _JOURNAL), PATIENCE_S)
    return commands

"""Starts the demo's services, keeps what they wrote, and checks it."""

import shutil
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from keelrack.cli.common.output import console, json_option, print_json
from keelrack.cli.render.terminal import print_columns, say
from keelrack.events.errors import BadInput, KeelrackError
from keelrack.events.words import count

if TYPE_CHECKING:
    from keelrack.cli.demo.stage import Narrator

_DATABASE = "capacity.duckdb"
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
    type=click.Path(file_okay=False, path_type=Path),
    default="keelrack-demo",
    show_default=True,
    help="Where to leave journal.jsonl and capacity.duckdb.",
)
@click.option(
    "--torch",
    "with_torch",
    is_flag=True,
    help="Instead, show a hot swap in a real PyTorch job. It leaves no files.",
)
@json_option
def demo(directory: Path, with_torch: bool, as_json: bool) -> None:
    """Watch a job land, survive failures and make room for another, on a made-up cluster.

    NATS, the scheduler and the history are the real ones; only the nodes are simulated. The demo
    starts a server of its own, whatever KEELRACK_URL says.
    """
    import anyio

    from keelrack.cli.demo.stage import Narrator

    screen = console()
    screen.quiet = as_json
    narrator = Narrator(screen)
    if with_torch:
        from keelrack.cli.demo.hot_swap import show_hot_swap

        outcome = anyio.run(show_hot_swap, narrator)
        if as_json:
            print_json(outcome)
        return
    journal, database = directory / "journal.jsonl", directory / _DATABASE
    _check_replaceable(journal, database)
    directory.mkdir(parents=True, exist_ok=True)
    # The server's data starts empty each time, so that the story does too.
    with tempfile.TemporaryDirectory(prefix="keelrack-demo-") as scratch:
        commands = anyio.run(_perform, Path(scratch), Path(scratch, journal.name), narrator)
        shutil.move(Path(scratch, journal.name), journal)  # an export would not replace another demo's
        shutil.copyfile(Path(scratch, _DATABASE), database)
    rows = _query(database, narrator)
    verified = _verify(journal, narrator)
    if as_json:
        files = {"journal": str(journal), "database": str(database)}
        print_json(files | {"commands": commands, "rows": rows, "verified_records": verified})
    narrator.next_steps(journal, database)


def _check_replaceable(journal: Path, database: Path) -> None:
    """An earlier demo's files are replaced, and nobody else's."""
    from keelrack.replay.journal.files import read_journal

    if not (journal.exists() or database.exists()):
        return
    try:
        first = next(read_journal(journal).records, None)
    except BadInput:
        first = None
    if not (first and first.event and first.event.source == _SOURCE):
        found = journal if journal.exists() else database
        raise BadInput(f"{found} is not from a demo and would be overwritten; choose another --dir")


async def _perform(scratch: Path, journal: Path, narrator: "Narrator") -> dict[str, int]:
    from keelrack.cli.demo.stage import Stage
    from keelrack.cli.demo.story import tell
    from keelrack.events.client import AsyncClient
    from keelrack.workers.hosting.service import configure_logs
    from keelrack.workers.stack import run_stack
    from keelrack.workers.transfer.export import export_journal

    configure_logs("error", "text")
    async with (
        run_stack(scratch) as cluster,
        AsyncClient.over(cluster, source=_SOURCE) as client,
    ):
        stage = Stage(client, narrator)
        await tell(stage)
        await _await_history(scratch / _DATABASE, await export_journal(cluster, journal))
    return stage.commands


async def _await_history(database: Path, last_seq: int) -> None:
    import anyio

    from keelrack.cli.demo.stage import PATIENCE_S
    from keelrack.workers.history.query import fetch

    def is_complete() -> bool:
        return (
            database.exists() and fetch(database, "SELECT last_seq FROM coverage")[0]["last_seq"] >= last_seq
        )

    with anyio.move_on_after(PATIENCE_S):
        while not await anyio.to_thread.run_sync(is_complete):  # noqa: ASYNC110 (a file cannot be awaited)
            await anyio.sleep(0.2)
        return
    raise KeelrackError(f"the projector did not reach record {last_seq} within {PATIENCE_S:g} s")


def _query(database: Path, narrator: "Narrator") -> list[dict[str, Any]]:
    from keelrack.workers.history.query import fetch

    narrator.chapter("The history is in DuckDB")
    for line in _QUERY.splitlines():
        say(narrator.console, line, "dim")
    rows = fetch(database, _QUERY)
    if not rows:
        raise KeelrackError(f"{database} has none of the demo's jobs")
    print_columns(narrator.console, list(rows[0]), ([str(cell) for cell in row.values()] for row in rows))
    return rows


def _verify(journal: Path, narrator: "Narrator") -> int:
    from keelrack.replay.journal.files import read_journal
    from keelrack.replay.journal.verify import verify

    narrator.chapter("The journal replays")
    result = verify(read_journal(journal))
    if result.difference:
        raise KeelrackError(
            f"{result.difference.where}: a replay decides record {result.difference.seq} differently"
        )
    say(
        narrator.console,
        f"Verified {count(result.passed, 'record')}: run again, the policy decides each the same.",
    )
    return result.passed

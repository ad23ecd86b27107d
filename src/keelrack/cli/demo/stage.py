"""What the demo's story is played on. It reports decisions as the journal has them, not as planned."""

import shlex
from collections import Counter
from pathlib import Path

import anyio
from rich.console import Console

from keelrack.cli.render import print_rack_map
from keelrack.cli.render.terminal import say
from keelrack.events.client import AsyncClient
from keelrack.events.errors import KeelrackError
from keelrack.events.jetstream.journal import follow_journal
from keelrack.events.schema import BaseCommand, Command, Defrag, Relocate, Slice, Stop, Swap, type_of
from keelrack.events.schema.reports import JobStatus
from keelrack.events.words import count, node_list, slice_words

_READING_S = 1.5
PATIENCE_S = 30.0


class Narrator:
    """Numbers the chapters, and on a terminal leaves a moment to read each."""

    def __init__(self, console: Console) -> None:
        self.console = console
        self.pause_s = _READING_S if console.is_terminal and not console.quiet else 0.0
        self._chapters = 0

    def chapter(self, title: str) -> None:
        if self._chapters:
            say(self.console)
        self._chapters += 1
        say(self.console, f"{self._chapters}. {title}", "bold")

    def next_steps(self, journal: Path, database: Path) -> None:
        say(self.console)
        say(self.console, "Look further:", "bold")
        say(self.console, f"  keelrack status --journal {shlex.quote(str(journal))}")
        say(self.console, f"  keelrack replay {shlex.quote(str(journal))} --job pretrain")
        say(self.console, f"  keelrack replay {shlex.quote(str(journal))} --serve")
        say(self.console, f"  keelrack sql --db {shlex.quote(str(database))} 'SELECT * FROM commands'")


class Stage:
    """`commands` counts the commands that have been issued, by type."""

    def __init__(self, client: AsyncClient, narrator: Narrator) -> None:
        self.client = client
        self.narrator = narrator
        self.commands: Counter[str] = Counter()
        self._seq = 0
        self._layouts: dict[str, tuple[Slice, ...]] = {}

    def say(self, text: str) -> None:
        say(self.narrator.console, text)

    async def settle(self, job: str) -> JobStatus:
        """Wait until the job runs under its newest command."""
        return await self.client.wait(job, "running", PATIENCE_S)

    async def report(self, expected: type[Command]) -> None:
        """Print the commands since the last report. The story cannot go on without the `expected` one."""
        async with follow_journal(self.client.connection, self._seq) as journal:
            records = [record async for entry in journal.backlog() for record in entry.records()]
            self._seq = journal.seq
        issued = [(r.seq, each) for r in records for each in r.decisions if isinstance(each, BaseCommand)]
        for seq, command in issued:
            say(
                self.narrator.console,
                f"  record {seq}: {type_of(command)} {self._describe(command)}",
                "green",
            )
            self.commands[type_of(command)] += 1
            self._layouts[command.job] = command.slices
        if not any(isinstance(command, expected) for _, command in issued):
            raise KeelrackError(
                f"the demo expected a {type_of(expected)} here, and the scheduler issued none"
            )

    async def show_racks(self) -> None:
        print_rack_map(self.narrator.console, await self.client.status())
        await anyio.sleep(self.narrator.pause_s)

    def _describe(self, command: Command) -> str:
        before = self._layouts.get(command.job, ())
        match command:
            case Swap():
                return f"{command.job}: {command.replacement} takes the rank of {command.failed}"
            case Relocate() | Defrag():
                pairs = zip(before, command.slices, strict=True)
                moves = "; ".join(
                    f"from {old.rack} to {slice_words(new)}" for old, new in pairs if old != new
                )
                cause = f", for {command.for_job}" if isinstance(command, Defrag) and command.for_job else ""
                return f"{command.job} {moves}{cause}"
            case Stop():
                return f"{command.job}: {command.reason}"
        racks = dict.fromkeys(part.rack for part in command.slices)
        nodes = sum(len(part.nodes) for part in command.slices)
        return f"{command.job}: {count(nodes, 'node')} on {count(len(racks), 'rack')}, {node_list(racks)}"

"""Process trees that stand for nodes on one machine: what they print, and how one is lost."""

import inspect
import os
import re
import sys
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import anyio
import psutil

from keelrack.events.errors import KeelrackError
from keelrack.workers.hosting.embedded.server import start_tethered, stop_tethered

T = TypeVar("T")

PATIENCE_S = 180
_POLL_S = 0.03
_STEP = re.compile(r"step (\d+): worker (\d+), process (\d+)")


@dataclass
class Printed:
    """One line of a node's output. `at` is when it was first seen, by `time.time`."""

    node: str
    text: str
    at: float


@dataclass
class PrintedStep(Printed):
    """A line in which a worker says that it has made a training step."""

    number: int
    worker: int
    process: int


class Nodes(ExitStack):
    """Each node has a folder of its name, whose `.log` files are its output. All end with the block."""

    def __init__(self, folder: Path) -> None:
        super().__init__()
        self.folder = folder
        self.lines: list[Printed] = []
        self.steps: list[PrintedStep] = []
        self._roots: dict[str, psutil.Process] = {}
        self._crashed: list[str] = []
        self._offsets: dict[tuple[Path, int], int] = {}

    def start(self, node: str, argv: Sequence[str], env: Mapping[str, str] = {}) -> None:
        home = self.folder / node
        home.mkdir(parents=True)
        with (home / "output.log").open("wb") as output:
            process = start_tethered([*argv], home, output.fileno(), env={**own_environment(), **env})
        self._roots[node] = psutil.Process(process.pid)
        self.callback(stop_tethered, process)
        self.callback(self._kill, node)  # ranks would outlive an agent that was only asked to stop

    def processes(self, node: str) -> list[psutil.Process]:
        with suppress(psutil.NoSuchProcess):
            return [self._roots[node], *self._roots[node].children(recursive=True)]
        return []

    def freeze(self, node: str) -> set[psutil.Process]:
        """Stop all its processes. Its connections stay open, so no peer is told."""
        stopped: set[psutil.Process] = set()
        while more := set(self.processes(node)) - stopped:  # one may have forked
            for process in more:
                with suppress(psutil.NoSuchProcess):
                    process.suspend()
            stopped |= more
        return stopped

    async def freeze_in_mid_step(self, node: str) -> float:
        """Freeze it about halfway through a step, if that takes a tenth of a second, and give the time."""
        await self.stepped([node], after=time.time())
        await self.stepped([node], after=time.time())  # the first may have been printed long before
        await anyio.sleep(_POLL_S)
        self.freeze(node)
        self._read()
        return time.time()

    def steps_of(self, node: str, after: float = 0) -> list[PrintedStep]:
        return [step for step in self.steps if step.node == node and step.at > after]

    async def until(self, what: str, probe: Callable[[], Awaitable[T | None] | T | None]) -> T:
        """Read the output until `probe` gives something true, and return that. A crash is an error."""
        with anyio.move_on_after(PATIENCE_S):
            while not self._crashed:
                self._read()
                result = probe()
                if found := await result if inspect.isawaitable(result) else result:
                    return found
                await anyio.sleep(_POLL_S)
        shown = self._crashed[:1] or self._roots
        ends = [[line for line in self.lines if line.node == node][-100 // len(shown) :] for node in shown]
        output = "".join(f"\n[{line.node}] {line.text}" for end in ends for line in end)
        cause = "a rank crashed" if self._crashed else f"{PATIENCE_S} s have passed"
        raise KeelrackError(f"gave up waiting for {what}, as {cause}. The last output was:{output}")

    async def stepped(self, nodes: Sequence[str], times: int = 1, after: float = 0) -> None:
        what = f"training steps on {', '.join(nodes)}"
        await self.until(what, lambda: all(len(self.steps_of(node, after)) >= times for node in nodes))

    async def printed(self, pattern: str, times: int = 1) -> list[str]:
        """Wait for so many matches in the output, and give them as `re.findall` does."""

        def probe() -> list[str] | None:
            found = [match for line in self.lines for match in re.findall(pattern, line.text)]
            return found if len(found) >= times else None

        return await self.until(f"the output {pattern!r}", probe)

    def _kill(self, node: str) -> None:
        for process in self.freeze(node):
            with suppress(psutil.NoSuchProcess):
                process.kill()

    def _read(self) -> None:
        now = time.time()
        for node in self._roots:
            for path in sorted((self.folder / node).rglob("*.log")):
                whole = b""
                with suppress(FileNotFoundError), path.open("rb") as file:
                    key = (path.parent, os.fstat(file.fileno()).st_ino)  # a warm spare's log gets renamed
                    file.seek(offset := self._offsets.get(key, 0))
                    whole, newline, _ = file.read().rpartition(b"\n")
                    self._offsets[key] = offset + len(whole + newline)
                for text in whole.decode(errors="replace").splitlines():
                    self.lines.append(Printed(node, text, now))
                    if step := _STEP.match(text):
                        self.steps.append(PrintedStep(node, text, now, *map(int, step.groups())))
                    elif text.startswith("keelrack: the rank "):  # its keeper says how it ended
                        self._crashed.append(node)


def python(module: str, *args: str) -> tuple[str, ...]:
    return (sys.executable, "-m", module, *args)


def own_environment() -> dict[str, str]:
    """The user's settings of Keelrack and torchrun are meant for a real cluster."""
    return {name: value for name, value in os.environ.items() if not name.startswith(("KEELRACK_", "PET_"))}

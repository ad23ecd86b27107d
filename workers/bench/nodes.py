"""Process trees that stand for nodes on one machine: what they print, and how one is lost."""

import inspect
import re
import sys
import time
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple, TypeVar

import anyio
import psutil

from keelrack.events.errors import KeelrackError
from keelrack.workers.hosting.embedded.server import start_tethered, stop_tethered

T = TypeVar("T")

PATIENCE_S = 180
_POLL_S = 0.03
_STEP = re.compile(r"step (\d+): worker (\d+), process (\d+)")


class Line(NamedTuple):
    """`at` is when the line was first seen, by `time.time`."""

    node: str
    text: str
    at: float


class Step(NamedTuple):
    line: Line
    number: int
    worker: int
    process: int


class Nodes:
    """Each node has a folder of its name, and its output is every `.log` file under that."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.lines: list[Line] = []
        self.steps: list[Step] = []
        self._roots: dict[str, psutil.Process] = {}
        self._crashed: list[str] = []
        self._offsets: dict[Path, int] = {}

    @contextmanager
    def running(self, node: str, argv: Sequence[str], env: Mapping[str, str]) -> Iterator[None]:
        home = self.folder / node
        home.mkdir(parents=True)
        with (home / "output.log").open("wb") as output:
            process = start_tethered([*argv], home, output.fileno(), env=env)
        self._roots[node] = psutil.Process(process.pid)
        try:
            yield
        finally:
            self.kill(node)  # ranks would outlive an agent that was only asked to stop
            stop_tethered(process)

    def processes(self, node: str) -> list[psutil.Process]:
        with suppress(psutil.NoSuchProcess):
            return [self._roots[node], *self._roots[node].children(recursive=True)]
        return []

    def freeze(self, node: str) -> float:
        """Stop all its processes, and give the time. Its connections stay open, so no peer is told."""
        self._suspend(node)
        self._read()
        return time.time()

    def kill(self, node: str) -> None:
        """End all its processes at once. Its peers see their connections close."""
        for process in self._suspend(node):
            with suppress(psutil.NoSuchProcess):
                process.kill()

    def steps_of(self, node: str, after: float = 0) -> list[Step]:
        return [step for step in self.steps if step.line.node == node and step.line.at > after]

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
        await self.until(
            f"training steps on {', '.join(nodes)}",
            lambda: all(len(self.steps_of(node, after)) >= times for node in nodes),
        )

    async def standing_by(self) -> None:
        await self.until("a warm spare", lambda: any(line.text.endswith("stands by") for line in self.lines))

    async def in_mid_step(self, node: str) -> None:
        """Return about halfway through the node's next step, if that takes a tenth of a second."""
        await self.stepped([node], after=time.time())
        await self.stepped([node], after=time.time())  # the first may have been printed long before
        await anyio.sleep(_POLL_S)

    def _suspend(self, node: str) -> set[psutil.Process]:
        stopped: set[psutil.Process] = set()
        while more := [each for each in self.processes(node) if each not in stopped]:  # one may have forked
            for process in more:
                with suppress(psutil.NoSuchProcess):
                    process.suspend()
            stopped.update(more)
        return stopped

    def _read(self) -> None:
        now = time.time()
        for node in self._roots:
            for path in sorted((self.folder / node).rglob("*.log")):
                with path.open("rb") as file:
                    file.seek(offset := self._offsets.get(path, 0))
                    whole, newline, _ = file.read().rpartition(b"\n")
                self._offsets[path] = offset + len(whole + newline)
                for text in whole.decode(errors="replace").splitlines():
                    self.lines.append(line := Line(node, text, now))
                    if step := _STEP.match(text):
                        self.steps.append(Step(line, *map(int, step.groups())))
                    elif text.startswith("keelrack: the rank "):  # its keeper says how it ended
                        self._crashed.append(node)


def python(module: str, *args: str) -> tuple[str, ...]:
    return (sys.executable, "-m", module, *args)

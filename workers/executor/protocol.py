"""What an executor owes the framework."""

from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager
from typing import Protocol

from keelrack.events.jetstream.cluster import Cluster
from keelrack.events.schema import Command

Progress = Callable[[], Awaitable[None]]


class CommandError(Exception):
    """The command cannot be carried out. Give `node` only where that node is at fault.

    With `final`, the job can start on no node, and it fails without another try.
    """

    def __init__(self, reason: str, node: str | None = None, *, final: bool = False) -> None:
        super().__init__(reason)
        self.reason = reason
        self.node = node
        self.final = final


class Superseded(Exception):
    """Where the work runs, a later command for the job has been applied. Nothing is reported."""


class Executor(Protocol):
    async def execute(self, command: Command, progress: Progress) -> bool | None:
        """Return once the command's ranks run, and nothing of the job is left on its `leaving` nodes.

        The result says whether every rank had to start again. None leaves that unsaid.

        Commands of different jobs run at the same time. One of the same job with a higher generation
        cancels this call. Another executor process may have had this command or a later one, so the
        generation must be checked where the work runs.

        Call `progress` while there is real progress: it restarts the command's timeout. CommandError is
        reported at once as `command.failed`, and any other exception after a few more tries.
        """


# Called with the cluster; the executor's own background tasks live as long as the context.
OpenExecutor = Callable[[Cluster], AbstractAsyncContextManager[Executor]]

"""Finds the `#SBATCH` lines of a script, by the rules that `sbatch` follows."""

import re
import shlex
from collections.abc import Callable, Sequence
from typing import TypeVar

from keelrack.events.errors import BadInput
from keelrack.workers.intake.sbatch.options import (
    ALIASES,
    HARMLESS,
    SBATCH_FLAGS,
    SBATCH_SHORT,
    full_name,
    take_options,
    word_set,
)

T = TypeVar("T")

_MEANINGFUL = HARMLESS | word_set(
    "array begin chdir constraint container-image cpus-per-task dependency error exclude exclusive export "
    "gpus gpus-per-node gpus-per-socket gpus-per-task gres hold job-name no-requeue nodefile nodelist nodes "
    "ntasks ntasks-per-gpu ntasks-per-node open-mode output qos requeue reservation segment signal "
    "test-only time container"
)


class Directives:
    """A script's options. The last of each counts, and what nobody takes is left to be named."""

    def __init__(self, text: str, file: str, options: Sequence[str] = ()) -> None:
        """`options` are from a command line, and come last."""
        self._file = file
        self._found: dict[str, tuple[int, str]] = {}
        self.unread: list[str] = []
        in_header = True
        for number, line in enumerate(text.split("\n"), 1):
            if line.startswith("#SBATCH") and in_header:
                self._read(number, line.removeprefix("#SBATCH"))
            elif re.match(r"(?i)\s*#SBATCH\s+-", line):
                self.unread.append(f"line {number} (to Slurm, too, it is only a comment)")
            elif line.strip() and not line.lstrip().startswith("#"):
                in_header = False
        self._read(0, shlex.join(options))

    def take(self, name: str) -> str | None:
        """The option's value, which is empty for a flag, or None if it is not given."""
        return self.parsed(name, str)

    def parsed(self, name: str, parse: Callable[[str], T]) -> T | None:
        if name not in self._found:
            return None
        number, value = self._found.pop(name)
        try:
            return parse(value)
        except BadInput as error:
            raise BadInput(f"{self._where(number)}: --{name}: {error}") from None

    def rest(self) -> list[str]:
        return list(self._found)

    def _where(self, number: int) -> str:
        return f"{self._file}, line {number}" if number else "the command line"

    def _read(self, number: int, line: str) -> None:
        where = self._where(number)
        try:
            words = shlex.split(line, comments=True)
        except ValueError:
            raise BadInput(f"{where}: a quote or a backslash is left open") from None
        for name, value in take_options(words, SBATCH_SHORT, SBATCH_FLAGS):
            self._found[full_name(ALIASES.get(name, name), _MEANINGFUL)] = number, value
        if words and words[0].lower() in ("hetjob", "packjob"):
            raise BadInput(f"{where}: a job's nodes are all alike here; submit each part as a job")
        if words:
            raise BadInput(
                f"{where}: {words[0]!r} is not an option; write --name=value, and # before a remark"
            )

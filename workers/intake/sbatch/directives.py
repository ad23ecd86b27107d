"""Finds a script's options by the rules of `sbatch`: in its header, the environment and the command line."""

import re
import shlex
from collections.abc import Callable, Mapping
from typing import TypeVar

from keelrack.events.errors import BadInput
from keelrack.events.textfile import located
from keelrack.workers.intake.sbatch.options import (
    ALIASES,
    HARMLESS,
    SBATCH_FLAGS,
    SBATCH_SHORT,
    full_name,
    options_in,
    take_options,
    word_set,
    word_table,
)

T = TypeVar("T")

_MEANINGFUL = HARMLESS | word_set(
    "array begin chdir constraint container-image cpus-per-task dependency error exclude exclusive export "
    "gpus gpus-per-node gpus-per-socket gpus-per-task gres hold job-name no-requeue nodefile nodelist nodes "
    "ntasks ntasks-per-gpu ntasks-per-node open-mode output qos requeue reservation segment signal "
    "test-only time container"
)
# The variables that `sbatch` reads. Most are named after their option.
_VARIABLES = {
    f"SBATCH_{name.upper().replace('-', '_')}": name
    for name in sorted(
        word_set(
            "account acctg-freq batch clusters constraint container core-spec cpus-per-gpu delay-boot "
            "distribution error exclusive export get-user-env gpu-bind gpu-freq gpus gpus-per-node "
            "gpus-per-task gres gres-flags hint input job-name mem-bind mem-per-cpu mem-per-gpu network "
            "no-kill no-requeue open-mode output overcommit partition profile qos requeue reservation signal "
            "spread-job thread-spec threads-per-core use-min-nodes wait wait-all-nodes wckey"
        )
    )
} | word_table(
    "SBATCH_ARRAY_INX:array SBATCH_MEM_PER_NODE:mem SBATCH_REQ_SWITCH:switches SBATCH_SEGMENT_SIZE:segment "
    "SBATCH_TIMELIMIT:time SLURM_CLUSTERS:clusters"
)


class Directives:
    """A script's options. The last of each counts, and what nobody takes is left to be named."""

    def __init__(self, text: str, file: str, shell: Mapping[str, str], typed: Mapping[str, str]) -> None:
        """The `shell`'s variables override the script, and the options that were `typed` override both."""
        self._found: dict[str, tuple[str, str]] = {}
        self.unread: list[str] = []
        in_header = True
        for number, line in enumerate(text.split("\n"), 1):
            if line.startswith("#SBATCH") and in_header:
                with located(where := f"{file}, line {number}"):
                    self._add(where, _options_of(line.removeprefix("#SBATCH")))
            elif re.match(r"(?i)\s*#SBATCH\s+-", line):
                self.unread.append(f"line {number} (to Slurm, too, it is only a comment)")
            elif line.strip() and not line.lstrip().startswith("#"):
                in_header = False
        for variable, name in _VARIABLES.items():
            self._add(variable, options_in(shell, {variable: name}, SBATCH_FLAGS))
        self._add("the command line", typed)

    def take(self, name: str) -> str | None:
        """The option's value, which is empty for a flag, or None if it is not given."""
        return self.parsed(name, str)

    def parsed(self, name: str, parse: Callable[[str], T]) -> T | None:
        if name not in self._found:
            return None
        where, value = self._found.pop(name)
        with located(f"{where}: --{name}"):
            return parse(value)

    def source(self, name: str) -> str:
        """For a message about an option that the user may not know they gave."""
        where, _ = self._found.get(name, ("", ""))
        return f" (it comes from ${where})" if where in _VARIABLES else ""

    def rest(self) -> list[str]:
        return list(self._found)

    def _add(self, where: str, options: Mapping[str, str]) -> None:
        for spelled, value in options.items():
            name = full_name(ALIASES.get(spelled, spelled), _MEANINGFUL)
            if name == "requeue":  # it is the default
                self._found.pop("no-requeue", None)
            else:
                self._found[name] = where, value


def _options_of(line: str) -> dict[str, str]:
    try:
        words = shlex.split(line, comments=True)
    except ValueError:
        raise BadInput("a quote or a backslash is left open") from None
    options = dict(take_options(words, SBATCH_SHORT, SBATCH_FLAGS))
    if words and words[0].lower() in ("hetjob", "packjob"):
        raise BadInput("a job's nodes are all alike here; submit each part as a job")
    if words:
        raise BadInput(f"{words[0]!r} is not an option; write --name=value, and # before a remark")
    return options

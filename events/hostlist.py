"""Slurm's host lists, such as `n[08-10,15],login`. The libraries for them are GPL, so they are read here."""

import re
from collections.abc import Iterable
from itertools import groupby, product

from keelrack.events.errors import BadInput
from keelrack.events.schema import limits

_RANGE_HOSTS = 65_536  # Slurm's own limit
_FILE_HOSTS = limits.CLUSTER_NODES * limits.LEVELS  # `scontrol` names a node again at each level
_PATTERN = re.compile(r"(?:[^\s,\[\]]++|\[[^\[\]]*+\])++")
_BRACKET = re.compile(r"\[([^\[\]]*)\]")
_RANGE = re.compile(r"\s*+([0-9]{1,18})(?:\s*+-\s*+([0-9]{1,18}))?\s*+")


def expand(hostlist: str) -> list[str]:
    """Every name, in order. Raises BadInput, saying what is wrong."""
    if ";" in hostlist:
        raise BadInput(f"{_short(hostlist)} holds a semicolon; a host list is separated by commas")
    if set(_BRACKET.sub("", hostlist)) & set("[]"):
        raise BadInput(f"the brackets of {_short(hostlist)} do not pair up; is the line cut off?")
    names: list[str] = []
    for pattern in _PATTERN.finditer(hostlist):
        pieces = _BRACKET.split(pattern[0])
        brackets = [_ranges(piece) for piece in pieces[1::2]]
        hosts, longest = 1, sum(map(len, pieces[::2]))
        for ranges in brackets:  # all is counted before any name is made
            hosts = min(hosts * sum(len(numbers) for numbers, _ in ranges), limits.CLUSTER_NODES + 1)
            longest += max(max(width, len(str(numbers[-1]))) for numbers, width in ranges)
        if len(names) + hosts > limits.CLUSTER_NODES:
            raise BadInput(f"{_short(hostlist)} names more than {limits.CLUSTER_NODES:,} hosts")
        if longest > limits.NAME_BYTES:
            raise BadInput(f"{_short(pattern[0])} makes a name that is over {limits.NAME_BYTES} bytes")
        choices = [[piece] for piece in pieces]
        choices[1::2] = [
            [str(n).zfill(width) for numbers, width in each for n in numbers] for each in brackets
        ]
        names += map("".join, product(*choices))
    return names


class HostLists:
    """Expands the host lists of one file, which have a limit together as well as each by itself."""

    def __init__(self) -> None:
        self._hosts = 0

    def expand(self, lists: str | list[str] | None) -> tuple[str, ...]:
        names = tuple(expand(",".join(lists) if isinstance(lists, list) else lists or ""))
        self._hosts += len(names)
        if self._hosts > _FILE_HOSTS:
            raise BadInput(f"the file's host lists together name more than {_FILE_HOSTS:,} hosts")
        return names


def compress(names: Iterable[str]) -> list[str]:
    """Patterns that expand to these names, in their order.

    sbatch jobs carry this function to their nodes, so it needs only Python 3.9, `re` and `groupby`.
    """
    patterns = []
    split = (re.findall(r"(?s)\A(.*?)([0-9]{0,18})\Z", name)[0] for name in names)
    for (stem, numbered), group in groupby(split, lambda each: (each[0], bool(each[1]))):
        numbers = [number for _, number in group]
        if len(numbers) == 1 or not numbered:
            patterns += [stem + number for number in numbers]
            continue
        runs = [numbers[:1]]  # each has its first number, and its last if that is another
        for number in numbers[1:]:
            if number == str(int(runs[-1][-1]) + 1).zfill(len(runs[-1][0])):
                runs[-1][1:] = [number]
            else:
                runs.append([number])
        patterns.append(f"{stem}[{','.join(map('-'.join, runs))}]")
    return patterns


def natural_order(name: str) -> tuple[object, str]:
    """A sort key under which n2 comes before n10. The name itself settles a tie, as of n01 and n1."""
    from natsort import natsort_key  # slow to load, and most commands never sort

    return natsort_key(name), name


def _ranges(bracket: str) -> list[tuple[range, int]]:
    """Each range in a bracket, with the width that its numbers are padded to."""
    if bracket.count(",") >= limits.CLUSTER_NODES:
        raise BadInput(f"{_short(bracket)} names more than {limits.CLUSTER_NODES:,} hosts")
    ranges = []
    for text in bracket.split(","):
        if not (found := _RANGE.fullmatch(text)):
            raise BadInput(f"[{text[:40]}] is not a number or a range of numbers such as [01-18]")
        low, high = int(found[1]), int(found[2] or found[1])
        if high < low:
            raise BadInput(f"the range [{text}] runs backwards")
        if high - low >= _RANGE_HOSTS:
            raise BadInput(f"the range [{text}] holds more than {_RANGE_HOSTS:,} hosts")
        ranges.append((range(low, high + 1), len(found[1])))
    return ranges


def _short(hostlist: str) -> str:
    return repr(hostlist if len(hostlist) <= 60 else f"{hostlist[:25]}...{hostlist[-25:]}")

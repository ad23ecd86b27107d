"""How Slurm writes lists of nodes, counts of tasks and the names of output files."""

import os
import re
from collections.abc import Mapping, Sequence
from itertools import groupby


class Refusal(Exception):
    """Why a stand-in for one of Slurm's commands cannot do as it is asked."""


def names_in(hostlist: str) -> list[str]:
    """From `n[08-10,15],login`."""
    names = []
    for pattern in re.findall(r"(?:[^\s,\[]|\[[^\]]*\])+", hostlist):
        if not (found := re.fullmatch(r"([^\[]*)\[([0-9,-]+)\](.*)", pattern)):
            names.append(pattern)
            continue
        for span in found[2].split(","):
            low, _, high = span.partition("-")
            for number in range(int(low), int(high or low) + 1):
                names += names_in(f"{found[1]}{number:0{len(low)}}{found[3]}")
    return names


def hostlist_of(names: Sequence[str]) -> str:
    """In the order given, which is that of the ranks."""
    parts = []
    split = [re.findall(r"(?s)\A(.*?)([0-9]*)\Z", name)[0] for name in names]
    for (stem, numbered), group in groupby(split, lambda each: (each[0], bool(each[1]))):
        spans: list[list[str]] = []
        for _, digits in group:
            if numbered and spans and digits == f"{int(spans[-1][-1]) + 1:0{len(spans[-1][0])}}":
                spans[-1][1:] = [digits]
            else:
                spans.append([digits])
        ranges = ",".join(map("-".join, spans))
        parts += (
            [stem + each[0] for each in spans] if ranges.isdigit() or not numbered else [f"{stem}[{ranges}]"]
        )
    return ",".join(parts)


def counts_of(counts: Sequence[int]) -> str:
    """Such as `2(x3),1`."""
    runs = [(count, len(list(group))) for count, group in groupby(counts)]
    return ",".join(f"{count}(x{times})" if times > 1 else str(count) for count, times in runs)


def spread(tasks: int, nodes: int) -> list[int]:
    return [tasks // nodes + (node < tasks % nodes) for node in range(nodes)]


def open_output(pattern: str, env: Mapping[str, str], append: bool) -> int:
    """A descriptor for the file that a pattern such as `logs/%x-%j.out` names."""
    job, step = env["SLURM_JOB_ID"], env.get("SLURM_STEP_ID")
    values = {
        "%": "%",
        "A": env.get("SLURM_ARRAY_JOB_ID", job),
        "a": env.get("SLURM_ARRAY_TASK_ID", "4294967294"),
        "j": job,
        "J": f"{job}.{step}" if step else job,
        "s": step or "batch",
        "N": env["SLURMD_NODENAME"].split(".")[0],
        "n": env["SLURM_NODEID"],
        "t": env["SLURM_PROCID"],
        "u": env["SLURM_JOB_USER"],
        "x": env["SLURM_JOB_NAME"],
    }

    def filled(found: "re.Match[str]") -> str:
        value = values[found[2]]
        return value.zfill(int(found[1] or 0)) if value.isdigit() else value

    path = os.devnull if pattern == "none" else re.sub(r"%([0-9]?)([%AajJsNntux])", filled, pattern)
    os.makedirs(os.path.dirname(path) or ".", exist_ok=True)
    return os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND | (0 if append else os.O_TRUNC), 0o666)

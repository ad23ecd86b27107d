"""`scontrol`, `squeue`, `sinfo` and `scancel`, as far as they concern the job that calls them."""

import os
import re
import signal
import time
from collections.abc import Callable

from keelrack.workers.intake.sbatch.inside.layout import hostlist_of
from keelrack.workers.intake.sbatch.inside.link import Message
from keelrack.workers.intake.sbatch.options import clock_time, formatted, names_in, take_options, word_set

Ask = Callable[..., None]

# For each command: the letter of a format, the name in `--Format`, and the column's title.
_COLUMNS = {
    "squeue": "i:JobID:JOBID A:JobID:JOBID P:Partition:PARTITION j:Name:NAME u:UserName:USER "
    "t:StateCompact:ST "
    "T:State:STATE M:TimeUsed:TIME D:NumNodes:NODES R:ReasonList:NODELIST(REASON) N:NodeList:NODELIST "
    "l:TimeLimit:TIME_LIMIT L:TimeLeft:TIME_LEFT S:StartTime:START_TIME e:EndTime:END_TIME a:Account:ACCOUNT "
    "B:BatchHost:EXEC_HOST Z:WorkDir:WORK_DIR",
    "sinfo": "P:Partition:PARTITION R:Partition:PARTITION a:Available:AVAIL l:Time:TIMELIMIT D:Nodes:NODES "
    "t:NodeState:STATE T:StateLong:STATE N:NodeList:NODELIST n:NodeHost:HOSTNAMES o:NodeAddr:NODE_ADDR "
    "c:CPUs:CPUS G:Gres:GRES",
}
_USUAL = {"squeue": "%.18i %.9P %.8j %.8u %.2t %.10M %.6D %R", "sinfo": "%9P %.5a %.10l %.6D %.6t %N"}
_SHORT_OF_LISTS = {"h": "noheader", "o": "format", "O": "Format", "j": "job", "n": "nodes", "N": "Node"}


def _facts(settings: Message) -> dict[str, str]:
    env, now = os.environ, time.time()
    start, end = int(env["SLURM_JOB_START_TIME"]), int(env.get("SLURM_JOB_END_TIME", 0))

    def short(seconds: float) -> str:
        return re.sub(r"\A(00:)?0?", "", clock_time(seconds))

    return {
        **dict.fromkeys(("JobID", "JobId"), env["SLURM_JOB_ID"]),
        **dict.fromkeys(("Name", "JobName"), env["SLURM_JOB_NAME"]),
        **dict.fromkeys(("State", "JobState"), "RUNNING"),
        **dict.fromkeys(("NodeList", "ReasonList"), env["SLURM_JOB_NODELIST"]),
        **dict.fromkeys(("NumNodes", "Nodes"), env["SLURM_JOB_NUM_NODES"]),
        "UserName": env["SLURM_JOB_USER"],
        "UserId": f"{env['SLURM_JOB_USER']}({os.getuid()})",
        "Account": env.get("SLURM_JOB_ACCOUNT", "(null)"),
        "Partition": env["SLURM_JOB_PARTITION"],
        "StateCompact": "R",
        "Restarts": env.get("SLURM_RESTART_COUNT", "0"),
        "RunTime": clock_time(now - start),
        "TimeUsed": short(now - start),
        "TimeLimit": short(end - start) if end else "UNLIMITED",
        "Limit": clock_time(end - start) if end else "UNLIMITED",
        "TimeLeft": short(end - now) if end else "UNLIMITED",
        "StartTime": time.strftime("%Y-%m-%dT%H:%M:%S", time.localtime(start)),
        "EndTime": time.strftime("%Y-%m-%dT%H:%M:%S", time.localtime(end)) if end else "Unknown",
        "BatchHost": settings["names"][0],
        "Command": settings["file"],
        "WorkDir": settings["workdir"],
        "StdOut": settings["stdout"],
        "StdErr": settings["stderr"],
        "CPUs": env["SLURM_CPUS_ON_NODE"],
        "Gres": f"gpu:{settings['gpus']}",
        "Available": "up",
        "Time": "infinite",
        "NodeState": "alloc",
        "StateLong": "allocated",
    }


def _require_ours(jobs: str) -> None:
    env = os.environ
    ours = (env["SLURM_JOB_ID"], f"{env.get('SLURM_ARRAY_JOB_ID')}_{env.get('SLURM_ARRAY_TASK_ID')}")
    if jobs not in ours:
        raise ValueError(f"inside a job it knows only of that job, {ours[0]}")


def scontrol(words: list[str], settings: Message, ask: Ask) -> None:
    plain = [word for word in words if not word.startswith("-")]
    verb, what, argument = [*re.split("[= ]", " ".join(plain), maxsplit=2), "", "", ""][:3]
    what, facts = what.lower(), _facts(settings)
    if verb == "requeue":
        _require_ours(argument or what)
        ask("requeue")
    elif verb == "show" and what.startswith("hostn"):
        print("\n".join(names_in(argument or facts["NodeList"])))
    elif verb == "show" and what.startswith("hostlist"):
        print(hostlist_of(sorted(names_in(argument)) if "sorted" in what else names_in(argument)))
    elif verb == "show" and what.startswith("job"):
        _require_ours(argument or facts["JobId"])
        rows = "JobId JobName|UserId|Account|JobState|Restarts|RunTime TimeLimit|StartTime EndTime|Partition"
        rows += "|NodeList|BatchHost|NumNodes|Command|WorkDir|StdErr|StdOut"
        facts["TimeLimit"] = facts["Limit"]
        lines = (" ".join(f"{name}={facts[name]}" for name in row.split()) for row in rows.split("|"))
        print((" " if {"-o", "--oneliner"} & {*words} else "\n   ").join(lines))
    elif verb == "show" and what.startswith("node"):
        for name, address in _nodes(settings, argument):
            print(f"NodeName={name} CPUTot={facts['CPUs']}\n   Gres={facts['Gres']}")
            print(f"   NodeAddr={address} NodeHostName={name}\n   State=ALLOCATED\n")
    else:
        raise ValueError("inside a job it knows `requeue`, and `show` of hostnames, hostlist, job and node")


def _nodes(settings: Message, hostlist: str) -> list[tuple[str, str]]:
    wanted = names_in(hostlist) or settings["names"]
    return [(name, settings["addresses"][n]) for n, name in enumerate(settings["names"]) if name in wanted]


def listing(command: str, words: list[str], settings: Message) -> None:
    """`squeue` has a row for the job. `sinfo` has one for its nodes together, or one for each."""
    options = dict(take_options(words, _SHORT_OF_LISTS, word_set("noheader Node me local")))
    columns = [each.split(":") for each in _COLUMNS[command].split()]
    layout, rows = options.get("format", _USUAL[command]), [_facts(settings)]
    if "Format" in options:
        letters = {name.lower(): letter for letter, name, _ in columns}
        fields = (each.lower().partition(":") for each in options["Format"].split(","))
        layout = "".join(f"%{size if colon else 20}{letters.get(name, '?')}" for name, colon, size in fields)
    if command == "squeue":
        _require_ours(options.get("job", options.get("jobs", "")))
    elif "Node" in options or "nodes" in options or re.search(r"%[.0-9]*[no]", layout):
        rows = [
            rows[0] | {"NodeList": name, "NodeHost": name, "NodeAddr": address, "Nodes": "1"}
            for name, address in _nodes(settings, options.get("nodes", ""))
        ]
    names = {letter: name for letter, name, _ in columns}
    titles = [] if "noheader" in options else [{letter: title for letter, _, title in columns}]
    for row in (*titles, *({letter: row.get(name, "") for letter, name in names.items()} for row in rows)):
        print(formatted(layout, row))


def scancel(words: list[str], ask: Ask) -> None:
    options = dict(take_options(words, {"s": "signal", "b": "batch", "f": "full"}, word_set("batch full")))
    _require_ours(" ".join(words))
    name = options.get("signal", "KILL").upper().removeprefix("SIG")
    number = int(name) if name.isdigit() else getattr(signal, f"SIG{name}", None)
    if number is None:
        raise ValueError(f"there is no signal {name}")
    if number == signal.SIGKILL:
        ask("cancel")
    else:
        to_script = bool(options.keys() & {"batch", "full"})
        ask("signal", number=number, script=to_script, steps="batch" not in options)

"""Options, times, host lists and formats as Slurm spells them. This module travels with `inside`."""

import re
from collections.abc import Collection, Iterator, Mapping

from keelrack.events.errors import BadInput
from keelrack.events.times import slurm_seconds


def word_set(text: str) -> frozenset[str]:
    return frozenset(text.split())


def word_table(text: str) -> dict[str, str]:
    return dict(pair.split(":") for pair in text.split())


_SHORT = word_table(
    "A:account B:extra-node-info b:begin C:constraint c:cpus-per-task D:chdir d:dependency e:error "
    "F:nodefile G:gpus H:hold i:input J:job-name k:no-kill L:licenses M:clusters m:distribution N:nodes "
    "n:ntasks O:overcommit o:output p:partition Q:quiet q:qos S:core-spec s:oversubscribe t:time "
    "v:verbose W:wait w:nodelist x:exclude"
)
SBATCH_SHORT = _SHORT | word_table("a:array")
SRUN_SHORT = _SHORT | word_table("E:preserve-env K:kill-on-bad-exit l:label r:relative u:unbuffered")

# These take no value, or take one only after `=`. Every other option takes the next word.
_FLAGS = (
    "contiguous exclusive hold nice no-kill overcommit oversubscribe propagate quiet reboot spread-job "
    "test-only use-min-nodes verbose"
)
_CONTAINER_FLAGS = word_set(
    "container-mount-home container-readonly container-remap-root container-writable "
    "no-container-entrypoint no-container-mount-home no-container-remap-root"
)
SBATCH_FLAGS = word_set(f"{_FLAGS} get-user-env ignore-pbs no-requeue parsable requeue wait")
SRUN_FLAGS = (
    word_set(
        f"{_FLAGS} exact kill-on-bad-exit label multi-prog overlap preserve-env pty unbuffered "
        "quit-on-interrupt container-entrypoint"
    )
    | _CONTAINER_FLAGS
)
ALIASES = {"tasks-per-node": "ntasks-per-node", "tasks": "ntasks", "workdir": "chdir", "gpu": "gpus"}
# Options that change nothing about which tasks run, or what they compute.
HARMLESS = word_set(
    "account acctg-freq comment contiguous core-spec cores-per-socket cpu-freq cpus-per-gpu extra-node-info "
    "gpu-freq gres-flags hint mail-type mail-user mem mem-bind mem-per-cpu mem-per-gpu mincpus network nice "
    "no-kill ntasks-per-core ntasks-per-socket overcommit oversubscribe parsable partition profile propagate "
    "quiet sockets-per-node spread-job switches threads-per-core time-min tmp verbose wait-all-nodes wckey"
)
SRUN_HARMLESS = HARMLESS | word_set(
    "accel-bind constraint cpu-bind jobid preserve-env pty qos quit-on-interrupt"
)
CONTAINER_HARMLESS = _CONTAINER_FLAGS | {"container-env"}
SRUN_READ = word_set(
    "container-image container-mounts container-name container-workdir "
    "chdir cpus-per-task distribution error exact exclude exclusive export gpu-bind gpus gpus-per-node "
    "gpus-per-task gres input job-name kill-on-bad-exit label nodelist nodes ntasks ntasks-per-node "
    "open-mode output overlap relative time unbuffered wait"
)


def image_name(text: str) -> str:
    """Pyxis writes `nvcr.io#nvidia/pytorch:25.01`, and sometimes `docker://` before it."""
    return text if text.startswith(("/", ".")) else text.removeprefix("docker://").replace("#", "/")


def time_limit_s(text: str) -> int:
    """0 stands for no limit, as it does in Slurm."""
    return 0 if text.lower() in ("unlimited", "infinite", "-1") else slurm_seconds(text)


def clock_time(seconds: float) -> str:
    """As `HH:MM:SS` or `D-HH:MM:SS`."""
    days, rest = divmod(max(0, int(seconds)), 86_400)
    return f"{days}-" * bool(days) + f"{rest // 3600:02}:{rest // 60 % 60:02}:{rest % 60:02}"


def formatted(layout: str, row: Mapping[str, str]) -> str:
    """A line of `squeue` or `sinfo`, from a layout such as `%.18i %j` and the value of each letter."""

    def cell(found: "re.Match[str]") -> str:
        if found[3] not in row:
            raise BadInput(f"a format can have no {found[0]!r} here, only %{' %'.join(row)}")
        value, width = row[found[3]], int(found[2] or 0)
        return (value.rjust if found[1] else value.ljust)(width)[: width or None]

    return re.sub(r"%(\.?)([0-9]{0,4})(.?)", cell, layout)


def take_options(words: list[str], short: dict[str, str], flags: frozenset[str]) -> Iterator[tuple[str, str]]:
    """Each leading option by its long name, with its value. It removes them from `words`."""
    while words and words[0].startswith("-") and words[0] != "-":
        word = words.pop(0)
        if word == "--":
            return
        if word.startswith("--"):
            name, attached, value = word[2:].partition("=")
            name = name.replace("_", "-")
            if not attached:  # a flag that is cut short must not take the command for its value
                name = full_name(name, flags)
        else:
            name, attached, value = short.get(word[1], word[1]), word[2:], word[2:].removeprefix("=")
            if name in flags and value[:1].isalpha():  # as in -ul
                words.insert(0, f"-{value}")
                value = ""
        if not attached and name not in flags and words and not words[0].startswith("--"):
            value = words.pop(0)
        yield name, value


def options_in(env: Mapping[str, str], variables: dict[str, str], flags: frozenset[str]) -> dict[str, str]:
    """The options that these variables set. As in Slurm, a flag is set by "", "yes" or a number above 0."""
    found = {name: env[variable] for variable, name in variables.items() if variable in env}
    return {
        name: "" if name in flags else value
        for name, value in found.items()
        if (re.fullmatch(r"(?i)|yes|user|mcs|0*[1-9][0-9]*", value) if name in flags else value)
    }


def full_name(name: str, known: Collection[str]) -> str:
    """Slurm takes any start of an option's name that fits only one, as in `--ntasks-per-no`."""
    fitting = [each for each in known if each.startswith(name)]
    return fitting[0] if len(fitting) == 1 and len(name) > 2 else name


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

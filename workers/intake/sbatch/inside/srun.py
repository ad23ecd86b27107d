"""`srun`: asks the head for a step, and stands for its tasks until they have all ended."""

import os
import queue
import re
import resource
import signal
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress

from keelrack.workers.intake.sbatch.inside.containers import contained
from keelrack.workers.intake.sbatch.inside.link import (
    CHUNK_BYTES,
    WINDOW_CHUNKS,
    JobLink,
    Message,
    in_background,
    write_all,
)
from keelrack.workers.intake.sbatch.inside.node import is_per_task, open_output
from keelrack.workers.intake.sbatch.options import (
    ALIASES,
    CONTAINER_HARMLESS,
    SRUN_FLAGS,
    SRUN_HARMLESS,
    SRUN_READ,
    SRUN_SHORT,
    full_name,
    options_in,
    take_options,
    time_limit_s,
    word_table,
)

_KILL_WAIT_S = 30.0  # Slurm's default
_VARIABLES = word_table(
    "SLURM_DISTRIBUTION:distribution SLURM_EXACT:exact SLURM_EXCLUSIVE:exclusive SLURM_EXPORT_ENV:export "
    "SRUN_EXPORT_ENV:export SLURM_GRES:gres SLURM_KILL_BAD_EXIT:kill-on-bad-exit SLURM_LABELIO:label "
    "SLURM_MPI_TYPE:mpi SLURM_OPEN_MODE:open-mode SLURM_OVERLAP:overlap SLURM_STDERRMODE:error "
    "SLURM_STDINMODE:input SLURM_STDOUTMODE:output SLURM_TIMELIMIT:time SLURM_UNBUFFEREDIO:unbuffered "
    "SLURM_WAIT:wait SLURM_WORKING_DIR:chdir SRUN_CPUS_PER_TASK:cpus-per-task SLURM_EPILOG:epilog "
    "SLURM_PROLOG:prolog SLURM_TASK_EPILOG:task-epilog SLURM_TASK_PROLOG:task-prolog SRUN_CONTAINER:container"
)
_LIMITS = [value for name, value in vars(resource).items() if name.startswith("RLIMIT_")]
_PASSED_ON = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2)


def run_step(link: JobLink, words: list[str], settings: Message) -> int:
    options = _srun_options(words, settings["ignore"])
    if not words:
        raise ValueError("no command is given")
    output, source = options.get("output", ""), options.get("input", "all")
    reader = source if source in ("all", "none") or source.isdigit() else "all"
    os.umask(umask := os.umask(0))
    task = {
        "argv": contained(words, options, settings),
        "cwd": os.path.abspath(options.get("chdir", ".")),
        "umask": umask,
        "limits": [(each, resource.getrlimit(each)[0]) for each in _LIMITS],
        "output": output,
        "error": options.get("error", output),
        "append": options.get("open-mode") == "append",
        "reader": reader,
    }
    source_file = 0 if source == reader else os.open(source, os.O_RDONLY)
    srun = _Srun(link, options, task)  # which refuses a bad time before any task has started
    link.send("step", options=options, env=_exported(options.get("export", "ALL")), task=task)
    return srun.follow(None if reader == "none" else source_file)


def _srun_options(words: list[str], ignore: list[str]) -> dict[str, str]:
    options, given = {}, dict(take_options(words, SRUN_SHORT, SRUN_FLAGS))
    for typed, value in (options_in(os.environ, _VARIABLES, SRUN_FLAGS) | given).items():
        name = full_name(ALIASES.get(typed, typed), SRUN_READ | SRUN_HARMLESS)
        harmless = name in SRUN_HARMLESS | CONTAINER_HARMLESS or (name, value) == ("mpi", "none")
        harmless |= "container" in name and "container" in ignore
        if name in SRUN_READ:
            options[name] = value
        elif not (harmless or name in ignore):
            variables = [each for each in _VARIABLES if _VARIABLES[each] == typed and typed not in given]
            what = f"--{name} (it comes from ${variables[0]})" if variables else f"--{name}"
            raise ValueError(f"{what} has no counterpart here; to do without, submit with --ignore {name}")
    if not re.match(r"block|cyclic|arbitrary|\*|$", options.get("distribution", "")):
        raise ValueError("--distribution can be block, cyclic or arbitrary")
    if "nodelist" not in options and (hostfile := os.environ.get("SLURM_HOSTFILE")):
        options |= {"nodelist": os.path.abspath(hostfile), "distribution": "arbitrary"}
    if "/" in options.get("nodelist", ""):
        with open(options["nodelist"]) as file:  # `n1*2` stands for n1, n1
            hosts = re.sub("#.*", "", file.read())
        options["nodelist"] = re.sub(r"([^\s,]+)\*([0-9]+)", lambda each: f"{each[1]} " * int(each[2]), hosts)
    return options


def _exported(text: str) -> dict[str, str]:
    """The variables that `--export` gives the tasks. The job's key is never sent."""
    entries = re.findall(r"""(?:[^,'"]|'[^']*'|"[^"]*")+""", text)
    named = {entry.upper() if entry.lower() == "all" else entry for entry in entries}
    env = {
        name: value
        for name, value in os.environ.items()
        if "ALL" in named or name in named or name.startswith("SLURM")
    }
    pairs = (entry.split("=", 1) for entry in entries if "=" in entry)
    env |= {name: re.sub(r"""(?s)\A(['"])(.*)\1\Z""", r"\2", value) for name, value in pairs}
    env.pop("KEELRACK_JOB_KEY", None)
    return env


class _Srun:
    def __init__(self, link: JobLink, options: dict[str, str], task: Message) -> None:
        self._link, self._options, self._task = link, options, task
        self._events: queue.SimpleQueue[tuple[Message, bytes]] = queue.SimpleQueue()
        self._names: dict[int, str] = {}  # of the nodes that have not finished
        self._unfed: dict[int, int] = {}
        self._fed = threading.Condition()
        self._files = {1: 1, 2: 2}
        self._unfinished_lines: dict[tuple[int, int], bytes] = {}
        self._limit_s, self._wait_s = time_limit_s(options.get("time", "0")), int(options.get("wait", 0))
        self._width = 1
        self._code = 0
        self._ending = False

    def follow(self, source: "int | None") -> int:
        for number in _PASSED_ON:
            signal.signal(number, lambda n, _: self._events.put(({"do": "signalled", "number": n}, b"")))
        in_background(self._listen)
        while True:
            message, data = self._events.get()
            if (do := message["do"]) == "refused":
                raise ValueError(message["reason"])
            if do == "begun":
                self._begin(message, source)
            elif do == "signalled":
                self._pass_on(message["number"])
            elif do == "output":
                self._write(message["task"], message["stream"], data)
                self._link.send("written", rank=message["rank"])
            elif do == "exited":
                self._note_exit(message)
            elif do == "finished":
                del self._names[message["rank"]]
                if not self._names:
                    for task, stream in list(self._unfinished_lines):
                        self._write(task, stream, b"")
                    return self._code

    def _listen(self) -> None:
        """Apart from the writing, so that a slow reader of this step's output holds up no other step."""
        for message, data in self._link:
            with self._fed:
                if message["do"] == "begun":
                    self._unfed = {rank: 0 for rank, _ in message["nodes"]}
                elif message["do"] == "fed" and message["rank"] in self._unfed:
                    self._unfed[message["rank"]] -= 1
                elif message["do"] == "finished":
                    del self._unfed[message["rank"]]
                self._fed.notify()
            self._events.put((message, data))
        self._events.put(({"do": "refused", "reason": "the job has ended"}, b""))

    def _begin(self, message: Message, source: "int | None") -> None:
        env, patterns = message["env"], {1: self._task["output"], 2: self._task["error"]}
        self._names, self._width = dict(message["nodes"]), len(str(int(env["SLURM_NTASKS"]) - 1))
        own = {each for each in patterns.values() if each not in ("", "all") and not is_per_task(each)}
        opened = {pattern: open_output(pattern, env, self._task["append"]) for pattern in own}
        self._files = {stream: opened.get(pattern, stream) for stream, pattern in patterns.items()}
        if source is not None:
            in_background(self._send_input, source)
        if self._limit_s:
            in_background(_after, self._limit_s, self._end)

    def _send_input(self, source: int) -> None:
        with suppress(OSError):
            while data := os.read(source, CHUNK_BYTES):
                with self._fed:
                    self._fed.wait_for(lambda: all(count < WINDOW_CHUNKS for count in self._unfed.values()))
                    self._unfed = {rank: count + 1 for rank, count in self._unfed.items()}
                self._link.send("input", data)
        self._link.send("input")

    def _write(self, task: int, stream: int, data: bytes) -> None:
        """In whole lines, so that tasks do not cut into each other's. Empty `data` ends the stream."""
        text, labelled = self._unfinished_lines.pop((task, stream), b"") + data, "label" in self._options
        end = max(text.rfind(b"\n"), text.rfind(b"\r")) + 1
        if data and len(text) - end < CHUNK_BYTES and (labelled or "unbuffered" not in self._options):
            text, self._unfinished_lines[task, stream] = text[:end], text[end:]
        if labelled:
            label = b"%*d: " % (self._width, task)
            text = b"".join(label + line for line in re.findall(rb"[^\n]*\n|[^\n]+", text))
        try:
            write_all(self._files[stream], text)
        except BrokenPipeError:
            self._end()

    def _note_exit(self, message: Message) -> None:
        code = message["code"]
        self._code = max(self._code, code if code >= 0 else 128 - code)
        if code:
            how = f"Exited with exit code {code}" if code > 0 else signal.strsignal(-code)
            where = f"{self._names[message['rank']]}: task {message['task']}"
            print(f"srun: error: {where}: {how}", file=sys.stderr)
        if code and self._options.get("kill-on-bad-exit", "0") != "0":
            self._end()
        if self._wait_s:  # it counts from the first task's end
            in_background(_after, self._wait_s, self._end)
            self._wait_s = 0

    def _pass_on(self, number: int) -> None:
        self._link.send("signal", number=number)

    def _end(self) -> None:
        if not self._ending:
            self._ending = True
            self._pass_on(signal.SIGTERM)
            in_background(_after, _KILL_WAIT_S, lambda: self._pass_on(signal.SIGKILL))


def _after(seconds: float, work: Callable[[], None]) -> None:
    time.sleep(seconds)
    work()

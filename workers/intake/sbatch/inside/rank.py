"""What each rank does from its start to its end. The first also runs the script.

A rank ends only when the head says so, when it is stopped and its tasks have ended, or when the head has
long been gone. So the job's exit code is the script's, and no task's last output is lost.
"""

import ipaddress
import json
import os
import queue
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from itertools import cycle
from pathlib import Path
from typing import IO, Any

from keelrack.workers.intake.sbatch.inside.head import Head
from keelrack.workers.intake.sbatch.inside.layout import Allocation, spread
from keelrack.workers.intake.sbatch.inside.link import (
    CHUNK_BYTES,
    JobLink,
    Message,
    in_background,
    job_ports,
    write_all,
)
from keelrack.workers.intake.sbatch.inside.node import TaskHost, open_output, signal_group
from keelrack.workers.intake.sbatch.inside.questions import listing, scancel, scontrol
from keelrack.workers.intake.sbatch.inside.srun import run_step
from keelrack.workers.intake.sbatch.inside.variables import job_variables

_COMMANDS = ("srun", "scontrol", "squeue", "sinfo", "scancel")
_ORPHAN_S = 60.0  # by then the scheduler has usually heard of the first node's death
_SAVE_S = 30.0
_LEAVE_S = 10.0
_TICK_S = 0.02
# A script may put a real Slurm first on its PATH. These are no functions, or `$!` would not be `srun` itself.
_SHELL_START = """\
PATH={tools}:$PATH BASH_ENV={earlier}
shopt -s expand_aliases
for _each in srun scontrol squeue sinfo scancel; do alias "$_each=$(printf %q {tools}/$_each)"; done
if [ -n "$BASH_ENV" ]; then . "$BASH_ENV"; else unset BASH_ENV; fi
"""


def main(program: str) -> int:
    """`program` is its own text, until it runs from a file. Under a name of Slurm's, it is that command."""
    if (command := os.path.basename(sys.argv[0])) in _COMMANDS:
        return _stand_in(command, sys.argv[1:])
    if program:  # every user of the node can read a command line, so the script does not stay in this one
        tools = tempfile.mkdtemp(prefix="keelrack-")
        Path(tools, "program").write_text(f"#!{sys.executable} -IS\n{program}", "utf-8")
        Path(tools, "program").chmod(0o700)
        Path(tools, "words").write_text(json.dumps(sys.argv[1:]))
        for command in _COMMANDS:
            Path(tools, command).symlink_to("program")
        os.execv(sys.executable, [sys.executable, "-IS", f"{tools}/program"])
    tools = os.path.dirname(sys.argv[0])
    settings, script, *arguments = json.loads(Path(tools, "words").read_text())
    try:
        return _Rank(json.loads(settings), tools).run(script, arguments)
    except (OSError, ValueError) as error:
        print(f"keelrack: {error}", file=sys.stderr)
        return 1
    finally:  # as Python exits it puts back the default, and a late warning would fail the job
        for number in signal.valid_signals():
            if callable(signal.getsignal(number)):
                signal.signal(number, signal.SIG_IGN)
        shutil.rmtree(tools, ignore_errors=True)


def _stand_in(command: str, words: list[str]) -> int:
    tools = os.path.dirname(sys.argv[0])
    settings = json.loads(Path(tools, "settings").read_text())

    def ask(do: str, **fields: Any) -> None:
        (link := JobLink.to_head(*settings["head"])).send(do, **fields)
        next(iter(link), None)

    try:
        if command == "srun":
            return run_step(JobLink.to_head(*settings["head"]), words, settings)
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)
        if command == "scontrol":
            scontrol(words, settings, ask)
        elif command == "scancel":
            scancel(words, ask)
        else:
            listing(command, words, settings)
    except (OSError, ValueError) as error:
        print(f"{command}: error: {error}", file=sys.stderr)
        return 1
    return 0


def _is_ip(address: str) -> bool:
    with suppress(ValueError):
        return bool(ipaddress.ip_address(address))
    return False


class _Rank:
    """Its main thread only waits, and takes signals and requests from a queue."""

    def __init__(self, settings: Message, tools: str) -> None:
        env = os.environ
        members = json.loads(Path(env["KEELRACK_MEMBERS_FILE"]).read_text())["members"]
        self._rank, self._tools, self._settings = int(env["KEELRACK_RANK"]), tools, settings
        self._news: queue.SimpleQueue[Message] = queue.SimpleQueue()
        self._stopping_by: float | None = None
        self._was_stopped = False  # by the executor
        self._code: int | None = None
        self._head: Head | None = None
        self._node: TaskHost | None = None
        self._script: subprocess.Popen[bytes] | None = None
        addresses = [member["address"] for member in members]
        # A pod is reached by its own name, and not by that of its node.
        in_pods = "KUBERNETES_SERVICE_HOST" in env
        names = addresses if in_pods else [member["node"] for member in members]
        gpus = len([each for each in env["CUDA_VISIBLE_DEVICES"].split(",") if each])
        settings.update(names=names, addresses=addresses, gpus=gpus, workdir=os.getcwd())
        for name in ("PET_NNODES", "PET_NODE_RANK", "PET_MASTER_ADDR"):  # they are a step's to state
            env.pop(name, None)
        for name in {env["KEELRACK_STOP_SIGNAL"], settings["signal"] or "TERM", "TERM"}:
            signal.signal(signal.Signals[f"SIG{name}"], self._on_signal)

    def _on_signal(self, number: int, _: object) -> None:
        self._news.put({"do": "signalled", "number": number})

    def run(self, script: str, arguments: list[str]) -> int:
        host, ports = self._settings["addresses"][0], job_ports()
        if self._rank == 0:
            host, ports = self._listen(host, ports)
        in_background(self._join, host, ports)
        return self._lead(script, arguments) if self._rank == 0 else self._follow()

    def _listen(self, host: str, ports: list[int]) -> tuple[str, list[int]]:
        names, tasks = self._settings["names"], self._settings["tasks_per_node"]
        if len(names) == 1:
            host, ports = "127.0.0.1", [0]
        # What a machine's own name resolves to on that machine is often not what its peers reach.
        bound = host if _is_ip(host) or host == "localhost" else ""
        family = socket.AF_INET6 if ":" in bound else socket.AF_INET
        for port in ports:
            with suppress(OSError):
                listener = socket.create_server((bound, port), family=family, backlog=4096)
                break
        else:
            raise ValueError(
                f"cannot listen for the job's other nodes at {host}, on any of the ports {ports}"
            )
        total = self._settings["tasks"] or tasks * len(names)
        slots = spread(total, len(names)) if total else []
        lenient = "gpu-count" in self._settings["ignore"]
        self._job = Allocation(names, self._settings["addresses"], self._settings["gpus"], slots, lenient)
        self._head = Head(listener, self._job, self._news.put)
        return bound or "127.0.0.1", [listener.getsockname()[1]]

    def _join(self, host: str, ports: list[int]) -> None:
        """The first node may be slow to start, as when it pulls an image."""
        for tries, port in enumerate(cycle(ports), 1):
            try:
                link = JobLink.to_head(host, port)
                break
            except OSError as error:
                if tries == 200:
                    print(f"keelrack: waiting for the first node at {host}:{ports[0]}: {error}", flush=True)
                time.sleep(min(0.01 * tries, 0.25))
        self._settings["head"] = host, port
        self._write_settings()
        self._node = TaskHost(link, self._tools)
        link.send("join", rank=self._rank)
        self._news.put({"do": "leave" if self._node.serve() else "orphaned"})
        link.close()

    def _write_settings(self) -> None:
        Path(self._tools, "settings").write_text(json.dumps({"stdout": "", "stderr": "", **self._settings}))

    def _follow(self) -> int:
        """A rank that is stopped stays until its tasks have ended, and the head has all their output."""
        deadline = float("inf")
        while (news := self._take_news()) != "leave":
            if news == "orphaned":
                self._code, deadline = 1, time.time() + _ORPHAN_S
            if self._was_stopped and not (self._node and self._node.steps):
                if self._code or not self._node:
                    break
                self._node.link.finish()
            if time.time() > deadline:
                print("keelrack: lost the job's first node", flush=True)
                return 1
        return 0

    def _lead(self, script: str, arguments: list[str]) -> int:
        head = self._head
        assert head is not None
        while len(head.nodes) < len(self._job.names):
            self._take_news()
            if self._stopping_by:
                return self._code or 1
        copiers = self._start_script(script, arguments)
        assert self._script is not None
        while self._script.poll() is None and time.time() < (self._stopping_by or float("inf")):
            self._take_news()
        if not self._stopping_by:  # steps that were left in the background end with the script
            self._stop(signal.SIGTERM, _SAVE_S)
        while time.time() < (self._stopping_by or 0) and head.is_busy():
            self._take_news()
        head.signal_steps(signal.SIGKILL)
        for copier in copiers:
            copier.join(1)
        signal_group(self._script.pid, signal.SIGKILL)
        for link in head.nodes.values():
            link.send("leave")
        until = time.time() + _LEAVE_S
        while len(head.gone) < len(head.nodes) and time.time() < until and not self._was_stopped:
            time.sleep(_TICK_S)
        code = self._script.wait()
        return self._code or (code if code >= 0 else 128 - code)

    def _start_script(self, script: str, arguments: list[str]) -> list[Any]:
        settings, tools = self._settings, self._tools
        env = os.environ | job_variables(self._job, settings)
        restarted = "SLURM_RESTART_COUNT" in env
        if restarted and not settings["requeue"]:
            raise ValueError("the job was interrupted, and its script says --no-requeue")
        Path(tools, "script").write_text(script, "utf-8")
        start = _SHELL_START.format(tools=shlex.quote(tools), earlier=shlex.quote(env.get("BASH_ENV", "")))
        Path(tools, "start").write_text(start)
        env |= {"PATH": f"{tools}:{env.get('PATH', os.defpath)}", "BASH_ENV": f"{tools}/start"}
        patterns = {1: settings["output"], 2: settings["error"] or settings["output"]}
        append = settings["open_mode"] == "append" or (restarted and not settings["open_mode"])
        files = {pattern: open_output(pattern, env, append) for pattern in {*patterns.values()} if pattern}
        for name, pattern in (("stdout", patterns[1]), ("stderr", patterns[2])):
            settings[name] = os.path.realpath(f"/proc/self/fd/{files[pattern]}") if pattern else ""
        self._write_settings()
        errors = subprocess.STDOUT if patterns[1] == patterns[2] else subprocess.PIPE
        self._script = subprocess.Popen(
            [*settings["interpreter"], f"{tools}/script", *arguments],
            env=env,
            stdout=subprocess.PIPE if patterns[1] else None,
            stderr=errors if patterns[2] else None,
            bufsize=0,
            start_new_session=True,
        )
        pipes = {1: self._script.stdout, 2: self._script.stderr}
        return [in_background(_copy, pipe, files[patterns[n]], n) for n, pipe in pipes.items() if pipe]

    def _take_news(self) -> str:
        try:
            news = self._news.get(timeout=_TICK_S)
        except queue.Empty:
            return ""
        if news["do"] == "signalled":
            self._take_signal(news["number"])
        elif news["do"] == "signal":
            self._signal_script(news["number"] * news["script"])
            if self._head and news["steps"]:
                self._head.signal_steps(news["number"])
        elif news["do"] in ("requeue", "restart", "cancel") and not self._stopping_by:
            if news["do"] != "cancel":
                reason = "requeue" if news["do"] == "requeue" else "a script cannot take in a new node"
                Path(os.environ["KEELRACK_RESTART_FILE"]).write_text(f"{reason}\n")
            self._code = 128 + signal.SIGTERM
            self._stop(signal.SIGTERM, _SAVE_S)
        return str(news["do"])

    def _take_signal(self, number: int) -> None:
        """Every rank gets the executor's signals, so each passes them to its own tasks."""
        stop: Message = {}
        with suppress(OSError, ValueError):
            stop = json.loads(Path(os.environ["KEELRACK_STOP_FILE"]).read_text())
        warning = self._settings["signal"] and signal.Signals[f"SIG{self._settings['signal']}"]
        is_stop = bool(stop) or number != warning
        if is_stop:
            self._was_stopped, self._stopping_by = True, float("inf")  # the executor keeps the deadline
            if self._head:
                self._head.stopping = True
        # A job that is to run again gets its own signal first, so that it saves.
        if warning and (not is_stop or stop.get("resumes")) and self._settings["signals_script"]:
            self._signal_script(warning)
            return
        if self._node:
            self._node.signal_all(warning if warning and stop.get("resumes") else number)
        if is_stop and self._script:
            signal_group(self._script.pid, number)

    def _signal_script(self, number: int) -> None:
        if self._script and number:
            self._script.send_signal(number)

    def _stop(self, number: int, grace_s: float) -> None:
        assert self._head is not None
        self._head.stopping, self._stopping_by = True, time.time() + grace_s
        self._head.signal_steps(number)
        if self._script:
            signal_group(self._script.pid, number)


def _copy(pipe: IO[bytes], file: int, log: int) -> None:
    """The job's log gets the output too: `keelrack logs` and the watch for hangs read it there."""
    while data := pipe.read(CHUNK_BYTES):
        for descriptor in (file, log):
            with suppress(OSError):
                write_all(descriptor, data)

"""One node's end of every step: it starts the tasks, passes on their input and output, and signals them.

All steps share one link, so nothing may block it. Output waits for `srun` to say that it has written earlier
chunks, and `srun` holds back input until this end says that it has fed them to the tasks.
"""

import os
import queue
import re
import resource
import signal
import subprocess
import threading
import time
from collections.abc import Mapping
from contextlib import suppress
from typing import IO

from keelrack.workers.intake.sbatch.inside.link import (
    CHUNK_BYTES,
    WINDOW_CHUNKS,
    JobLink,
    Message,
    in_background,
    write_all,
)

_NOT_STARTED = 2  # as in Slurm
_LAST_OUTPUT_S = 2.0


def signal_group(leader: int, number: int) -> None:
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(leader, number)


def is_per_task(pattern: str) -> bool:
    """Such files are written on the tasks' own nodes, and any other by `srun`."""
    return bool(re.search(r"%[0-9]?[tnN]", pattern.replace("%%", "")))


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


def _set_limits(limits: list[tuple[int, int]]) -> None:
    """As in Slurm, a task has the script's `ulimit`, where its node allows that."""
    for each, soft in limits:
        with suppress(ValueError):
            resource.setrlimit(each, (soft, resource.getrlimit(each)[1]))


class TaskHost:
    def __init__(self, link: JobLink, tools: str) -> None:
        self.link, self._tools = link, tools
        self.steps: dict[int, _Tasks] = {}
        self._starting = threading.Lock()  # a task runs before its step is listed, and must miss no signal

    def serve(self) -> bool:
        """True once the head says that the job is over, and False if it falls silent."""
        for message, data in self.link:
            if message["do"] == "leave":
                return True
            if message["do"] == "start":
                with self._starting:
                    self.steps[message["step"]] = tasks = _Tasks(self.link, message, self._tools)
                in_background(self._see_out, tasks)
            elif running := self.steps.get(message["step"]):
                running.take(message, data)
        return False

    def signal_all(self, number: int) -> None:
        with self._starting:
            steps = list(self.steps.values())
        for tasks in steps:
            tasks.send_signal(number)

    def _see_out(self, tasks: "_Tasks") -> None:
        tasks.wait()
        self.link.send("finished", step=tasks.step)
        del self.steps[tasks.step]


class _Tasks:
    """A step's tasks on this node."""

    def __init__(self, link: JobLink, order: Message, tools: str) -> None:
        self.step: int = order["step"]
        self._link, self._order = link, order
        self._is_heard = True
        self._window = threading.Semaphore(WINDOW_CHUNKS)
        self._input: queue.Queue[bytes] = queue.Queue()
        self._processes: dict[int, subprocess.Popen[bytes]] = {}
        self._relays: list[threading.Thread] = []
        self._reading_since: dict[IO[bytes], float] = {}
        # Only what the script has changed is sent, so each node keeps its own secrets and files.
        env = {name: value for name, value in os.environ.items() if name not in order["unset"]} | order["env"]
        env |= {name: value for name, value in os.environ.items() if name.startswith("KEELRACK_")}
        env["PATH"] = f"{tools}:{env.get('PATH', os.defpath)}"
        devices = env.get("CUDA_VISIBLE_DEVICES", "").split(",")
        for local, (task, gpus) in enumerate(order["tasks"]):
            own = env | {"SLURM_PROCID": str(task), "SLURM_LOCALID": str(local)}
            if gpus:
                own["CUDA_VISIBLE_DEVICES"] = ",".join(devices[gpu] for gpu in gpus if gpu < len(devices))
            try:
                self._start(task, own)
            except (OSError, ValueError) as error:
                complaint = f"srun: error: {own['SLURMD_NODENAME']}: {error}\n".encode(errors="replace")
                self._relays.append(in_background(self._send_output, task, 2, complaint))
                link.send("exited", step=self.step, task=task, code=_NOT_STARTED)
        in_background(self._feed, [each.stdin for each in self._processes.values() if each.stdin])

    def _start(self, task: int, env: dict[str, str]) -> None:
        order, files = self._order, {}
        limits = [(each, soft) for each, soft in order["limits"] if resource.getrlimit(each)[0] != soft]
        for pattern in {order["output"], order["error"]}:
            if is_per_task(pattern):
                path = os.path.join(order["cwd"].replace("%", "%%"), pattern)
                files[pattern] = open_output(path, env, order["append"])
        try:
            self._processes[task] = process = subprocess.Popen(
                order["argv"],
                env=env,
                cwd=order["cwd"],
                umask=order["umask"],
                preexec_fn=(lambda: _set_limits(limits)) if limits else None,
                stdin=subprocess.PIPE if order["reader"] in ("all", str(task)) else subprocess.DEVNULL,
                stdout=files.get(order["output"], subprocess.PIPE),
                stderr=files.get(order["error"], subprocess.PIPE),
                bufsize=0,
                start_new_session=True,
            )
        finally:
            for descriptor in files.values():
                os.close(descriptor)
        for stream, pipe in ((1, process.stdout), (2, process.stderr)):
            if pipe:
                self._relays.append(in_background(self._relay, task, stream, pipe))

    def take(self, message: Message, data: bytes) -> None:
        if message["do"] == "signal":
            self.send_signal(message["number"])
        elif message["do"] == "input":
            self._input.put(data)
        elif message["do"] == "written":
            self._window.release()
        elif message["do"] == "abandon":  # `srun` has gone, and takes no more output
            self._is_heard = False
            self._window.release(2 * len(self._order["tasks"]))
            self._input.put(b"")
            if message["kill"]:
                self.send_signal(signal.SIGKILL)

    def send_signal(self, number: int) -> None:
        for process in list(self._processes.values()):
            signal_group(process.pid, number)

    def wait(self) -> None:
        for waiter in [in_background(self._report_exit, task) for task in self._processes]:
            waiter.join()
        self.send_signal(signal.SIGKILL)  # as in Slurm, a step leaves nothing behind
        self._processes = {}
        ended_at = time.monotonic()
        # A process in a session of its own may hold a pipe open. Only its silence is not waited for.
        while any(relay.is_alive() for relay in self._relays):
            silent = [max(since, ended_at) for since in list(self._reading_since.values())]
            alive = sum(relay.is_alive() for relay in self._relays)
            if silent and len(silent) == alive and time.monotonic() - max(silent) > _LAST_OUTPUT_S:
                break
            time.sleep(0.005)
        self._input.put(b"")

    def _report_exit(self, task: int) -> None:
        code = self._processes[task].wait()
        self._link.send("exited", step=self.step, task=task, code=code)

    def _relay(self, task: int, stream: int, pipe: IO[bytes]) -> None:
        with pipe:
            while True:
                self._reading_since[pipe] = time.monotonic()
                data = pipe.read(CHUNK_BYTES)
                del self._reading_since[pipe]
                self._send_output(task, stream, data)  # an empty chunk ends the stream
                if not data:
                    return

    def _send_output(self, task: int, stream: int, data: bytes) -> None:
        if self._is_heard:
            self._window.acquire()
            self._link.send("output", data, step=self.step, task=task, stream=stream)

    def _feed(self, pipes: list[IO[bytes]]) -> None:
        while data := self._input.get():
            for pipe in pipes:
                with suppress(OSError):
                    write_all(pipe.fileno(), data)
            self._link.send("fed", step=self.step)
        for pipe in pipes:
            pipe.close()

"""The first node's switchboard. It knows the job's nodes and steps, and passes messages between them.

Each connection has a thread, and its first message says what it is: a node that joins, an `srun`, or a
request. A step is listed from its start until all its nodes have finished, whether or not its `srun` stays.
"""

import os
import signal
import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import count
from typing import NamedTuple

from keelrack.workers.intake.sbatch.inside.layout import Allocation, NodeShare, bind_gpus, lay_out
from keelrack.workers.intake.sbatch.inside.link import JobLink, Message, in_background
from keelrack.workers.intake.sbatch.inside.variables import step_variables


class _Step(NamedTuple):
    srun: JobLink
    shares: list[NodeShare]
    running: set[int]  # the ranks that have not finished
    overlaps: bool


class Head:
    """`tell` hears what `scontrol` and `scancel` ask of the job itself.

    A node that falls silent fails no step. The scheduler deals with it, and meanwhile the script must not
    go on with part of a result.
    """

    def __init__(self, listener: socket.socket, job: Allocation, tell: Callable[[Message], None]) -> None:
        self.nodes: dict[int, JobLink] = {}
        self.steps: dict[int, _Step] = {}
        self.gone: set[int] = set()
        self.stopping = False
        self._job, self._tell = job, tell
        self._numbers = count()
        self._followed: set[int] = set()  # the steps whose `srun` is still there
        self._changed = threading.Condition()
        in_background(self._accept, listener)

    def is_busy(self) -> bool:
        """Whether a node that answers still has tasks, or an `srun` has yet to write its last output."""
        with self._changed:
            running = any(step.running - self.gone for step in self.steps.values())
            return running or bool(self._followed - self.steps.keys())

    def signal_steps(self, number: int) -> None:
        for step in list(self.steps):
            self._tell_nodes(step, {"do": "signal", "number": number})

    def _accept(self, listener: socket.socket) -> None:
        while True:
            with suppress(OSError):
                in_background(self._serve, listener.accept()[0])

    def _serve(self, connection: socket.socket) -> None:
        try:
            link = JobLink(connection, at_head=True)
        except OSError:
            return
        messages = iter(link)
        for first, _ in messages:
            if first["do"] == "join":
                self._serve_node(link, first["rank"], messages)
            elif first["do"] == "step":
                self._serve_srun(link, first, messages)
            else:
                self._tell(first)
                link.send("done")
        link.close()

    def _serve_node(self, link: JobLink, rank: int, messages: Iterator[tuple[Message, bytes]]) -> None:
        if self.nodes.setdefault(rank, link) is not link:
            self._tell({"do": "restart"})  # a hot swap has brought a newcomer, which has missed steps
        for message, data in messages:
            if not (step := self.steps.get(message["step"])):
                continue
            step.srun.send(data=data, rank=rank, **message)
            if message["do"] == "finished":
                with self._changed:
                    step.running.discard(rank)
                    if not step.running:
                        del self.steps[message["step"]]
                    self._changed.notify_all()
        self.gone.add(rank)

    def _serve_srun(self, link: JobLink, asked: Message, messages: Iterator[tuple[Message, bytes]]) -> None:
        """It is listened to while its step waits, so that one who gives up starts nothing later."""
        begun: list[int] = []
        left = threading.Event()
        in_background(self._begin, link, asked, begun, left)
        for message, data in messages:
            with self._changed:
                if not begun:
                    break  # a signal
            # A stopping job's tasks have had their signal, from their own nodes.
            if not (self.stopping and message["do"] == "signal" and message["number"] != signal.SIGKILL):
                self._tell_nodes(begun[0], message, data)
        with self._changed:
            left.set()
            self._followed.difference_update(begun)
            self._changed.notify_all()
        link.send("refused", reason="the step was called off before it began")
        for number in begun:
            self._tell_nodes(number, {"do": "abandon", "kill": not self.stopping})

    def _begin(self, link: JobLink, asked: Message, begun: list[int], left: threading.Event) -> None:
        with self._changed:
            try:
                while not left.is_set():
                    if self.stopping:
                        raise ValueError("the job is being stopped")
                    steps = [step for step in self.steps.values() if not step.overlaps]
                    busy = [share for step in steps for share in step.shares if share.rank in step.running]
                    if shares := lay_out(self._job, asked["options"], asked["env"], busy):
                        begun.append(self._start(link, asked, shares))
                        return
                    self._changed.wait(1)
            except ValueError as refusal:
                link.send("refused", reason=str(refusal))

    def _start(self, link: JobLink, asked: Message, shares: list[NodeShare]) -> int:
        options, job = asked["options"], self._job
        tasks = [bind_gpus(share, options, asked["env"]) for share in shares]
        self._followed.add(number := next(self._numbers))
        env = asked["env"] | step_variables(job, number, shares, options)
        self.steps[number] = _Step(link, shares, {share.rank for share in shares}, "overlap" in options)
        link.send("begun", env=env, nodes=[(share.rank, job.names[share.rank]) for share in shares])
        changed = {name: value for name, value in env.items() if os.environ.get(name) != value}
        # Each node keeps these, and its KEELRACK_* variables, whatever `--export` says.
        unset = list(os.environ.keys() - env.keys() - {"CUDA_VISIBLE_DEVICES", "TMPDIR"})
        # torchrun reads these, so that `srun torchrun train.py` needs no options. Slurm sets none.
        is_standalone = "--standalone" in " ".join(asked["task"]["argv"])
        one_launcher = len(shares) > 1 and len(shares[0].tasks) == 1 and not is_standalone
        for index, share in enumerate(shares):
            own = {"SLURM_NODEID": str(index), "SLURMD_NODENAME": job.names[share.rank]}
            own["SLURM_GTIDS"] = ",".join(map(str, share.tasks))
            if share.gpus:
                own["SLURM_GPUS_ON_NODE"] = str(len(share.gpus))
            launcher = {"PET_NNODES": str(len(shares)), "PET_NODE_RANK": str(index)}
            launcher["PET_MASTER_ADDR"] = job.addresses[shares[0].rank]
            variables = (launcher if one_launcher else {}) | changed | own
            self.nodes[share.rank].send(
                "start", step=number, tasks=tasks[index], env=variables, unset=unset, **asked["task"]
            )
        return number

    def _tell_nodes(self, number: int, message: Message, data: bytes = b"") -> None:
        if step := self.steps.get(number):
            for rank in [message["rank"]] if "rank" in message else list(step.running):
                self.nodes[rank].send(data=data, step=number, **message)

"""What a worker and its node's supervisor tell each other, all of it through files and variables."""

import json
import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NoReturn

from keelrack import rank
from keelrack.torch.peers import Address, Channel, pinger
from keelrack.torch.waiting import POLL_S, in_background

_PING_S = 0.1
_SILENT_S = 0.6


def say(text: str) -> None:
    sys.stderr.write(f"keelrack: {text}\n")
    sys.stderr.flush()


def wait_for_a_rank(warm_up: Callable[[], None]) -> None:
    """On a warm spare, do the slow part of a start now, and return when the node has been given a rank."""
    if os.environ.get("KEELRACK_STANDBY") != "1":
        return
    assignment = Path(os.environ["KEELRACK_ASSIGNMENT_FILE"])
    warm_up()
    say("worker stands by")
    while not assignment.exists():
        time.sleep(POLL_S)
    del os.environ["KEELRACK_STANDBY"]
    os.environ.update(json.loads(assignment.read_bytes()))


def read_members() -> dict[str, Any]:
    if (members := rank.members()) is None:
        raise RuntimeError(
            "HotSwap finds no members file; start the job with `keelrack submit --recovery hot`"
        )
    if os.environ.get("KEELRACK_RECOVERY") == "slice":
        raise RuntimeError("HotSwap trains across the whole job; submit it with --recovery hot, not slice")
    if int(os.environ.get("GROUP_WORLD_SIZE", 1)) > 1:
        raise RuntimeError(
            "a torchrun that spans nodes cannot outlive the first of them, and HotSwap joins the nodes "
            "itself; start the script with `torchrun --standalone --nnodes 1`"
        )
    if int(os.environ.get("TORCHELASTIC_RESTART_COUNT", 0)):
        raise RuntimeError("the other nodes know nothing of torchrun's own restarts; use `submit --retries`")
    if os.environ.get("KEELRACK_RECOVERY") == "restart":
        say("a lost node will restart this whole job, as it was submitted without --recovery hot")
    return members


def job_key() -> bytes:
    if not (key := os.environ.get("KEELRACK_JOB_KEY")):
        say("this executor sets no KEELRACK_JOB_KEY, so workers know each other only by the job's name")
    return (key or os.environ.get("KEELRACK_JOB", "")).encode()


def ask_for_restart(reason: str) -> NoReturn:
    if path := os.environ.get("KEELRACK_RESTART_FILE"):
        with suppress(OSError):
            Path(path).write_text(reason)  # in place, as the folder is not the job's
    say(f"{reason}, so the job has to start again from its checkpoint")
    raise SystemExit(1)


def restart_at_once(reason: str) -> NoReturn:
    """For where an exception would not end the process: on a thread, or in a generator that is closed."""
    with suppress(SystemExit):
        ask_for_restart(reason)
    os._exit(1)


def must_hand_over() -> bool:
    """Whether this node is being taken out of a job that goes on."""
    return bool((rank._read("KEELRACK_STOP_FILE") or {}).get("hands_over"))


@contextmanager
def outliving_a_hand_over() -> Iterator[None]:
    """The stop signal ends the process at once as usual, unless the worker has to hand over first.

    A handler in Python cannot run while the main thread is in a collective, so a thread decides.
    """
    number = signal.Signals["SIG" + os.environ.get("KEELRACK_STOP_SIGNAL", "TERM")]
    if (
        threading.current_thread() is not threading.main_thread()
        or signal.getsignal(number) != signal.SIG_DFL
    ):
        yield  # the program has taken care of the signal
        return
    process, (signals, wakeup) = os.getpid(), socket.socketpair()

    def handle(*_: object) -> None:
        if os.getpid() != process or not must_hand_over():
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)

    def listen() -> None:
        with signals:
            while caught := signals.recv(1):
                if caught[0] == number and signal.getsignal(number) is handle and not must_hand_over():
                    os._exit(128 + number)

    def unhook() -> None:
        if (present := signal.set_wakeup_fd(earlier)) != descriptor:
            signal.set_wakeup_fd(present)

    wakeup.setblocking(False)
    vars(handle)["is_default"] = True  # so that `rank.stop_requested` may take its place
    signal.signal(number, handle)
    if (earlier := signal.set_wakeup_fd(descriptor := wakeup.fileno())) != -1:
        unhook()  # an event loop needs it
    os.register_at_fork(after_in_child=unhook)  # or a signal to a child would be taken for this process's
    in_background(listen)
    try:
        yield
    finally:
        with suppress(ValueError):  # a loop that was left unfinished may be collected on any thread
            unhook()
            wakeup.close()
            if signal.getsignal(number) is handle:
                signal.signal(number, signal.SIG_DFL)


class Witness:
    """Pings some other nodes, and keeps the stall file in being while one of them does not answer.

    A thread of the peer answers, so it does not matter how long a step takes. One worker of a node is enough.
    """

    def __init__(self, key: bytes) -> None:
        path = os.environ.get("KEELRACK_STALL_FILE") if os.environ.get("LOCAL_RANK", "0") == "0" else None
        self._key, self._file = key, Path(path) if path else None
        self._lock = threading.Lock()
        self._watched: Mapping[str, Address] = {}
        self._silent: set[str] = set()
        if self._file:  # shows the supervisor that this rank would speak up
            with suppress(OSError):
                self._file.touch()
                self._file.unlink()

    def watch(self, nodes: Mapping[str, Address]) -> None:
        """Forget the nodes that were watched so far."""
        with self._lock:
            self._watched = watched = dict(nodes)
            self._report(set())
        for node in watched if self._file else ():
            threading.Thread(target=self._ping, args=(watched, node), daemon=True).start()

    def _ping(self, watched: Mapping[str, Address], node: str) -> None:
        channel: Channel | None = None
        while self._watched is watched:
            try:
                channel = channel or pinger(watched[node], self._key, _SILENT_S)
                channel.send("ping")
                channel.receive()
            except OSError:
                channel = None
            with self._lock:
                if self._watched is watched:
                    self._report(self._silent - {node} if channel else self._silent | {node})
            time.sleep(_PING_S)

    def _report(self, silent: set[str]) -> None:
        if self._file and silent != self._silent:
            with suppress(OSError):
                if silent:
                    self._file.write_text("".join(f"{node}\n" for node in sorted(silent)))
                else:
                    self._file.unlink()
        self._silent = silent

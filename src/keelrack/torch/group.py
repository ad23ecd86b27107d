"""The process groups: formed anew for each generation of the members file, and broken by the next.

A worker whose peer has frozen sits in a collective that will never finish. So a thread watches the members
file, and at a change it aborts NCCL's communicators and cuts the connections of gloo and of the store.

A generation begins with `leave`, `meet` and `form`. Three things must always be true:

- The groups count as broken before anything is aborted, so a worker that gets junk cannot vote for it.
- A call that connects runs on a thread that the worker can walk away from, and the sockets that it opens are
  noted. PyTorch does not say which are its own, and only noted ones can be cut.
- A cut socket stays open until all workers have met again, as gloo never wakes a sender whose write failed.
"""

import atexit
import hmac
import json
import os
import socket
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import wait
from contextlib import ExitStack, suppress
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from keelrack.torch.encoding import is_a
from keelrack.torch.node import job_key, read_members, restart_at_once
from keelrack.torch.peers import PeerLost, Peers, sign
from keelrack.torch.sockets import OpenSocket, cut, open_sockets, serve_store
from keelrack.torch.waiting import POLL_S, in_background, result_of

T = TypeVar("T")

_make_group = c10d._new_process_group_helper
_UNWIND_S = 0.3
_STUCK_S = 10
_COLLECTIVE_MODULES = ("torch.distributed", "torch.autograd", "torch._ops")

# Without these, NCCL's watchdog ends the survivors or holds them up, and a blocked call cannot be aborted.
_NCCL_SETTINGS = {
    "TORCH_NCCL_ASYNC_ERROR_HANDLING": "0",
    "TORCH_NCCL_USE_COMM_NONBLOCKING": "1",
    "TORCH_NCCL_RETHROW_CUDA_ERRORS": "0",
    "TORCH_NCCL_ENABLE_MONITORING": "0",
    "TORCH_NCCL_DUMP_ON_TIMEOUT": "0",
}
# The job may know better. The first bounds a communicator's start, during which nothing can abort it.
_NCCL_DEFAULTS = {
    "TORCH_NCCL_NONBLOCKING_TIMEOUT": "180",
    "TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": "1000",
    "NCCL_NVLS_ENABLE": "0",
}


class Broken(RuntimeError):
    """This group's collectives can no longer be trusted."""


class ProcessGroups:
    def __init__(self, device: torch.device, timeout: timedelta) -> None:
        self.members = self._latest = read_members()
        self.node, self.workers = int(os.environ["KEELRACK_RANK"]), int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        self.rank = self.node * self.workers + int(os.environ.get("LOCAL_RANK", 0))
        self.size = len(self.members["members"]) * self.workers
        os.environ.update(RANK=str(self.rank), WORLD_SIZE=str(self.size))  # torchrun counted one node
        self.peers = Peers(self.members["members"][self.node]["address"], job_key(), self.rank)
        self.device, self._timeout = device, timeout
        self.on_gpu: bool = device.type == "cuda"
        if self.on_gpu:
            os.environ.update(_NCCL_DEFAULTS | os.environ | _NCCL_SETTINGS)

        self._servers: dict[tuple[str, int], dist.TCPStore] = {}
        self._lock = threading.RLock()
        self._sockets: set[OpenSocket] = set()
        self._cut_sockets = ExitStack()
        self._trainer, self._last_moved = threading.get_ident(), (0.0, 0.0)
        self._retired: list[list[dist.ProcessGroup]] = []
        self._is_whole = False
        self._deadline: float | None = None
        self._closing = threading.Event()
        self._watcher = threading.Thread(target=self._watch, name="keelrack-members", daemon=True)
        self._watcher.start()
        atexit.register(self._close)
        # Meshes and users make groups too, and PyTorch has no hook for that.
        c10d._new_process_group_helper = self._make_group

    @property
    def is_outdated(self) -> bool:
        return bool(self._latest["generation"] != self.members["generation"])

    def leave(self) -> None:
        """Drop the old groups, and turn to the latest members."""
        with self._lock:
            self.break_off()
            # A gloo group's destructor waits for its threads, and one that is still ending a collective needs
            # the GIL. DDP would run that destructor with the GIL held, so the groups are kept for a while.
            self._retired = [*self._retired[-1:], list(c10d._world.pg_map)]
            if dist.is_initialized():
                dist.destroy_process_group()
            # PyTorch names groups by counting, and a failed attempt would leave this worker one ahead.
            c10d._world.group_count = 0
            self.members, self._is_whole = self._latest, True
            self.peers.open(self.members["generation"])

    def meet(self, note: Any) -> list[Any]:
        """Wait for all workers at worker 0's store, and give the note that each has left there."""
        key, generation = self.peers.key, str(self.members["generation"]).encode()

        def signed(worker: int, text: bytes) -> bytes:
            return sign(key, b"note %b %d " % (generation, worker), text) + text

        def exchange() -> tuple[dist.Store, list[bytes]]:
            store = dist.PrefixStore(sign(key, b"store ", generation).hex(), self._reach_store())
            store.set(f"note/{self.rank}", signed(self.rank, json.dumps([self.peers.port, note]).encode()))
            return store, store.multi_get([f"note/{each}" for each in range(self.size)])

        self._store, found = self._dial(exchange)
        with self._lock:
            self._cut_sockets.close()  # all have left the old groups
        if not all(hmac.compare_digest(each, signed(worker, each[32:])) for worker, each in enumerate(found)):
            raise RuntimeError("somebody without this job's key has written to worker 0's store")
        ports, notes = zip(*(json.loads(each[32:]) for each in found), strict=True)
        hosts = [member["address"] for member in self.members["members"] for _ in range(self.workers)]
        self.peers.addresses = list(zip(hosts, ports, strict=True))
        return list(notes)

    def form(self) -> None:
        # With `device_id`, NCCL starts here and not in the first collective, where it would block an abort.
        backend = {"backend": "nccl", "device_id": self.device} if self.on_gpu else {"backend": "gloo"}
        place = {"rank": self.rank, "world_size": self.size}
        dist.init_process_group(store=self._store, timeout=self._timeout, **place, **backend)

    def time_step(self, *, starts: bool) -> None:
        """With its watchdog off, NCCL has no timeout. So on GPUs a whole step gets one."""
        self._deadline = time.monotonic() + self._timeout.total_seconds() if starts and self.on_gpu else None

    def check(self) -> None:
        """Raise unless what the collectives have given so far can be trusted."""
        if self.on_gpu:  # they run behind the CPU, and an aborted one gives junk with no error
            torch.cuda.synchronize()
        self._check_whole()

    def patience(self) -> Callable[[], None]:
        """A check for a wait that starts now. It raises once the group is broken or its time is up."""
        deadline = time.monotonic() + self._timeout.total_seconds()

        def check() -> None:
            self._check_whole()
            if time.monotonic() > deadline:
                raise PeerLost(f"the other workers have not answered for {self._timeout}")

        return check

    def vote(self, *numbers: int) -> list[int]:
        """Say that all has gone well here, wait until all have, and give the greatest of each number."""
        self.check()
        return self.peers.vote(list(numbers), self.patience())

    def explains(self, error: BaseException | None) -> bool:
        """Whether a lost peer can be the cause. Gloo's errors have no class of their own."""
        if error is None:
            return not self._is_whole or self.is_outdated
        if is_a(error, "CheckpointException"):
            return any(self.explains(each) for each, _ in vars(error)["_failures"].values())
        from_gloo = isinstance(error, RuntimeError) and "gloo/transport" in str(error)
        from_peer = from_gloo or isinstance(error, Broken | PeerLost | dist.DistError)
        return from_peer or self.explains(error.__cause__ or error.__context__)

    def break_off(self) -> None:
        """Make every call on these groups fail. Aborting alone leaves gloo waiting for a frozen peer."""
        with self._lock:
            self._is_whole, self._deadline = False, None  # first, so that whoever gets junk knows of it
            if self.on_gpu and dist.is_initialized():
                c10d._abort_process_group()
            served = [port for _, port in self._servers]  # worker 0's store serves later generations too
            cut(self._sockets, spared_ports=served, keep_in=self._cut_sockets)
            self._sockets = set()
            self.peers.cut()

    def _check_whole(self) -> None:
        if not self._is_whole or self.is_outdated:
            raise Broken("the job's members have changed" if self.is_outdated else "the step has timed out")

    def _make_group(
        self, size: int, place: int, ranks: list[int], backend: str, *more: Any, **options: Any
    ) -> Any:
        make = partial(_make_group, size, place, ranks, backend, *more, **options)
        return self._dial(make) if "gloo" in backend else make()

    def _dial(self, connect: Callable[[], T]) -> T:
        """Note the connections that a call makes, and give the call up when the members change."""
        before = open_sockets()
        future = in_background(connect)

        def note_sockets() -> None:
            with self._lock:
                self._sockets |= open_sockets() - before

        try:
            result = result_of(future, self._check_whole)
        except Exception:
            note_sockets()
            self.break_off()
            if future in wait([future], _UNWIND_S).done and future.exception() is None:
                note_sockets()
                return future.result()  # PyTorch has registered that group, and must see it through
            raise
        note_sockets()
        return result

    def _reach_store(self) -> dist.TCPStore:
        """PyTorch's own retries back off, so first wait here for a listener."""
        members, check = self.members, self.patience()
        address = (members["master_addr"], members["master_port"])
        while self.members is members:
            try:
                if self.rank == 0 and address not in self._servers:
                    self._servers[address] = serve_store(*address)
                socket.create_connection(address, timeout=1).close()
                return dist.TCPStore(*address, timeout=self._timeout)
            except (OSError, dist.DistError) as error:
                try:
                    check()
                except PeerLost:
                    raise TimeoutError(f"worker 0 serves no store at {address}: {error}") from error
                time.sleep(POLL_S)
        raise Broken("the job's members have changed")

    def _watch(self) -> None:
        file, seen = Path(os.environ["KEELRACK_MEMBERS_FILE"]), b""
        while not self._closing.wait(POLL_S):
            with suppress(OSError, ValueError):
                if (text := file.read_bytes()) != seen:
                    self._latest, seen = json.loads(text), text
            with self._lock:
                deadline = self._deadline
                if self.is_outdated or (deadline is not None and time.monotonic() > deadline):
                    self.break_off()
            if self.is_outdated and not self.on_gpu and self._is_stuck():
                restart_at_once("a peer was lost in the middle of a message, from which gloo cannot recover")

    def _is_stuck(self) -> bool:
        """Whether the loop has slept in a collective for a long time although its connections are cut.

        Gloo loses track of a message that was partly sent or received, and would wait out its whole timeout.
        """
        frame = sys._current_frames().get(self._trainer)
        if frame is None or sys.platform != "linux":
            return False
        worked_s, now = time.clock_gettime(time.pthread_getcpuclockid(self._trainer)), time.monotonic()
        module = str(frame.f_globals.get("__name__"))
        is_waiting = module.startswith(_COLLECTIVE_MODULES) and ".checkpoint" not in module
        if worked_s != self._last_moved[0] or not is_waiting:
            self._last_moved = (worked_s, now)
        return now - self._last_moved[1] > _STUCK_S

    def _close(self) -> None:
        self._closing.set()
        self._watcher.join()
        if dist.is_initialized():
            dist.destroy_process_group()

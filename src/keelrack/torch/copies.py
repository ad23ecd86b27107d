"""Snapshots of workers' state in host memory: a worker's own, and those that it keeps for others.

A worker takes a snapshot between two steps, and a thread offers it to the worker's keepers during the next
one. An offer lists a hash of each tensor, and a keeper asks only for those that it does not hold already.
So whatever is the same on both, as all of DDP's weights are, costs no traffic and no further memory. Neither
does a tensor that has not changed since the last copy.

The first keeper takes whatever it lacks. The others take a copy only if it is nearly free, which lets
replicated state outlast the loss of several nodes at once.
"""

import ctypes
import json
import threading
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Future
from functools import partial
from typing import Any, NamedTuple

import torch
import xxhash

from keelrack.torch.encoding import Encoder, decode
from keelrack.torch.parts import Parts
from keelrack.torch.peers import Channel, PeerLost, Peers
from keelrack.torch.waiting import in_background

_KEEPERS = 3
_NEARLY_FREE_BYTES = 1 << 20
_OWN_SNAPSHOT_WAIT_S = 5


class Version(NamedTuple):
    """The state before `step`, in the program's `loop`th call of `HotSwap.steps`."""

    loop: int
    step: int


class Blob:
    """The bytes of one tensor. They never change once they are filled."""

    def __init__(self, memory: torch.Tensor) -> None:
        self.memory, self._digest = memory, ""

    @property
    def view(self) -> memoryview:
        return memoryview((ctypes.c_char * len(self.memory)).from_address(self.memory.data_ptr())).cast("B")

    @property
    def digest(self) -> str:
        self._digest = self._digest or xxhash.xxh3_128_hexdigest(self.view)
        return self._digest


class StateCopy(NamedTuple):
    outline: str
    blobs: list[Blob]

    def state(self, parts: Parts) -> Any:
        """Shards are put on the meshes that `parts` live on now."""
        present = Encoder()

        def mesh_of(name: str) -> Any:
            if not present.meshes:
                present.encode(parts.read())
            if name not in present.meshes:
                raise ValueError("build made another device mesh than before; it must always make the same")
            return present.meshes[name]

        return decode(json.loads(self.outline), [blob.memory for blob in self.blobs], mesh_of)


def keeper_nodes(members: Sequence[Mapping[str, Any]], node: int) -> list[int]:
    """The ranks of the nodes that keep a node's copies.

    The first is halfway round the job: in another slice and rack if there is one, and at the same place in
    its slice, where a replica is likeliest. The others follow it.
    """
    ring = [each["rank"] for each in sorted(members, key=lambda each: (each["rack"], each["rank"]))]
    slices = len({each["slice"] for each in members})
    first = ring.index(node) + (len(ring) // slices * (slices // 2) or len(ring) // 2)
    following = dict.fromkeys(ring[(first + each) % len(ring)] for each in range(_KEEPERS + 1))
    return [each for each in following if each != node][:_KEEPERS]


def latest_complete(holdings: Sequence[Iterable[Sequence[int]]]) -> tuple[Version, list[int]] | None:
    """The newest version of which every worker's state is held, and a holder for each worker.

    `holdings` has each worker's `Copies.holdings`.
    """
    holders: defaultdict[Version, dict[int, int]] = defaultdict(dict)
    for holder, held in enumerate(holdings):
        for worker, *version in held:
            if holder == worker or worker not in holders[Version(*version)]:
                holders[Version(*version)][worker] = holder
    if not (complete := [version for version, found in holders.items() if len(found) == len(holdings)]):
        return None
    return max(complete), [holders[max(complete)][worker] for worker in range(len(holdings))]


class Copies:
    def __init__(self, peers: Peers, rank: int, *, pinned: bool) -> None:
        self._peers, self._rank, self._pinned = peers, rank, pinned
        self._held: dict[tuple[int, Version], StateCopy] = {}
        self._changed = threading.Condition()
        self._spare: dict[int, list[torch.Tensor]] = {}
        self.sending: Future[None] = in_background(lambda: None)
        peers.handlers.update(keep=self._keep, fetch=self._hand_out)

    def holdings(self) -> list[tuple[int, int, int]]:
        with self._changed:
            return [(worker, *version) for worker, version in self._held]

    def bytes_in_use(self) -> int:
        memories = [blob.memory for blob in set(self._blobs())]
        return sum(map(len, memories)) + sum(size * len(spare) for size, spare in self._spare.items())

    def own(self, version: Version) -> StateCopy:
        return self._held[self._rank, version]

    def take(self, parts: Parts) -> StateCopy:
        """This is the part of a copy that the training waits for."""
        encoder = Encoder()
        outline = json.dumps(encoder.encode(parts.read()))
        blobs = [self._blob(tensor.numel() * tensor.element_size()) for tensor in encoder.tensors]
        for blob, tensor in zip(blobs, encoder.tensors, strict=True):
            blob.memory.view(tensor.dtype).view(tensor.shape).copy_(tensor, non_blocking=True)
        if self._pinned:
            torch.cuda.synchronize()
        self._spare = {len(blob.memory): self._spare.get(len(blob.memory), []) for blob in self._blobs(blobs)}
        return StateCopy(outline, blobs)

    def hold(self, version: Version, snapshot: StateCopy, worker: int | None = None) -> None:
        with self._changed:
            self._held[self._rank if worker is None else worker, version] = snapshot
            self._changed.notify_all()

    def drop(self, unwanted: Callable[[Version], bool]) -> None:
        with self._changed:
            self._held = {key: snapshot for key, snapshot in self._held.items() if not unwanted(key[1])}

    def send(self, version: Version, keepers: Sequence[int]) -> None:
        """Start to offer a snapshot. No other may be on its way. `sending` tells when it has arrived."""
        self.sending = in_background(partial(self._offer, version, keepers))

    def fetch(self, holder: int, worker: int, version: Version) -> StateCopy:
        try:
            channel = self._peers.call(holder, "fetch")
            channel.send("fetch", worker, version)
            snapshot = self._receive(channel, is_optional=False)
        except OSError as error:
            raise PeerLost(error) from error
        assert snapshot is not None
        return snapshot

    def _offer(self, version: Version, keepers: Sequence[int]) -> None:
        snapshot = self.own(version)
        try:
            for keeper in keepers:
                channel = self._peers.call(keeper, "keep")
                channel.send("keep", self._rank, version, keeper != keepers[0])
                self._send(channel, snapshot)
                channel.receive()
        except OSError as error:
            raise PeerLost(error) from error

    def _keep(self, channel: Channel, worker: int, numbers: list[int], is_optional: bool) -> None:
        version = Version(*numbers)
        with self._changed:  # this worker's own snapshot may hold the same tensors
            self._changed.wait_for(lambda: (self._rank, version) in self._held, _OWN_SNAPSHOT_WAIT_S)
        if snapshot := self._receive(channel, is_optional):
            self._peers.if_current(channel, partial(self.hold, version, snapshot, worker))
        channel.send()

    def _hand_out(self, channel: Channel, worker: int, version: list[int]) -> None:
        self._send(channel, self._held[worker, Version(*version)])

    def _send(self, channel: Channel, snapshot: StateCopy) -> None:
        channel.send(len(snapshot.outline), [(blob.digest, len(blob.memory)) for blob in snapshot.blobs])
        if (wanted := channel.receive()[0]) is not None:
            channel.send(snapshot.outline)
            for index in wanted:
                channel.socket.sendall(snapshot.blobs[index].view)

    def _receive(self, channel: Channel, is_optional: bool) -> StateCopy | None:
        blobs = {blob.digest: blob for blob in self._blobs()}
        size, offered = channel.receive()
        lacking = {digest: index for index, (digest, _) in enumerate(offered) if digest not in blobs}
        if is_optional and size + sum(offered[index][1] for index in lacking.values()) > _NEARLY_FREE_BYTES:
            channel.send(None)
            return None
        channel.send(list(lacking.values()))
        (outline,) = channel.receive()
        for digest, index in lacking.items():
            blob = blobs[digest] = self._blob(offered[index][1])
            channel.fill(blob.view)
            if blob.digest != digest:
                raise ConnectionError("a copy was damaged on its way")
        return StateCopy(outline, [blobs[digest] for digest, _ in offered])

    def _blobs(self, more: Sequence[Blob] = ()) -> list[Blob]:
        with self._changed:
            return [*more, *(blob for snapshot in self._held.values() for blob in snapshot.blobs)]

    def _blob(self, size: int) -> Blob:
        """Memory is used again when its blob is gone, as fresh pages cost more than the copy itself."""
        spare = self._spare.setdefault(size, [])
        try:
            memory = spare.pop()
        except IndexError:
            memory = torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=self._pinned)
        blob = Blob(memory)
        weakref.finalize(blob, spare.append, memory).atexit = False
        return blob

"""Two things that PyTorch cannot do: serve a store on one address only, and drop its connections."""

import os
import socket
import stat
from collections.abc import Collection
from contextlib import ExitStack, suppress
from typing import Any, NamedTuple

from torch.distributed import TCPStore


class OpenSocket(NamedTuple):
    """A socket of this process. Its inode tells it from a later one with the same descriptor."""

    descriptor: int
    inode: int


def listen(host: str, port: int) -> socket.socket:
    family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
    return socket.create_server(address, family=family, backlog=socket.SOMAXCONN)


def serve_store(host: str, port: int, **options: Any) -> TCPStore:
    """A store takes anyone's writes, and left to itself it listens on every interface."""
    listener = listen(host, port)
    port = listener.getsockname()[1]
    options = {"wait_for_workers": False, **options, "is_master": True}
    return TCPStore(host, port, master_listen_fd=listener.detach(), **options)


def open_sockets() -> set[OpenSocket]:
    found = set()
    for descriptor in map(int, os.listdir("/dev/fd")):
        with suppress(OSError):
            if stat.S_ISSOCK((status := os.fstat(descriptor)).st_mode):
                found.add(OpenSocket(descriptor, status.st_ino))
    return found


def cut(sockets: Collection[OpenSocket], *, spared_ports: Collection[int], keep_in: ExitStack) -> None:
    """End the reading side of the TCP connections among these, which wakes whoever waits on them.

    Gloo never wakes a sender whose write has failed. So writing stays possible at both ends: `keep_in` holds
    each connection open after its owner has closed it. The owner may do that at this very moment, so each is
    examined through a descriptor of its own.
    """
    for each in sockets:
        with suppress(OSError), ExitStack() as own:
            own.callback(os.close, held := os.dup(each.descriptor))
            if os.fstat(held).st_ino == each.inode:
                with socket.socket(fileno=os.dup(held)) as copy:
                    is_tcp = copy.family in (socket.AF_INET, socket.AF_INET6) and copy.getpeername()
                    if is_tcp and copy.getsockname()[1] not in spared_ports:
                        copy.shutdown(socket.SHUT_RD)
                        keep_in.push(own.pop_all())

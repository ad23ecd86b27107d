"""Two things that PyTorch cannot do: serve a store on one address only, and drop its connections."""

import os
import socket
from collections.abc import Collection
from contextlib import suppress
from typing import Any, NamedTuple

import psutil
from torch.distributed import TCPStore


class Link(NamedTuple):
    """A TCP connection of this process. Its ends tell it from a later one with the same descriptor."""

    descriptor: int
    local_port: int
    peer: tuple[str, int]


def listen(host: str, port: int) -> socket.socket:
    family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
    return socket.create_server(address, family=family, backlog=socket.SOMAXCONN)


def serve_store(host: str, port: int, **options: Any) -> TCPStore:
    """A store takes anyone's writes, and left to itself it listens on every interface."""
    listener = listen(host, port)
    port = listener.getsockname()[1]
    options = {"wait_for_workers": False, **options, "is_master": True}
    return TCPStore(host, port, master_listen_fd=listener.detach(), **options)


def open_links() -> set[Link]:
    connections = psutil.Process().net_connections("tcp")
    return {Link(each.fd, each.laddr[1], each.raddr) for each in connections if each.laddr and each.raddr}


def cut(links: Collection[Link]) -> None:
    """Shut these down, which wakes whoever waits on them. Closing them is left to their owner."""
    for link in open_links().intersection(links) if links else ():
        with suppress(OSError), socket.socket(fileno=os.dup(link.descriptor)) as copy:
            copy.shutdown(socket.SHUT_RDWR)

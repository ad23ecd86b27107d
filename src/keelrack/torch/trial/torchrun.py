"""torchrun, with its stores on loopback. PyTorch serves them on every interface, and has no option."""

from datetime import timedelta
from typing import Any

import torch.distributed as dist
from torch.distributed import TCPStore

from keelrack.torch.sockets import serve_store


def loopback_store(
    host_name: str,
    port: int,
    world_size: int | None = None,
    is_master: bool = False,
    timeout: timedelta = timedelta(minutes=5),
    **options: Any,
) -> TCPStore:
    """Takes the place of `TCPStore`."""
    if not is_master:
        return TCPStore(host_name, port, world_size, False, timeout, **options)
    return serve_store("127.0.0.1", port, world_size=world_size, timeout=timeout, wait_for_workers=True)


if __name__ == "__main__":
    from torch.distributed import run
    from torch.distributed.elastic.rendezvous import c10d_rendezvous_backend, static_tcp_rendezvous

    dist.TCPStore = c10d_rendezvous_backend.TCPStore = static_tcp_rendezvous.TCPStore = loopback_store
    run.main()

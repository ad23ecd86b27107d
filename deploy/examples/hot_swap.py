"""A job that goes on through a hot swap, with nothing but the standard library.

    keelrack submit --nodes 4 --recovery hot -- python3 hot_swap.py --steps 600

The ranks step together: none goes on until it has heard that all the others have caught up. When a
node dies the rest wait, find its replacement in the members file, and tell it the step that they
are at. No survivor restarts, and no checkpoint is read.
"""

import argparse
import json
import os
import socket
import time
from contextlib import suppress
from pathlib import Path

RANK = int(os.environ["KEELRACK_RANK"])
MEMBERS_FILE = Path(os.environ["KEELRACK_MEMBERS_FILE"])


def read_members() -> tuple[int, list[tuple[str, int]]]:
    """The generation, and where each rank listens. The file is replaced whole, so open it anew each time."""
    file = json.loads(MEMBERS_FILE.read_text())
    first_port = file["master_port"] + 100  # a port for each rank, as they may share a machine in a trial
    return file["generation"], [(each["address"], first_port + each["rank"]) for each in file["members"]]


def main(steps: int, step_s: float) -> None:
    generation, peers = read_members()
    link = socket.socket(socket.AF_INET, socket.SOCK_DGRAM)
    link.bind(peers[RANK])
    link.setblocking(False)
    print(f"rank {RANK} of {len(peers)} started as process {os.getpid()}", flush=True)

    reached = [-1] * len(peers)
    reached[RANK] = 0
    while min(reached) < steps:
        latest, peers = read_members()
        if latest != generation:
            generation = latest
            print(f"new members at generation {generation}; going on from step {reached[RANK]}", flush=True)

        with suppress(BlockingIOError):
            while True:
                rank, step = json.loads(link.recv(64))
                reached[rank] = max(reached[rank], step)
        if max(reached) > reached[RANK] + 1:  # only a newcomer is this far behind
            reached[RANK] = max(reached)
            print(f"took step {reached[RANK]} from the others", flush=True)
        elif min(reached) >= reached[RANK] < steps:
            reached[RANK] += 1  # the real work would go here
            if reached[RANK] % 10 == 0:
                print(f"step {reached[RANK]}", flush=True)

        for peer in peers:
            with suppress(OSError):  # a dead node's name may no longer resolve
                link.sendto(json.dumps([RANK, reached[RANK]]).encode(), peer)
        time.sleep(step_s)
    print(f"rank {RANK} finished {steps} steps", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="A job that goes on through a hot swap.")
    parser.add_argument("--steps", type=int, default=600)
    parser.add_argument("--step-s", type=float, default=0.1)
    main(**vars(parser.parse_args()))

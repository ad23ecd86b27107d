"""Running a nats-server on loopback that cannot outlive this process."""

import os
import secrets
import subprocess
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import cast

import msgspec
from tenacity import RetryError, Retrying, retry_if_result, stop_after_delay, wait_fixed

from keelrack.events.errors import KeelrackError
from keelrack.events.jetstream.endpoint import LocalServer, card_path
from keelrack.workers.hosting.disk import try_lock, write_atomically
from keelrack.workers.hosting.embedded.binary import find_nats_server

_START_TIMEOUT_S = 120  # a large store is checked first
_STOP_TIMEOUT_S = 15
_LOCK_TIMEOUT_S = 3.0

# The shell becomes the server, leaving a watcher that ends it when our end of a pipe closes. The
# kernel closes that end however we die, `kill -9` included, on Linux and macOS alike.
_TETHER = (
    'exec 3<&0; (read -r _ <&3; kill -TERM $$; kill -CONT $$) >/dev/null 2>&1 & exec "$@" 3<&- </dev/null'
)


@dataclass(frozen=True)
class EmbeddedServer:
    port: int
    token: str | None = field(repr=False)
    log: Path
    process: subprocess.Popen[bytes]

    @property
    def url(self) -> str:
        return f"nats://127.0.0.1:{self.port}"


@contextmanager
def embedded_server(
    directory: Path, port: int = 0, *, secured: bool = False, syncing: Path | None = None
) -> Iterator[EmbeddedServer]:
    """Serve from `directory`/nats, on a free port if `port` is 0. A `secured` server wants a token.

    `syncing` is a program that `can_sync`, which is then told to do so before each acknowledgement.
    """
    program = syncing or find_nats_server()
    home = directory.resolve() / "nats"
    home.mkdir(mode=0o700, parents=True, exist_ok=True)  # the journal holds jobs' environments
    with ExitStack() as stack:
        stack.callback(os.close, lock := _lock(home))
        token = _token(home / "token") if secured else None
        # In a file, because any user can read a process's arguments.
        settings = "jetstream { sync_interval: always }\n" if syncing else "jetstream {}\n"
        settings += f'authorization {{ token: "{token}" }}\n' if token else ""
        write_atomically(home / "server.conf", settings.encode())
        for stale in home.glob("*.ports"):
            stale.unlink()
        log = home / "server.log"
        options = f"-c server.conf -a 127.0.0.1 -p {port or -1} --ports_file_dir .".split()
        with log.open("wb") as output:
            process = start_tethered([program, "-js", "-sd", home, *options], home, output.fileno(), lock)
        stack.callback(stop_tethered, process)
        server = EmbeddedServer(_wait_for_port(process, home, port, log), token, log, process)
        with suppress(OSError, RuntimeError):  # a user without a writable home does without a card
            (card := card_path(server.port)).parent.mkdir(0o700, parents=True, exist_ok=True)
            write_atomically(card, msgspec.json.encode(LocalServer(os.getpid(), str(home.parent), token)))
            stack.callback(card.unlink, missing_ok=True)
        yield server


def start_tethered(
    argv: list[str | Path], cwd: Path, output: int, *keep: int, env: Mapping[str, str] | None = None
) -> subprocess.Popen[bytes]:
    """Start a program that ends when this process does. Ctrl-C is ours to pass on, so it gets a session."""
    return subprocess.Popen(
        ["/bin/sh", "-c", _TETHER, "keelrack-tether", *argv],
        cwd=cwd,
        env=env,
        stdin=subprocess.PIPE,
        stdout=output,
        stderr=output,
        pass_fds=keep,
        start_new_session=True,
    )


def stop_tethered(process: subprocess.Popen[bytes]) -> None:
    assert process.stdin is not None
    process.stdin.close()
    try:
        process.wait(_STOP_TIMEOUT_S)
    except subprocess.TimeoutExpired:
        process.kill()
        process.wait()


def _lock(home: Path) -> int:
    """Two servers would ruin one store. The server inherits the lock, and may still be on its way out."""
    taken = retry_if_result(lambda lock: lock is None)
    waiting = Retrying(retry=taken, wait=wait_fixed(0.05), stop=stop_after_delay(_LOCK_TIMEOUT_S))
    with suppress(RetryError):
        return cast(int, waiting(try_lock, home / "lock"))
    raise KeelrackError(f"another Keelrack is running in {home.parent}; stop it, or choose another --dir")


def _token(path: Path) -> str:
    """Kept across restarts, so that running agents get back in."""
    if not path.exists() or not path.read_text().strip().isalnum():
        write_atomically(path, secrets.token_hex(24).encode())
    return path.read_text().strip()


def _wait_for_port(process: subprocess.Popen[bytes], home: Path, wanted: int, log: Path) -> int:
    deadline = time.monotonic() + _START_TIMEOUT_S
    while process.poll() is None and time.monotonic() < deadline:
        for ports in home.glob("*.ports"):
            if (content := ports.read_bytes()).endswith(b"}"):
                return int(msgspec.json.decode(content)["nats"][0].rpartition(":")[2])
        time.sleep(0.01)
    output = log.read_text(errors="replace")
    if "address already in use" in output:
        raise KeelrackError(
            f"port {wanted} is in use; choose another with --port (0 picks a free one), "
            "or give --url to use the server that is there"
        )
    raise KeelrackError(f"nats-server did not start: {output.strip().rpartition(chr(10))[2]} (see {log})")

"""Where a cluster is and how to get in. This module loads no NATS client.

`keelrack up` leaves a card with its generated token, by which this user's other commands get in.
"""

import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import urlsplit

import msgspec

from keelrack.events.errors import BadInput
from keelrack.events.owners import check_user

# The name becomes a token of subjects and part of the server's file names.
_CLUSTER_NAME = re.compile(r"[A-Za-z0-9_-]{1,64}")
_USER_INFO = re.compile(r"^(\w+://)?.*@")

DEFAULT_PORT = 4222
DEFAULT_URL = f"nats://127.0.0.1:{DEFAULT_PORT}"


@dataclass(frozen=True)
class Endpoint:
    """`url` may list several servers with commas, and may hold `user:password@` or `token@`.

    `user` is the login at NATS. `owner` is set for credentials that may act only as that user of Keelrack.
    """

    url: str = field(default=DEFAULT_URL, repr=False)
    cluster: str = "default"
    user: str | None = None
    password: str | None = field(default=None, repr=False)
    token: str | None = field(default=None, repr=False)
    creds: Path | None = None
    nkey: Path | None = None
    tls_ca: Path | None = None
    tls_cert: Path | None = None
    tls_key: Path | None = None
    owner: str | None = None

    def __post_init__(self) -> None:
        if not _CLUSTER_NAME.fullmatch(self.cluster):
            raise BadInput(f"a cluster's name is 1 to 64 letters, digits, - and _, not {self.cluster!r}")
        if not self.servers:
            raise BadInput(f"the NATS URL is empty; give one such as {DEFAULT_URL}")
        if self.tls_key and not self.tls_cert:
            raise BadInput("a TLS key needs its certificate: give --tls-cert too")
        if (self.user is None) != (self.password is None):
            raise BadInput("a NATS user and password go together: set KEELRACK_USER and KEELRACK_PASSWORD")
        if self.owner is not None:
            check_user(self.owner)

    @property
    def servers(self) -> list[str]:
        return [server.strip() for server in self.url.split(",") if server.strip()]

    @property
    def address(self) -> str:
        """The URL without credentials, fit for messages and logs."""
        return ",".join(_USER_INFO.sub(r"\1", server) for server in self.servers)

    @property
    def has_credentials(self) -> bool:
        return bool(self.user or self.token or self.creds or self.nkey) or "@" in self.url


class LocalServer(msgspec.Struct, frozen=True):
    """A running embedded server. `directory` is the `--dir` of its `keelrack up`."""

    pid: int
    directory: str
    token: str | None


def find_local_server(url: str) -> LocalServer | None:
    """The embedded server behind `url`, if there is one and this user started it."""
    try:
        address = urlsplit(url if "://" in url else f"nats://{url}")
        if address.hostname not in ("127.0.0.1", "localhost"):
            return None
        server = msgspec.json.decode(card_path(address.port or DEFAULT_PORT).read_bytes(), type=LocalServer)
        # A card outlives a killed owner, and its token is not for whoever has the port now.
        os.kill(server.pid, 0)
    except (OSError, ValueError, RuntimeError, msgspec.DecodeError):
        return None
    return server


def state_folder() -> Path:
    """The XDG folder, on macOS too, since that is where users' files already are."""
    from platformdirs.unix import Unix

    return Unix("keelrack").user_state_path.expanduser()  # which raises RuntimeError if there is no home


def card_path(port: int) -> Path:
    return state_folder() / "servers" / f"{port}.json"

"""Where the gateway listens, and the tokens that it accepts."""

import ipaddress
import os
import re
import secrets
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import httpx2

from keelrack.events.errors import BadInput
from keelrack.events.owners import check_user
from keelrack.events.textfile import read_text
from keelrack.workers.intake.findings import HealthRules

DEFAULT_PORT = 8472

_TOKEN = re.compile(r"[!-~]+")


@dataclass(frozen=True)
class GatewayOptions:
    """`token` allows everything, `webhook_token` only health reports. No `port`: the default, if free.

    `user_tokens` has each user's own token, with which they act on their own jobs only. Once there is a
    token, reads want one too, since a proxy's requests all come from loopback. `open_reads` lifts that for
    a trial cluster whose NATS server is open to this machine anyway. Notices of the types in `notify` are
    posted to `notify_url`.
    """

    host: str = "127.0.0.1"
    port: int | None = None
    token: str | None = field(default=None, repr=False)
    webhook_token: str | None = field(default=None, repr=False)
    health: HealthRules = field(default_factory=HealthRules)
    user_tokens: Mapping[str, str] = field(default_factory=dict, repr=False)
    open_reads: bool = False
    notify_url: str | None = field(default=None, repr=False)
    notify: tuple[str, ...] = ("job_ended",)

    def __post_init__(self) -> None:
        for token in (self.token, self.webhook_token, *self.user_tokens.values()):
            if token is not None and not _TOKEN.fullmatch(token):
                raise BadInput("a gateway token is one word of printable ASCII; try `openssl rand -hex 32`")
        taken = {self.token, self.webhook_token}
        for user, token in self.user_tokens.items():
            if token in taken:
                raise BadInput(f"the token of the user {user!r} is also another's; give each its own")
            taken.add(token)
        if self.notify_url and not _is_web_address(self.notify_url):
            raise BadInput("the URL for notices should look like https://host/path")
        if not is_loopback(self.host) and not self.has_tokens:
            raise BadInput(
                f"listening on {self.host!r} needs a token, since whoever can submit a job can run code; "
                "set KEELRACK_GATEWAY_TOKEN or give --gateway-token-file"
            )

    @property
    def has_tokens(self) -> bool:
        return bool(self.token or self.webhook_token or self.user_tokens)


def parse_user_tokens(text: str) -> dict[str, str]:
    """Read `alice:TOKEN,bob:TOKEN`. No message repeats an entry, which may be all token."""
    tokens: dict[str, str] = {}
    for number, entry in enumerate(text.replace(",", " ").split(), 1):
        user, _, token = entry.partition(":")
        if not token:
            raise BadInput(f"entry {number} of the users' tokens should be USER:TOKEN")
        if check_user(user) in tokens:
            raise BadInput(f"the users' tokens name {user!r} twice; keep one")
        tokens[user] = token
    return tokens


def _is_web_address(text: str) -> bool:
    try:
        url = httpx2.URL(text)
    except httpx2.InvalidURL:
        return False
    return url.scheme in ("http", "https") and bool(url.host) and (url.port or 0) < 2**16


def is_loopback(host: str) -> bool:
    """No name but localhost counts: another might resolve differently the next time."""
    try:
        return host.lower() == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def stored_token(path: Path) -> str:
    """The token in that file, which is first made, for its owner's eyes only, if it is not there."""
    with (
        suppress(FileExistsError),
        open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "w") as new,
    ):
        new.write(f"{secrets.token_urlsafe(32)}\n")
    if not _TOKEN.fullmatch(token := read_text(path).strip()):
        raise BadInput(f"{path} should hold one token, a word of printable ASCII; delete it to get a new one")
    return token

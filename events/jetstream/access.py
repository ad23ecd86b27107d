"""Getting in: an endpoint's credentials and certificates as nats-py wants them, and why it failed."""

import re
import ssl
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import nats.errors
from nats.aio.client import RawCredentials

from keelrack.events.errors import BadInput, Denied, KeelrackError, Unavailable
from keelrack.events.jetstream.endpoint import Endpoint, find_local_server
from keelrack.events.textfile import read_text

_USER_IN_URL = re.compile(r"(?:\w+://)?([^:/@]+):[^/].*@")
_TOKEN = re.compile(r"[A-Za-z0-9_~-]+")
_SEED = re.compile(r"\bSU[A-Z2-7]{56}\b")
_JWT = re.compile(r"\beyJ[\w-]+\.[\w-]+\.[\w-]+")


def access_options(endpoint: Endpoint) -> dict[str, Any]:
    return {**_credentials(endpoint), "tls": _tls_context(endpoint), "inbox_prefix": _inbox_prefix(endpoint)}


def explain_failure(endpoint: Endpoint, error: Exception, greeting: Mapping[str, object]) -> KeelrackError:
    """Why a first connection failed. The `greeting` is what the server said of itself, if anything."""
    cause = str(error).removeprefix("nats: ")
    # A server that refuses a client hangs up, and the reset can overtake its reason.
    hung_up = isinstance(error, ConnectionResetError | BrokenPipeError | nats.errors.UnexpectedEOF)
    no_certificate = hung_up and greeting.get("tls_verify") and not endpoint.tls_cert
    if "authorization" in cause.lower() or (hung_up and greeting.get("auth_required") and not no_certificate):
        if endpoint.has_credentials:
            return Denied(f"the NATS server at {endpoint.address} refused the credentials")
        return Denied(
            f"the NATS server at {endpoint.address} wants credentials; "
            "give --creds, --nkey, --token, or --user and --password"
        )
    if "invalid" in cause and "url" in cause:
        return BadInput(f"{endpoint.address!r} is not a NATS URL such as nats://host:4222")
    if no_certificate or isinstance(error, ssl.SSLError) or re.search("tls|secure", cause.lower()):
        return Denied(f"TLS with {endpoint.address} failed: {cause}; check --tls-ca and --tls-cert")
    if isinstance(error, ConnectionRefusedError):
        cause = "connection refused"
    return Unavailable(
        f"cannot reach a NATS server at {endpoint.address}: {cause or 'no answer in time'}. "
        "Start one with `keelrack up`, or set --url or KEELRACK_URL."
    )


def _inbox_prefix(endpoint: Endpoint) -> str:
    """Replies come under the user's name, so that permissions can keep users from hearing each other's."""
    in_url = _USER_IN_URL.match(endpoint.servers[0])
    user = endpoint.user or (in_url[1] if in_url else "")
    return f"_INBOX.{user}" if _TOKEN.fullmatch(user) else "_INBOX"


def _credentials(endpoint: Endpoint) -> dict[str, Any]:
    if not endpoint.has_credentials and (local := find_local_server(endpoint.url)):
        return {"token": local.token}
    return {
        "user": endpoint.user,
        "password": endpoint.password,
        "token": endpoint.token,
        "user_credentials": endpoint.creds and _read_creds(endpoint.creds),
        "nkeys_seed_str": endpoint.nkey and _find(_SEED, endpoint.nkey, "a user seed, which starts with SU"),
    }


def _read_creds(path: Path) -> RawCredentials:
    """Written out afresh, since nats-py reads only one spelling: no CRLF, no blank lines."""
    token, seed = _find(_JWT, path, "a user JWT"), _find(_SEED, path, "a user seed")
    return RawCredentials(f"BEGIN NATS USER JWT\n{token}\nBEGIN USER NKEY SEED\n{seed}\n")


def _find(pattern: re.Pattern[str], path: Path, what: str) -> str:
    if found := pattern.search(read_text(path)):
        return found[0]
    raise BadInput(f"{path} should hold {what}, and does not")


def _tls_context(endpoint: Endpoint) -> ssl.SSLContext | None:
    if not (endpoint.tls_ca or endpoint.tls_cert):
        return None
    path = endpoint.tls_ca
    try:
        context = ssl.create_default_context(cafile=path)
        if path := endpoint.tls_cert:
            context.load_cert_chain(path, endpoint.tls_key)
    except OSError as error:
        raise BadInput(f"{path} is not a usable PEM certificate, or its key is not: {error}") from None
    return context

"""Who may do what. It stands in front of every route, the dashboard's too."""

import base64
import hashlib
import hmac
import re

from starlette.datastructures import Headers
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from keelrack.workers.gateway.options import GatewayOptions, is_loopback

WEBHOOKS = "/v1/webhooks/"
LOGS = "/v1/logs/"

_READS = ("GET", "HEAD")
_HOST = re.compile(r"(?:\[(?P<v6>[^\]]*)\]|(?P<name>[^:]*))(?::[0-9]*)?")
# Browsers cannot send a bearer token with a page load, but they will ask for a password.
_CHALLENGE = {"WWW-Authenticate": 'Basic realm="keelrack"'}
_NO_TOKENS = "that needs a token, and this gateway has none; start it with KEELRACK_GATEWAY_TOKEN"


class Guard:
    """Routes find in `request.user` whose token the request had, or None if it was no user's."""

    def __init__(self, app: ASGIApp, options: GatewayOptions) -> None:
        self._app = app
        self._options = options
        # By digest, so that the time of a look-up says nothing about a token.
        self._users = {_digest(token.encode()): user for user, token in options.user_tokens.items()}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await send({"type": "websocket.close"})
            return
        headers = Headers(scope=scope)
        given = _token(headers.get("authorization", ""))
        if refusal := self._refusal(scope["method"], scope["path"], headers, given):
            status, message = refusal
            response = JSONResponse({"error": message}, status, _CHALLENGE if status == 401 else None)
            await response(scope, receive, send)
        else:
            await self._app({**scope, "user": self._users.get(_digest(given))}, receive, send)

    def _refusal(self, method: str, path: str, headers: Headers, given: bytes) -> tuple[int, str] | None:
        options = self._options
        if _is_cross_origin(method, headers):
            return 403, "cross-origin requests are refused"
        if _matches(given, options.token):
            return None
        if _digest(given) in self._users:
            return (403, "a user's token cannot report health") if path.startswith(WEBHOOKS) else None
        if _matches(given, options.webhook_token):
            return None if path.startswith(WEBHOOKS) else (403, f"this token is only for {WEBHOOKS}")
        open_reads = is_loopback(options.host) and (options.open_reads or not options.has_tokens)
        if method in _READS and open_reads and not path.startswith(LOGS):
            # A web page can point its own name at 127.0.0.1, and is then same-origin with us.
            host = _HOST.fullmatch(headers.get("host", "localhost"))
            if host and is_loopback(host["v6"] or host["name"] or ""):
                return None
            if not options.token:
                return 403, "without a token, the Host header must be localhost or a loopback address"
        if not options.has_tokens:
            return 401, _NO_TOKENS
        return 401, "the token is wrong" if given else "send the token as `Authorization: Bearer TOKEN`"


def _is_cross_origin(method: str, headers: Headers) -> bool:
    origin, host = headers.get("origin"), headers.get("host", "").lower()
    if origin is not None and origin.lower() not in (f"http://{host}", f"https://{host}"):
        return True
    follows_a_link = method in _READS and headers.get("sec-fetch-dest") == "document"
    return headers.get("sec-fetch-site", "none") not in ("same-origin", "none") and not follows_a_link


def _token(authorization: str) -> bytes:
    """A bearer token, or the password of any user."""
    scheme, _, value = authorization.partition(" ")
    try:
        if scheme.lower() == "basic":
            return base64.b64decode(value).partition(b":")[2]
    except ValueError:
        return b""
    return value.strip().encode("latin-1") if scheme.lower() == "bearer" else b""


def _digest(token: bytes) -> bytes:
    return hashlib.sha256(token).digest()


def _matches(given: bytes, token: str | None) -> bool:
    return token is not None and hmac.compare_digest(given, token.encode())

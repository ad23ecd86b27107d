"""The dashboard's routes: the page, its files, and the data that it asks for. All of them only read.

`data/` is private to the page, which ships with it, and may change from one release to the next.
"""

import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import anyio
import msgspec
from starlette.applications import Starlette
from starlette.datastructures import MutableHeaders
from starlette.middleware import Middleware
from starlette.middleware.gzip import GZipMiddleware
from starlette.requests import Request
from starlette.responses import FileResponse, Response
from starlette.routing import Mount, Route
from starlette.staticfiles import StaticFiles
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from keelrack.events.codec import encode
from keelrack.events.errors import BadInput
from keelrack.workers.dashboard.answers import QUICK, SLOW, PageQuery, Responder, Showing, span

_STATIC = Path(__file__).parent / "static"
_HEADERS = {
    # Nothing from another host and no inline script, so that even a name that became markup could not act.
    "Content-Security-Policy": "default-src 'self'; base-uri 'none'; form-action 'none'; object-src 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}
_THREADS = 3  # one each for a frame, the feed and the charts; more would only starve a gateway's other work
_KEPT_S = 30.0  # a slow answer's age at most, while no record arrives
_REST = 5  # while records do arrive, a slow answer is kept for so many times as long as it took
_MOST_KEPT = 64


class _Kept(NamedTuple):
    answer: object
    seq: int
    made_at: float
    took_s: float


def dashboard_app(look: Callable[[], Showing]) -> Starlette:
    """`look` is called for each request. The page's addresses are relative, so it mounts anywhere."""
    quick, slow = anyio.CapacityLimiter(_THREADS), anyio.CapacityLimiter(1)

    def route(name: str, answer: Responder, limiter: anyio.CapacityLimiter) -> Route:
        async def respond(request: Request) -> Response:
            showing = look()
            if not showing.ready:
                return _json({"error": showing.note}, 503)
            try:
                query = msgspec.convert(dict(request.query_params), PageQuery, strict=False)
                return await anyio.to_thread.run_sync(lambda: _json(answer(showing, query)), limiter=limiter)
            except (BadInput, msgspec.ValidationError) as error:
                return _json({"error": str(error)}, 400)

        return Route(f"/data/{name}", respond)

    async def page(_: Request) -> Response:
        return FileResponse(_STATIC / "index.html")

    async def pulse(_: Request) -> Response:
        """It waits for no thread, so that a page whose data is slow to come is told why."""
        return _json(span(look()))

    return Starlette(
        routes=[
            Route("/", page),
            Mount("/static", StaticFiles(directory=_STATIC)),
            Route("/data/span", pulse),
            *(route(name, answer, quick) for name, answer in QUICK.items()),
            *(route(name, _shared(answer), slow) for name, answer in SLOW.items()),
        ],
        middleware=[Middleware(_with_headers), Middleware(GZipMiddleware, compresslevel=1)],
    )


def _shared(answer: Responder) -> Responder:
    """Every open page asks again each second, so they share answers. One thread at a time may call this."""
    kept: dict[PageQuery, _Kept] = {}

    def reuse(showing: Showing, query: PageQuery) -> object:
        now, seq = time.monotonic(), showing.timeline.end.seq
        if old := kept.get(query):
            unchanged = old.seq == seq or query.at is not None
            if now - old.made_at < max(_REST * old.took_s, _KEPT_S if unchanged else 0):
                return old.answer
        if len(kept) >= _MOST_KEPT:
            kept.clear()
        made = answer(showing, query)
        kept[query] = _Kept(made, seq, time.monotonic(), time.monotonic() - now)
        return made

    return reuse


def _json(body: object, status: int = 200) -> Response:
    return Response(encode(body), status, media_type="application/json")


def _with_headers(app: ASGIApp) -> ASGIApp:
    async def wrapped(scope: Scope, receive: Receive, send: Send) -> None:
        async def add(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(_HEADERS)
            await send(message)

        await app(scope, receive, add)

    return wrapped

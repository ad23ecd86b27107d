"""Puts the gateway together and serves it."""

import socket
from collections.abc import Callable, Mapping
from contextlib import suppress

import anyio
import anyio.abc
import structlog
from prometheus_client import Counter
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Mount, Route
from starlette.types import ASGIApp

from keelrack.events.client import AsyncClient, UnknownJob
from keelrack.events.codec import encode
from keelrack.events.errors import BadInput, FeedGap, KeelrackError
from keelrack.events.jetstream.cluster import Cluster
from keelrack.workers.dashboard import LiveDashboard
from keelrack.workers.gateway.calls import Call
from keelrack.workers.gateway.guard import Guard
from keelrack.workers.gateway.openapi import Problem, describe_api
from keelrack.workers.gateway.options import DEFAULT_PORT, GatewayOptions
from keelrack.workers.gateway.posts import post_notices
from keelrack.workers.gateway.routes import OPERATIONS, Operation
from keelrack.workers.hosting.http import listen, serve_http
from keelrack.workers.hosting.service import readiness
from keelrack.workers.intake.breaker import Breaker

ANSWER_S = 6.0  # longer than a scheduler's take-over, shorter than most webhook senders' patience
REQUEST_S = 25.0  # a service's connection would sit out any outage, which a caller will not

_STATUS_OF = ((BadInput, 400), (UnknownJob, 404), (FeedGap, 410))
_REQUESTS = Counter("keelrack_gateway_requests", "Requests that the gateway let in.", ["operation", "status"])


async def serve(
    cluster: Cluster,
    options: GatewayOptions,
    *,
    task_status: anyio.abc.TaskStatus[str] = anyio.TASK_STATUS_IGNORED,
) -> None:
    """Serve until cancelled. It starts with its own URL."""
    dashboard, closing = LiveDashboard(cluster), anyio.Event()
    cluster.watch("EVENTS")
    with _listen(options) as listener, readiness("gateway", lambda: cluster.answers):
        host = f"[{options.host}]" if ":" in options.host else options.host
        url = f"http://{host}:{listener.getsockname()[1]}"
        async with AsyncClient.over(cluster, answer_s=ANSWER_S) as client, anyio.create_task_group() as tasks:
            breaker = Breaker(cluster, structlog.get_logger().error)
            app = _app(lambda request: Call(request, client, options.health, closing, breaker), dashboard.app)
            tasks.start_soon(breaker.watch)
            tasks.start_soon(dashboard.run)
            if options.notify_url:
                tasks.start_soon(post_notices, cluster, options.notify_url, options.notify)
            tasks.start_soon(serve_http, Guard(app, options), listener)
            structlog.get_logger().info("gateway listening", url=url, writes=bool(options.token))
            task_status.started(url)
            try:
                await anyio.sleep_forever()
            finally:
                closing.set()


def _listen(options: GatewayOptions) -> socket.socket:
    if options.port is None:
        with suppress(KeelrackError):
            return listen(options.host, DEFAULT_PORT)
    return listen(options.host, options.port or 0)


def _app(call_of: Callable[[Request], Call], dashboard: ASGIApp) -> Starlette:
    description = describe_api()

    def route(operation: Operation) -> Route:
        async def endpoint(request: Request) -> Response:
            status, result = await _answer(operation, call_of(request))
            _REQUESTS.labels(operation.name, status).inc()
            return result if isinstance(result, Response) else _json(status, result)

        # A job's name may hold slashes.
        path = operation.path.removeprefix("/v1").replace("{job}", "{job:path}")
        return Route(path, endpoint, methods=[operation.method])

    async def openapi(_: Request) -> Response:
        return _json(200, description)

    async def no_route(_: Request, error: Exception) -> Response:
        assert isinstance(error, HTTPException)
        return _json(error.status_code, Problem(f"{error.detail}; see /openapi.json"), error.headers)

    api = Mount("/v1", routes=[route(operation) for operation in OPERATIONS])
    routes = [Route("/openapi.json", openapi), api, Mount("/", dashboard)]
    return Starlette(routes=routes, exception_handlers={HTTPException: no_route})


async def _answer(operation: Operation, call: Call) -> tuple[int, object]:
    cluster = call.client.connection
    if not cluster.answers:
        return 503, Problem(f"the connection to {cluster} is down; nothing was sent")
    try:
        with anyio.move_on_after(REQUEST_S):
            return await operation.handle(call)
        return 503, Problem(f"{cluster} did not answer in time; an event may yet be stored")
    except HTTPException as error:
        return error.status_code, Problem(error.detail)
    except ClientDisconnect:
        return 400, Problem("the body was cut off")
    except KeelrackError as error:
        return next((code for kind, code in _STATUS_OF if isinstance(error, kind)), 503), Problem(str(error))


def _json(status: int, result: object, headers: Mapping[str, str] | None = None) -> Response:
    fixed = {"X-Content-Type-Options": "nosniff", "Cache-Control": "no-store"}
    return Response(encode(result), status, {**fixed, **(headers or {})}, "application/json")

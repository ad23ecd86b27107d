"""What every service process has: structured logs, a clean stop on a signal, metrics and health."""

import logging
import signal
import sys
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

import anyio
import anyio.abc
import structlog
from prometheus_client import CONTENT_TYPE_LATEST, Counter, generate_latest

from keelrack.events import clock

# After each system call the loop may wait this long for a busy thread, such as a query's. Python's is 5 ms.
_SWITCH_S = 0.0005

_CLOCK_STEPS = Counter("keelrack_clock_steps", "Times that this machine's wall clock was seen to jump.")

_checks: dict[object, tuple[str, Callable[[], bool]]] = {}


@dataclass(frozen=True)
class ServiceOptions:
    """Logs are `text` on a terminal and `json` elsewhere, unless `log_format` says which."""

    log_level: str = "info"
    log_format: str | None = None
    metrics_host: str = "127.0.0.1"
    metrics_port: int | None = None


def run_service(main: Callable[[], Awaitable[None]], options: ServiceOptions) -> None:
    """Run `main` until it returns, or cancel it on SIGTERM or SIGINT. A second signal ends the process."""
    configure_logs(options.log_level, options.log_format)
    sys.setswitchinterval(_SWITCH_S)
    anyio.run(_supervise, main, options)


def configure_logs(level: str, log_format: str | None = None) -> None:
    """Send structlog's lines and the standard library's to standard error, in one format."""
    stamps: list[structlog.typing.Processor] = [
        structlog.stdlib.add_log_level,
        structlog.processors.TimeStamper(fmt="iso"),
    ]
    render: list[structlog.typing.Processor]
    if log_format == "text" or (log_format is None and sys.stderr.isatty()):
        # Values are shown by repr, so that a name cannot bring escape codes to the terminal.
        console = partial(structlog.dev.ConsoleRenderer, exception_formatter=structlog.dev.plain_traceback)
        render = [console(colors=sys.stderr.isatty(), repr_native_str=True)]
    else:
        render = [structlog.processors.format_exc_info, structlog.processors.JSONRenderer()]
    formatter = structlog.stdlib.ProcessorFormatter
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(
        formatter(foreign_pre_chain=stamps, processors=[formatter.remove_processors_meta, *render])
    )
    logging.basicConfig(handlers=[handler], level=logging.WARNING, force=True)
    logging.getLogger("keelrack").setLevel(level.upper())
    structlog.configure(
        processors=[*stamps, formatter.wrap_for_formatter],
        wrapper_class=structlog.make_filtering_bound_logger(level),
        logger_factory=lambda *_: logging.getLogger("keelrack"),
    )


async def _supervise(main: Callable[[], Awaitable[None]], options: ServiceOptions) -> None:
    async with anyio.create_task_group() as tasks:
        await tasks.start(_cancel_on_signal, tasks.cancel_scope)
        tasks.start_soon(_watch_clock)
        if options.metrics_port is not None:
            await tasks.start(serve_monitoring, options.metrics_host, options.metrics_port)
        await main()
        tasks.cancel_scope.cancel()


async def _watch_clock() -> None:
    told = 0
    while True:
        await anyio.sleep(0.5)
        clock.wall.look()
        if new := clock.wall.steps - told:
            told += new
            _CLOCK_STEPS.inc(new)
            structlog.get_logger().warning("the clock stepped", by_s=round(clock.wall.last_step_s))


async def _cancel_on_signal(scope: anyio.CancelScope, *, task_status: anyio.abc.TaskStatus[None]) -> None:
    with anyio.open_signal_receiver(signal.SIGTERM, signal.SIGINT) as signals:
        task_status.started()
        received = await anext(signals)
    structlog.get_logger().info("stopping", signal=received.name)
    scope.cancel()


@contextmanager
def readiness(service: str, is_ready: Callable[[], bool]) -> Iterator[None]:
    """While in this block, the process is ready only if `is_ready` says so."""
    key = object()
    _checks[key] = (service, is_ready)
    try:
        yield
    finally:
        del _checks[key]


async def serve_monitoring(host: str, port: int, *, task_status: anyio.abc.TaskStatus[int]) -> None:
    """For all the services in a process. The event loop itself answers, so a stuck one fails the check."""
    from starlette.applications import Starlette
    from starlette.requests import Request
    from starlette.responses import JSONResponse, Response
    from starlette.routing import Route

    from keelrack.workers.hosting.http import listen, serve_http

    async def metrics(request: Request) -> Response:
        return Response(generate_latest(), media_type=CONTENT_TYPE_LATEST)

    async def healthz(request: Request) -> Response:
        return JSONResponse({"alive": True})

    async def readyz(request: Request) -> Response:
        services = {service: is_ready() for service, is_ready in _checks.values()}
        ready = bool(services) and all(services.values())
        return JSONResponse({"ready": ready, "services": services}, 200 if ready else 503)

    app = Starlette(routes=[Route("/metrics", metrics), Route("/healthz", healthz), Route("/readyz", readyz)])
    with listen(host, port) as listener:
        port = listener.getsockname()[1]
        structlog.get_logger().info("serving metrics", host=host, port=port)
        task_status.started(port)
        await serve_http(app, listener)

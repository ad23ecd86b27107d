"""The connection to the API server: its configuration, retries, and errors in a person's words."""

import os
import re
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import anyio
import httpx2
import msgspec
import tenacity
import yaml
from httpx2.websockets import AsyncWebSocketSession, HTTPXWSException, WebSocketUpgradeError
from lightkube import ApiError, AsyncClient, ConfigError, KubeConfig
from lightkube.config.kubeconfig import SingleConfig
from lightkube.generic_resource import Generic
from lightkube.resources.core_v1 import Pod, PodLog
from wsproto.utilities import ProtocolError

from keelrack.events.errors import BadInput, KeelrackError, first_error
from keelrack.events.textfile import read_text
from keelrack.workers.kubernetes.names import Manifest
from keelrack.workers.kubernetes.options import KubernetesOptions
from keelrack.workers.kubernetes.pods import CONTAINER, RankPod

T = TypeVar("T")

NOT_FOUND, EXPIRED = 404, 410
SOCKET_ERRORS = (HTTPXWSException, ProtocolError, httpx2.HTTPError, OSError)
_BAD_REQUEST, _CONFLICT = 400, 409
_PAGE = 500
_REQUESTS_AT_ONCE = 16
_ATTEMPTS = 4
_RBAC_DENIAL = re.compile(r'User "[^"]*" cannot \w+ resource')


class ApiFailure(KeelrackError):
    def __init__(self, message: str, code: int = 0) -> None:
        super().__init__(message)
        self.code = code


class ApiUnavailable(ApiFailure):
    """The API server gave no usable answer, so a write may or may not have happened."""


class Unauthorised(ApiUnavailable):
    """RBAC said no. A server that has just restarted says so to everybody, and no job is to blame anyway."""


class ApiRefused(ApiFailure):
    """The API server said no, and would say so again."""


class Impossible(ApiRefused):
    """The job asks for what no pod of this site can have, so there is no use in trying again."""


def read_yaml(path: Path) -> Any:
    try:
        return yaml.safe_load(read_text(path))
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise BadInput(f"{path}{line}: not valid YAML: {error.problem}") from None
    except (yaml.YAMLError, RecursionError, ValueError) as error:
        raise BadInput(f"{path}: not valid YAML: {error}") from None


def _load_config(options: KubernetesOptions) -> SingleConfig:
    """The kubeconfig that was named, else the pod's service account.

    ~/.kube/config is never assumed: its current context is wherever kubectl was last pointed.
    """
    path = options.kubeconfig
    if path is None and not os.environ.get("KUBERNETES_SERVICE_HOST"):
        raise BadInput("this is not a pod, so name the Kubernetes cluster with --kubeconfig or KUBECONFIG")
    where = path or "the pod's service account"
    try:
        found = KubeConfig.from_dict(read_yaml(path), path) if path else KubeConfig.from_service_account()
        config = found.get(options.kube_context)
    except ConfigError as error:
        raise BadInput(f"{where}: {error}") from None
    except KeyError as error:
        raise BadInput(f"{where}: not a whole kubeconfig: it lacks {error}") from None
    except (AttributeError, TypeError, msgspec.ValidationError) as error:
        raise BadInput(f"{where}: not a kubeconfig: {error}") from None
    if config is None or config.user is None:
        raise BadInput(f"{where}: the context names no user")
    return config


class Api:
    """lightkube's client for one namespace. Calls raise only an ApiFailure."""

    def __init__(self, options: KubernetesOptions) -> None:
        config = _load_config(options)
        self.server = config.cluster.server
        self.namespace = options.namespace or config.namespace
        if not re.fullmatch(r"[a-z0-9-]{1,63}", self.namespace):
            raise BadInput(f"{self.namespace!r} is not a namespace: use lower-case letters, digits and '-'")
        try:
            self.client = AsyncClient(
                config, self.namespace, httpx2.Timeout(30, connect=2), field_manager="keelrack"
            )
        except (ConfigError, OSError, ValueError, httpx2.InvalidURL) as error:
            raise BadInput(f"the kubeconfig's entry for {self.server} cannot be used: {error}") from None
        # The public methods have no way to send preconditions or to ask for strict validation.
        self._raw: Any = self.client._client
        self._limiter = anyio.Semaphore(_REQUESTS_AT_ONCE)
        self._log_limiter = anyio.Semaphore(_REQUESTS_AT_ONCE)

    async def get(self, kind: Any, name: str) -> Any | None:
        return await self._call(partial(self.client.get, kind, name), NOT_FOUND)

    async def list(self, kind: Any, read: Callable[[Any], T], **scope: Any) -> tuple[list[T], str]:
        """What `read` makes of each object, and the version of the list. Only a page is held at a time."""

        async def pages() -> tuple[list[T], str]:
            listing = self.client.list(kind, chunk_size=_PAGE, **scope)
            return [read(item) async for item in listing], listing.resourceVersion

        listed: tuple[list[T], str] = await self._call(pages)
        return listed

    async def create(self, kind: Any, manifest: Manifest, *, dry_run: bool = False) -> Any | None:
        """The new object, or None if its name is taken."""
        params = {"fieldValidation": "Strict", "dryRun": "All" if dry_run else None}
        body = Generic.from_dict(manifest)
        return await self._call(partial(self._raw.request, "post", kind, body, params=params), _CONFLICT)

    async def replace(self, kind: Any, manifest: Manifest) -> Any | None:
        """The new object, or None if it has changed or gone since the version that the manifest names."""
        return await self._call(partial(self.client.replace, kind.from_dict(manifest)), _CONFLICT, NOT_FOUND)

    async def delete(self, kind: Any, name: str, grace_s: int | None = None, **preconditions: str) -> None:
        """Deletes the object only if it has the given `uid` or `resourceVersion`."""
        request = self._raw.prepare_request("delete", kind, name=name)
        request.data = {"preconditions": preconditions, "gracePeriodSeconds": grace_s}
        await self._call(partial(self._send, request), _CONFLICT, NOT_FOUND)

    async def patch_pod(self, pod: RankPod, **metadata: object) -> None:
        """Does nothing to another pod of the same name: the server refuses to change a uid."""
        patch = {"metadata": {"uid": pod.uid, **metadata}}
        try:
            await self._call(partial(self.client.patch, Pod, pod.name, patch), _CONFLICT, NOT_FOUND)
        except ApiRefused as refusal:
            if "metadata.uid" not in str(refusal):
                raise

    async def log(self, pod: str, **params: object) -> str:
        """Empty if the pod is gone, or its container has not started."""
        request = self._raw.prepare_request(
            "get", PodLog, name=pod, params={"container": CONTAINER, **params}
        )
        # One try, and no turn among the other requests: a dead node's kubelet must not delay its repair.
        async with self._log_limiter:
            with self.plain_errors(NOT_FOUND, _BAD_REQUEST):
                return await self._send(request)
        return ""

    @asynccontextmanager
    async def exec(
        self, pod: str, command: Sequence[str], **streams: bool
    ) -> AsyncIterator[AsyncWebSocketSession]:
        """The connection to a new command in the pod. It sends no pings by itself."""
        url = f"api/v1/namespaces/{self.namespace}/pods/{pod}/exec"
        params = {"container": CONTAINER, "command": command, "stdout": True, **streams}
        try:
            async with self._raw._client.websocket(
                url, params=params, subprotocols=["v5.channel.k8s.io"], keepalive_ping_interval_seconds=None
            ) as socket:
                yield socket
        except Exception as raised:
            if isinstance(error := first_error(raised), WebSocketUpgradeError):
                code = error.response.status_code
                advice = "; an operator must apply deploy/kubernetes/rbac.yaml" if code == 403 else ""
                raise ApiRefused(
                    f"Kubernetes answered {code} to an exec in pod {pod}{advice}", code
                ) from None
            if isinstance(error, SOCKET_ERRORS):
                raise ApiUnavailable(f"the connection to pod {pod} was lost: {error!r}") from None
            raise

    @contextmanager
    def plain_errors(self, *expected: int) -> Iterator[None]:
        """Turns lightkube's errors into ours, and suppresses those with an expected status."""
        about = f"the Kubernetes API at {self.server}"
        try:
            yield
        except ApiError as error:
            code = error.response.status_code if error.response else error.status.code or 0
            contended = code == _CONFLICT and "resourcequotas" in str(error)  # not about the object itself
            if code == 401 or (code == 403 and _RBAC_DENIAL.search(str(error))):
                raise Unauthorised(f"{about} denied access: {error}") from None
            if contended or code >= 500 or code in (408, EXPIRED, 429):
                raise ApiUnavailable(f"{about} answered {code}: {error}", code) from None
            if code not in expected:
                raise ApiRefused(f"Kubernetes refused: {error}", code) from None
        except (httpx2.HTTPError, ConfigError, OSError, msgspec.DecodeError) as error:
            raise ApiUnavailable(f"cannot reach {about}: {str(error) or type(error).__name__}") from None

    @tenacity.retry(
        retry=tenacity.retry_if_exception_type(ApiUnavailable),
        stop=tenacity.stop_after_attempt(_ATTEMPTS) | tenacity.stop_after_delay(3),
        wait=tenacity.wait_random_exponential(0.2),
        reraise=True,
    )
    async def _call(self, request: Callable[[], Awaitable[object]], *expected: int) -> Any:
        """None for an expected status."""
        async with self._limiter:
            with self.plain_errors(*expected):
                return await request()

    async def _send(self, request: object) -> str:
        response = await self._raw.send(self._raw.build_adapter_request(request))
        self._raw.raise_for_status(response)
        return str(response.text)


async def for_each(items: Iterable[T], request: Callable[[T], Awaitable[object]]) -> None:
    """Makes the requests several at a time, and raises the first error by itself."""
    queue = iter(items)

    async def work() -> None:
        for item in queue:
            await request(item)

    try:
        async with anyio.create_task_group() as workers:
            for _ in range(_REQUESTS_AT_ONCE):
                workers.start_soon(work)
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None

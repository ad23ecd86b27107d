"""Reads a rank's output from its kubelet, by way of the API server."""

import re
from collections.abc import Iterable
from datetime import UTC, datetime
from typing import NamedTuple

import anyio
from msgspec.structs import replace

from keelrack.events.errors import KeelrackError
from keelrack.workers.kubernetes.api import Api, Unavailable, for_each
from keelrack.workers.kubernetes.pods import CONTAINER, RankPod

_ANSWER_S = 5  # the API server would wait far longer for the kubelet of a dead node
_LAST_LINES, _LAST_CHARACTERS = 80, 2048
_STAMPED = re.compile(r"(\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d(?:\.\d+)?(?:Z|[+-]\d\d:\d\d)) (.*)", re.DOTALL)


class OutputLine(NamedTuple):
    """`time_s` is when the container runtime took the line, by its node's clock."""

    time_s: float
    text: str


async def read_output(
    api: Api, pod: str, *, since_s: float | None = None, tail: int | None = None
) -> list[OutputLine]:
    """Nothing, if the pod is gone or has not started. Kubernetes rounds `since_s` down to a whole second."""
    since = None if since_s is None else f"{datetime.fromtimestamp(since_s, UTC):%Y-%m-%dT%H:%M:%SZ}"
    params = {"sinceTime": since, "tailLines": tail}
    try:
        with anyio.fail_after(_ANSWER_S):
            text = await api.log(pod, container=CONTAINER, timestamps=True, **params)
    except TimeoutError:
        raise Unavailable(f"the kubelet of pod {pod} does not answer") from None
    stamped = filter(None, map(_STAMPED.fullmatch, text.split("\n")))
    return [OutputLine(datetime.fromisoformat(line[1]).timestamp(), line[2]) for line in stamped]


async def with_last_words(api: Api, pod: RankPod) -> RankPod:
    try:
        lines = await read_output(api, pod.name, tail=_LAST_LINES)
    except KeelrackError:
        return pod
    return replace(pod, last_words="".join(f"{line.text}\n" for line in lines)[-_LAST_CHARACTERS:])


async def all_answer(api: Api, pods: Iterable[RankPod]) -> bool:
    """Whether these pods' nodes are alive now. Their conditions take most of a minute to show a death."""
    try:
        await for_each(pods, lambda pod: read_output(api, pod.name, tail=1))
    except KeelrackError:
        return False
    return True

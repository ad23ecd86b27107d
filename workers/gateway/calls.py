"""One request, as a route sees it: its parameters, its body, and the events in it."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, TypeVar, get_origin

import anyio
import msgspec
from starlette.exceptions import HTTPException
from starlette.requests import Request

from keelrack.events.client import AsyncClient
from keelrack.events.client.arguments import states_in
from keelrack.events.codec import decode_message
from keelrack.events.errors import BadInput, InvalidEvent
from keelrack.events.owners import Forbidden, sent_by
from keelrack.events.schema import Event, limits
from keelrack.events.validation import check_name
from keelrack.workers.intake.breaker import Breaker
from keelrack.workers.intake.findings import HealthRules

P = TypeVar("P", bound=msgspec.Struct)
Number = Annotated[int, msgspec.Meta(ge=0, le=limits.COUNTER)]

BODY_BYTES = 4 * 2**20

_LITERAL = re.compile(r"[0-9]{1,18}|true|false")


@dataclass(frozen=True)
class Call:
    request: Request
    client: AsyncClient
    health: HealthRules
    closing: anyio.Event
    breaker: Breaker

    @property
    def job(self) -> str:
        """The name in the path."""
        try:
            check_name("job", name := str(self.request.path_params["job"]))
        except InvalidEvent as error:
            raise HTTPException(404, f"no job has that name: {error}") from None
        return name

    def parameters(self, kind: type[P]) -> P:
        query = self.request.query_params
        return read_parameters({name: query.getlist(name) for name in query}, kind)

    async def body(self) -> bytes:
        body = bytearray()
        async for chunk in self.request.stream():
            body += chunk
            if len(body) > BODY_BYTES:
                raise HTTPException(413, f"the body is over {BODY_BYTES >> 20} MiB")
        if self.request.headers.get("content-encoding", "identity").lower() != "identity":
            raise HTTPException(415, "send the body uncompressed")
        return bytes(body)

    def event(self, body: bytes, headers: Mapping[str, str], where: str = "") -> Event:
        """The gateway is a trusted sender, so it must itself hold a user to what is theirs to send."""
        event, user = decode_message(body, headers), self.request.user
        try:
            return event if user is None else sent_by(user, event)
        except Forbidden as error:
            raise HTTPException(403, f"{where}{error}; nothing was sent") from None


def read_parameters(given: Mapping[str, Sequence[str]], kind: type[P]) -> P:
    """The OpenAPI description is made from the same struct, so it states the bounds that hold here."""
    types = {field.name: field.type for field in msgspec.structs.fields(kind)}
    values: dict[str, Any] = {}
    for name, texts in given.items():
        if name not in types:
            if kind.__struct_config__.forbid_unknown_fields:  # a mistyped filter would pass every job
                raise BadInput(f"there is no parameter {name[:40]!r} here, only {', '.join(types)}")
        elif tuple in (get_origin(types[name]), get_origin(getattr(types[name], "__origin__", None))):
            values[name] = states_in(texts) if name == "state" else texts
        elif len(texts) > 1 or not _LITERAL.fullmatch(texts[0]):
            raise BadInput(f"`{name}` takes one whole number, or true or false, not {','.join(texts)[:40]!r}")
        else:
            values[name] = int(texts[0]) if texts[0].isdigit() else texts[0] == "true"
    try:
        return msgspec.convert(values, kind)
    except msgspec.ValidationError as error:
        raise BadInput(f"a parameter is wrong: {str(error).replace('$.', '')[-200:]}") from None

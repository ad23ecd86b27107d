"""The OpenAPI description, generated from the table of routes and the types that they use."""

from collections.abc import Iterator
from importlib.metadata import version
from typing import Any

import msgspec

from keelrack.events.schema import Event
from keelrack.events.schema.fields import Name
from keelrack.workers.gateway.calls import BODY_BYTES, Number
from keelrack.workers.gateway.event_rules import BEYOND_JSON_SCHEMA, Schema, add_rules
from keelrack.workers.gateway.routes import OPERATIONS, Operation

_ERRORS = {
    400: "The request is malformed.",
    401: "The token is missing or wrong.",
    403: "The request is cross-origin, or the token does not allow it.",
    503: "NATS or the scheduler is out of reach, or the inbox is full. Try again, with the same `id`.",
}
_BODY_ERRORS = {413: f"The body is over {BODY_BYTES >> 20} MiB.", 415: "The body is compressed."}
_LAST_EVENT_ID: Schema = {"name": "Last-Event-ID", "in": "header", "description": "It overrides `after`."}
_REF = "#/components/schemas/{name}"
_IN_PATHS = {"job": Name, "job_id": Number}


class Problem(msgspec.Struct):
    error: str


def describe_api() -> Schema:
    types = [Problem, *(kind for each in OPERATIONS for kind in (each.result, each.body) if kind)]
    schemas, components = msgspec.json.schema_components(types, ref_template=_REF)
    components["CloudEvent"] = add_rules(components)
    schema_of = dict(zip(types, schemas, strict=True))
    return {
        "openapi": "3.1.0",
        "info": {
            "title": "Keelrack gateway",
            "version": version("keelrack"),
            "description": BEYOND_JSON_SCHEMA,
        },
        "paths": {each.path: {each.method.lower(): _operation(each, schema_of)} for each in OPERATIONS},
        "components": {
            "schemas": components,
            "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}},
        },
        "security": [{"token": []}],
    }


def _operation(operation: Operation, schema_of: dict[Any, Schema]) -> Schema:
    def content(kind: Any) -> Schema:
        plain = schema_of[kind].get("type") == "string"
        return {"content": {"text/plain" if plain else "application/json": {"schema": schema_of[kind]}}}

    errors = _ERRORS | operation.errors | (_BODY_ERRORS if operation.body else {})
    responses = {code: {"description": text, **content(Problem)} for code, text in errors.items()}
    for code, text in ({200: "Done."} | operation.answers).items():
        responses[code] = {"description": text, **content(operation.result)}
    if operation.streams:
        responses[200] = {
            "description": "Server-sent events. The schema is that of each event's data.",
            "content": {"text/event-stream": {"schema": schema_of[operation.result]}},
        }
    described = {
        "operationId": operation.name,
        "summary": operation.summary,
        "parameters": list(_parameters(operation)),
        "responses": {str(code): responses[code] for code in sorted(responses)},
    }
    if not operation.body:
        return described
    body = content(operation.body)
    may_be_empty = schema_of[operation.body].get("type") in ("array", "string")  # both may be sent as lines
    if operation.body == Event:
        body["content"]["application/cloudevents+json"] = {"schema": {"$ref": _REF.format(name="CloudEvent")}}
    return described | {"requestBody": {"required": not may_be_empty, **body}}


def _parameters(operation: Operation) -> Iterator[Schema]:
    for name, kind in _IN_PATHS.items():
        if f"{{{name}}}" in operation.path:
            yield {"name": name, "in": "path", "required": True, "schema": msgspec.json.schema(kind)}
    for field in msgspec.structs.fields(operation.query) if operation.query else ():
        schema = msgspec.json.schema(field.type)
        schema = schema.get("anyOf", [schema])[0]  # a parameter may be left out, but is never null
        if field.default not in (None, ()):
            schema["default"] = field.default
        yield {"name": field.name, "in": "query", "schema": schema}
        if field.name == "after":
            yield _LAST_EVENT_ID | {"schema": schema}

"""The OpenAPI description, generated from the table of routes and the types that they use."""

from importlib.metadata import version
from typing import Any

import msgspec

from keelrack.workers.gateway.feed import EVENT_STREAM
from keelrack.workers.gateway.routes import OPERATIONS, Operation

_ERRORS = {
    400: "The request is malformed.",
    401: "The token is missing or wrong.",
    403: "The request is cross-origin, or the token does not allow it.",
    503: "NATS or the scheduler is out of reach, or the inbox is full. Try again, with the same `id`.",
}
_SCHEMAS = {
    "string": {"type": "string"},
    "integer": {"type": "integer"},
    "array": {"type": "array", "items": {"type": "string"}},
}


class Problem(msgspec.Struct):
    error: str


def describe_api() -> dict[str, Any]:
    types = [Problem, *(kind for each in OPERATIONS for kind in (each.result, each.body) if kind)]
    schemas, components = msgspec.json.schema_components(types, ref_template="#/components/schemas/{name}")
    schema_of = dict(zip(types, schemas, strict=True))
    return {
        "openapi": "3.1.0",
        "info": {"title": "Keelrack gateway", "version": version("keelrack")},
        "paths": {each.path: {each.method.lower(): _operation(each, schema_of)} for each in OPERATIONS},
        "components": {
            "schemas": components,
            "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}},
        },
    }


def _operation(operation: Operation, schema_of: dict[Any, Any]) -> dict[str, Any]:
    def content(kind: Any) -> dict[str, Any]:
        return {"content": {"text/plain" if kind is str else "application/json": {"schema": schema_of[kind]}}}

    errors = _ERRORS | operation.errors | ({413: "The body is too large."} if operation.body else {})
    responses = {code: {"description": text, **content(Problem)} for code, text in errors.items()}
    for code, text in ({200: "Done."} | operation.answers).items():
        responses[code] = {"description": text, **content(operation.result)}
    parameters: list[dict[str, Any]] = [
        {"name": name, "in": "query", "description": text, "schema": _SCHEMAS[kind]}
        for name, (kind, text) in operation.query.items()
    ]
    for name, kind in (("job", "string"), ("job_id", "integer")):
        if f"{{{name}}}" in operation.path:
            parameters.append({"name": name, "in": "path", "required": True, "schema": _SCHEMAS[kind]})
    if operation.streams:
        responses[200] = {
            "description": "Events without end. The schema is that of each event's data.",
            "content": {EVENT_STREAM: {"schema": schema_of[operation.result]}},
        }
        text = "The id of the last event that you have. It takes the place of `after`."
        parameters.append(
            {"name": "Last-Event-ID", "in": "header", "description": text, "schema": _SCHEMAS["integer"]}
        )
    return {
        "operationId": operation.name,
        "summary": operation.summary,
        "parameters": parameters,
        **({"requestBody": {"required": True, **content(operation.body)}} if operation.body else {}),
        "responses": {str(code): responses[code] for code in sorted(responses)},
        "security": [{"token": []}],
    }

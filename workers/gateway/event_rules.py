"""The rules of `events/validation.py` as JSON Schema, so that the OpenAPI description allows no more."""

from typing import Any

from keelrack.events.codec import CLOUD_EVENT_PREFIX
from keelrack.events.schema import EVENT_TYPES, limits
from keelrack.events.validation import PATTERN_BYTES, TRACEPARENT

Schema = dict[str, Any]

# The rest. The test with generated requests excuses a refusal for these reasons and no other.
BEYOND_JSON_SCHEMA = f"""JSON Schema cannot state these rules of an event:

- An integer is written with no fraction: `2`, and not `2.0`.
- The length of a name, an id, a label or a pattern is counted in bytes of UTF-8, not in characters.
- An event has at most {limits.EVENT_BYTES} bytes and {limits.NESTING} levels of nesting.
- A `run` has at most {limits.RUN_BYTES} bytes.
- A `slice_size` below `nodes` must divide it, and `on_node` must not be in `exclude`.
- `progress_pattern` is a regular expression of RE2, with no Unicode class.
- `ends` is later than `starts`, and `cap_gpus` is no less than `quota_gpus`."""

_TEXT = {"maxLength": limits.IDENTITY_BYTES, "pattern": r"^[^\u0000-\u001f\u007f-\u009f]*$"}
_ID = _TEXT | {"minLength": 1}
_ONE_FAULT = {"not": {"const": "*"}}
_LABELS = {"propertyNames": _ID, "additionalProperties": {"type": "string", **_TEXT}}


def _given(field: str) -> Schema:
    return {"required": [field], "properties": {field: {"not": {"type": "null"}}}}


def _null(*fields: str) -> Schema:
    return {"properties": {field: {"type": "null"} for field in fields}}


def _equal(field: str, value: object) -> Schema:
    return {"properties": {field: {"const": value}}}


def _one_of(*choices: Schema) -> Schema:
    return {"anyOf": list(choices)}


_NODE_OR_RACK = _one_of(
    {"allOf": [_given("node"), _null("rack")]}, {"allOf": [_given("rack"), _null("node")]}
)

_FIELDS: dict[str, dict[str, Schema]] = {
    "RackRegistered": {"nodes": {"uniqueItems": True}, "labels": _LABELS},
    "NodeFailed": {"fault": _ONE_FAULT},
    "NodeSuspected": {"fault": _ONE_FAULT, "report_id": _ID},
    "JobSubmitted": {"selector": _LABELS, "traceparent": {"pattern": f"^{TRACEPARENT}$"}},
}
_TOGETHER: dict[str, list[Schema]] = {
    "NodeCordoned": [
        _NODE_OR_RACK,
        _one_of(_null("deadline_s"), _equal("drain", True) | {"required": ["drain"]}),
    ],
    "NodeUncordoned": [_NODE_OR_RACK],
    "MaintenancePlanned": [_NODE_OR_RACK],
    "JobSubmitted": [
        _one_of(_null("gpus", "on_node"), _equal("nodes", 1)),
        _one_of(_null("gpus"), _null("on_node")),
        _one_of(_null("max_running", "max_disrupted"), _given("group")),
    ],
    "JobUpdated": [_one_of(*map(_given, ("priority", "time_limit_s", "held")))],
}


def add_rules(components: dict[str, Schema]) -> Schema:
    """Tighten the events among the components, and return the schema of a structured CloudEvent."""
    components["Run"]["properties"]["progress_pattern"]["maxLength"] = PATTERN_BYTES
    envelopes = []
    for name, schema in components.items():
        fields = schema.get("properties", {})
        (kind, *_) = fields.get("type", {}).get("enum", [None])
        if kind not in EVENT_TYPES:
            continue
        for field, rule in {"source": _TEXT, "id": _ID, **_FIELDS.get(name, {})}.items():
            fields[field] |= rule
        if name in _TOGETHER:
            schema["allOf"] = _TOGETHER[name]
        envelopes.append(_envelope(kind, schema))
    return _one_of(*envelopes)


def _envelope(kind: str, event: Schema) -> Schema:
    fields, required = dict(event["properties"]), [each for each in event["required"] if each != "type"]
    outer: Schema = {name: fields.pop(name) for name in ("type", "source", "id", "time")} | {
        "specversion": {"const": "1.0"},
        "type": {"const": CLOUD_EVENT_PREFIX + kind},
        "source": {"type": "string", **_TEXT},
        "id": {"type": "string", **_ID},
        "data": event | {"properties": fields, "required": required},
    }
    needed = ["specversion", "type", "source", "id"]
    if required or "allOf" in event:
        needed.append("data")
    else:
        outer["data"]["type"] = ["object", "null"]
    return {"type": "object", "properties": outer, "required": needed}

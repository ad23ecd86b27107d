"""The JSON Schema files are current, and agree with the codec. KEELRACK_REWRITE=1 writes them anew."""

import json
import os
from pathlib import Path
from types import ModuleType
from typing import get_args

import pytest
from jsonschema import Draft202012Validator

from keelrack.events import InvalidEvent, decode_event, encode
from keelrack.events.schema.documents import json_schemas
from tests.support.storm import Storm

FOLDER = Path(__file__).parents[2] / "events/schema/json"


def validator(name):
    return Draft202012Validator(json.loads((FOLDER / name).read_text()))


@pytest.mark.parametrize(("name", "document"), json_schemas().items(), ids=list(json_schemas()))
def test_the_file_is_current(name, document):
    if os.environ.get("KEELRACK_REWRITE"):
        (FOLDER / name).write_text(json.dumps(document, indent=1) + "\n")
    Draft202012Validator.check_schema(document)
    assert json.loads((FOLDER / name).read_text()) == json.loads(json.dumps(document))


def test_real_records_conform():
    records = validator("record.json")
    for record in Storm(0).rage(150).bench.records:
        records.validate(json.loads(encode(record)))


@pytest.mark.parametrize(
    "fields", [{"job": ""}, {"job": "a\tb"}, {"job": "a", "nodes": 0}, {"job": "a", "node": 1}, {}], ids=str
)
def test_schema_and_codec_refuse_the_same(fields):
    event = {"type": "job.submitted", **fields}
    assert not validator("event.json").is_valid(event)
    with pytest.raises(InvalidEvent):
        decode_event(json.dumps(event))


def test_a_star_import_gives_every_type_and_no_module():
    names = {}
    exec("from keelrack.events.schema import *", names)
    assert {kind.__name__ for kind in (*get_args(names["Event"]), *get_args(names["Decision"]))} <= set(names)
    assert [name for name, value in names.items() if isinstance(value, ModuleType)] == []

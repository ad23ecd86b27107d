"""Requests generated from the OpenAPI description: what it allows is taken, and the rest is refused."""

import os
import sys
from pathlib import Path

import anyio

from keelrack.events.schema import Alarm
from tests.support.services import journal_records
from tests.workers.gateway.test_gateway import gateway

CONFIG = """
[checks]
positive_data_acceptance.enabled = false  # generated_requests.py calls it
negative_data_rejection.expected-statuses = [400, 401, 403, 404, 405, 409, 413, 415]

# The feed never ends.
[[operations]]
include-operation-id = "feed"
enabled = false

# The edges of every event's fields are tried once, at /v1/events.
[[operations]]
include-operation-id = ["send_events", "dry_run"]
phases.coverage.enabled = false

# Health reports come in many spellings, and the description has only the usual one.
[[operations]]
include-path-regex = "/webhooks/"
checks.negative_data_rejection.enabled = false
"""


async def test_the_gateway_does_what_its_description_says(scheduled, tmp_path):
    (tmp_path / "schemathesis.toml").write_text(CONFIG)
    hooks = str(Path(__file__).with_name("generated_requests.py"))
    examples = os.environ.get("KEELRACK_EXAMPLES", "15")
    async with gateway(scheduled, token="right") as http:
        run = await anyio.run_process(
            [
                *(
                    Path(sys.executable).with_name("schemathesis"),
                    "run",
                    str(http.base_url.join("openapi.json")),
                ),
                *("--header", "Authorization: Bearer right", "--seed", "1", "--max-examples", examples),
                *("--phases", "coverage,fuzzing", "--suppress-health-check", "all", "--continue-on-failure"),
            ],
            cwd=tmp_path,
            env=os.environ | {"SCHEMATHESIS_HOOKS": hooks, "no_proxy": "127.0.0.1"},
            check=False,
        )
    assert run.returncode == 0, run.stdout.decode() + run.stderr.decode()
    records = await journal_records(scheduled)
    assert len({type(record.event) for record in records}) >= 15
    assert not [each for record in records for each in record.decisions if isinstance(each, Alarm)]

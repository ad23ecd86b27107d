"""Whatever is done to a good file, its reader gives valid events or BadInput. The runs are seeded.

`make fuzz` makes a long run.
"""

import json
import os
import re
from contextlib import suppress

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from keelrack.events import decode_event, encode
from keelrack.events.errors import BadInput
from keelrack.events.eventfile import read_events
from keelrack.events.hostlist import compress, expand
from keelrack.replay.workloads.traces.faults import read_faults
from keelrack.replay.workloads.traces.jobs import read_jobs
from keelrack.workers.intake.findings import HealthRules, node_events
from keelrack.workers.intake.health import read_health
from keelrack.workers.intake.inventory import read_inventory

seeded = settings(
    max_examples=int(os.environ.get("KEELRACK_FUZZ_EXAMPLES", "60")),
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
AWKWARD = [
    *("", "\n", "|", ",", ";", '"', "[", "]", "{", "}", "=", "#", "\\", ":", "-", "*a", "&a", "²", "٣"),
    *(
        "null",
        "[]",
        "{}",
        "true",
        "-1",
        "0",
        "1e999",
        "1e300",
        "nan",
        "1.500",
        "9" * 30,
        "9" * 5000,
        "é" * 200,
    ),
    *("\\ud800", "\\u0000", "\\UFFFFFFFF", "total", "unknown", "0001-01-01T00:00:00+23:00", "[1-99999]"),
]
NODE = {
    "metadata": {"name": "n1", "labels": {"nvidia.com/gpu.clique": "u.1", "nvidia.com/gpu.replicas": "1"}},
    "spec": {"taints": [{"key": "xid", "effect": "NoSchedule"}]},
    "status": {
        "allocatable": {"nvidia.com/gpu": "4"},
        "conditions": [{"type": "GpuXid", "status": "True", "reason": "Xid79"}],
    },
}
ALERT = {
    "labels": {"alertname": "GpuXid", "node": "n1", "xid": "149"},
    "annotations": {"summary": "Xid 149 Fatal"},
    "startsAt": "2026-01-05T09:00:00Z",
}
SENTINEL = {
    "checkName": "SysLogsXIDError",
    "nodeName": "n1",
    "isFatal": True,
    "errorCode": ["79"],
    "entitiesImpacted": [{"entityType": "GPU", "entityValue": "0"}],
    "generatedTimestamp": {"seconds": 1767603600},
}


def inventory(path):
    found = read_inventory(path.read_text(), "f")
    return [*found.racks, *found.health]


def health(path):
    return node_events(read_health(path.read_text(), "f", HealthRules()).found, {})


def jobs(path):
    return [each.job for each in read_jobs([path], 4).arrivals]


def faults(path):
    assert all(
        each.end_ms is None or each.start_ms <= each.end_ms for each in read_faults(path).deal(["n"], 1)
    )
    return []


FILES = {
    "blocks": (
        inventory,
        "BlockName=r1 Nodes=n[01-04,07]\nBlockName=r2 Nodes=m[1-2]x[1-2]\nBlockSizes=4,8\n",
    ),
    "tree": (inventory, "SwitchName=s Switches=l[1-2]\nSwitchName=l1 Nodes=a\nSwitchName=l2 Nodes=b[1-2]\n"),
    "yaml": (
        inventory,
        '- topology: t\n  block:\n    block_sizes: [2]\n    blocks: [{block: r, nodes: "n[1-2]"}]\n',
    ),
    "nodes": (inventory, json.dumps({"items": [NODE]})),
    "alert": (health, json.dumps({"status": "firing", "alerts": [ALERT]})),
    "nvsentinel": (health, json.dumps([SENTINEL, SENTINEL | {"isHealthy": True}])),
    "kernel": (health, "Feb 03 08:00:00 n1 kernel: NVRM: Xid (PCI:0009:01:00): 79, pid=1, name=a, gone\n"),
    "sacct": (
        jobs,
        "JobID|JobName|Priority|Submit|Elapsed|TimelimitRaw|NNodes|AllocTRES\n"
        "1|a|b\nc|5|2026-02-03T08:00:00|1-01:00:00|60|2|gres/gpu=8,node=2\n",
    ),
    "itp": (jobs, "job_id,submission_time,duration,num_gpu\na,10,1200.5,8\n"),
    "acme": (
        jobs,
        "job_id,gpu_num,submit_time,start_time,end_time\n"
        "a,8,17.05.2023 11:00,1684321300,2023-05-18 11:00+00:00\n",
    ),
    "faults": (
        faults,
        '[{"node_id": "a", "event_time": 1.5, "event_type": "fault_start", "fault_type": "GPU"}]',
    ),
    "events": (
        lambda path: [event for _, event in read_events(path)],
        '{"type": "job.submitted", "job": "a", "nodes": 2, "time": "2026-01-05T09:00:00Z"}\n',
    ),
}


@st.composite
def damaged(draw, text):
    """Whole words and marks are replaced, so that most of the damage gets past the first check."""
    parts = re.findall(r"\w+|\W", text)
    for _ in range(draw(st.integers(1, 3))):
        new = draw(st.sampled_from(AWKWARD) | st.sampled_from(parts) | st.text(max_size=4))
        parts[draw(st.integers(0, len(parts) - 1))] = new
    return "".join(parts)


@pytest.mark.parametrize("kind", FILES)
def test_a_damaged_file_is_read_or_refused(kind, tmp_path):
    (read, text), path = FILES[kind], tmp_path / "f"
    path.write_text(text)
    read(path)

    @seeded
    @given(damaged(text))
    def check(content):
        path.write_text(content)
        events = []
        with suppress(BadInput):
            events = read(path)
        for event in events:
            assert decode_event(encode(event)) == event

    check()


@seeded
@given(st.lists(st.text("ab-.019", min_size=1, max_size=24), max_size=12))
def test_a_host_list_expands_to_what_was_compressed(names):
    assert expand(",".join(compress(names))) == names

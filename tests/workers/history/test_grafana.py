"""The Grafana dashboard asks for metrics and labels that the services have, in PromQL that parses."""

import importlib
import json
import re
import subprocess

import yaml
from prometheus_client import REGISTRY

from keelrack.workers.executor.service import RESULTS
from tests.support.deployment import DEPLOY
from tests.support.tools import tool

PANELS = json.loads((DEPLOY / "grafana" / "keelrack.json").read_text())["panels"]
QUERIES = [target["expr"] for panel in PANELS for target in panel["targets"]]


async def test_every_metric_and_label_is_real(scheduled):
    for service in ("agent.watchdog", "history.projector", "intake.breaker"):
        importlib.import_module(f"keelrack.workers.{service}")
    RESULTS.labels("succeeded")  # it has no sample until a command ends
    labels = {sample.name: set(sample.labels) for family in REGISTRY.collect() for sample in family.samples}
    for query in QUERIES:
        metrics = re.findall(r"keelrack_\w+", query)
        assert metrics and set(metrics) <= labels.keys(), query
        assert set(re.findall(r"by \((\w+)\)", query)) <= labels[metrics[0]], query


def test_prometheus_accepts_every_query(tmp_path):
    rules = [
        {"record": f"query{at}", "expr": query.replace("$__rate_interval", "1m")}
        for at, query in enumerate(QUERIES)
    ]
    (tmp_path / "rules.yml").write_text(yaml.safe_dump({"groups": [{"name": "grafana", "rules": rules}]}))
    done = subprocess.run([tool("promtool"), "check", "rules", tmp_path / "rules.yml"], capture_output=True)
    assert done.returncode == 0, done.stderr

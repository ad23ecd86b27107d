"""The alert rules: promtool accepts them, each fires on its trouble alone, and the runbook has each."""

import json
import re
import subprocess

import pytest
import yaml

from tests.support.deployment import DEPLOY
from tests.support.tools import tool

RULES_FILE = DEPLOY / "prometheus" / "alerts.yml"
RULES = {rule["alert"]: rule for rule in yaml.safe_load(RULES_FILE.read_text())["groups"][0]["rules"]}
JOBS = {"s": "scheduler", "e": "executor", "p": "projector"}

# Values are promtool's: a start, a step, and a sample a minute for 40 minutes. s1 leads and s2 stands by,
# with gauges left over from when it led.
HEALTHY = {
    **{("up", instance): "1x40" for instance in ("s1", "s2", "e1", "p1")},
    ("keelrack_leader", "s1"): "1x40",
    ("keelrack_leader", "s2"): "0x40",
    ("keelrack_takeovers_total", "s1"): "1x40",
    ("keelrack_replicas_behind", "s1"): "0x40",
    ("keelrack_replicas_behind", "s2"): "1x40",
    ("keelrack_inbox_lag_seconds", "s1"): "0.1x40",
    ("keelrack_inbox_lag_seconds", "s2"): "99x40",
    ("keelrack_inbox_fill_ratio", "s1"): "0.2x40",
    ("keelrack_inbox_fill_ratio", "s2"): "0.9x40",
    ("keelrack_store_fill_ratio", "s1"): "0.6x40",
    ("keelrack_backup_timestamp_seconds", "s1"): "-86400x40",
    ("keelrack_backup_timestamp_seconds", "s2"): "0x40",
    ("keelrack_agents_unknown_ranks", "e1"): "0x40",
    ("keelrack_alarms_total", "s1"): "3x40",
    ("keelrack_paused", "s1"): "0x40",
    ("keelrack_clock_offset_seconds", "s1"): "0.3x40",
    ("keelrack_clock_steps_total", "e1"): "2x40",
    ("keelrack_open_commands", "s1"): "7x40",
    ("keelrack_journal_seq", "s1"): "900000+1000x40",
    ("keelrack_journal_seq", "s2"): "900000+1000x40",
    ("keelrack_snapshot_seq", "s1"): "900000x40",
    ("keelrack_snapshot_seq", "s2"): "0x40",
    ("keelrack_executor_commands_total", "e1", "succeeded"): "0+5x40",
    ("keelrack_executor_commands_total", "e1", "failed"): "2x40",
    ("keelrack_projector_as_of_timestamp_seconds", "p1"): "0+60x40",
    ("keelrack_agents_mass_silence", "e1"): "0x40",
    ("keelrack_kubernetes_silent_nodes", "e1"): "0x40",
}
TROUBLES = {
    "": {},
    "NoLeader": {("keelrack_leader", "s1"): "0x40"},
    "NoLeader ServiceDown": {
        **{key: "_x40" for key in HEALTHY if key[1][0] == "s"},
        ("up", "s1"): "0x40",
        ("up", "s2"): "0x40",
    },
    "NoStandby ServiceDown": {("up", "s2"): "0x40"},
    "NoExecutor ServiceDown": {("up", "e1"): "0x40"},
    "LeaderFlapping": {("keelrack_takeovers_total", "s1"): "0+1x40"},
    "ReplicaBehind": {("keelrack_replicas_behind", "s1"): "1x40"},
    "InboxLag": {("keelrack_inbox_lag_seconds", "s1"): "30x40"},
    "InboxFilling": {("keelrack_inbox_fill_ratio", "s1"): "0.6x40"},
    "StoreFilling": {("keelrack_store_fill_ratio", "s1"): "0.75x40"},
    "BackupOld": {("keelrack_backup_timestamp_seconds", "s1"): "-100000x40"},
    "UnknownWork": {("keelrack_agents_unknown_ranks", "e1"): "2x40"},
    "UnknownWork Paused": {
        ("keelrack_kubernetes_unknown_jobs", "p1"): "2x40",
        ("keelrack_paused", "s1"): "1x40",
    },
    "PolicyAlarm": {("keelrack_alarms_total", "s1"): "3x35 4x4"},
    "ClockWrong": {("keelrack_clock_offset_seconds", "s1"): "-86400x40"},
    "ClockWrong Paused": {
        ("keelrack_clock_steps_total", "e1"): "2x35 3x4",
        ("keelrack_paused", "s1"): "1x40",
    },
    "Paused": {("keelrack_paused", "s1"): "1x40"},
    "CommandsStuck": {("keelrack_executor_commands_total", "e1", "succeeded"): "5x40"},
    "CommandsFailing": {("keelrack_executor_commands_total", "e1", "failed"): "0+2x40"},
    "SnapshotOld": {("keelrack_snapshot_seq", "s1"): "100x40"},
    "HistoryStale": {("keelrack_projector_as_of_timestamp_seconds", "p1"): "60x40"},
    "MassSilence": {("keelrack_agents_mass_silence", "e1"): "1x40"},
    "HealthReportsHeld": {("keelrack_health_held_reports", "e1"): "1x40"},
    "NodesSilent": {("keelrack_kubernetes_silent_nodes", "e1"): "40x40"},
}


def promtool(*arguments):
    done = subprocess.run([tool("promtool"), *arguments], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def series(metric, instance, result=None):
    labels = f'cluster="c", job="keelrack-{JOBS[instance[0]]}", instance="{instance}"'
    return f'{metric}{{{labels}, result="{result}"}}' if result else f"{metric}{{{labels}}}"


def test_promtool_accepts_the_configuration_and_its_rules():
    promtool("check", "config", DEPLOY / "prometheus" / "prometheus.yml")


@pytest.mark.parametrize("names", TROUBLES, ids=lambda names: names or "healthy")
def test_a_trouble_fires_its_alerts_and_no_other(names, tmp_path):
    values = HEALTHY | TROUBLES[names]
    firing = {
        "expr": 'group by (alertname) (ALERTS{alertstate="firing"})',
        "eval_time": "40m",
        "exp_samples": [{"labels": f'{{alertname="Keelrack{each}"}}', "value": 1} for each in names.split()],
    }
    case = {
        "interval": "1m",
        "input_series": [{"series": series(*key), "values": each} for key, each in values.items()],
        "promql_expr_test": [firing],
    }
    (tmp_path / "case.yml").write_text(json.dumps({"rule_files": [str(RULES_FILE)], "tests": [case]}))
    promtool("test", "rules", tmp_path / "case.yml")


def test_every_alert_is_tried_here_and_has_a_section_in_the_runbook():
    assert {f"Keelrack{name}" for names in TROUBLES for name in names.split()} == set(RULES)
    runbook = (DEPLOY.parent / "docs/operating/runbook.md").read_text()
    assert set(re.findall(r"^### (Keelrack\w+)$", runbook, re.MULTILINE)) == set(RULES)

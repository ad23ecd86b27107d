import json
import os

import msgspec
import pytest

from keelrack.events.schema import JobSubmitted, Run
from tests.support.command_line import rack

HERE = os.getcwd()


def submitted(keelrack):
    return [record.event for record in keelrack.journal() if isinstance(record.event, JobSubmitted)]


def test_a_command_reaches_the_journal_word_for_word(keelrack):
    argv = ["echo", "--nodes", "$(id)", "a b", "--", "--json"]
    options = ["--nodes", 2, "--time-limit", "1h30m", "-e", "A=b=c", "-e", "HERE", "--secret", "KEY"]
    result = keelrack.json("submit", *options, "--selector", "gpu=x", "--", *argv, env={"HERE": "1"})
    (event,) = submitted(keelrack)
    assert (event.job, event.nodes, event.time_limit_s, event.selector) == (
        result["job"],
        2,
        5400,
        {"gpu": "x"},
    )
    assert event.run == Run(
        command=tuple(argv), env={"A": "b=c", "HERE": "1"}, submit_dir=HERE, secrets=("KEY",)
    )
    assert event.job.startswith("echo-")
    assert result["status"]["state"] == "waiting"


def test_recovery_options_reach_the_journal_and_are_absent_unless_given(keelrack, client):
    client.send(rack("r1"))
    node = client.status().racks[0].nodes[0].node
    recovery = ["--recovery", "Hot", "--retries", 2, "--stop-grace", "2m", "--stop-signal", "sigusr1"]
    hangs = ["--hang-after", "5m", "--hang-start", "1h", "--progress-pattern", r"step \d+"]
    keelrack("submit", *recovery, *hangs, "--warm-spares", "--on-node", node, "--", "train")
    keelrack("submit", "--progress", "heartbeat", "--", "train")
    keelrack("submit", "--", "train")
    full, beating, plain = submitted(keelrack)
    assert (full.recovery, full.retries, full.on_node, full.warm_spares) == ("hot", 2, node, True)
    assert full.run == Run(
        command=("train",),
        submit_dir=HERE,
        stop_grace_s=120,
        stop_signal="USR1",
        hang_after_s=300,
        hang_start_s=3600,
        progress_pattern=r"step \d+",
    )
    assert beating.run.progress == "heartbeat"
    assert msgspec.to_builtins(plain.run) == {"command": ("train",), "submit_dir": HERE}
    assert not {"recovery", "retries", "on_node"} & msgspec.to_builtins(plain).keys()


def test_options_override_a_task_and_what_is_ignored_is_named(keelrack):
    task = "{name: t, num_nodes: 4, resources: {gpus: 'GB200:4', priority: 7}, x: 1, envs: {A: }, run: y}"
    result = keelrack("submit", "-", "--nodes", 2, "--env", "A=1", input=task)
    (event,) = submitted(keelrack)
    assert (event.job, event.nodes, event.gpus, event.priority) == ("t", 2, None, 7)
    assert event.run == Run(command=event.run.command, env={"A": "1"}, submit_dir=HERE)
    assert event.run.command[-1].endswith("; y")
    assert "ignored in standard input: x" in result.stderr


def test_a_task_shares_a_node_only_if_it_needs_part_of_one(keelrack, client):
    client.send(rack("r1", gpus_per_node=8))
    for number in 4, 8:
        keelrack("submit", "-", input=f"resources: {{accelerators: 'H100:{number}'}}")
    assert [event.gpus for event in submitted(keelrack)] == [4, None]


def test_waiting_for_the_outcome(keelrack, client):
    client.send(rack("r1"))
    assert "has ended: succeeded" in keelrack("submit", "--wait", "--", "sleep", "0.1").stdout
    assert (
        keelrack.json("submit", "--wait", "--time-limit", "1s", code=1)["status"]["outcome"] == "time_limit"
    )


def test_a_repeat_is_rejected_unless_it_has_the_same_id(keelrack):
    keelrack("submit", "--name", "a", "--id", "run-7")
    assert "Submitted a before" in keelrack("submit", "--name", "a", "--id", "run-7").stdout
    assert "in use" in keelrack("submit", "--name", "a", code=1).stderr


def test_a_repeat_with_the_same_id_makes_up_the_same_name(keelrack):
    first, second = (keelrack.json("submit", "--id", "run-8", "--", "train") for _ in range(2))
    assert (first["job"], second["outcome"]) == (second["job"], "duplicate")


def test_a_dry_run_answers_and_submits_nothing(keelrack, client):
    client.send(rack("r1"))
    client.submit("tenant", nodes=1)
    assert "would start at once" in keelrack("submit", "--nodes", 1, "--dry-run").stdout
    refusal = keelrack("submit", "--nodes", 4, "--dry-run").stdout
    assert "would wait" in refusal
    assert "tenant (1 node)" in refusal
    assert len(submitted(keelrack)) == 1


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ([], "give a task file"),
        (["python", "train.py"], "goes after `--`"),
        (["missing.yaml"], "missing.yaml: no such task file"),
        (["--nodes", 0], "nodes"),
        (["--nodes", 6, "--slice-size", 4], "must divide"),
        (["--time-limit", "1:2:3:4"], "not a time"),
        (["--time-limit", 30], "write 30m for Slurm's minutes, or 30s"),
        (["--stop-grace", "2:00"], "write 2h00m or 2m00s"),
        (["--nodes", 2, "--gpus", 4], "--nodes 2 gets every GPU"),
        (["--gres=gpu:4"], "--nodes gives whole nodes"),
        (["-t", "30"], "write --time-limit"),
        (["--array", "5-1"], "indices are written"),
        (["--array", "0-999999999"], "at most 4,096"),
        (["--array", "0-9%x"], "as in 0-99%4"),
        (["--max-running", 2], "set `group` too"),
        (["--exclude", "n[1"], "brackets"),
        (["--tp", 2, "--gpus", 2], "leave --gpus out"),
        (["--stop-grace", "soon"], "--stop-grace: 'soon' is not a duration"),
        (["--stop-signal", "KILL"], "'QUIT', 'TERM'"),
        (["--hang-start", "1h"], "--hang-after"),
        (["--progress", "heartbeat", "--progress-pattern", "x"], "give one"),
        (["--progress-pattern", "("], "not a regular expression"),
        (["--on-node", "n1", "--nodes", 2], "one whole node"),
        (["--name", "a\nb"], "control character"),
        (["--name", "\udcff"], "UTF-8"),
        (["--selector", "gpu"], "NAME=VALUE"),
        (["--secret", "KEY=value"], "only a name"),
    ],
)
def test_mistakes_are_reported_without_a_server(offline, args, message):
    assert message in offline("submit", *args, code=2).stderr


def test_cancel_goes_on_past_a_name_that_is_unknown(keelrack, client):
    client.send(rack("r1"))
    client.submit("a")
    result = keelrack("cancel", "ghost", "a", "--wait", code=1)
    assert (result.stdout, "'ghost'" in result.stderr) == ("Cancelled a\n", True)
    assert client.job("a").outcome == "cancelled"


def test_publish_names_the_line_of_each_rejection(keelrack):
    job = {"type": "job.submitted", "job": "a", "id": "1"}
    lines = [job, job, {"type": "node.failed", "node": "ghost"}]
    result = keelrack.json("publish", "-", input="\n\n".join(map(json.dumps, lines)), code=1)
    assert [result[outcome] for outcome in ("accepted", "duplicate", "rejected")] == [1, 1, 1]
    assert result["rejections"] == [{"line": 5, "reason": "no registered rack has a node 'ghost'"}]


def test_one_bad_line_publishes_nothing(keelrack):
    lines = '{"type": "job.submitted", "job": "a"}\n{"type": "job.submitted", "jbo": "b"}\n'
    assert "standard input, line 2" in keelrack("publish", "-", input=lines, code=2).stderr
    assert keelrack.json("status")["jobs"] == []


def test_an_unreachable_server_is_named(offline):
    assert offline.url in offline("status", code=1).stderr


def test_logs_say_that_simulated_workers_produce_no_output(keelrack, client):
    client.send(rack("r1"))
    keelrack("submit", "--name", "a", "--wait", "--", "sleep", "0")
    assert "simulated workers produce no output" in keelrack("logs", "a", code=1).stderr

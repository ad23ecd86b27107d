import json

import click

from keelrack.cli.render.lists import job_cells
from keelrack.events.owners import login_name
from keelrack.events.schema import JobCompleted, JobSubmitted, NodeCordoned, NodeFailed
from tests.support.command_line import rack


def table(result):
    """The rows of a table as dicts, cut at the columns of its header."""
    header, *lines = result.stdout.splitlines()
    starts = [f" {header} ".index(f" {title} ") for title in header.split()]
    spans = list(zip(starts, [*starts[1:], None], strict=True))
    return [{header[a:b].strip(): line[a:b].strip() for a, b in spans} for line in lines]


def live(client):
    return sorted(job.job for job in client.jobs().jobs if job.state != "ended")


def test_jobs_shows_what_runs_and_what_ended_despite_a_long_queue(keelrack, client):
    assert keelrack("jobs").stdout == "No jobs yet.\n"
    client.send(rack("r1"))
    keelrack("policy", "failure_grace_s=0")
    for name in "long", "crash":
        client.submit(name, user="ann", team="vision")
        client.wait(name, "running")
    client.send(JobCompleted(job="crash", outcome="failed", exit_code=3))
    client.wait("crash")
    client.send_all(JobSubmitted(job=f"sweep-{n}", user="bo", held=True) for n in range(40))
    result = keelrack("jobs")
    first, *waiting, last = table(result)
    assert [first[key] for key in ("ID", "JOB", "OWNER", "STATE", "ATTEMPTS")] == [
        str(client.job("long").job_id),
        "long",
        "ann",
        "running",
        "1",
    ]
    assert (len(waiting), waiting[0]["STATE"], "held" in waiting[0]["REASON"]) == (30, "held", True)
    assert (last["JOB"], last["STATE"], last["EXIT"]) == ("crash", "failed", "3")
    assert "10 more" in result.stderr

    def names(*args):
        return [job["job"] for job in keelrack.json("jobs", *args)["jobs"]]

    assert len(names("--all")) == 42
    assert names("--owner", "ann") == names("--team", "vision") == ["long", "crash"]
    assert names("--state", "Failed,running", "c*") == ["crash"]
    assert names("sweep-3[89]") == ["sweep-39", "sweep-38"]
    assert "waiting" in keelrack("jobs", "--state", "PD", code=2).stderr
    crash = client.job("crash")
    assert job_cells(crash, crash.ended_ms + 10**9) == job_cells(crash, crash.ended_ms)


def test_an_id_outlasts_the_reuse_of_its_name(keelrack, client, tmp_path):
    client.submit("a")
    keelrack("cancel", 1)
    assert client.submit("a").seq == 3
    assert "has ended" in keelrack("cancel", 1, code=1).stderr
    assert "id 3" in keelrack("explain", "a").stdout
    client.submit("3")
    keelrack("export", "-o", journal := tmp_path / "journal.jsonl")
    for source in (), ("--journal", journal):
        runs = [keelrack.json("explain", word, *source)["job"] for word in (1, 3, "id:3")]
        assert [(run["job"], run["outcome"]) for run in runs] == [
            ("a", "cancelled"),
            ("3", None),
            ("a", None),
        ]
        assert [job["job_id"] for job in keelrack.json("jobs", "a", *source)["jobs"]] == [3, 1]
    ids = keelrack(
        "sql", "--journal", journal, "--json", "SELECT job_id FROM jobs WHERE job = 'a' ORDER BY 1"
    )
    assert json.loads(ids.stdout) == [{"job_id": 1}, {"job_id": 3}]
    keelrack("replay", journal, "--verify")


def test_a_pattern_takes_ones_own_jobs_after_a_confirmation(keelrack, client):
    client.send_all(JobSubmitted(job=name) for name in ("s-1", "s-2", "s-[1]", "other"))
    client.submit("s-theirs", user=f"not-{login_name()}")
    assert "--yes" in keelrack("cancel", "s-*", code=1).stderr
    refused = keelrack("cancel", "s-*", input="n\n", code=1)
    assert ("s-2" in refused.stderr, "Cancel 3 jobs?" in refused.stderr, len(live(client))) == (True, True, 5)
    assert keelrack("cancel", "s-[1]").stdout == "Cancelled s-[1]\n"
    keelrack("cancel", "s-*", "--wait", input="y\n")
    assert live(client) == ["other", "s-theirs"]
    assert "--everyone" in keelrack("cancel", "s-*", "--yes", code=1).stderr
    keelrack("cancel", "s-theirs", "--state", "waiting", "--everyone", "--yes")
    assert live(client) == ["other"]
    keelrack("cancel", "--yes", code=2)


def test_a_job_that_takes_a_name_during_the_confirmation_is_spared(keelrack, client, monkeypatch):
    def think_it_over(*_, **__):
        client.cancel("s-1")
        return client.submit("s-1")

    client.send_all(JobSubmitted(job=name) for name in ("s-1", "s-2"))
    monkeypatch.setattr(click, "confirm", think_it_over)
    keelrack("cancel", "s-*")
    assert live(client) == ["s-1"]


def test_a_pipeline_is_cancelled_whole(keelrack, client):
    client.send_all([JobSubmitted(job="p-1"), JobSubmitted(job="p-2", after=("p-1",))])
    assert keelrack("cancel", "p-*", "--yes").stdout == "Cancelled p-2\nCancelled p-1\n"


def test_hold_update_and_release(keelrack, client):
    client.submit("a")
    assert keelrack("hold", "a").stdout == "Held a\n"
    client.send(rack("r1"))
    keelrack("update", "a", code=2)
    keelrack("update", 1, "--priority", 5, "--time-limit", "2h")
    assert (client.job("a").state, client.job("a").priority) == ("waiting", 5)
    assert keelrack.journal()[-1].event.time_limit_s == 7200
    assert keelrack("release", "*", "--yes").stdout == "Released a\n"
    assert client.wait("a", "running").state == "running"


def test_nodes(keelrack, client):
    client.send_all([rack("r1"), rack("r2")])
    client.submit("a", on_node="r1-n1")
    client.wait("a", "running")
    client.send(NodeFailed(node="r2-n1", fault="xid79", reason="fell off \x1b[2Jthe bus"))
    client.send(NodeCordoned(node="r1-n1", reason="new cable"))
    rows = {row["NODE"]: row for row in table(keelrack("nodes"))}
    assert (len(rows), rows["r1-n1"]["JOBS"], rows["r1-n1"]["REASON"]) == (8, "a", "cordoned: new cable")
    assert rows["r2-n1"]["REASON"] == r"fault xid79: fell off \x1b[2Jthe bus"
    assert (rows["r2-n1"]["STATE"], rows["r2-n1"]["FOR"][-1], rows["r2-n2"]["FOR"]) == ("down", "s", "-")

    def names(*args):
        return [node["node"] for node in keelrack.json("nodes", *args)]

    assert names("--state", "DOWN,cordoned") == names("*-n1") == ["r1-n1", "r2-n1"]
    assert names("r[1-2]-n[3-4]", "--rack", "r2") == ["r2-n3", "r2-n4"]
    keelrack("nodes", "--rack", "r3", code=2)

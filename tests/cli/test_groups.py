"""Groups and arrays on the command line: every command that takes a job's name takes a group's."""

from anyio.to_thread import run_sync

from keelrack.cli.jobs.submit import submit
from keelrack.events.schema import JobSubmitted, Run
from tests.cli.test_lists_and_changes import live, table
from tests.cli.test_submit import submitted
from tests.support.agents import Site
from tests.support.command_line import CommandLine, rack


def test_every_field_of_a_job_has_an_option():
    options = {each.name for each in submit.params} - {"user"}  # --user is the login at NATS
    spelled_otherwise = {"job", "run", "command"}
    not_the_submitters = {"user", "source", "time", "metadata", "submit_dir", "traceparent"}
    fields = {*JobSubmitted.__struct_fields__, *Run.__struct_fields__}
    assert fields - options == spelled_otherwise | not_the_submitters


def test_limits_reach_the_journal(keelrack, client):
    keelrack("submit", "--name", "sweep", "--array", "0-2%2")
    client.send(rack("r2", 1))
    options = "--group", "web", "--max-disrupted", 1, "--max-running", 5, "--exclude", "n[1-2],r2"
    assert (
        "called n1, n2 yet" in keelrack("submit", "--name", "web-1", *options, "--after-any", "sweep").stderr
    )
    jobs = submitted(keelrack)
    assert (jobs["sweep_2"].group, jobs["sweep_2"].max_running) == ("sweep", 2)
    web = jobs["web-1"]
    assert (web.group, web.max_disrupted, web.max_running, web.exclude) == (
        "web",
        1,
        5,
        ("n1", "n2", "r2-n1"),
    )
    assert (web.after, web.after_any) == ((), ("sweep_0", "sweep_1", "sweep_2"))


def test_a_group_is_listed_explained_and_changed_by_its_name(keelrack, client, tmp_path):
    keelrack("submit", "--name", "sweep", "--array", "0-2", "--hold")
    client.submit("sweep_7", held=True)
    client.cancel("sweep_0")
    assert {row["GROUP"] for row in table(keelrack("jobs", "sweep"))} == {"sweep"}
    keelrack("export", "-o", journal := tmp_path / "journal.jsonl")
    for source in (), ("--journal", journal):
        said = keelrack("explain", "sweep", *source)
        assert ("1 cancelled, 2 waiting" in said.stderr, said.stdout.split()[0]) == (True, "sweep_1")
    assert keelrack("release", "sweep").stdout == "Released sweep_1\nReleased sweep_2\n"
    assert "no job of the group" in keelrack("release", "sweep", code=1).stderr
    keelrack("update", "sweep", "--priority", 3)
    keelrack("hold", "sweep")
    assert [(job.priority, job.held) for job in client.jobs(name="sweep", state="waiting").jobs] == [
        (3, True)
    ] * 2
    assert keelrack("cancel", "sweep", "--wait").stdout == "Cancelled sweep_2\nCancelled sweep_1\n"
    assert live(client) == ["sweep_7"]


def test_a_bare_name_never_reaches_the_group_of_another_user(keelrack, client):
    client.submit("mine", group="sweep")
    client.submit("theirs", group="sweep", user="not-me")
    client.submit("other", group="web", user="not-me")
    assert keelrack("cancel", "sweep").stdout == "Cancelled mine\n"
    keelrack("cancel", "sweep", code=1)
    assert "--owner not-me" in keelrack("cancel", "web", code=1).stderr
    keelrack("cancel", "web", "--owner", "not-me", "--yes")
    assert live(client) == ["theirs"]
    keelrack("cancel", "sweep", "--everyone", "--yes")
    assert live(client) == []


def test_a_live_job_is_meant_before_a_group_of_its_name(keelrack, client):
    client.submit("sweep")
    keelrack("submit", "--name", "sweep", "--array", "0,1")
    keelrack("cancel", "sweep")
    assert live(client) == ["sweep_0", "sweep_1"]


def test_what_is_left_of_an_earlier_array_is_not_waited_for(keelrack, client):
    keelrack("submit", "--name", "sweep", "--array", "0-3")
    keelrack("cancel", "sweep_0", "sweep_1", "sweep_2")
    keelrack("submit", "--name", "sweep", "--array", "0,1")
    client.submit("sweep_9")
    keelrack("submit", "--name", "report", "--after", "sweep")
    assert submitted(keelrack)["report"].after == ("sweep_3", "sweep_0", "sweep_1")
    assert client.job("report").state == "waiting"


def test_a_teams_longest_time_limit(keelrack, client):
    client.send(rack("r1"))
    assert "needs a unit" in keelrack("team", "llm", "--max-time-limit", 30, code=2).stderr
    keelrack("team", "llm", "--max-time-limit", "2h")
    assert keelrack("team", "llm", "--quota", 8).stdout.split()[-1] == "2h"
    keelrack("submit", "--team", "llm", "--time-limit", "3h", code=1)
    keelrack("submit", "--team", "llm", "--time-limit", "2h")


async def test_a_groups_output_is_shown_with_each_jobs_name(scheduled, tmp_path):
    site, keelrack = Site(scheduled, tmp_path), CommandLine(scheduled.endpoint.url)
    try:
        await site.open(grace_s=600, r1="a")
        command = "--gpus", 1, "--", "sh", "-c", "echo part $KEELRACK_ARRAY_INDEX"
        await run_sync(keelrack, "submit", "--name", "sweep", "--array", "1,2", "--wait", *command)
        await run_sync(keelrack, "submit", "--group", "sweep", "--hold")
        shown = await run_sync(keelrack, "logs", "sweep")
    finally:
        await site.close()
    assert sorted(line for line in shown.stdout.splitlines() if "part" in line) == [
        "[sweep_1] part 1",
        "[sweep_2] part 2",
    ]

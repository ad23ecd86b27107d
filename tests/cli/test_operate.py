import os
import shutil
import subprocess
import sysconfig

import pytest

from keelrack.events.schema import NodeCordoned, NodeFailed
from keelrack.events.times import parse_duration
from tests.support.command_line import rack


def test_cordon_and_uncordon(keelrack, client):
    client.send_all([rack("r1"), rack("r2")])
    keelrack("cordon", "r1-n[1-2]", "--rack", "r2", "--reason", "firmware")
    free = [name for name, node in keelrack.nodes().items() if node["state"] == "free"]
    assert free == ["r1-n3", "r1-n4"]
    assert {r.event.reason for r in keelrack.journal() if isinstance(r.event, NodeCordoned)} == {"firmware"}
    assert "Cordoned (firmware): r1-n[1-2]" in keelrack("status").stdout
    keelrack("uncordon", "r1-n1,r1-n2", "r2")
    assert {node["state"] for node in keelrack.nodes().values()} == {"free"}
    assert "'ghost'" in keelrack("cordon", "ghost", code=1).stderr


def test_uncordon_says_what_still_closes_a_node(keelrack, client):
    client.send_all([rack("r1"), NodeCordoned(rack="r1"), NodeFailed(node="r1-n2", fault="xid/79")])
    assert "still closed to work: r1-n1 (cordoned: the whole rack)" in keelrack("uncordon", "r1-n1").stderr
    assert keelrack("uncordon", "r1").stderr == "keelrack: still closed to work: r1-n2 (fault xid/79)\n"
    assert keelrack("uncordon", "r1-n2", "--clear-faults").stderr == ""


def test_a_drain_moves_work_off(keelrack, client):
    client.send(rack("r1"))
    client.submit("a")
    (node,) = client.wait("a", "running").slices[0].nodes
    keelrack("cordon", node, "--drain")
    assert client.job("a").slices[0].nodes != (node,)


def test_a_drain_can_have_a_deadline(keelrack, client):
    client.send(rack("r1"))
    assert "in 2h" in keelrack("cordon", "r1", "--drain", "--deadline", "2h").stdout
    (event,) = [r.event for r in keelrack.journal() if isinstance(r.event, NodeCordoned)]
    assert (event.rack, event.drain, event.deadline_s) == ("r1", True, 7200)
    assert "--drain" in keelrack("cordon", "r1", "--deadline", "2h", code=2).stderr


def test_the_brake(keelrack, client):
    client.send(rack("r1"))
    keelrack("pause")
    client.submit("a")
    assert client.job("a").state == "waiting"
    assert "PAUSED" in keelrack("status").stdout
    keelrack("resume")
    assert client.job("a").slices


def test_policy(keelrack):
    settings = keelrack.json("policy", "spares=1", "min-run-s=15m", "defrag=off", "levels=spine,hall")
    changed = [settings[name] for name in ("spares", "min_run_s", "defrag", "levels", "slice_size")]
    assert changed == [1, 900, False, ["spine", "hall"], 16]
    new = {"order": "fifo", "default_recovery": "restart", "max_stop_grace_s": 300, "known_teams_only": True}
    pairs = "order=FIFO", "default_recovery=restart", "max_stop_grace_s=5m", "known_teams_only=yes"
    assert new.items() <= keelrack.json("policy", *pairs).items()
    assert keelrack.json("policy", "abandoned_journal=0aB7")["abandoned_journal"] == "0aB7"
    assert ["spares", "1", "2"] in [line.split() for line in keelrack("policy").stdout.splitlines()]


@pytest.mark.parametrize(
    ("pair", "message"),
    [
        ("spare=1", "did you mean spares"),
        ("spares=-1", "spares"),
        ("defrag=2", "true or false"),
        ("spares", "="),
        ("order=lifo", "fair or fifo"),
    ],
)
def test_a_bad_setting(offline, pair, message):
    assert message in offline("policy", pair, code=2).stderr


def test_durations():
    assert list(map(parse_duration, ["90", "10m", "1d 12H", "1-12:00:00"])) == [90, 600, 129_600, 129_600]


def test_a_team_keeps_the_limit_that_is_not_given(keelrack):
    def limits(*args):
        return [(team["quota_gpus"], team["cap_gpus"]) for team in keelrack.json("team", *args)]

    assert limits("llm", "--quota", 8) == [(8, None)]
    assert limits("llm", "--cap", 16) == limits() == [(8, 16)]
    assert "below" in keelrack("team", "llm", "--cap", 4, code=2).stderr
    keelrack("team", "llm", "--members", "ann, bo", "--max-priority", 5)
    (team,) = keelrack.json("team", "llm", "--quota", 12)
    assert (team["members"], team["max_priority"], team["cap_gpus"]) == (["ann", "bo"], 5, 16)
    assert limits("llm", "--clear") in ([], [(None, None)])


@pytest.mark.skipif(not shutil.which("bash"), reason="there is no bash")
def test_bash_completes_commands_and_only_harmless_job_names(keelrack, client):
    for name in "train-1", "train;reboot", "other":
        client.submit(name)
    script = keelrack("completion", "bash").stdout
    shell = f"""{script}
        ask() {{ COMPREPLY=(); COMP_WORDS=(keelrack "$@"); COMP_CWORD=$#; _keelrack_completion keelrack; }}
        ask unc; echo "${{COMPREPLY[@]}}"
        ask cancel --url "$URL" tr; echo "${{COMPREPLY[@]}}"
    """
    env = os.environ | {"URL": keelrack.url, "PATH": f"{sysconfig.get_path('scripts')}:{os.environ['PATH']}"}
    done = subprocess.run(["bash", "-c", shell], env=env, capture_output=True, text=True, timeout=60)
    assert done.stdout.splitlines() == ["uncordon", "train-1"], done.stderr

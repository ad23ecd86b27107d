"""A root agent runs each rank as the job's owner. The users are real."""

import json
import os
import pwd
from pathlib import Path

import pytest

from keelrack.events.schema import Place, Run, Stop
from keelrack.workers.agent.accounts import CannotRun
from keelrack.workers.agent.environment import Host
from keelrack.workers.agent.options import _default_folder
from tests.support.accounts import SYSTEM_PATH
from tests.support.processes import free_port, wait_until

WAITS = "echo up; while :; do sleep 0.05; done"


@pytest.fixture
def bench(open_bench):
    open_bench.restart(as_owners=True, variables={"PATH": SYSTEM_PATH, "HOME": "/root", "USER": "root"})
    return open_bench


def test_a_rank_has_its_owners_groups_and_home_and_can_use_its_files(bench, ann):
    files = '"$KEELRACK_CHECKPOINT_FILE" "$KEELRACK_STALL_FILE" "$KEELRACK_RESTART_FILE"'
    script = f'touch {files} mine; id -u; id -G; echo $USER $HOME $PWD; cat "$KEELRACK_MEMBERS_FILE"'
    uid, groups, names, members = bench.output_of(script, user=ann.pw_name).splitlines()
    assert int(uid) == ann.pw_uid == Path(ann.pw_dir, "mine").stat().st_uid
    assert sorted(map(int, groups.split())) == sorted(os.getgrouplist(ann.pw_name, ann.pw_gid))
    assert (len(groups.split()), names.split()) == (2, [ann.pw_name, ann.pw_dir, ann.pw_dir])
    assert json.loads(members)["job"] == "j"
    assert bench.node.checkpoint_ago_s("j") is not None


@pytest.mark.parametrize(
    ("owner", "allow_root", "advice"),
    [
        ("no-such-user", False, "'no-such-user' is no user of this node"),
        ("no-such-user", True, "'no-such-user' is no user of this node"),
        ("root", False, "start the agent with --allow-root"),
        ("nobody", False, "start the agent with --allow-root"),
        (None, False, "start the agent with --allow-root"),
    ],
)
def test_an_owner_who_may_not_run_here_is_refused_in_the_first_round(bench, owner, allow_root, advice):
    bench.restart(as_owners=True, allow_root=allow_root)
    bench.order(Place, 1, user=owner, start=False)
    assert advice in bench.rank().error
    assert advice in bench.log()


@pytest.mark.parametrize(("owner", "runs_as"), [("root", "root"), (None, "root"), ("nobody", "nobody")])
def test_allow_root_lets_them_run(bench, owner, runs_as):
    bench.restart(as_owners=True, allow_root=True)
    assert int(bench.output_of("id -u", user=owner)) == pwd.getpwnam(runs_as).pw_uid


def test_another_owner_reaches_nothing_of_a_rank(bench, ann, bo):
    bench.run = Run(command=("sh", "-c", f"trap '' TERM; {WAITS}"))
    bench.order(Place, 1, job="hers", gpus=(0,), user=ann.pw_name)
    pid = bench.reach("running", "hers").pid
    wait_until(lambda: "up" in bench.log("hers"))
    bench.order(Stop, 2, job="hers")  # so that there is a stop file too
    bench.rank()
    folder = bench.node.folder_of("hers")
    files = [*folder.iterdir(), folder, folder.parent, f"/proc/{pid}/environ", f"/proc/{pid}/fd/1"]
    assert {folder / "members.json", folder / "stop.json"} < set(files)
    tries = [f"test -r {file} -o -w {file} && echo {file}" for file in files]
    script = "; ".join([*tries, f"kill -0 {pid} 2>/dev/null && echo signal", "echo done"])
    assert bench.output_of(script, 3, gpus=(1,), user=bo.pw_name) == "done\n"
    own = f"cat {folder}/members.json {folder}/stop.json >/dev/null && kill -0 {pid} && echo done"
    assert bench.output_of(own, 4, job="also hers", gpus=(2,), user=ann.pw_name) == "done\n"


def test_a_job_inherits_no_file_from_another_owners_job_of_its_name(bench, ann, bo):
    deep = "/".join("d" * 1500)
    bench.output_of(
        f'chmod 666 "$KEELRACK_MEMBERS_FILE"; mkdir -p "$KEELRACK_STALL_FILE/{deep}"', user=ann.pw_name
    )
    script = 'ls "${KEELRACK_STALL_FILE%/*}"; stat -c "%U %a" "$KEELRACK_MEMBERS_FILE"'
    assert bench.output_of(script, 2, user=bo.pw_name) == f"{bo.pw_name} 600\n"
    wait_until(lambda: not any((bench.folder / "agent" / "trash").iterdir()))


def test_a_rank_is_not_led_into_a_directory_that_its_owner_cannot_reach(bench, ann, bo):
    (inner := Path(ann.pw_dir, "open-inside-a-closed-home")).mkdir(0o755, exist_ok=True)
    bench.run = Run(command=("ls",), workdir=str(inner))
    bench.order(Place, 1, user=bo.pw_name)
    assert "Permission denied" in bench.reach("refused").error
    output = bench.output_of("pwd", 2, user=bo.pw_name, run={"submit_dir": str(inner)})
    assert output.endswith(f"runs in its owner's home\n{bo.pw_dir}\n")


def test_a_rank_cannot_put_off_its_deadline(bench, ann):
    script = f"""trap 'echo nonsense > "$KEELRACK_STOP_FILE"' TERM; {WAITS}"""
    bench.run = Run(command=("sh", "-c", script), stop_grace_s=600)
    bench.order(Place, 1, user=ann.pw_name)
    pid = bench.reach("running").pid
    wait_until(lambda: "up" in bench.log())
    bench.swap(2, restart_generation=2, user=ann.pw_name)  # a recovery, whose grace is short
    wait_until(lambda: bench.rank().pid not in (pid, None))


def test_a_warm_spare_and_a_survivor_can_read_what_they_are_told(bench, ann):
    script = """until cat "$KEELRACK_ASSIGNMENT_FILE" 2>/dev/null; do sleep 0.05; done
        until grep -qs '"generation":3' "$KEELRACK_MEMBERS_FILE"; do sleep 0.05; done; id -un"""
    bench.run = Run(command=("sh", "-c", script))
    bench.order(Place, 1, "bc", standby=True, user=ann.pw_name)
    pid = bench.reach("running").pid
    bench.swap(2, "b", "a", "ac", user=ann.pw_name)
    wait_until(lambda: bench.rank().pid == pid and '"KEELRACK_RANK":"0"' in bench.log())
    bench.swap(3, "c", "d", "ad", user=ann.pw_name)
    assert bench.reach("exited").exit_code == 0
    assert bench.log().endswith(f"{ann.pw_name}\n")


@pytest.mark.parametrize("kind", ["link", "pipe"])
def test_a_user_who_keeps_their_own_secrets_gets_no_other_file_through_them(tmp_path, ann, kind):
    (mine := tmp_path / "users" / "ann").mkdir(parents=True)
    (tmp_path / "theirs").write_text("value")
    (mine / "TOKEN").symlink_to(tmp_path / "theirs")
    host = Host(variables={}, secrets_dir=tmp_path)
    assert host.secrets(["TOKEN"], "ann", "t") == {"TOKEN": "value"}  # this link is the site's
    os.chown(mine, ann.pw_uid, -1)
    if kind == "pipe":
        (mine / "TOKEN").unlink()
        os.mkfifo(mine / "TOKEN")
    with pytest.raises(CannotRun):
        host.secrets(["TOKEN"], "ann", "t")


def test_a_root_agent_does_not_start_on_folders_that_are_open_to_users(bench, processes, ann):
    del processes.env["KEELRACK_ALLOW_ROOT"]
    agent = ("agent", "--url", f"nats://127.0.0.1:{free_port()}", "--dir")
    assert "other than root" in processes.run(*agent, f"{ann.pw_dir}/agent", code=2).stderr
    (secret := bench.folder / "secrets" / "users" / "ann" / "TOKEN").parent.mkdir(parents=True)
    secret.write_text("value")
    refusal = processes.run(*agent, "agent", "--secrets-dir", secret.parents[2], code=2).stderr
    assert "chmod o-rwx" in refusal


def test_roots_default_folder_is_outside_its_home_unless_one_there_is_in_use(tmp_path, monkeypatch):
    expand = os.path.expanduser
    monkeypatch.setattr(os.path, "expanduser", lambda path: tmp_path if path == "~root" else expand(path))
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    monkeypatch.setattr(os, "geteuid", lambda: 1000)
    at_home = _default_folder("c", "n1")
    assert at_home.is_relative_to(tmp_path)
    monkeypatch.setattr(os, "geteuid", lambda: 0)
    assert _default_folder("c", "n1") == Path("/var/lib/keelrack-agents/c", at_home.name)
    at_home.mkdir(parents=True)
    assert _default_folder("c", "n1") == at_home

"""One node's handling of orders, on real processes and with no server."""

import json
import os
import pwd
import signal
import sys
import tempfile
from pathlib import Path

import psutil
import pytest

from keelrack.events.errors import BadInput
from keelrack.events.schema import Place, Relocate, Run, Stop
from keelrack.workers.agent.environment import Host
from keelrack.workers.agent.node import NodeRanks, UnknownWork
from keelrack.workers.agent.protocol import JournalTimeline
from tests.support.one_node import Bench
from tests.support.processes import wait_until
from tests.support.ranks import is_alive, kill_ranks_under, obedient, starts


@pytest.fixture
def bench(tmp_path):
    bench = Bench(tmp_path)
    yield bench
    bench.node.close()
    kill_ranks_under(tmp_path)


def test_a_command_that_comes_twice_starts_one_rank_and_does_not_rerun_it(bench):
    assert bench.order(Place, 1)
    assert bench.order(Place, 1)
    assert bench.started(1)["CUDA_VISIBLE_DEVICES"] == "0,1,2,3"
    (bench.folder / "exit").write_text("3")
    bench.reach("exited")
    assert bench.order(Place, 1)
    assert (bench.rank().phase, bench.rank().exit_code) == ("exited", 3)
    assert len(starts(bench.folder)) == 1


def test_nothing_starts_before_the_members_are_known(bench):
    bench.order(Place, 1, start=False)
    assert bench.rank().phase == "waiting"
    assert not (bench.node.folder_of("j") / "fate.json").exists()
    assert not list(bench.node.folder_of("j").glob("*.log"))


def test_a_stop_that_overtook_its_place_is_remembered_across_a_restart(bench):
    assert bench.order(Stop, 2)
    bench.restart()
    assert not bench.order(Place, 1)
    assert bench.rank() is None
    assert bench.order(Place, 3)
    bench.reach("running")


def test_a_late_stop_does_not_end_a_newer_run(bench):
    bench.order(Place, 3)
    pid = bench.reach("running").pid
    assert not bench.order(Stop, 2)
    assert (bench.rank().phase, bench.rank().pid) == ("running", pid)


def test_a_rank_outlives_its_agent_and_its_exit_code_is_kept(bench):
    bench.order(Place, 1)
    pid = bench.started(1)["pid"]
    bench.restart()
    assert bench.reach("running").pid == pid
    (bench.folder / "exit").write_text("7")
    wait_until(lambda: not is_alive(pid))
    bench.restart()
    assert bench.reach("exited").exit_code == 7


def test_a_swap_keeps_the_process_and_rewrites_the_members_file(bench):
    bench.order(Place, 1)
    first = bench.started(1)
    bench.swap(2)
    assert bench.reach("running").pid == first["pid"]
    file = json.loads(Path(first["KEELRACK_MEMBERS_FILE"]).read_text())
    assert (file["generation"], [each["address"] for each in file["members"]]) == (2, ["a.test", "c.test"])


def test_a_swap_starts_a_rank_that_died(bench):
    bench.order(Place, 1)
    (bench.folder / "exit.0").write_text("1")
    bench.reach("exited")
    bench.swap(2)
    assert bench.started(2)["SKYPILOT_NODE_IPS"] == "a.test\nc.test"


@pytest.mark.parametrize(
    "again",
    [
        pytest.param(lambda bench: bench.order(Relocate, 5), id="relocate"),
        pytest.param(lambda bench: bench.swap(5, restart_generation=4), id="a swap after a missed relocate"),
        pytest.param(lambda bench: bench.swap(5, "a", "a", "ab"), id="its own replacement"),
    ],
)
def test_the_old_process_goes_before_the_rank_starts_again(bench, again):
    bench.order(Place, 1)
    old = bench.started(1)["pid"]
    assert again(bench)
    assert not bench.node.is_clear("j")
    new = bench.started(2)["pid"]
    assert not is_alive(old)
    assert again(bench)
    assert bench.reach("running").pid == new


@pytest.mark.parametrize(
    "timeline", [JournalTimeline("new"), JournalTimeline("old", 1000, restored_generation=4)]
)
def test_no_order_ends_a_rank_that_its_cluster_does_not_know(bench, timeline):
    bench.order(Place, 5)
    pid = bench.reach("running").pid
    bench.timeline = timeline
    for job, generation in (("j", 5), ("j", 9), ("other", 9)):
        with pytest.raises(UnknownWork):
            bench.order(Place, generation, job=job)
        assert bench.order(Stop, generation, job=job)
    assert not bench.order(Place, 9, job="warm", standby=True)
    assert (bench.rank().phase, bench.rank().pid) == ("running", pid)

    (bench.folder / "exit.0").write_text("0")
    bench.reach("exited")
    assert bench.order(Place, 5), "the lost generation does not stand in the way of the one that repeats it"
    bench.started(2)
    assert len(list(bench.node.folder_of("j").glob("*.log"))) == 2


def test_a_restored_cluster_carries_on_with_a_rank_of_its_backup(bench):
    bench.order(Place, 1)
    pid = bench.reach("running").pid
    bench.timeline = JournalTimeline("old", 1000, restored_generation=4)
    bench.swap(5)
    assert bench.reach("running").pid == pid
    assert len(list(bench.node.folder_of("j").glob("*.log"))) == 1


def test_a_late_order_to_stand_by_takes_no_node_that_has_work(bench):
    bench.order(Place, 5, start=False)
    assert not bench.order(Place, 4, job="warm", standby=True)
    assert [rank.job for rank in bench.node.ranks()] == ["j"]


def test_a_rank_whose_peers_have_agreed_on_another_key_starts_again(bench):
    bench.order(Place, 1)
    assert bench.started(1)["KEELRACK_JOB_KEY"] == "key"
    bench.key = "other"
    bench.swap(2, start=False)
    bench.swap(2)
    assert bench.started(2)["KEELRACK_JOB_KEY"] == "other"


def test_a_stall_and_a_request_to_restart_are_reported_and_the_next_process_inherits_neither(bench):
    bench.order(Place, 1)
    env = bench.started(1)
    Path(env["KEELRACK_STALL_FILE"]).touch()
    assert bench.reach("running").stalled
    Path(env["KEELRACK_RESTART_FILE"]).write_bytes(b"both copies are gone\xff" + b"!" * 10**6)
    (bench.folder / "exit.0").write_text("1")
    assert bench.reach("exited").restart_request.rstrip("!") == "both copies are gone\ufffd"
    assert len(bench.rank().restart_request) < 1000

    bench.swap(2)
    bench.started(2)
    assert not bench.reach("running").stalled
    (bench.folder / "exit.0").write_text("1")
    assert bench.reach("exited").restart_request == ""
    assert bench.log().count("hello from rank 0") == 2


def test_a_newer_job_evicts_a_stale_one_from_its_gpus_only(bench):
    bench.order(Place, 1, "a", job="stale", gpus=(0, 1))
    bench.order(Place, 2, "a", job="neighbour", gpus=(2, 3))
    stale, neighbour = bench.reach("running", "stale").pid, bench.reach("running", "neighbour").pid
    bench.order(Place, 9, "a", gpus=(1,))
    bench.reach("running")
    assert (is_alive(stale), is_alive(neighbour)) == (False, True)
    assert not bench.order(Place, 1, "a", job="stale", gpus=(0, 1))
    assert not bench.order(Place, 5, "a", job="late", gpus=(1,))


STUBBORN = """
import os, signal, subprocess, sys, time
signal.signal(signal.SIGTERM, lambda *_: print("got SIGTERM"))
sleeper = ["sh", "-c", "trap '' TERM; echo up; exec sleep 300"]
subprocess.Popen(sleeper), subprocess.Popen(sleeper, start_new_session=True)
time.sleep(300)
"""


def test_a_stop_is_sigterm_then_the_whole_tree_even_outside_the_group(bench):
    bench.restart(stop_grace_s=1)
    bench.run = Run(command=(sys.executable, "-c", STUBBORN))
    bench.order(Place, 1)
    rank = psutil.Process(bench.reach("running").pid)
    wait_until(lambda: bench.log().count("up") == 2)
    tree = [rank, *rank.children()]
    bench.order(Stop, 2)
    bench.gone()
    assert "got SIGTERM" in bench.log()
    assert [is_alive(process.pid) for process in tree] == [False] * 3


def test_a_shells_child_has_the_grace_period_though_the_shell_dies_at_once(bench):
    child = "trap 'sleep 0.5; echo saved; exit' TERM; echo up; while :; do sleep 0.05; done"
    bench.run = Run(command=("sh", "-c", 'sh -c "$0"; true', child))
    bench.order(Place, 1)
    wait_until(lambda: bench.rank() and "up" in bench.log())
    bench.order(Stop, 2)
    bench.gone()
    assert "saved" in bench.log()


def test_what_a_finished_rank_left_behind_is_ended(bench):
    bench.run = Run(command=("sh", "-c", "sleep 300 & echo $!"))
    bench.order(Place, 1)
    assert bench.reach("exited").exit_code == 0
    assert not is_alive(int(bench.log()))


def test_a_rank_that_opens_dev_stderr_loses_no_earlier_output(bench):
    bench.run = Run(command=("sh", "-c", "echo one; echo two > /dev/stderr; exit 3"))
    bench.order(Place, 1)
    bench.reach("exited")
    assert bench.log() == "one\ntwo\nkeelrack: the rank exited with 3\n"


def test_a_rank_whose_keeper_was_killed_runs_on_and_can_be_stopped(bench):
    bench.order(Place, 1)
    bench.started(1)
    pid = bench.reach("running").pid
    keeper = psutil.Process(pid).ppid()
    os.kill(keeper, signal.SIGKILL)
    wait_until(lambda: not is_alive(keeper))
    assert bench.rank().phase == "running"
    bench.order(Stop, 2)
    bench.gone()
    assert not is_alive(pid)


def test_a_rank_that_went_down_with_the_machine_is_lost_not_failed(bench):
    bench.order(Place, 1)
    bench.reach("running")
    kill_ranks_under(bench.folder)
    bench.restart()
    assert bench.reach("lost").exit_code is None


@pytest.mark.parametrize(
    ("run", "cause"),
    [
        (Run(command=("no-such-program",)), "no-such-program"),
        (Run(command=("true",), workdir="/no/such/folder"), "/no/such/folder"),
        (Run(command=("true", "a\0b")), "null byte"),
        (Run(command=("true",), env={"A=B": "c"}), "variable name"),
        (Run(command=("true",), secrets=("NOT_THERE",)), "NOT_THERE"),
        (Run(image="trainer:1"), "no container runtime"),
    ],
)
def test_a_rank_that_cannot_start_says_why(bench, run, cause):
    bench.run = run
    bench.order(Place, 1)
    assert cause in bench.reach("refused").error
    assert cause in bench.log()


def test_a_job_with_no_command_holds_its_node(bench):
    bench.run = None
    bench.order(Place, 1)
    assert bench.reach("running").pid is None


def test_secrets_reach_the_rank_and_never_the_disk(bench):
    (mine := bench.folder / "secrets" / "users" / "ann").mkdir(parents=True)
    (mine / "HF_TOKEN").write_text("hf-value")
    (mine / "OTHER").write_text("other-value")
    bench.restart(secrets_dir=bench.folder / "secrets")
    bench.run = Run(command=obedient(bench.folder), secrets=("HF_TOKEN",))
    bench.order(Place, 1, user="ann")
    env = bench.started(1)
    assert (env["HF_TOKEN"], env.get("OTHER")) == ("hf-value", None)
    files = [file for file in (bench.folder / "agent").rglob("*") if file.is_file()]
    assert files
    assert not [file for file in files if b"hf-value" in file.read_bytes()]


@pytest.mark.parametrize("job", ["../../out", "..", "a b/$(touch x);*", "é" * 64])
def test_names_and_arguments_stay_text(bench, job):
    bench.run = Run(command=obedient(bench.folder, job, "$HOME"))
    bench.order(Place, 1, job=job)
    bench.reach("running", job)
    (env,) = wait_until(lambda: starts(bench.folder))
    assert (env["KEELRACK_JOB"], env["argv"]) == (job, [job, "$HOME"])
    assert Path(env["KEELRACK_MEMBERS_FILE"]).resolve().parents[1] == bench.folder / "agent" / "jobs"


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can run ranks as another user")
def test_a_rank_of_another_user_reads_its_members_but_not_the_agents_records():
    with tempfile.TemporaryDirectory() as name:
        os.chmod(name, 0o755)
        bench = Bench(Path(name))
        bench.restart(run_as="nobody")
        script = 'id -u >/dev/stdout; cat "$KEELRACK_MEMBERS_FILE" "${KEELRACK_MEMBERS_FILE%/*}/tenancy.json"'
        touch = 'touch "$KEELRACK_CHECKPOINT_FILE" "$KEELRACK_STALL_FILE" "$KEELRACK_RESTART_FILE"; '
        bench.run = Run(command=("/bin/sh", "-c", touch + script), workdir="/")
        bench.order(Place, 1)
        bench.reach("exited")
        uid, members, refusal, _ = bench.log().splitlines()
        assert bench.node.checkpoint_ago_s("j") is not None
        bench.node.close()
    assert (int(uid), json.loads(members)["job"]) == (pwd.getpwnam("nobody").pw_uid, "j")
    assert "Permission denied" in refusal


def test_only_jobs_that_have_left_are_pruned(bench):
    bench.order(Stop, 1, job="old")
    bench.order(Place, 2, start=False)
    bench.node.prune(keep_s=3600)
    assert bench.node.folder_of("old").exists()
    bench.node.prune(keep_s=-1)
    assert (bench.node.folder_of("old").exists(), bench.node.folder_of("j").exists()) == (False, True)


def test_a_folder_serves_one_agent_of_one_node(tmp_path):
    host = Host(variables={})
    first = NodeRanks("a", "test", tmp_path, host)
    with pytest.raises(BadInput, match="another agent"):
        NodeRanks("a", "test", tmp_path, host)
    first.close()
    with pytest.raises(BadInput, match="belongs to 'node a"):
        NodeRanks("b", "test", tmp_path, host)


def test_a_rank_that_the_last_release_started_is_kept_through_a_swap_and_can_be_stopped(bench):
    bench.order(Place, 1)
    pid = bench.started(1)["pid"]
    folder = bench.node.folder_of("j")
    record = json.loads((folder / "tenancy.json").read_text())
    released = ("version", "job", "epoch", "generation", "seat", "ending", "env", "error", "born")
    record = {name: record[name] for name in released} | {"restarts": 0, "follows_members": True}
    (folder / "tenancy.json").write_text(json.dumps(record))
    (folder / "restart").unlink()
    (folder / "own").rmdir()
    bench.restart()
    bench.swap(2)
    assert bench.reach("running").pid == pid
    bench.order(Stop, 3)
    bench.gone()
    assert not is_alive(pid)


def test_a_survivor_that_leaves_with_a_drained_peer_is_started_again(bench):
    bench.order(Place, 1)
    bench.started(1)
    bench.swap(2, planned=True, start=False)
    (bench.folder / "exit.0").write_text("0")
    bench.reach("exited")
    bench.swap(2, planned=True)
    assert bench.started(2)["KEELRACK_GENERATION"] == "2"


def test_a_signal_that_the_agent_ignores_still_reaches_the_rank(bench):
    script = "trap 'echo saved; exit' INT; echo up; while :; do sleep 0.05; done"
    bench.run = Run(command=("sh", "-c", script), stop_signal="INT", stop_grace_s=600)
    before = signal.signal(signal.SIGINT, signal.SIG_IGN)  # as after `keelrack agent &` in a script
    try:
        bench.order(Place, 1)
        wait_until(lambda: bench.rank() and "up" in bench.log())
    finally:
        signal.signal(signal.SIGINT, before)
    bench.order(Stop, 2)
    bench.gone()
    assert "saved" in bench.log()

"""The rules that agents and pods share: what a rank is told, how it is stopped, and what shows progress."""

import pytest
from msgspec.structs import replace

from keelrack.events.codec import decode_event, encode
from keelrack.events.errors import InvalidEvent
from keelrack.events.schema import Defrag, JobSubmitted, Place, Relocate, Run, Slice, Stop, Swap
from keelrack.replay.journal.files import read_journal
from keelrack.workers.runtime.launch import RankFiles, launch_environment, members_of, standby_environment
from keelrack.workers.runtime.progress import OutputProgress
from keelrack.workers.runtime.stopping import missed_stop, stop_request
from keelrack.workers.runtime.supervisor import warning_after_s
from tests.support.journals import decided, event, save

LAYOUT = {
    "job": "j",
    "generation": 9,
    "reason": "why",
    "slices": (Slice("r1", ("a", "b")), Slice("r2", ("c", "d"))),
}
FILES = RankFiles(members="/m", stop="/s", checkpoint="/c", heartbeat="/h", stall="/w", restart="/r")


def swap(restart_generation=3, **fields):
    return Swap(**LAYOUT, failed="x", replacement="d", restart_generation=restart_generation, **fields)


def stop(reason, **fields):
    return Stop(job="j", generation=9, reason=reason, slices=(), **fields)


def environment(command, rank):
    members = members_of(command, ["ip-a", "ip-b", "ip-c", "ip-d"])
    return launch_environment(command, members, rank, gpus=(0,), files=FILES, grace_s=44.5)


def test_each_slice_meets_by_itself_and_still_knows_its_place_in_the_job():
    env = environment(Place(**LAYOUT, recovery="slice"), 3)
    assert (
        (env["PET_NNODES"], env["PET_NODE_RANK"])
        == (env["SKYPILOT_NUM_NODES"], env["SKYPILOT_NODE_RANK"])
        == ("2", "1")
    )
    assert (env["PET_MASTER_ADDR"], env["PET_MASTER_PORT"], env["SKYPILOT_NODE_IPS"]) == (
        "ip-c",
        "29501",
        "ip-c\nip-d",
    )
    assert (env["REPLICA_GROUP_ID"], env["NUM_REPLICA_GROUPS"]) == ("1", "2")
    assert (env["KEELRACK_RANK"], env["KEELRACK_NUM_NODES"], env["KEELRACK_RECOVERY"]) == ("3", "4", "slice")


def test_torchrun_is_told_the_grace_and_the_signal_unless_the_job_knows_better():
    env = environment(Place(**LAYOUT, run=Run(stop_signal="USR1")), 0)
    assert env["TORCH_ELASTIC_SHUTDOWN_TIMEOUT"] == "45"
    assert {"SIGTERM", "SIGUSR1"} <= set(env["PET_SIGNALS_TO_HANDLE"].split(","))
    own = Run(env={"TORCH_ELASTIC_SHUTDOWN_TIMEOUT": "7"})
    assert environment(Place(**LAYOUT, run=own), 0)["TORCH_ELASTIC_SHUTDOWN_TIMEOUT"] == "7"


def test_the_task_id_follows_the_submission_and_not_the_command():
    ids = [
        environment(each, 0)["SKYPILOT_TASK_ID"]
        for each in (Place(**LAYOUT, job_id=4), swap(job_id=4), Place(**LAYOUT, job_id=5))
    ]
    assert ids == ["j-4", "j-4", "j-5"]


@pytest.mark.parametrize(
    ("command", "reason", "grace_s", "resumes"),
    [
        (stop("preempted", requeued=True), "preempted", 300, True),
        (stop("failed", detail="rank 1 on b exited with 3"), "failed", 300, False),
        (stop("failed", cause="hang", requeued=True), "failed", 2, True),
        (swap(planned=True), "drain", 300, True),
        (swap(), "recovery", 2, True),
        (Relocate(**LAYOUT), "recovery", 2, True),
        (Defrag(**LAYOUT), "defrag", 300, True),
        (missed_stop("j", 9), "stale", 300, False),
    ],
)
def test_only_ranks_that_can_save_get_the_whole_grace(command, reason, grace_s, resumes):
    request = stop_request(command, Run(stop_grace_s=300), default_grace_s=30, now=1000)
    assert (request.reason, request.deadline, request.resumes) == (reason, 1000 + grace_s, resumes)


@pytest.mark.parametrize(
    ("command", "hands_over"),
    [
        (swap(recovery="hot", planned=True), True),
        (Defrag(**LAYOUT, recovery="hot", restart_generation=3), True),
        (Defrag(**LAYOUT, recovery="hot", restart_generation=9), False),
        (swap(recovery="hot"), False),
        (swap(9, recovery="restart", planned=True), False),
    ],
)
def test_a_rank_hands_over_only_to_peers_that_run_on(command, hands_over):
    assert stop_request(command, None, default_grace_s=30, now=0).hands_over == hands_over


def test_a_grace_of_zero_is_not_taken_for_none():
    assert stop_request(stop("cancelled"), Run(stop_grace_s=0), default_grace_s=30, now=0).grace_s == 0


@pytest.mark.parametrize(
    ("run", "pieces", "shown"),
    [
        (Run(), [b"."], [True]),
        (Run(progress="heartbeat"), [b"step 1\n"], [False]),
        (Run(progress_pattern=r"^step \d"), [b"warning\nst", b"ep 1\n", b"warning\n"], [False, True, False]),
        (Run(progress_pattern=r"^step \d"), [b"\xff\rstep 1", b".", b"\rstep 2"], [True, False, True]),
        (Run(progress_pattern=r"(a|aa)+$"), [b"a" * 200 + b"!\n"], [False]),
    ],
)
def test_what_output_shows_progress(run, pieces, shown):
    progress = OutputProgress(run)
    assert [progress.shown_by(piece) for piece in pieces] == shown


@pytest.mark.parametrize(
    ("pattern", "words"),
    [
        ("a" * 257, "the limit is 256"),
        ("((a{999}){999}){999}", "repetition"),
        (".{1000}", "too large"),
        (r"(?i)\PL", "Unicode classes"),
        (r"(?<=step )\d", "look-around"),
        ("step (", "missing \\): step"),
    ],
)
def test_a_dear_pattern_is_refused_but_one_in_a_stored_journal_still_runs(pattern, words, tmp_path):
    submitted = JobSubmitted(job="j", run=Run(progress_pattern=pattern))
    with pytest.raises(InvalidEvent, match=words):
        decode_event(encode(submitted))
    [record] = decided(tmp_path, [event(0, "job.submitted", job="j")])
    journal = read_journal(save(tmp_path / "old.jsonl", [replace(record, event=submitted)]))
    assert [each.event for each in journal.records] == [submitted]
    assert OutputProgress(submitted.run).shown_by(b"anything")


def test_a_warm_spare_has_the_jobs_variables_and_no_rank():
    command = Place(**LAYOUT, run=Run(env={"MODEL": "large"}))
    env = standby_environment(command, "e", gpus=(0, 1), files=FILES, grace_s=1, assignment_path="/a")
    expected = {"MODEL": "large", "KEELRACK_STANDBY": "1", "KEELRACK_ASSIGNMENT_FILE": "/a"}
    assert (expected | {"KEELRACK_MEMBERS_FILE": "/m"}).items() <= env.items()
    assert not [name for name in env if "RANK" in name]


@pytest.mark.parametrize(
    ("before_s", "left_s", "after_s"),
    [(90, 3600, 3510), (90, 91, 1), (90, 90, 30), (90, 20, 10), (90, None, None), (None, 3600, None)],
)
def test_the_warning_comes_before_the_limit_and_never_at_the_very_start(before_s, left_s, after_s):
    assert warning_after_s(Run(warn_before_s=before_s), left_s) == after_s

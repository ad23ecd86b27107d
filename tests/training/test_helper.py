"""`keelrack.torch` with no cluster: the test is the supervisor. The programs are in `scenes.py`."""

import os
import signal
import socket

import psutil
import pytest

from tests.training.forked import Job


def wait_at_step_3(job):
    job.until(lambda: len(job.lines("waiting")) == sum(map(len, map(job.processes.get, job.nodes))))


def go_on(job):
    (job.folder / "go").touch()


def repeated_steps(job):
    return sorted(line for line, times in job.lines("steps").items() if times > 1)


def stop(job, node, **request):
    job.write(job.file(node, "stop"), {"reason": "drain", **request})
    job.signal(node, signal.SIGTERM)


@pytest.mark.parametrize(("copy_every", "repeated"), [(1, ["0 3", "1 3"]), (2, ["0 2", "0 3", "1 2", "1 3"])])
def test_a_loss_costs_the_steps_since_the_last_copy(tmp_path, copy_every, repeated):
    with Job(tmp_path, "scenes.counting", copy_every=copy_every) as job:
        wait_at_step_3(job)
        job.signal("n2", signal.SIGSTOP)
        job.replace(1)
        go_on(job)
        assert job.run() == [6, 6]
        assert repeated_steps(job) == repeated


def test_a_whole_slice_gets_its_state_from_another_rack(tmp_path):
    with Job(tmp_path, "scenes.counting", nodes=4, slice_size=2, one_keeper=True) as job:
        wait_at_step_3(job)
        job.signal("n1", signal.SIGSTOP), job.signal("n2", signal.SIGSTOP)
        job.replace(0, 1)
        go_on(job)
        assert job.run() == [6] * 4 and not job.restarts


def test_replicated_state_outlasts_all_nodes_but_one(tmp_path):
    with Job(tmp_path, "scenes.counting", nodes=3) as job:
        wait_at_step_3(job)
        job.signal("n1", signal.SIGKILL), job.signal("n2", signal.SIGKILL)
        job.replace(0, 1)
        go_on(job)
        assert job.run() == [6] * 3 and not job.restarts


def test_when_both_copies_are_gone_the_workers_ask_for_a_restart_and_make_no_step(tmp_path):
    with Job(tmp_path, "scenes.counting", nodes=3, one_keeper=True) as job:
        wait_at_step_3(job)
        job.signal("n2", signal.SIGSTOP), job.signal("n3", signal.SIGSTOP)
        job.replace(1, 2)
        job.until(lambda: job.exit_codes("n1") == {1})
        assert job.file("n1", "restart").read_text() == "a worker's state was lost together with its copies"
        assert not repeated_steps(job)


def test_a_worker_that_gloo_does_not_let_go_asks_for_a_restart(tmp_path):
    with Job(tmp_path, "scenes.stuck_in_gloo") as job:
        wait_at_step_3(job)
        job.signal("n2", signal.SIGSTOP)
        job.replace(1)
        job.until(lambda: job.exit_codes("n1") == {1})
        assert "gloo cannot recover" in job.file("n1", "restart").read_text()


def test_a_loop_that_breaks_at_an_interrupted_step_does_not_end_with_those_weights(tmp_path):
    with Job(tmp_path, "scenes.breaking_out") as job:
        assert job.run() == [4, 4] and set(job.lines("endings")) == {"4.0"}
        assert job.restarts == ["the loop was left at a step that a swap had interrupted"]


def test_a_copy_that_lacks_held_back_gradients_is_not_gone_on_from(tmp_path):
    with Job(tmp_path, "scenes.accumulating_across_epochs") as job:
        assert job.run() == [2, 2]
        assert job.restarts == ["gradients that were held back from one loop to the next are lost"]


def test_a_rank_that_crashed_rejoins_on_its_own_node(tmp_path):
    with Job(tmp_path, "scenes.counting") as job:
        wait_at_step_3(job)
        job.signal("n1", signal.SIGKILL)
        job.until(lambda: job.exit_codes("n1") == {-signal.SIGKILL})
        job.publish(), job.start(0), go_on(job)
        assert job.run() == [6, 6] and job.lines("starts") == {"0": 2, "1": 1}


@pytest.mark.parametrize(
    ("leaving", "options"),
    [
        ([0], {"copy_every": 5, "workers": 2}),
        ([1], {"copy_every": 5, "saves_at_a_stop": True}),
        ([0, 1], {"nodes": 3, "one_keeper": True}),  # one of them is the other's keeper
    ],
)
def test_a_drain_repeats_no_step(tmp_path, leaving, options):
    with Job(tmp_path, "scenes.counting", **options) as job:
        wait_at_step_3(job)
        for rank in leaving:
            stop(job, job.nodes[rank], hands_over=True)
        go_on(job)
        job.until(lambda: all(job.exit_codes(job.nodes[rank]) == {0} for rank in leaving))
        job.replace(*leaving)
        assert set(job.run()) == {6}
        assert not job.restarts and not repeated_steps(job)


def test_any_other_stop_ends_a_worker_at_once_even_inside_a_collective(tmp_path):
    with Job(tmp_path, "scenes.counting") as job:
        wait_at_step_3(job)
        stop(job, "n1", hands_over=False)
        job.until(lambda: job.exit_codes("n1") != {None})
        assert job.exit_codes("n1") <= {-signal.SIGTERM, 128 + signal.SIGTERM}


def test_the_stall_file_names_a_frozen_peer_and_goes_when_the_peer_answers(tmp_path):
    with Job(tmp_path, "scenes.counting") as job:
        wait_at_step_3(job)
        stall = job.file("n1", "stall")
        job.signal("n2", signal.SIGSTOP)
        job.until(lambda: stall.exists() and stall.read_text() == "n2\n")
        job.signal("n2", signal.SIGCONT)
        job.until(lambda: not stall.exists())  # the peer is now merely slow: it still holds up step 3
        assert "0 4" not in job.lines("steps")
        go_on(job)
        assert job.run() == [6, 6]


def test_a_warm_spare_waits_for_a_rank_and_then_goes_on_as_that_worker(tmp_path):
    with Job(tmp_path, "scenes.counting") as job:
        job.start_on(spare := job.new_node(), {"KEELRACK_STANDBY": "1"})
        wait_at_step_3(job)
        job.until(lambda: job.lines(f"{spare}.log")["keelrack: worker stands by"])
        job.signal("n2", signal.SIGSTOP)
        job.nodes[1] = spare
        job.publish(), job.write(job.file(spare, "assignment"), job.place(1)), go_on(job)
        assert job.run() == [6, 6] and job.lines("starts") == {"0": 1, "1": 2}


def test_a_caller_without_the_key_gets_nothing_and_disturbs_nothing(tmp_path):
    with Job(tmp_path, "scenes.counting") as job:
        from keelrack.torch.peers import pinger

        wait_at_step_3(job)
        listening = psutil.Process(job.processes["n2"][0].pid).net_connections("tcp")
        (address,) = (
            each.laddr for each in listening if each.status == "LISTEN" and each.laddr.ip != "127.0.0.1"
        )
        with pytest.raises(ConnectionRefusedError, match="does not know this job's key"):
            pinger(address, b"another job's key", 60)
        with socket.create_connection(address) as caller:
            caller.sendall(os.urandom(64))
            assert (
                len(caller.makefile("rb").read()) == 64
            )  # its challenge and its proof, and then it hangs up
        go_on(job)
        assert job.run() == [6, 6]


def test_junk_from_an_aborted_collective_is_never_committed(tmp_path):
    with Job(tmp_path, "scenes.stand_in_for_nccl", nodes=3) as job:
        wait_at_step_3(job)
        job.publish(to=["n1"])  # the others hear later, and finish the step in good faith
        (tmp_path / "abort").touch()
        job.until(lambda: sum(line.endswith(" 1000000000") for line in job.lines("seen")) == 3)
        job.signal("n1", signal.SIGSTOP)
        job.replace(0)
        assert job.run() == [12] * 3 and not job.restarts
        assert set(job.lines("committed")) == {"3", "6", "9", "12"}


def test_on_a_gpu_nccl_starts_with_the_group_and_an_overdue_step_is_aborted(tmp_path):
    with Job(tmp_path, "scenes.stand_in_for_a_gpu", nodes=1) as job:
        assert job.run() == [
            ["nccl on cuda:0, error handling 0", "abort", "synchronize", "the step has timed out"]
        ]


@pytest.mark.parametrize(
    ("scene", "results"),
    [
        ("checkpointing", [[2, 2], [2, 2]]),
        ("in_epochs", [9, 9]),
        ("with_a_checkpoint_on_one_worker", [104, 104]),
        ("loading_after_the_build", [104, 105]),
    ],
)
def test_checkpoints_and_epochs(tmp_path, scene, results):
    with Job(tmp_path, f"scenes.{scene}") as job:
        assert job.run() == results and not job.restarts


def test_what_a_replica_holds_anyway_takes_no_further_memory(tmp_path):
    with Job(tmp_path, "scenes.replicas") as job:
        assert job.run() == pytest.approx([2, 2], abs=0.1)  # two versions, and not four


@pytest.mark.parametrize(
    ("kind", "env", "words"),
    [
        ("bug", {}, "RuntimeError('shapes differ')"),
        ("abandoned", {}, "No node was replaced"),
        ("no attempt", {}, "inside `with swap.attempt():`"),
        ("early", {}, "only inside `for step in swap.steps"),
        ("never", {}, "at least 1"),
        ("sharded", {}, "inside HotSwap.of(build)"),
        ("wrapped", {}, "the bare module"),
        ("no parts", {}, "build must return"),
        ("iterator", {}, "give it state_dict"),
        ("closure", {}, "give plain data"),
        ("outside", {"KEELRACK_MEMBERS_FILE": ""}, "keelrack submit --recovery hot"),
        ("slice", {"KEELRACK_RECOVERY": "slice"}, "--recovery hot, not slice"),
        ("restarted", {"TORCHELASTIC_RESTART_COUNT": "1"}, "submit --retries"),
        ("torchrun", {"GROUP_WORLD_SIZE": "2"}, "--standalone --nnodes 1"),
    ],
)
def test_what_a_swap_cannot_mend_is_an_error_that_names_the_cause(tmp_path, kind, env, words):
    with Job(tmp_path, "scenes.misuse", nodes=1, env=env, kind=kind) as job:
        assert words in job.run()[0]

"""A rank's environment and the members file."""

import json
import subprocess
import sys

from keelrack.events.schema import Place, Run, Slice
from keelrack.workers.runtime.launch import members_file, members_of, rank_environment

SLICES = (Slice("r1", ("a", "b")), Slice("r2", ("c",)))
PLACE = Place(job="train", generation=7, reason="", slices=SLICES)
ADDRESSES = ["10.0.0.1", "10.0.0.2", "10.0.1.1"]


def environment(command, rank, addresses=ADDRESSES, gpus=(0, 1, 2, 3)):
    env = command.run.env if command.run else {}
    return rank_environment(members_of(command, addresses), rank, env=env, gpus=gpus, members_path="/m.json")


def test_ranks_run_on_across_slices():
    env = environment(PLACE, 2)
    assert env["PET_NODE_RANK"] == env["SKYPILOT_NODE_RANK"] == env["KEELRACK_RANK"] == "2"
    assert env["PET_NNODES"] == env["SKYPILOT_NUM_NODES"] == "3"
    assert env["PET_NPROC_PER_NODE"] == env["SKYPILOT_NUM_GPUS_PER_NODE"] == "4"
    assert (env["PET_MASTER_ADDR"], env["PET_MASTER_PORT"]) == ("10.0.0.1", "29500")
    assert env["SKYPILOT_NODE_IPS"].splitlines() == ADDRESSES
    assert (env["KEELRACK_RACK"], env["KEELRACK_SLICE"], env["KEELRACK_SLICE_RANK"]) == ("r2", "1", "0")
    assert (env["KEELRACK_SLICE_SIZE"], env["KEELRACK_NUM_SLICES"]) == ("1", "2")


def test_jobs_that_share_a_node_get_their_own_gpus_and_port():
    command = Place(job="small", generation=1, reason="", slices=(Slice("r1", ("a",), (2, 3)),))
    env = environment(command, 0, ["10.0.0.1"], gpus=(2, 3))
    assert (env["CUDA_VISIBLE_DEVICES"], env["PET_MASTER_PORT"]) == ("2,3", "29502")


def test_a_job_may_choose_its_port_and_process_count_but_not_its_place():
    own = {"PET_MASTER_PORT": "4000", "PET_NPROC_PER_NODE": "1", "PET_NODE_RANK": "9", "MODEL": "small"}
    command = Place(job="train", generation=7, reason="", slices=SLICES, run=Run(env=own))
    env = environment(command, 1)
    assert {name: env[name] for name in own} == own | {"PET_NODE_RANK": "1"}
    assert members_of(command, ADDRESSES).master_port == 4000


def test_the_members_file_lists_every_rank():
    file = json.loads(members_file(members_of(PLACE, ADDRESSES)))
    assert (file["version"], file["job"], file["generation"]) == (1, "train", 7)
    assert [member["node"] for member in file["members"]] == ["a", "b", "c"]
    assert file["members"][1] == {
        "rank": 1, "node": "b", "address": "10.0.0.2", "rack": "r1", "slice": 0, "slice_rank": 1
    }  # fmt: skip


def test_a_keeper_starts_without_loading_the_nats_client():
    """Every rank's start waits for these imports."""
    code = "import sys, keelrack.workers.agent.keeper; sys.exit('nats' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)

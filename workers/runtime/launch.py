"""What a rank is told about its job: its environment, and the members file that follows hot swaps."""

import math
import posixpath
import secrets
from collections.abc import Callable, Mapping, Sequence

import msgspec
from msgspec import Struct

from keelrack.events.schema import LayoutCommand, Run, Slice

MASTER_PORT = 29500  # torchrun's default
MEMBERS_VERSION = 1
SUBMIT_DIR = "KEELRACK_SUBMIT_DIR"
JOB_KEY = "KEELRACK_JOB_KEY"

# A job may choose these in `run.env`. The others state the layout, which is not the job's to change.
_OVERRIDABLE = ("PET_NPROC_PER_NODE", "PET_MASTER_PORT")


class Member(Struct, frozen=True):
    """One rank's place. `slice` is an index into the layout, and `slice_rank` one into the slice."""

    rank: int
    node: str
    address: str
    rack: str
    slice: int
    slice_rank: int


class Members(Struct, frozen=True, kw_only=True):
    """The members file. A job learns of a swap by seeing `generation` rise."""

    version: int
    job: str
    generation: int
    master_addr: str
    master_port: int
    members: tuple[Member, ...]


class RankFiles(Struct, frozen=True, kw_only=True):
    """Paths as the rank sees them. It reads `members` and `stop`, and touches `checkpoint` and `heartbeat`.

    It creates `stall` for as long as a peer holds up its step. It writes a reason to `restart`, and exits
    with an error, when the job's state is lost and all ranks must start again.
    """

    members: str
    stop: str
    checkpoint: str
    heartbeat: str
    stall: str
    restart: str


def nodes_of(slices: Sequence[Slice]) -> list[str]:
    """A layout's nodes in rank order."""
    return [node for part in slices for node in part.nodes]


def submit_directory(run: Run) -> str | None:
    """Where the job was submitted. Journals of format 2 have it among the job's variables."""
    return run.submit_dir or run.env.get(SUBMIT_DIR)


def working_directory(run: Run, exists: Callable[[str], bool]) -> str | None:
    """`run.workdir`, counted from the directory of submission if the node has that. None is the default."""
    submitted_in = submit_directory(run)
    if not submitted_in or not exists(submitted_in):
        return run.workdir
    return posixpath.join(submitted_in, run.workdir) if run.workdir else submitted_in


def members_of(command: LayoutCommand, addresses: Sequence[str], base_port: int = MASTER_PORT) -> Members:
    """The job's members under this command. `addresses` has one for each rank, in rank order."""
    members: list[Member] = []
    for index, part in enumerate(command.slices):
        for slice_rank, node in enumerate(part.nodes):
            members.append(Member(len(members), node, addresses[len(members)], part.rack, index, slice_rank))
    # Jobs that share a node never share a GPU, so the first GPU's index keeps their ports apart.
    port = base_port + min(command.slices[0].gpus or (0,))
    chosen = command.run.env.get("PET_MASTER_PORT", "") if command.run else ""
    return Members(
        version=MEMBERS_VERSION,
        job=command.job,
        generation=command.generation,
        master_addr=members[0].address,
        master_port=int(chosen) if chosen.isdecimal() and len(chosen) <= 5 else port,
        members=tuple(members),
    )


def members_file(members: Members) -> bytes:
    return msgspec.json.encode(members) + b"\n"


def rank_environment(
    members: Members, rank: int, *, env: Mapping[str, str], gpus: Sequence[int], members_path: str
) -> dict[str, str]:
    """The job's own `env`, and over it the variables that state the rank's place.

    `gpus` are the devices as the rank's process will number them. Secrets are the executor's to add.
    """
    me = members.members[rank]
    place = {
        "KEELRACK_JOB": members.job,
        "KEELRACK_GENERATION": str(members.generation),
        "KEELRACK_RANK": str(rank),
        "KEELRACK_NUM_NODES": str(len(members.members)),
        "KEELRACK_NODE": me.node,
        "KEELRACK_RACK": me.rack,
        "KEELRACK_SLICE": str(me.slice),
        "KEELRACK_SLICE_RANK": str(me.slice_rank),
        "KEELRACK_SLICE_SIZE": str(sum(member.slice == me.slice for member in members.members)),
        "KEELRACK_NUM_SLICES": str(members.members[-1].slice + 1),
        "KEELRACK_MEMBERS_FILE": members_path,
        "CUDA_VISIBLE_DEVICES": ",".join(map(str, gpus)),
        "PET_NPROC_PER_NODE": str(len(gpus)),
        "SKYPILOT_NUM_GPUS_PER_NODE": str(len(gpus)),
        **_rendezvous(members.members, rank, members.master_port),
    }
    return {**env, **place, **{name: env[name] for name in _OVERRIDABLE if name in env}}


def new_job_key() -> str:
    """The secret by which the ranks of one run know each other. It belongs in no journal, log or argv."""
    return secrets.token_hex(32)


def launch_environment(
    command: LayoutCommand,
    members: Members,
    rank: int,
    *,
    gpus: Sequence[int],
    files: RankFiles,
    grace_s: float,
) -> dict[str, str]:
    """All that a rank is told but its secrets. The executor adds those, and among them `JOB_KEY`."""
    run = command.run or Run()
    return {
        **_launcher_defaults(run, grace_s),
        **rank_environment(members, rank, env=run.env, gpus=gpus, members_path=files.members),
        **(_slice_rendezvous(members, rank) if command.recovery == "slice" else {}),
        **_job_environment(command, files),
    }


def standby_environment(
    command: LayoutCommand,
    node: str,
    *,
    gpus: Sequence[int],
    files: RankFiles,
    grace_s: float,
    assignment_path: str,
) -> dict[str, str]:
    """What a warm spare is told while it has no rank.

    It gets one when a file appears at `assignment_path`, with `launch_environment` as a JSON object.
    """
    run = command.run or Run()
    return {
        **_launcher_defaults(run, grace_s),
        "PET_NPROC_PER_NODE": str(len(gpus)),
        **run.env,
        **_job_environment(command, files),
        "KEELRACK_NODE": node,
        "CUDA_VISIBLE_DEVICES": ",".join(map(str, gpus)),
        "KEELRACK_STANDBY": "1",
        "KEELRACK_ASSIGNMENT_FILE": assignment_path,
    }


def _launcher_defaults(run: Run, grace_s: float) -> dict[str, str]:
    defaults = {"TORCH_ELASTIC_SHUTDOWN_TIMEOUT": str(math.ceil(grace_s))}  # torchrun's own is 30 s
    sent = {run.stop_signal, run.warn_signal if run.warn_before_s else ""}
    if more := [f"SIG{name}" for name in ("USR1", "USR2") if name in sent]:  # torchrun would die of these
        defaults["PET_SIGNALS_TO_HANDLE"] = ",".join(("SIGTERM,SIGINT,SIGHUP,SIGQUIT", *more))
    return defaults


def _job_environment(command: LayoutCommand, files: RankFiles) -> dict[str, str]:
    """The variables that do not depend on a place in the layout."""
    run = command.run or Run()
    return {
        **({SUBMIT_DIR: run.submit_dir} if run.submit_dir else {}),
        "KEELRACK_JOB": command.job,
        "KEELRACK_JOB_ID": str(command.job_id),
        "KEELRACK_ATTEMPT": str(command.attempt),
        "KEELRACK_RESTARTS": str(command.restarts),
        **({} if command.time_left_s is None else {"KEELRACK_TIME_LEFT_S": str(command.time_left_s)}),
        "KEELRACK_RECOVERY": command.recovery or "",
        "KEELRACK_STOP_SIGNAL": run.stop_signal,
        "SKYPILOT_TASK_ID": f"{command.job}-{command.job_id}",
        **{f"KEELRACK_{name.upper()}_FILE": path for name, path in msgspec.structs.asdict(files).items()},
    }


def _slice_rendezvous(members: Members, rank: int) -> dict[str, str]:
    """Launchers see the rank's slice as the whole job. To torchft, each slice is a replica group."""
    me = members.members[rank]
    peers = [member for member in members.members if member.slice == me.slice]
    port = members.master_port + me.slice  # in a trial, slices share a machine
    groups = {"REPLICA_GROUP_ID": str(me.slice), "NUM_REPLICA_GROUPS": str(members.members[-1].slice + 1)}
    return _rendezvous(peers, me.slice_rank, port) | groups


def _rendezvous(peers: Sequence[Member], position: int, port: int) -> dict[str, str]:
    """How torchrun and SkyPilot's scripts find each other."""
    return {
        "PET_NNODES": str(len(peers)),
        "PET_NODE_RANK": str(position),
        "PET_MASTER_ADDR": peers[0].address,
        "PET_MASTER_PORT": str(port),
        "SKYPILOT_NUM_NODES": str(len(peers)),
        "SKYPILOT_NODE_RANK": str(position),
        "SKYPILOT_NODE_IPS": "\n".join(peer.address for peer in peers),
    }

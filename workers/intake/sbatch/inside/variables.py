"""The variables that Slurm gives a batch script and a step."""

import getpass
import os
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import groupby

from keelrack.workers.intake.sbatch.inside.layout import Allocation, NodeShare, Options, hostlist_of
from keelrack.workers.intake.sbatch.inside.link import Message


def job_variables(job: Allocation, settings: Message) -> dict[str, str]:
    env, now = os.environ, int(time.time())
    nodes, cpus = len(job.names), len(os.sched_getaffinity(0))
    submitted_in, left_s = env.get("KEELRACK_SUBMIT_DIR", ""), env.get("KEELRACK_TIME_LEFT_S")
    user = str(os.getuid())
    with suppress(KeyError, OSError):  # a container's user may have only a number
        user = getpass.getuser()
    values = {
        "JOB_ID JOBID": env["KEELRACK_JOB_ID"],
        "JOB_NAME": env.get("SLURM_JOB_NAME") or env.get("KEELRACK_ARRAY_NAME") or env["KEELRACK_JOB"],
        "JOB_USER": user,
        "JOB_UID": os.getuid(),
        "JOB_GID": os.getgid(),
        "CLUSTER_NAME": "keelrack",
        "JOB_PARTITION": env.get("SLURM_JOB_PARTITION", "keelrack"),
        "SUBMIT_DIR": submitted_in if os.path.isdir(submitted_in) else os.getcwd(),
        "JOB_START_TIME": now,
        "JOB_END_TIME": left_s and now + int(left_s),
        "RESTART_COUNT": int(env.get("KEELRACK_RESTARTS", 0)) or None,
        "NNODES JOB_NUM_NODES": nodes,
        "NODELIST JOB_NODELIST": hostlist_of(job.names),
        "NTASKS NPROCS": sum(job.slots) or None,
        "TASKS_PER_NODE": _counts(job.slots or [1] * nodes),
        "NTASKS_PER_NODE": settings["tasks_per_node"] or None,
        "GPUS": nodes * job.gpus,
        "GPUS_ON_NODE GPUS_PER_NODE": job.gpus,
        "JOB_GPUS": env["CUDA_VISIBLE_DEVICES"],
        "CPUS_ON_NODE": cpus,
        "JOB_CPUS_PER_NODE": _counts([cpus] * nodes),
        "NODEID PROCID LOCALID GTIDS": 0,
    }
    array = {"TASK_ID": "INDEX", "JOB_ID": "ID", "TASK_COUNT": "COUNT", "TASK_MIN": "MIN", "TASK_MAX": "MAX"}
    slurm = _slurm(values | {f"ARRAY_{name}": env.get(f"KEELRACK_ARRAY_{array[name]}") for name in array})
    if settings["signal"] in ("USR1", "USR2"):  # torchrun would die of these, and not pass them on
        slurm["PET_SIGNALS_TO_HANDLE"] = f"SIGTERM,SIGINT,SIGHUP,SIGQUIT,SIG{settings['signal']}"
    return slurm | {"SLURMD_NODENAME": job.names[0]}


def step_variables(
    job: Allocation, number: int, shares: Sequence[NodeShare], options: Options
) -> dict[str, str]:
    counts = [len(share.tasks) for share in shares]
    values = {
        "NTASKS NPROCS STEP_NUM_TASKS": sum(counts),
        "NNODES STEP_NUM_NODES": len(shares),
        "TASKS_PER_NODE STEP_TASKS_PER_NODE": _counts(counts),
        "STEP_ID STEPID": number,
        "STEP_NODELIST": hostlist_of([job.names[share.rank] for share in shares]),
        "LAUNCH_NODE_IPADDR SRUN_COMM_HOST": job.addresses[0],
        "NTASKS_PER_NODE": options.get("ntasks-per-node"),
        "CPUS_PER_TASK": options.get("cpus-per-task"),
        "JOB_NAME": options.get("job-name"),
    }
    return _slurm(values)


def _slurm(values: Mapping[str, object]) -> dict[str, str]:
    """A key may name several variables, and None sets none."""
    named = {name: value for names, value in values.items() for name in names.split()}
    return {f"SLURM_{name}": str(value) for name, value in named.items() if value is not None}


def _counts(counts: Sequence[int]) -> str:
    """Such as `2(x3),1`."""
    runs = [(count, len(list(group))) for count, group in groupby(counts)]
    return ",".join(f"{count}(x{times})" if times > 1 else str(count) for count, times in runs)

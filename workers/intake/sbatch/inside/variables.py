"""The variables that Slurm gives a batch script."""

import getpass
import os
import time
from contextlib import suppress

from keelrack.workers.intake.sbatch.inside.layout import Allocation
from keelrack.workers.intake.sbatch.inside.link import Message
from keelrack.workers.intake.sbatch.inside.spelling import counts_of, hostlist_of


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
        "TASKS_PER_NODE": counts_of(job.slots or [1] * nodes),
        "NTASKS_PER_NODE": settings["tasks_per_node"] or None,
        "GPUS": nodes * job.gpus,
        "GPUS_ON_NODE GPUS_PER_NODE": job.gpus,
        "JOB_GPUS": env["CUDA_VISIBLE_DEVICES"],
        "CPUS_ON_NODE": cpus,
        "JOB_CPUS_PER_NODE": counts_of([cpus] * nodes),
        "NODEID PROCID LOCALID GTIDS": 0,
    }
    for theirs in ("TASK_ID:INDEX", "JOB_ID:ID", "TASK_COUNT:COUNT", "TASK_MIN:MIN", "TASK_MAX:MAX"):
        values["ARRAY_" + theirs.split(":")[0]] = env.get("KEELRACK_ARRAY_" + theirs.split(":")[1])
    slurm = {
        f"SLURM_{name}": str(value)
        for names, value in values.items()
        if value is not None
        for name in names.split()
    }
    if settings["signal"] in ("USR1", "USR2"):  # torchrun would die of these, and not pass them on
        slurm["PET_SIGNALS_TO_HANDLE"] = f"SIGTERM,SIGINT,SIGHUP,SIGQUIT,SIG{settings['signal']}"
    return slurm | {"SLURMD_NODENAME": job.names[0]}

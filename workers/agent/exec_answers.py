"""The agent's end of `keelrack exec`: a command runs as a rank does, with its user, variables and image."""

import os

from msgspec import structs

from keelrack.events.errors import KeelrackError
from keelrack.workers.agent.accounts import identity_of
from keelrack.workers.agent.keeper import command_line
from keelrack.workers.agent.node import Node
from keelrack.workers.runtime.exec.holder import Session
from keelrack.workers.runtime.exec.local import run_locally


async def run_beside_rank(node: Node, session: Session) -> int:
    request = session.request
    absent = KeelrackError(f"rank {request.rank} of job {request.job!r} does not run on node {node.name}")
    tenancy = node.tenancy_of(request.job)
    if tenancy is None or (spec := tenancy.record.spec) is None:
        raise absent
    session.require_owner(spec.user)
    if (seen := tenancy.running_rank()) is None or seen.place is None or spec.rank != request.rank:
        raise absent
    launch = structs.replace(tenancy.launch_of(spec), argv=request.command)
    if launch.env["KEELRACK_JOB_ID"] != str(request.job_id):
        raise absent

    def rank_runs() -> bool:
        return (now := tenancy.running_rank()) is not None and now.pid == seen.pid

    argv, env = command_line(launch, seen.place, os.devnull)
    return await run_locally(session, argv, env, seen.place.outside, identity_of(launch.user), rank_runs)

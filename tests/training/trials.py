"""What the tests with real PyTorch on real agents share. Their cluster is `keelrack.workers.bench.trial`."""

from importlib.util import find_spec
from pathlib import Path

from keelrack.events.schema import type_of
from keelrack.workers.bench.trial import read_records
from tests.support.tools import give_up

EXAMPLES = Path(__file__).resolve().parents[2] / "deploy" / "examples"
SILENCE_S = 4
NEVER_S = 600


def needs(*packages):
    for package in packages:
        if find_spec(package) is None:
            give_up(f"{package} is not installed; `make test-torch` installs it")


async def events(trial, kind):
    records = await read_records(trial.client)
    return [each.event for each in records if each.event and type_of(each.event) == kind]


async def final_weights(trial, job):
    """Wait for the job to succeed, and give the digest of the weights that each worker printed."""

    async def ending():
        status = await trial.client.job(job)
        return status.state == "ended" and status

    status = await trial.until(f"job {job} to end", ending)
    lines = await trial.until("its last output", lambda: trial.lines)
    assert status.outcome == "succeeded", "\n".join(f"[{line.node}] {line.text}" for line in lines[-80:])
    return [line.text.split()[-1] for line in lines if " ends with weights " in line.text]


def listening_addresses(trial, nodes):
    processes = [process for node in nodes for process in trial.processes(node)]
    sockets = [each for process in processes for each in process.net_connections("tcp")]
    return {each.laddr.ip for each in sockets if each.status == "LISTEN"}

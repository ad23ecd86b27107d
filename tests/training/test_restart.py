"""Plain torchrun in a shell script, which knows nothing of swaps, with real PyTorch on real agents."""

import shlex

import psutil
import pytest

from keelrack.events.schema import JobSubmitted, PolicyChanged, Run, SettingsChange
from keelrack.workers.bench.trial import TORCHRUN, TRAINER, open_trial
from tests.training.trials import EXAMPLES, NEVER_S, SILENCE_S, events

pytestmark = [pytest.mark.timeout(900), pytest.mark.usefixtures("pytorch")]

RACK = {"r1": ["n1", "n2", "n3"]}

SLOW_SAVER = """
import sys, time
from pathlib import Path
from keelrack import rank

checkpoint = Path(sys.argv[1])
rank.stop_requested()
print("resumes from", checkpoint.read_text() if checkpoint.exists() else "nothing")
while not (request := rank.stop_requested()):
    time.sleep(0.1)
time.sleep(6)
checkpoint.write_text(request["reason"])
rank.checkpointed()
"""


def script(*arguments, first=":"):
    """The last line keeps the shell from replacing itself with torchrun."""
    return ("sh", "-c", f"{first}\n{shlex.join([*TORCHRUN, *map(str, arguments)])} || exit\necho done")


async def test_a_job_that_states_nothing_resumes_after_rank_0_dies_silently(tmp_path):
    options = ("--checkpoint", tmp_path / "line.pt", "--steps", 150, "--step-s", 0.02)
    async with open_trial(tmp_path, RACK, silence_s=SILENCE_S) as trial:
        first, _ = await trial.submit("j", script(EXAMPLES / "torchrun_train.py", *options), nodes=2)
        await trial.printed("step 20,")
        trial.freeze(first)
        await trial.printed(r"learned y = 3.00x \+ 1.00", times=2)
        *_, one, other = await trial.printed(r"starts at step (\d+)", times=4)
        assert int(one) == int(other) >= 20
        (ending,) = await trial.until("the job to end", lambda: events(trial, "job.completed"))
        assert ending.outcome == "succeeded"
        assert (await events(trial, "command.succeeded"))[1].restarted


async def test_a_frozen_trainer_is_restarted(tmp_path, monkeypatch):
    monkeypatch.setattr("keelrack.core.policy.actions.stops._FIRST_BACKOFF_S", 0)
    limits = {"hang_after_s": 4, "hang_start_s": 600, "progress_pattern": r"^step \d+", "stop_grace_s": 600}
    async with open_trial(tmp_path, RACK, silence_s=NEVER_S) as trial:
        await trial.client.send(PolicyChanged(settings=SettingsChange(failure_grace_s=0)))
        nodes = await trial.submit("j", script(*TRAINER, tmp_path), **limits, nodes=2, retries=1)
        await trial.stepped(nodes, times=12)
        before = {step.process for step in trial.steps}
        psutil.Process(trial.steps_of(nodes[1])[0].process).suspend()

        def later_steps():
            return [step.number for step in trial.steps if step.process not in before]

        assert min(await trial.until("the second run", later_steps)) >= 10
        assert [each.reason for each in await events(trial, "job.completed")] == ["hung: no progress for 4 s"]
        assert await events(trial, "node.failed") == []
        assert not any(map(psutil.pid_exists, before))


async def test_a_slow_save_under_preemption_completes(tmp_path):
    """The save outlasts the defaults of the agent and of torchrun, and the command's timeout. All are cut."""
    (tmp_path / "saver.py").write_text(SLOW_SAVER)
    async with open_trial(tmp_path, {"r1": ["n1"]}, "--stop-grace", "1", silence_s=NEVER_S) as trial:
        await trial.client.send(PolicyChanged(settings=SettingsChange(min_run_s=0, command_timeout_s=4)))
        default = "export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=${TORCH_ELASTIC_SHUTDOWN_TIMEOUT:-1}"
        command = script(tmp_path / "saver.py", tmp_path / "checkpoint", first=default)
        await trial.submit("j", command, stop_grace_s=120, stop_signal="USR1", preemptible=True)
        await trial.printed("resumes from nothing")
        await trial.client.send(JobSubmitted(job="urgent", priority=10, run=Run(command=("true",))))
        assert await trial.printed(r"resumes from (\w+)", times=2) == ["nothing", "preempted"]
        assert await events(trial, "job.checkpointed")

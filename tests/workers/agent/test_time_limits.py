"""What a rank on an agent can do about its time limit: be warned of it, and ask to be requeued."""

import sys

import pytest

from keelrack.events.schema import JobSubmitted, JobUpdated, Place, Run
from tests.support.processes import wait_until
from tests.support.services import eventually

pytestmark = pytest.mark.usefixtures("quick_verdicts")

# Its child would die of the signal. It ends well if that child lives, and no second warning comes.
LISTENS = """import os, signal, subprocess, sys
child = subprocess.Popen(["sleep", "600"])
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR2])
open("up" + os.environ["KEELRACK_RANK"], "w").close()
signal.sigwait([signal.SIGUSR2])
again = signal.sigtimedwait([signal.SIGUSR2], 1)
sys.exit(bool(again or child.poll() or os.path.exists(os.environ["KEELRACK_STOP_FILE"])))"""


def listening(folder):
    command = (sys.executable, "-S", "-c", LISTENS)
    return Run(command=command, workdir=str(folder), warn_before_s=10_000, warn_signal="USR2")


async def test_the_warning_follows_a_changed_limit_and_a_job_that_then_exits_has_succeeded(site):
    await site.open(r1="ab")
    await site.publish(JobSubmitted(job="j", nodes=2, time_limit_s=20_000, run=listening(site.folder)))
    await eventually(lambda: len(list(site.folder.glob("up?"))) == 2)
    await site.reports_pass("a", 1)
    assert [rank.warned for rank in (await site.report_of("a")).report.ranks] == [False]
    await site.publish(JobUpdated(job="j", time_limit_s=10_000 + 2))
    assert (await site.job_when(state="ended")).outcome == "succeeded"


def test_a_rank_is_warned_once_however_often_it_is_asked_for(open_bench):
    bench = open_bench
    bench.run = listening(bench.folder)
    bench.order(Place, 1)
    pid = bench.reach("running").pid
    wait_until((bench.folder / "up0").exists)
    wait_until(lambda: bench.node.present["j"].warn(pid) or bench.rank().phase == "exited")
    assert bench.rank().exit_code == 0


async def test_a_rank_can_ask_for_a_requeue_and_is_then_told_of_the_restart(site):
    await site.open(r1="a")
    script = """echo $KEELRACK_RESTARTS >> starts
        [ $KEELRACK_RESTARTS = 1 ] || { echo requeue > "$KEELRACK_RESTART_FILE"; exit 1; }"""
    await site.publish(JobSubmitted(job="j", run=Run(command=("sh", "-c", script), workdir=str(site.folder))))
    assert (await site.job_when(state="ended")).outcome == "succeeded"
    assert (site.folder / "starts").read_text().split() == ["0", "1"]

"""Another system's log is read as it was meant, and whatever did not fit is said."""

import pytest

from keelrack.events.schema import JobEnded, type_of
from keelrack.replay.journal.files import read_journal
from keelrack.replay.journal.verify import verify
from keelrack.replay.workloads.scenario import START_MS
from tests.support.journals import event, rack, save, write_lines


def submit(at_s, job, **fields):
    return event(at_s, "job.submitted", job=job, **fields)


def end(at_s, job, **fields):
    return event(at_s, "job.completed", job=job, **fields)


@pytest.fixture
def read(tmp_path):
    """Each job's end as (name, second, outcome), and the warnings, for a log of a day on one rack."""

    def run(*events, nodes=1):
        warnings = []
        path = write_lines(tmp_path / "log.jsonl", [rack("r", nodes), *events, event(86_400, "clock.ticked")])
        run.records = list(read_journal(path, warnings.append).records)
        assert verify(read_journal(save(tmp_path / "journal", run.records))).difference is None
        ends = [
            (each.job, (record.time_ms - START_MS) // 1000, each.outcome)
            for record in run.records
            for each in record.decisions
            if isinstance(each, JobEnded)
        ]
        return ends, "\n".join(warnings)

    return run


def test_a_sound_log_gets_no_warning(read):
    log = submit(0, "a"), end(50, "a", generation=1), submit(51, "a"), end(90, "a", outcome="failed")
    assert read(*log) == ([("a", 50, "succeeded"), ("a", 150, "failed")], "")


def test_a_job_that_ended_there_while_it_waited_here_leaves_the_queue(read):
    ends, said = read(*(submit(0, job) for job in "abc"), end(10, "b"), end(15, "c"), end(20, "a"))
    assert ends == [("b", 10, "cancelled"), ("c", 15, "cancelled"), ("a", 20, "succeeded")]
    assert "line 5: job 'b' ends while it still waits here" in said
    assert "in all, 2 jobs ended in the file while they waited here" in said


def test_the_jobs_that_run_after_such_a_job_still_run(read):
    jobs = submit(0, "a"), submit(0, "b"), submit(0, "c", after=["b"])
    ends, _ = read(*jobs, end(10, "b"), end(20, "a"), end(30, "c"))
    assert ends == [("a", 20, "succeeded"), ("b", 20, "succeeded"), ("c", 30, "succeeded")]


@pytest.mark.parametrize("early_s", [0, 2, 300])
def test_an_end_stamped_before_its_submission_ends_the_job_at_once(read, early_s):
    ends, said = read(end(1000 - early_s, "a"), submit(1000, "a"))
    assert ends == [("a", 1000, "succeeded")] and "before its submission on line 3" in said


def test_clocks_that_differ_for_every_run_of_one_name(read):
    ends, _ = read(*(each for at in (100, 200, 300) for each in (submit(at, "a"), end(at - 2, "a"))))
    assert ends == [("a", at, "succeeded") for at in (100, 200, 300)]


def test_the_end_of_a_run_from_before_the_log_is_not_given_to_the_next(read):
    ends, said = read(end(5, "a"), submit(10, "a"), end(500, "a"), end(600, "b"), submit(5000, "b"))
    assert ends == [("a", 500, "succeeded")]
    assert "line 2: the event was rejected" in said and "2 events were rejected" in said


@pytest.mark.parametrize("generation", [1, 7])
def test_a_foreign_generation_does_not_keep_the_job_running(read, generation):
    log = submit(0, "z"), end(1, "z"), submit(2, "a"), end(60, "a", generation=generation)
    ends, said = read(*log)
    assert ends[1] == ("a", 60, "succeeded") and f"line 5: generation {generation} is not" in said


@pytest.mark.parametrize(
    "reports",
    [[("unknown", 900)], [("a", 1)], [("a", 501), ("b", 502), ("c", 503)]],
    ids=["of no job", "one that happens to fit", "all of another system"],
)
def test_stray_reports_do_not_turn_confirmation_off(read, reports):
    strays = [event(5, "command.succeeded", job=job, generation=number) for job, number in reports]
    ends, said = read(
        *(submit(0, job) for job in "abc"), *strays, *(end(9000, job) for job in "abc"), nodes=9
    )
    assert ends == [(job, 9000, "succeeded") for job in "abc"] and "confirmed at once" in said


def test_a_file_that_answers_our_commands_is_taken_literally(read):
    confirmation = event(5, "command.succeeded", job="a", generation=1)
    ends, said = read(submit(0, "a"), submit(0, "b"), confirmation, end(9, "a", generation=8), nodes=9)
    assert (
        ends == [] and "nothing confirms the start of job 'b'" in said and "line 5: the event was rej" in said
    )
    assert [type_of(each.event) for each in read.records].count("command.succeeded") == 1


def test_a_job_that_a_node_failure_killed_there_does_not_live_on_here(read):
    log = submit(0, "a"), end(100, "a", outcome="failed"), event(105, "node.failed", node="r-n0")
    ends, said = read(*log, nodes=3)
    assert ends == [("a", 160, "cancelled")] and "line 3: job 'a' fails for good" in said
    assert read(*log, end(900, "a"), nodes=3) == ([("a", 900, "succeeded")], "")


def test_a_name_is_free_as_soon_as_the_file_ends_its_job(read):
    ends, _ = read(submit(0, "a"), end(100, "a", outcome="failed"), submit(110, "a"), end(500, "a"))
    assert ends == [("a", 110, "cancelled"), ("a", 500, "succeeded")]

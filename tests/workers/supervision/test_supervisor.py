"""The supervisor's rules, put to it directly. `test_executors.py` holds agents and pods to them."""

import pytest
from msgspec.structs import replace

from keelrack.events.schema import JobCheckpointed, JobProgressed, Place, Relocate, Run, Slice, Swap
from keelrack.workers.runtime.supervisor import Observation, Told, ending, news, restarts_all, stays, to_start

PLACE = Place(
    job="j",
    generation=3,
    restart_generation=3,
    reason="",
    slices=(Slice("r1", ("a", "b")), Slice("r2", ("c", "d"))),
    recovery="hot",
)
LATER = {"job": "j", "generation": 9, "restart_generation": 3, "reason": "", "recovery": "hot"}
SWAP = Swap(**LATER, slices=(PLACE.slices[0], Slice("r2", ("c", "e"))), failed="d", replacement="e")
IN_PLACE = Swap(**LATER, slices=PLACE.slices, failed="b", replacement="b")
LONE_RESTART = replace(IN_PLACE, rank_generations=((1, 9),))
MOVE = Relocate(**LATER, slices=(PLACE.slices[0], Slice("r3", ("e", "f"))))
CRASH = {"phase": "crashed", "exit_code": 3}
DONE = {"phase": "succeeded", "exit_code": 0}


def seen(nodes="abcd", every=None, **special):
    """Ranks that have run since the place, but for what is said of `every` one and of each by its node."""
    usual = {"phase": "running", "born": 3, **(every or {})}
    return [Observation(node=node, **usual | special.get(node, {})) for node in nodes]


@pytest.mark.parametrize(
    ("command", "ranks", "again"),
    [
        (PLACE, seen(), set()),
        (SWAP, seen(), {3}),
        (MOVE, seen(), {2, 3}),
        (IN_PLACE, seen(), {1}),
        (IN_PLACE, seen(b={"born": 9}), set()),
        (replace(SWAP, rank_generations=((0, 7),)), seen(), {0, 3}),  # the lone restart was missed
        (replace(SWAP, rank_generations=((0, 7),)), seen(a={"born": 7}), {3}),
        (replace(SWAP, restart_generation=7), seen(), {0, 1, 2, 3}),  # and here a whole restart
        (SWAP, seen(a=CRASH, b=DONE), {0, 1, 3}),
        (replace(SWAP, recovery="restart", restart_generation=9), seen(), {0, 1, 2, 3}),
        (replace(SWAP, recovery="slice", slice_generations=(3, 9)), seen(a=DONE, b=DONE), {2, 3}),
        (replace(SWAP, recovery="slice", slice_generations=(3, 9)), seen(a=CRASH, b=CRASH), {0, 1, 2, 3}),
    ],
)
def test_which_ranks_start_again(command, ranks, again):
    assert to_start(command, ranks) == again
    assert {rank for rank, each in enumerate(ranks) if not stays(command, rank, each)} == again


def test_a_slice_starts_again_whole():
    command = replace(SWAP, recovery="slice", slice_generations=(3, 9))
    assert to_start(command, seen(a=CRASH)) == {0, 1, 2, 3}
    assert not restarts_all(command) and restarts_all(PLACE)


@pytest.mark.parametrize(
    ("command", "ranks", "facts", "expected"),
    [
        (PLACE, seen(), {}, None),
        (PLACE, seen(a=DONE), {}, None),
        (PLACE, seen(every=DONE), {}, ("succeeded", None, None)),
        (PLACE, seen(b=CRASH), {}, ("failed", None, 1)),
        (PLACE, seen(b=CRASH, c=CRASH), {}, ("failed", None, None)),
        (PLACE, seen(b=CRASH, c=DONE), {}, ("failed", None, None)),
        (PLACE, seen("a", a=CRASH), {}, ("failed", None, None)),
        (PLACE, seen(b=CRASH, c={"phase": "lost"}), {}, None),
        (replace(PLACE, recovery="restart"), seen(b=CRASH), {}, ("failed", None, None)),
        (PLACE, seen(a=CRASH, b=CRASH | {"restart_request": "gone\n"}), {}, ("failed", "state_lost", None)),
        (PLACE, seen(every=DONE | {"restart_request": "gone"}), {}, ("succeeded", None, None)),
        (SWAP, seen(b=CRASH), {"commanded_ago_s": 899}, ("failed", "state_lost", None)),
        (SWAP, seen(b=CRASH), {"commanded_ago_s": 900}, ("failed", None, 1)),
        (SWAP, seen(b=CRASH), {"commanded_ago_s": 1, "retries_left": 1}, ("failed", None, 1)),
        (MOVE, seen(every=CRASH), {"commanded_ago_s": 1, "retries_left": 1}, ("failed", "state_lost", None)),
        (LONE_RESTART, seen(b=CRASH), {"commanded_ago_s": 1}, ("failed", None, 1)),
        (replace(SWAP, restart_generation=9), seen(b=CRASH), {"commanded_ago_s": 1}, ("failed", None, 1)),
    ],
)
def test_how_a_job_ends(command, ranks, facts, expected):
    report = ending(command, ranks, **facts)
    assert (report and (report.outcome, report.cause, report.rank)) == expected


def test_a_report_says_who_crashed_and_how_and_is_not_too_long():
    report = ending(PLACE, seen(b={"phase": "crashed", "exit_code": -9}))
    assert (report.reason, report.exit_code) == ("rank 1 on b was ended by signal 9", -9)
    assert (report.generation, report.id) == (3, "3-failed")
    report = ending(PLACE, seen(c=CRASH | {"restart_request": "no\ncopy " * 1000}))
    assert report.reason.startswith("rank 2 on c needs the whole job to start again: no copy no")
    assert len(report.reason) == 500


@pytest.mark.parametrize(
    ("limits", "started_ago_s", "progress_ago_s", "reason"),
    [
        ({}, 10**6, None, None),
        ({"hang_after_s": 100}, 499, None, None),
        ({"hang_after_s": 100}, 501, None, "hung: no progress within 500 s of starting"),
        ({"hang_after_s": 1}, 59, None, None),
        ({"hang_after_s": 100, "hang_start_s": 5}, 6, None, "hung: no progress within 5 s of starting"),
        ({"hang_after_s": 100}, 10**6, 99, None),
        ({"hang_after_s": 100}, 200, 101, "hung: no progress for 100 s"),
        ({"hang_after_s": 100}, 200, 300, None),  # its last step came before a repair
    ],
)
def test_when_a_job_has_hung(limits, started_ago_s, progress_ago_s, reason):
    ranks = seen(every={"started_ago_s": started_ago_s}, a={"progress_ago_s": progress_ago_s})
    report = ending(replace(PLACE, run=Run(**limits)), ranks)
    assert (report and (report.reason, report.cause)) == (reason and (reason, "hang"))


@pytest.mark.parametrize(
    ("silent_s", "stalled", "culprit"),
    [
        ((101, 101, 108, 101), "", 2),
        ((101, 101, 101.5, 101), "", None),
        ((101, 108, 108, 101), "", None),
        ((101, 900), "", None),  # the second printed only a greeting
        ((101, None), "", None),
        ((101, None, 101), "", 1),
        ((101, None, None), "", None),
        ((101, 101, 101), "ac", 1),
        ((101, 101, 101), "a", None),
    ],
)
def test_the_rank_that_hangs_is_named_only_where_the_signs_tell(silent_s, stalled, culprit):
    ranks = [
        Observation(node=node, phase="running", started_ago_s=999, progress_ago_s=s, stalled=node in stalled)
        for node, s in zip("abcd", silent_s, strict=False)
    ]
    report = ending(replace(PLACE, run=Run(hang_after_s=100)), ranks)
    assert (report.cause, report.rank) == ("hang", culprit)
    assert ("rank" in report.reason) == (culprit is not None)


def test_news_is_told_once_and_an_old_checkpoint_never():
    told, heard = Told(), []
    for now_s, progressed_s, saved_s in [(100, 98, 50), (101, 101, 101), (110, 110, 101), (170, 165, 130)]:
        ranks = seen(
            every={"started_ago_s": now_s},
            a={"progress_ago_s": now_s - progressed_s},
            b={"checkpoint_ago_s": now_s - saved_s},
        )
        events, told = news("j", ranks, told, now_s)
        heard.append(events)
    progressed = [JobProgressed(job="j", ago_s=2)], [JobProgressed(job="j", ago_s=5)]
    assert heard == [progressed[0], [JobCheckpointed(job="j")], [], progressed[1]]


def test_the_first_progress_under_a_command_is_told_at_once_and_one_from_before_it_never():
    told, counts = Told(), []
    for now_s, (confirmed, started_ago_s, progress_ago_s) in enumerate(
        [(3, 9, 1), (3, 9, 0), (9, 1, 2), (9, 2, 0)]
    ):
        ranks = seen(every={"started_ago_s": started_ago_s, "progress_ago_s": progress_ago_s})
        events, told = news("j", ranks, told, now_s, confirmed)
        counts.append(len(events))
    assert counts == [1, 0, 0, 1]


def test_a_rank_can_ask_for_a_requeue():
    assert ending(PLACE, seen(a=CRASH | {"restart_request": "requeue\n"})).cause == "requeue"


def test_a_job_that_only_saves_checkpoints_is_not_hung():
    watched, old = replace(PLACE, run=Run(hang_after_s=5)), {"started_ago_s": 99, "progress_ago_s": 50}
    assert ending(watched, seen(every=old)).cause == "hang"
    assert ending(watched, seen(every=old, b={"checkpoint_ago_s": 1})) is None

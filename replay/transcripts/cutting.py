"""Cuts an incident down to the fewest inputs for which the policy still gives the command in question.

Leaving out inputs can bring the same command about in another way: without its confirmations, any job is
stopped in the end. So a cut counts only if the command has the same cause, and if it has no failed
commands or jobs beyond those that the journal has there.
"""

from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeVar

from msgspec import NODEFAULT, Struct, structs

from keelrack.core import State
from keelrack.events.errors import KeelrackError
from keelrack.events.schema import (
    Command,
    Decision,
    JobSubmitted,
    PolicyChanged,
    RackRegistered,
    Record,
    Stop,
    type_of,
)
from keelrack.replay.journal.files import Journal
from keelrack.replay.journal.rebuild import Until, states
from keelrack.replay.transcripts.playing import Stuck, lines_of, play
from keelrack.replay.transcripts.scene import Confirm, Input, Placed, Scene, Wait

# A scene lacks what the policy had in hand, such as a hold. Then more of the records before it are played.
_RUN_UPS = (0, 4, 16, 64, 256, 1_024)
_MOST_RECORDS = 10_000
_MOST_PLAYED = 100_000  # inputs, over all tries. The smallest case so far then has to do.

_StateAndRecord = tuple[State, Record]
_Struct = TypeVar("_Struct", bound=Struct)
_Try = Callable[[Sequence[Input]], list[Input] | None]


def cut_transcript(
    journal: Journal,
    job: str | None,
    *,
    since: Until | None,
    until: Until | None,
    whole: bool = False,
    progress: Callable[[int], None] | None = None,
) -> str:
    """A case for the stretch's last command, or the job's last.

    With `whole`, nothing is cut: the case has the whole cluster and the whole stretch, command or not.
    `progress` is told the size of the case before each try.
    """
    moments = _lead_up(journal, job, since, until, whole)
    last = moments[-1][1]
    if whole:
        taken = moments if since else moments[-1:]
        try:
            return _case(f"the cluster up to record {last.seq}", Scene(taken).inputs)
        except Stuck:
            raise KeelrackError(f"the scene before record {taken[0][1].seq} does not come to rest") from None
    command = _commands(last, job)[0]
    for run_up in [len(moments)] if since else _RUN_UPS:
        taken = moments[-1 - run_up :]
        scene = Scene(taken)
        name = scene.name("job", command.job)
        attempt = _goal(name, command, taken, progress)
        starts = scene.inputs, _without_rivals(scene, name), _confirming(scene.inputs)
        if (inputs := next(filter(None, map(attempt, starts)), None)) is not None:
            return _case(f"record {last.seq}: {_kind(command)} {name}", _smallest(inputs, attempt))
        if len(taken) == len(moments):
            break
    raise KeelrackError(
        f"in a transcript, today's policy does not give the command of record {last.seq} "
        f"({_kind(command)} {command.job}). --compare shows what it does instead, and --all prints the uncut "
        "scene with its answers"
    )


def _without_rivals(scene: Scene, job: str) -> list[Input]:
    """A scene lacks the owners' recent use, so another waiting job may take the turn that this one had."""
    *earlier, last = scene.inputs
    return [*(each for each in earlier if not isinstance(each, JobSubmitted) or each.job == job), last]


def _confirming(inputs: list[Input]) -> list[Input]:
    """Jobs that start only in the scene have no recorded workers, and their commands would time out."""
    return [one for each in inputs for one in ((Confirm(), each) if isinstance(each, Wait) else (each,))]


def _lead_up(
    journal: Journal, job: str | None, since: Until | None, until: Until | None, whole: bool
) -> list[_StateAndRecord]:
    """The record in question, after those that lead up to it."""
    kept: deque[_StateAndRecord] = deque(maxlen=None if since else _RUN_UPS[-1] + 1)
    later: deque[_StateAndRecord] = deque(maxlen=kept.maxlen)
    for before, record, _ in states(journal, until, since):
        later.append((before, record))
        if whole or _commands(record, job):
            kept.extend(later)
            later.clear()
        if len(kept) + len(later) > _MOST_RECORDS:
            raise KeelrackError(f"a transcript is cut from at most {_MOST_RECORDS:,} records; narrow --since")
    if not kept:
        wanted = "record" if whole else "command" if job is None else f"command for job {job!r}"
        raise KeelrackError(f"{journal.name} has no {wanted} in that stretch")
    return list(kept)


def _commands(record: Record, job: str | None) -> list[Command]:
    return [each for each in record.decisions if isinstance(each, Command) and job in (None, each.job)]


def _kind(decision: Decision) -> str:
    return f"stop ({decision.reason})" if isinstance(decision, Stop) else type_of(decision)


def _gist(command: Command) -> tuple[str, bool, bool]:
    """What it does, whether it is a planned move, and whether it is for another job."""
    return _kind(command), getattr(command, "planned", False), getattr(command, "for_job", None) is not None


def _same(today: Command, recorded: Command) -> bool:
    """Stops that were stored before they had a cause match any."""
    causes = None, getattr(today, "cause", None)
    return _gist(today) == _gist(recorded) and getattr(recorded, "cause", None) in causes


def _failures(decisions: Iterable[Decision]) -> Iterator[str]:
    stops = (each.reason for each in decisions if isinstance(each, Stop))
    return (reason for reason in stops if reason in ("command_failed", "failed", "no_capacity"))


def _goal(
    job: str, command: Command, moments: Sequence[_StateAndRecord], progress: Callable[[int], None] | None
) -> _Try:
    """Gives the inputs that had an effect, if the last of them brings that command; else None."""
    recorded = Counter(_failures(each for _, record in moments for each in record.decisions))
    left, found = _MOST_PLAYED, False

    def attempt(inputs: Sequence[Input]) -> list[Input] | None:
        nonlocal left, found
        if found and (left := left - len(inputs)) < 0:
            return None
        if progress:
            progress(len(inputs))
        try:
            played = play(inputs)
        except Stuck:
            return None
        if not played or played[-1].given is not inputs[-1]:
            return None
        answers = (each for _, each in played[-1].decisions if isinstance(each, Command) and each.job == job)
        if not any(_same(each, command) for each in answers):
            return None
        if Counter(_failures(decision for each in played for _, decision in each.decisions)) - recorded:
            return None
        found = True
        return [each.given for each in played]

    return attempt


def _smallest(inputs: list[Input], attempt: _Try) -> list[Input]:
    """Racks and jobs go first, since their events go with them. The first and the last input stay."""
    inputs = _without(inputs, attempt, lambda each: isinstance(each, RackRegistered))
    inputs = _without(inputs, attempt, lambda each: isinstance(each, Placed | JobSubmitted))
    while True:
        size = len(inputs)
        inputs = _without(attempt(_merged(inputs)) or inputs, attempt, lambda _: True)
        if len(inputs) == size:
            break
    at = 0
    while at < len(inputs):
        tries = (attempt([*inputs[:at], each, *inputs[at + 1 :]]) for each in _plainer(inputs[at]))
        plainer = next((each for each in tries if each and len(each) == len(inputs)), None)
        inputs, at = plainer or inputs, at + (plainer is None)
    return _without(inputs, attempt, lambda _: True)


def _without(inputs: list[Input], attempt: _Try, may_go: Callable[[Input], bool]) -> list[Input]:
    """Try to leave out halves, then quarters, and so on down to single inputs."""
    size = max(1, sum(map(may_go, inputs)) // 2)
    while size:
        skip = 0
        while gone := set([at for at in range(1, len(inputs) - 1) if may_go(inputs[at])][skip : skip + size]):
            fewer = attempt([each for at, each in enumerate(inputs) if at not in gone])
            inputs, skip = fewer or inputs, skip + (0 if fewer else size)
        size //= 2
    return inputs


def _merged(inputs: list[Input]) -> list[Input]:
    merged: list[Input] = []
    for each in inputs:
        if isinstance(each, Wait) and isinstance(last := merged[-1], Wait):
            merged[-1] = Wait(last.seconds + each.seconds)
        else:
            merged.append(each)
    return merged


def _plainer(given: Input) -> Iterator[Input]:
    """The input with one of its fields, in turn, at its default."""
    if isinstance(given, Placed):  # its nodes are given, so these fields say what it is
        yield from (Placed(job, given.slices) for job in _reset(given.job, "nodes", "gpus", "slice_size"))
    elif isinstance(given, PolicyChanged):
        yield from (PolicyChanged(settings=settings) for settings in _reset(given.settings))
    elif isinstance(given, Struct):
        yield from _reset(given, "node", "rack", "quota_gpus")


def _reset(value: _Struct, *fixed: str) -> Iterator[_Struct]:
    for field in structs.fields(value):
        default = field.default if field.default_factory is NODEFAULT else field.default_factory()
        if not field.required and field.name not in fixed and getattr(value, field.name) != default:
            yield structs.replace(value, **{field.name: default})


def _case(title: str, inputs: Sequence[Input]) -> str:
    return "".join(f"{line}\n" for line in (f"== {title}", *lines_of(play(inputs)), ""))

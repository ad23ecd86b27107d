"""The rules of an event that its types cannot state: names, sizes, patterns, and fields that must agree."""

import re
from collections import Counter
from collections.abc import Callable

import msgspec
import re2

from keelrack.events.errors import InvalidEvent
from keelrack.events.schema import (
    Event,
    JobSubmitted,
    JobUpdated,
    MaintenancePlanned,
    NodeCordoned,
    NodeFailed,
    NodeSuspected,
    NodeUncordoned,
    PolicyChanged,
    RackRegistered,
    Run,
    TeamConfigured,
    limits,
)

TRACEPARENT = r"[0-9a-f]{2}-[0-9a-f]{32}-[0-9a-f]{16}-[0-9a-f]{2}"  # W3C Trace Context

_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f]")
_NAME_FIELDS = ("job", "node", "rack", "team", "fault", "same", "user", "name", "on_node", "group", "kind")

PATTERN_BYTES = 256
_PROGRAM_BYTES = 128 * 1024  # what repeats such as `.{1000}` may unfold to


def check_name(field: str, name: str, most_bytes: int = limits.NAME_BYTES) -> None:
    """Raise InvalidEvent unless `name` may name a job, node, rack, team, fault or label."""
    if not name:
        raise InvalidEvent(f"`{field}` is empty")
    if len(name.encode(errors="surrogatepass")) > most_bytes:
        raise InvalidEvent(f"`{field}` is over {most_bytes} bytes")
    if _CONTROL.search(name):
        raise InvalidEvent(f"`{field}` holds a control character")
    if not name.isascii() and re.search("[\ud800-\udfff]", name):  # what the locale could not decode
        raise InvalidEvent(f"`{field}` is not valid text; use a UTF-8 locale, such as LC_ALL=C.UTF-8")


def validate(event: Event) -> None:
    """Raise InvalidEvent, naming the field, if the event breaks a rule."""
    for field in _NAME_FIELDS:
        if (name := getattr(event, field, None)) is not None:
            check_name(field, name)
    if event.source:
        check_name("source", event.source, limits.IDENTITY_BYTES)
    if event.id is not None:
        check_name("id", event.id, limits.IDENTITY_BYTES)
    match event:
        case JobSubmitted():
            _check_job(event)
        case RackRegistered():
            _check_rack(event)
        case NodeCordoned() | NodeUncordoned() | MaintenancePlanned() if bool(event.node) == bool(event.rack):
            raise InvalidEvent("give either `node` or `rack`")
        case NodeCordoned(drain=False, deadline_s=int()):
            raise InvalidEvent("`deadline_s` is for a drain, so set `drain` too")
        case MaintenancePlanned() if event.ends is not None and event.ends <= event.starts:
            raise InvalidEvent("`ends` must be later than `starts`")
        case NodeFailed(fault="*") | NodeSuspected(fault="*"):
            raise InvalidEvent('`fault` "*" stands for all faults, and only node.recovered may use it')
        case NodeSuspected(report_id=str(report_id)):
            check_name("report_id", report_id, limits.IDENTITY_BYTES)
        case JobUpdated(priority=None, time_limit_s=None, held=None):
            raise InvalidEvent("give a new `priority`, `time_limit_s` or `held`")
        case TeamConfigured(quota_gpus=int(quota), cap_gpus=int(cap)) if cap < quota:
            raise InvalidEvent(f"`cap_gpus` {cap} is below `quota_gpus` {quota}")
        case TeamConfigured():
            for member in event.members or ():
                check_name("members", member)
        case PolicyChanged():
            if event.settings.abandoned_journal is not None:
                check_name("abandoned_journal", event.settings.abandoned_journal)
            for level in event.settings.levels or ():
                check_name("levels", level)


def _check_job(job: JobSubmitted) -> None:
    if job.gpus is not None and job.nodes != 1:
        raise InvalidEvent(f"`gpus` is for a job smaller than a node, but `nodes` is {job.nodes}")
    if job.slice_size and job.slice_size < job.nodes and job.nodes % job.slice_size:
        raise InvalidEvent(f"`slice_size` {job.slice_size} must divide `nodes` {job.nodes}")
    if job.on_node is not None and (job.nodes != 1 or job.gpus is not None):
        raise InvalidEvent("`on_node` is for a job of one whole node")
    if job.group is None and (job.max_running or job.max_disrupted):
        raise InvalidEvent("`max_running` and `max_disrupted` count the jobs of a group, so set `group` too")
    if job.on_node in job.exclude:
        raise InvalidEvent(f"`on_node` {job.on_node!r} is also in `exclude`")
    if job.traceparent is not None and not re.fullmatch(TRACEPARENT, job.traceparent):
        raise InvalidEvent("`traceparent` should be as the W3C header is: 00-TRACE_ID-PARENT_ID-FLAGS in hex")
    for field in ("after", "after_any", "exclude"):
        for name in getattr(job, field):
            check_name(field, name)
    _check_labels("selector", job.selector)
    if job.run is not None:
        _check_run(job.run)


def _check_run(run: Run) -> None:
    if (size := len(msgspec.json.encode(run))) > limits.RUN_BYTES:
        raise InvalidEvent(f"`run` is {size:,} bytes; the limit is {limits.RUN_BYTES // 1024} KiB")
    if run.progress_pattern is not None:
        compile_pattern(run.progress_pattern)
    for secret in run.secrets:
        check_name("run.secrets", secret)


def _check_rack(rack: RackRegistered) -> None:
    for node in rack.nodes:
        check_name("nodes", node)
    if len(set(rack.nodes)) < len(rack.nodes):
        ((node, _),) = Counter(rack.nodes).most_common(1)
        raise InvalidEvent(f"`nodes` names {node!r} more than once")
    _check_labels("labels", rack.labels)


def _check_labels(field: str, labels: dict[str, str]) -> None:
    for key, value in labels.items():
        check_name(f"{field} key", key, limits.IDENTITY_BYTES)
        if value:
            check_name(f"{field}.{key}", value, limits.IDENTITY_BYTES)


def compile_pattern(pattern: str) -> Callable[[bytes], int | None]:
    """A function that gives the end of the first match in some output. `^` and `$` hold at each line.

    RE2 matches in linear time, and the bounds here keep its compiler quick too.
    """
    text = pattern.encode(errors="replace")
    if len(text) > PATTERN_BYTES:
        raise InvalidEvent(f"`run.progress_pattern` is {len(text):,} bytes; the limit is {PATTERN_BYTES}")
    if rb"\p" in text.replace(rb"\\", b"").lower():  # each takes as long to compile as a whole pattern
        raise InvalidEvent(r"`run.progress_pattern` may not use Unicode classes such as \pL")
    options = re2.Options()
    options.max_mem, options.log_errors, options.never_capture = _PROGRAM_BYTES, False, True
    try:
        compiled = re2.compile(b"(?m)" + text, options)
    except re2.error as error:
        cause = error.args[0].decode(errors="replace").replace("(?m)", "", 1)
        raise InvalidEvent(
            "`run.progress_pattern` is not a regular expression of RE2, which has no look-around "
            f"and no back-references: {cause}"
        ) from None
    return lambda output: found.end() if (found := compiled.search(output)) else None

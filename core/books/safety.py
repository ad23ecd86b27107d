"""Checks each command against the books before it is entered. It shares no logic with the policy."""

from keelrack.core.bits import NO_NODES, GpuMask, NodeMask, mask_of
from keelrack.core.books.jobs import Job
from keelrack.core.books.racks import kind_of
from keelrack.core.books.state import Books
from keelrack.events.schema import Command, Defrag, JobSubmitted, Place, Slice, Stop, Swap


class UnsafeCommand(Exception):
    """The policy made a command that the books do not allow."""


def check_command(books: Books, command: Command) -> None:
    job = books.jobs[command.job]
    if problem := _problem(books, job, command):
        raise UnsafeCommand(f"{type(command).__name__.lower()} for job {job.name!r}: {problem}")


def misfit(books: Books, spec: JobSubmitted, layout: tuple[Slice, ...]) -> str | None:
    """How the layout's racks fail the job's constraints. Racks can be relabelled under a running job."""
    if not (spec.selector or spec.same or spec.spread or spec.gpus):
        return None
    racks = [books.rack_named(part.rack) for part in layout]
    if not all(spec.selector.items() <= rack.labels.items() for rack in racks):
        return "a rack does not match the selector"
    if spec.same is not None:
        values = {rack.labels.get(spec.same) for rack in racks}
        if len(values) != 1 or None in values:
            return f"the racks do not share one {spec.same!r}"
    if spec.spread and len({rack.number for rack in racks}) < len(racks):
        return "two slices share a rack"
    if spec.gpus and spec.gpus != len(set(layout[0].gpus or ()) & set(range(racks[0].gpus))):
        return f"it needs {spec.gpus} of the node's GPUs"
    return None


def _problem(books: Books, job: Job, command: Command) -> str | None:
    if books.settings.paused:
        return "the cluster is paused"
    if command.generation <= books.generation:
        return "generations must rise"
    if problem := _beyond_budget(books, job, command):
        return problem
    if isinstance(command, Stop):
        unfair = command.reason == "preempted" and not job.spec.preemptible
        return "it is not preemptible" if unfair else None
    if job.outcome is not None:
        return "it has ended"
    if isinstance(command, Place) == bool(job.layout):
        return "it is in the wrong phase"
    if isinstance(command, Defrag) and not job.movable(books.settings):
        return "it is not movable"
    if isinstance(command, Place) and len({kind_of(books.rack_named(p.rack)) for p in command.slices}) > 1:
        return "its nodes are of different kinds"
    if job.spec.exclude and any(set(part.nodes).intersection(job.spec.exclude) for part in command.slices):
        return "it excludes one of the nodes"
    return (
        _wrong_size(job, command)
        or misfit(books, job.spec, command.slices)
        or _wrong_nodes(books, job, command.slices)
    )


def _beyond_budget(books: Books, job: Job, command: Command) -> str | None:
    """A fault, a deadline, a priority, a quota and a cap may take a group beyond its `max_disrupted`."""
    if job.spec.max_disrupted is None or job.group is None or not job.layout or job.down:
        return None
    chosen = not isinstance(command, Stop) or (
        command.reason == "preempted" and command.cause in ("drain", "maintenance", "short_job")
    )
    overdue = job.leave_by_ms is not None and job.leave_by_ms <= books.now_ms
    if chosen and not overdue and len(books.group_down.get(job.group, ())) >= job.spec.max_disrupted:
        return "too many jobs of its group are down"
    return None


def _wrong_size(job: Job, command: Command) -> str | None:
    spec, sizes = job.spec, [len(part.nodes) for part in command.slices]
    if sum(sizes) != spec.nodes:
        return f"it needs {spec.nodes} nodes"
    if spec.slice_size and set(sizes) != {min(spec.slice_size, spec.nodes)}:
        return f"it needs slices of {spec.slice_size}"
    if job.layout and sizes != [len(part.nodes) for part in job.layout]:
        return "its slices changed size"
    if isinstance(command, Swap) and [p.rack for p in command.slices] != [p.rack for p in job.layout]:
        return "a swap stays in its rack"
    return None


def _wrong_nodes(books: Books, job: Job, layout: tuple[Slice, ...]) -> str | None:
    given: dict[str, NodeMask] = {}
    for index, part in enumerate(layout):
        new = part.nodes
        if job.layout and job.layout[index].rack == part.rack:
            before = job.layout[index].nodes
            new = tuple(node for node, old in zip(new, before, strict=True) if node != old)
        rack = books.rack_named(part.rack)
        nodes, earlier = rack.mask(new), given.get(part.rack, NO_NODES)
        if nodes.bit_count() != len(new) or nodes & earlier:
            return "a node is given twice"
        given[part.rack] = earlier | nodes
        if nodes & (rack.down if new == (job.spec.on_node,) else ~rack.usable):
            return f"a node of rack {rack.name!r} is down or closed"
        if nodes & rack.occupied:
            gpus = mask_of(GpuMask, part.gpus) if part.gpus else GpuMask(-1)
            if any(stay.nodes & nodes and (stay.gpus or GpuMask(-1)) & gpus for stay in rack.stays):
                return f"a node of rack {rack.name!r} is already booked"
    return None

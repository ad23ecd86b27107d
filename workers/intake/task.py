"""What a task file asks for, whether it is a SkyPilot task or an sbatch script."""

from typing import Any

from msgspec import Struct

from keelrack.events.schema import Run


class Accelerator(Struct, frozen=True):
    """The GPUs wanted on each node. `kind` is the file's word for their type, such as H100."""

    kind: str | None
    count: int


class Obstacle(Struct, frozen=True):
    """Something in the file that Keelrack cannot honour, and without which the job's result would differ.

    `part` is its name for `--ignore`. Giving the job field `unless` yourself also settles it.
    """

    part: str
    reason: str
    unless: str | None = None


class Task(Struct, frozen=True, kw_only=True):
    """`accelerators` are choices, best first. `ignored` names what is dropped without changing the result.

    `fields` holds further fields of `job.submitted`, and `array` the indices of an array as they were typed.
    A script has a `slurm_name`, which need not be unique. A singleton waits for earlier jobs of that name.
    """

    name: str | None
    nodes: int
    priority: int = 0
    run: Run
    ignored: tuple[str, ...]
    accelerators: tuple[Accelerator, ...] = ()
    exclusive: bool = False
    obstacles: tuple[Obstacle, ...] = ()
    fields: dict[str, Any] = {}
    array: str | None = None
    dry_run: bool = False
    slurm_name: str = ""
    is_singleton: bool = False

    @property
    def gpus_per_node(self) -> int | None:
        """Of the first choice, or None where the file asks for no GPUs."""
        return self.accelerators[0].count if self.accelerators else None

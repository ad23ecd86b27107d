"""Where the reader of pods' output used to be. `workers.runtime.logs` now reads it."""

from typing import Any

read_pod_lines: Any = None


async def runs_on_kubernetes(_: object) -> bool:
    return False

"""What it costs to restart a job, in GPU-milliseconds. Defrag and preemption both minimise this."""

from keelrack.core.books.jobs import Job

# Loading a checkpoint and warming up. It keeps a job with nothing unsaved from looking free to stop.
RESTART_MS = 300_000
_PRIORITY_SPAN = 400


def restart_cost(job: Job, now_ms: int) -> int:
    """Its GPUs times the restart and the unsaved work. Priority only breaks ties."""
    tie = _PRIORITY_SPAN + max(-_PRIORITY_SPAN, min(_PRIORITY_SPAN, job.spec.priority))
    return job.gpus * (RESTART_MS + job.unsaved_ms(now_ms, RESTART_MS)) + tie

"""What it costs to restart a job, in GPU-milliseconds. Defrag and preemption both minimise this."""

from keelrack.core.books.jobs import Job

# Loading a checkpoint and warming up. It keeps a job with nothing unsaved from looking free to stop.
RESTART_MS = 300_000
_PRIORITY_SPAN = 400
_CHECKPOINT_MS = 30_000  # allowed for writing one
_LEAST_UNSAVED_MS = 900_000  # less is not worth keeping a job waiting for


def restart_cost(job: Job, now_ms: int) -> int:
    """Its GPUs times the restart and the unsaved work. Priority only breaks ties."""
    tie = _PRIORITY_SPAN + max(-_PRIORITY_SPAN, min(_PRIORITY_SPAN, job.spec.priority))
    return job.gpus * (RESTART_MS + job.unsaved_ms(now_ms, RESTART_MS)) + tie


def next_checkpoint_ms(job: Job, now_ms: int, slack_ms: int) -> int | None:
    """When a job that does not report its checkpoints will have written the next; now, if it just has."""
    interval_s = job.spec.checkpoint_interval_s
    if interval_s is None or job.placement.checkpointed_ms is not None:
        return None
    since_ms = (job.unsaved_ms(now_ms, RESTART_MS) - _CHECKPOINT_MS) % (1000 * interval_s)
    return now_ms if since_ms <= slack_ms else now_ms + 1000 * interval_s - since_ms


def better_moment(jobs: list[Job], waiting_gpus: int, now_ms: int, most_wait_ms: int) -> int | None:
    """A time soon at which to restart these jobs, if their checkpoints make that much cheaper than now.

    The waiting job's GPUs count as lost for the whole delay.
    """
    unsaved = [(job.gpus, job.unsaved_ms(now_ms, RESTART_MS), job.spec.checkpoint_interval_s) for job in jobs]
    # By when each job will have checkpointed, for those that have a checkpoint coming.
    due = sorted(
        (1000 * interval_s - lost_ms + _CHECKPOINT_MS, gpus * 1000 * interval_s)
        for gpus, lost_ms, interval_s in unsaved
        if interval_s is not None and _LEAST_UNSAVED_MS <= lost_ms < 1000 * interval_s
    )
    gpus_disturbed = sum(gpus for gpus, _, _ in unsaved)
    best_gain, best_ms, saved = 0, None, 0
    for delay_ms, work in due:
        saved += work
        gain = saved - delay_ms * (gpus_disturbed + waiting_gpus)
        if delay_ms <= most_wait_ms and gain > best_gain:
            best_gain, best_ms = gain, now_ms + delay_ms
    return best_ms

"""Works out which of a job's output is not among the logs that were found. Nothing here does any I/O."""

from collections import defaultdict
from collections.abc import Sequence

from keelrack.events.words import listing
from keelrack.workers.runtime.logs.protocol import RankLog


def omissions(shown: Sequence[RankLog], found: Sequence[RankLog], rank: int | None = None) -> list[str]:
    """A sentence for each gap in the runs that are `shown`, or only for the gaps of one `rank`."""
    runs: dict[tuple[str, int], list[RankLog]] = defaultdict(list)
    for log in sorted(shown, key=lambda log: (log.start, log.rank, log.since)):
        runs[log.epoch, log.start].append(log)
    sentences = []
    for run in runs.values():
        if missing := [each for each in missing_ranks(run) if rank in (None, each)]:
            which = "rank" if len(missing) == 1 else "ranks"
            earlier = f" of the run that began at generation {run[0].start}" if len(runs) > 1 else ""
            lack = "there is no pod" if run[0].in_pod else "no agent answers"
            sentences.append(f"{lack} for {which} {listing(list(map(str, missing)))}{earlier}")
        for log in run:
            if rank in (None, log.rank) and (sentence := _predecessor(log, shown, found)):
                sentences.append(sentence)
    return sentences


def missing_ranks(run: Sequence[RankLog]) -> list[int]:
    return sorted(set(range(run[0].ranks)) - {log.rank for log in run})


def _predecessor(log: RankLog, shown: Sequence[RankLog], found: Sequence[RankLog]) -> str | None:
    """A replacement has the number of the rank that died, and so hides that the other's output is missing."""

    def is_among(logs: Sequence[RankLog]) -> bool:
        return any(
            (each.epoch, each.rank) == (log.epoch, log.rank)
            and each.since < log.since
            and log.replaced in (None, each.node)
            for each in logs
        )

    if (log.replaced is None and log.since <= log.start) or is_among(shown):
        return None
    before = f"rank {log.rank} ran on {log.replaced or 'another node'} before {log.node}"
    if log.in_pod:
        return f"rank {log.rank} had an earlier pod, and its output went with it"
    if is_among(found):
        return f"{before}; --all shows that output"
    return f"{before}, and that output is missing: no agent that answers has it"

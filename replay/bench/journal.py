"""Times a rebuild from a journal file."""

import tempfile
from collections.abc import Iterator
from pathlib import Path
from random import Random
from time import thread_time

from keelrack.events.schema import Decision, Event, JobCompleted, JobSubmitted, Record, format_time
from keelrack.replay.bench.clusters import Cluster
from keelrack.replay.bench.figures import Figure
from keelrack.replay.journal.files import read_journal, write_journal
from keelrack.replay.journal.rebuild import rebuild


def rebuilding(quick: bool) -> Iterator[Figure]:
    """Jobs of 1 to 16 nodes are submitted, confirmed and completed on 128 racks, 200 at a time."""
    records: list[Record] = []

    def record(now_ms: int, event: Event, decisions: tuple[Decision, ...], _: float) -> None:
        records.append(Record(len(records) + 1, format_time(now_ms), event, decisions))

    cluster, chance = Cluster(128, record), Random(4)
    for number in range(2_000 if quick else 33_000):
        cluster.now_ms += 1_000
        cluster.send(JobSubmitted(job=f"job{number}", nodes=chance.choice((1, 1, 2, 4, 8, 16))))
        if number >= 200:
            cluster.send(JobCompleted(job=f"job{number - 200}"))
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "journal.jsonl")
        with write_journal(path) as writer:
            for each in records:
                writer.write(each)
        records.clear()  # or the garbage collector's visits to them would be timed too
        began = thread_time()
        count = rebuild(read_journal(path)).records
        rate = count / (thread_time() - began)
    yield Figure("Rebuild from a journal file", rate, "records/s", at_least=50_000)

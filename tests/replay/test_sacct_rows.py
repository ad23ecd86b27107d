"""sacct quotes nothing, and yet no job may be lost or misread."""

import pytest

from keelrack.events.errors import BadInput
from keelrack.replay.workloads.traces.jobs import read_jobs

COLUMNS, RAN = "Submit|Elapsed|AllocTRES", "2026-02-03T08:00:00|01:00:00|gres/gpu=4,node=1"


@pytest.fixture
def read(tmp_path):
    def read(*lines):
        (tmp_path / "f").write_text("\n".join(lines) + "\n")
        jobs = [each.job for each in read_jobs([tmp_path / "f"], 4).arrivals]
        return [(job.job, job.team, job.priority) for job in jobs]

    return read


@pytest.mark.parametrize("text", ["total", "#1", "a|b", "cd x &&\nmake", "a | b\n\nc | d\ntotal\n7", "x\n"])
@pytest.mark.parametrize("end", ["", "|"])
@pytest.mark.parametrize("place", range(5))
def test_free_text_in_any_column(read, text, place, end):
    def row(free, *cells):
        return "|".join([*cells[:place], free, *cells[place:]]) + end

    rows = [row(free, str(n), "llm", "5", RAN) for n, free in enumerate([text, "plain", text, text], 1)]
    assert read(row("SubmitLine", "JobID", "Account", "Priority", COLUMNS), *rows) == [
        (str(n), "llm", 5) for n in (1, 2, 3, 4)
    ]


def test_delimiters_in_two_columns(read):
    header = f"JobID|JobName|Account|WorkDir|Priority|StdOut|{COLUMNS}"
    assert read(header, f"1|a|b|llm|/x|y|5|/o|p|{RAN}") == [("1", "llm", 5)]


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        (
            [f"JobID|JobName|Account|Comment|{COLUMNS}", f"1|a|b|c|d|{RAN}"],
            "line 2: .*`account` can be read two",
        ),
        ([f"JobID|JobName|{COLUMNS}", f"1|a|{RAN}", "2|cut", f"3|c|{RAN}"], "line 3: 2 cells"),
        ([f"User|JobID|{COLUMNS}|JobName", f"a|1|{RAN}|a", "b|2|2026-02-03T08:00:00"], "line 3: 3 cells"),
        ([f"JobID|Priority|{COLUMNS}|Priority", f"1|900|{RAN}|5"], "line 2: .*`Priority` twice"),
        ([f"JobID|Priority|{COLUMNS}", f"1|1.000|{RAN}"], "`Priority` '1.000' can be read two ways"),
        ([f"JobID|NNodes|{COLUMNS}", f"1|1.024|{RAN}"], "`NNodes` has '1.024'"),
        ([f"JobID|ElapsedRaw|{COLUMNS}", f"1|3.600|{RAN}"], "`ElapsedRaw` '3.600'"),
        ([f"JobID|{COLUMNS}", f"1|{RAN},024"], "grouped number"),
    ],
)
def test_what_is_ambiguous_is_refused(read, lines, message):
    with pytest.raises(BadInput, match=message):
        read(*lines)


def test_a_column_given_twice_is_read_if_its_copies_agree(read):
    assert read(f"JobID|Priority|{COLUMNS}|Priority", f"1|1,500|{RAN}|1,500") == [("1", "default", 1500)]

"""Job and fault traces, clean and as people save them."""

import json
from collections import Counter

import pytest

from keelrack.events.errors import BadInput
from keelrack.events.faults import kind_of_fault
from keelrack.events.schema import NodeFailed, format_time
from keelrack.replay.workloads.scenario import DAY_MS, START_MS, UniformFleet, assemble
from keelrack.replay.workloads.traces.faults import read_faults
from keelrack.replay.workloads.traces.jobs import read_jobs

ITP = "job_id,submission_time,duration,num_gpu\n"
ACME = "job_id,user,node_num,gpu_num,state,submit_time,start_time,end_time,duration\n"
SACCT = "JobID|JobName|Account|Submit|Start|End|Elapsed|Timelimit|AllocTRES|State\n"
TIMES = "2026-04-20T14:30:00|2026-04-20T14:45:10|2026-04-21T15:45:10|1-01:00:00"


@pytest.fixture
def read(tmp_path):
    def read(text):
        (tmp_path / "jobs.csv").write_text(text)
        return read_jobs([tmp_path / "jobs.csv"], gpus_per_node=4)

    return read


def shapes(trace):
    return [(each.job.job, each.job.nodes, each.job.gpus, each.work.run_ms / 1000) for each in trace.arrivals]


def test_itp_jobs_keep_their_gpus_and_come_in_order(read):
    trace = read(ITP + "c,30,60,10\na,10,600.5,1\nb,20,60,4\ncpu,25,60,0\na,40,60,64\n")
    assert shapes(trace) == [
        ("a", 1, 1, 600.5),
        ("b", 1, None, 60),
        ("c", 3, None, 60),
        ("a#4", 16, None, 60),
    ]
    assert trace.arrivals[0].at_ms == START_MS + 10_000
    assert "4 jobs (ITP); 1 jobs left out that use no GPU" in trace.notes[0]


@pytest.mark.parametrize(
    "text",
    [
        "Job ID;Submission Time;Duration;NUM_GPU\na;10;1200,5;8\n",
        "Cluster 4, March\n,,,\n" + ITP + "\n,,,\na,10,1200.5,8.0\n\nTotal,10,1200.5,8\n",
        'num_gpu\tduration\tnote\tsubmission_time\tjob_id\n8\t"1,200.5"\thi\t10\ta',
        '"job_id", "submission_time", "duration", "num_gpu"\n"a", 10, 1 200.5, 8\n',
    ],
)
def test_a_table_reads_alike_however_it_was_saved(read, text):
    assert read(text).arrivals == read(ITP + "a,10,1200.5,8\n").arrivals


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "the file is empty"),
        ("a,1,2,3\n", "line 1: found no header row"),
        (ITP, "no job to simulate"),
        ("job_id,submission_time,num_gpu\na,1,1\n", "line 1: .*missing: duration"),
        (ITP + "a,1,60,1\nb,soon,60,1\n", "line 3: `submission_time` is not a number"),
        (ITP + "a,1,-60,1\n", "line 2: `duration` is negative"),
        (ITP + "a,1,inf,1\n", "line 2: `duration` is not a finite number"),
        (ITP + "a,1,1e30,1\n", "line 2: the job runs for over ten years"),
        (ITP + "a,1,60\n", "line 2: `num_gpu` is empty"),
        (ITP + "a,1,60,1,5\n", "line 2: 5 cells under a header of 4"),
        (ITP + "a,1,60,1.5\n", "line 2: `num_gpu` is not a whole number"),
        (ITP + "a,1,60,1e30\n", "line 2: not a job that can be submitted"),
        (ITP + ",1,60,1\n", "line 2: .*`job` is empty"),
        (ITP.replace(",", ";") + "a;1;1.200;1\n", "line 2: .*can be read two ways"),
        (ACME + "a,u,1,8,OK,01/02/2026 10:00,01/02/2026 10:00,01/02/2026 11:00,1\n", "line 2: .*month first"),
        (ACME + "a,u,1,8,OK,2026-01-02,2026-01-02,2026-01-01,1\n", "line 2: `end_time` is before"),
        (ACME + "a,u,1,8,OK,10:00,10:00,11:00,1\n", "line 2: `start_time` is not a time"),
        ("JobID|State|Start|End\n1|FAILED|None|None\n", "line 1: .*missing: Submit; AllocTRES or"),
        (SACCT + "71|x|llm|2026-01-05T09:00:00\n", "line 2: 4 cells under a header of 10"),
        ("JobID  Start  End\n-----  -----  ---\n", "sacct -P"),
    ],
)
def test_a_bad_trace_is_named_with_its_line(read, text, message):
    with pytest.raises(BadInput, match=rf"jobs\.csv.*{message}"):
        read(text)


def test_jobs_keep_their_users(read):
    acme = read(ACME + "a,ann,1,8,OK,2026-01-02,2026-01-02,2026-01-03,1\n")
    sacct = read("JobID|USER|Account|Submit|Elapsed|NNodes\n1|bo|llm|2026-01-02T09:00:00|05:00|1\n")
    jobs = [trace.arrivals[0].job for trace in (acme, sacct)]
    assert [(job.user, job.team) for job in jobs] == [("ann", "ann"), ("bo", "llm")]


def test_acme_run_times_come_from_start_and_end(read):
    at = "2023-05-17 {}:00:58+00:00".format
    trace = read(
        ACME
        + f"a,u1,16,128,COMPLETED,{at(11)},{at(12)},{at(14)},999\n"
        + f"cpu,u1,1,0,COMPLETED,{at(11)},{at(12)},{at(14)},999\n"
        + f"never,u2,1,8,CANCELLED,{at(11)},,{at(14)},0\n"
    )
    assert shapes(trace) == [("a", 32, None, 7200)]
    assert (trace.arrivals[0].job.team, format_time(trace.start_ms)) == ("u1", "2023-05-17T11:00:58.000Z")


@pytest.mark.parametrize(
    "spelling",
    ["2023-05-17T13:00:00+02:00", "17/05/2023 11:00", "5/17/2023 11:00 AM", "17.05.2023 11:00", "1684321200"],
)
def test_other_spellings_of_a_date(read, spelling):
    trace = read(ACME + f"a,u,1,8,OK,{spelling},{spelling},2023-05-17 12:00:00,0\n")
    assert (format_time(trace.start_ms), shapes(trace)[0][3]) == ("2023-05-17T11:00:00.000Z", 3600)


@pytest.mark.parametrize(("delimiter", "ending"), [("|", "\n"), ("|", "|\n"), ("|#", "\n")])
def test_sacct_jobs_without_their_steps(read, delimiter, ending):
    text = (
        SACCT + f"71|x|llm|{TIMES}|2-00:00:00|billing=9,gres/gpu:b200=8,gres/gpu=8,mem=1T,node=2|COMPLETED\n"
        f"71.batch|batch|llm|{TIMES}||gres/gpu=4,mem=500G,node=1|COMPLETED\n"
        "72|x|rl|2026-04-20T16:20:00|None|2026-04-20T16:24:30|00:00:00|05:00||CANCELLED by 0\n"
        f"73_4|x|rl|{TIMES}|UNLIMITED|gres/gpumem=80G,gres/gpu:h100=2,node=1|FAILED\n"
        f"74+1|x|rl|{TIMES}|Partition_Limit|gres/gpu=2,node=2|COMPLETED\n"
        f"75|x|rl|{TIMES}|05:00|cpu=2,gres/gpuutil=0,node=1|COMPLETED\n"
    )
    trace = read(text.replace("|", delimiter).replace("\n", ending))
    assert shapes(trace) == [("71", 2, None, 90_000), ("73_4", 1, 2, 90_000), ("74+1", 2, None, 90_000)]
    assert [(each.job.team, each.job.time_limit_s) for each in trace.arrivals[:2]] == [
        ("llm", 172_800),
        ("rl", None),
    ]


@pytest.mark.parametrize("name", ["a|b|c", 'say "hi', "two\nlines"])
def test_sacct_free_text_may_hold_anything(read, name):
    rows = "".join(f"{job}|{name}|llm|{TIMES}||gres/gpu=8|COMPLETED\n" for job in (71, 72))
    assert shapes(read(SACCT + rows)) == [("71", 2, None, 90_000), ("72", 2, None, 90_000)]


def test_sacct_output_that_a_spreadsheet_has_quoted(read):
    text = SACCT + f"71|x|llm|{TIMES}||gres/gpu=8|COMPLETED\n"
    quoted = "".join('"' + line.replace("|", '"|"') + '"\n' for line in text.splitlines())
    assert read(quoted).arrivals == read(text).arrivals


def test_public_sacct_samples(shared):
    trace = read_jobs([shared / "samples/slurm2sql-sacct.txt"], 4)
    assert shapes(trace) == [("43974388", 1, None, 12_805), ("43977780", 1, None, 17)]
    assert "3 job steps" in trace.notes[0]
    with pytest.raises(BadInput, match=r"missing: Submit; AllocTRES or ReqTRES or NNodes"):
        read_jobs([shared / "samples/meta-sacct-steps.txt"], 4)


def report(server, day, kind, what="GPU"):
    return {
        "node_id": server,
        "event_time": day,
        "event_type": f"fault_{kind}",
        "fault_type": {"Class": what},
    }


@pytest.fixture
def faults(tmp_path):
    def faults(reports, **options):
        text = reports if isinstance(reports, str) else "[\n" + ",\n".join(map(json.dumps, reports)) + "\n]"
        (tmp_path / "faults.json").write_text(text)
        return read_faults(tmp_path / "faults.json", **options)

    return faults


def test_faults_may_overlap_have_no_length_or_never_end(faults):
    days = [(1, "start"), (2, "start"), (3, "end"), (4, "end"), (5, "start"), (5, "end"), (6, "start")]
    (outages,) = faults([report("a", *each) for each in days]).outages
    assert [(each.start_ms / DAY_MS, each.end_ms and each.end_ms / DAY_MS) for each in outages] == [
        (1, 3),
        (2, 4),
        (5, 5),
        (6, None),
    ]
    assert outages[0].fault != outages[1].fault


def test_faults_of_one_type_that_overlap_are_of_one_kind(faults):
    trace = faults([report("a", *each) for each in [(1, "start"), (2, "start"), (3, "end"), (4, "end")]])
    scenario = assemble(fleet := UniformFleet(1), [], trace.deal(fleet.nodes(), 1))
    opened = [event for _, event in scenario.events if isinstance(event, NodeFailed)]
    assert len({event.fault for event in opened}) == 2
    assert len(set(map(kind_of_fault, opened))) == 1


def test_servers_are_dealt_to_nodes_by_seed(faults):
    trace = faults(
        [report(server, day, kind) for server in "abc" for day, kind in ((1, "start"), (2, "end"))]
    )
    nodes = UniformFleet(4).nodes()
    assert trace.deal(nodes, 1) == trace.deal(nodes, 1) != trace.deal(nodes, 2)
    assert len({outage.node for outage in trace.deal(nodes, 1)}) == 3


def test_a_larger_fleet_gets_the_same_rate_at_other_times(faults):
    reports = [
        report("a", 1, "start"),
        report("a", 1, "end"),
        report("b", 99, "start"),
        report("b", 99, "end"),
    ]
    outages = faults(reports, servers=18).deal(UniformFleet(10).nodes(), 1)
    assert len(outages) == 20
    assert len({outage.start_ms for outage in outages}) > 10


@pytest.mark.parametrize(
    ("reports", "message"),
    [
        ([report("a", 1, "start"), report("a", 2, "stop")], "line 3: .*event_type"),
        ([report("a", -1, "start")], "line 2: .*event_time"),
        ([report("a", 1, "end")], "line 2: .*no open fault"),
        ([{"event_time": 1}], "line 2: .*node_id"),
        ('[\n{"node_id": "a",\n', "line 3: not valid JSON"),
        ("node_id,event_time\n", "line 1: not JSON"),
    ],
)
def test_a_bad_fault_trace_is_named_with_its_line(faults, reports, message):
    with pytest.raises(BadInput, match=rf"faults\.json, {message}"):
        faults(reports)


def test_the_public_fault_trace_counts_the_servers_that_never_failed(shared):
    trace = read_faults(shared / "data/infinitehbd/fault_trace.json")
    outages = trace.deal([f"n{number}" for number in range(400)], seed=1)
    assert (len(outages), len(Counter(outage.node for outage in outages))) == (584, 231)
    down = sum(outage.end_ms - outage.start_ms for outage in outages)
    assert down / (400 * trace.length_ms) == pytest.approx(0.023, abs=0.001)


def test_a_job_that_two_periods_list_runs_once_for_its_whole_time(tmp_path):
    header = "JobID|Submit|Start|Elapsed|AllocTRES\n"
    row = "7|2026-01-31T20:00:00|2026-{}|{}|gres/gpu=4,node=1\n".format
    (tmp_path / "jan").write_text(header + row("01-31T21:00:00", "03:00:00"))
    (tmp_path / "feb").write_text(
        header + row("01-31T21:00:00", "10:00:00") + row("02-02T00:00:00", "01:00:00")
    )
    for order in ("jan", "feb"), ("feb", "jan"):
        trace = read_jobs([tmp_path / name for name in order], 4)
        assert sorted(each.work.run_ms for each in trace.arrivals) == [
            3_600_000,
            36_000_000,
        ]  # it was requeued
        assert "1 jobs that were listed before" in trace.notes[1]


@pytest.mark.parametrize(
    ("size", "node_gpus", "nodes"), [("gpus", None, 2), ("nodes", None, 8), ("nodes", 0.5, 1)]
)
def test_a_plain_log_gives_users_teams_and_limits(tmp_path, size, node_gpus, nodes):
    (tmp_path / "log").write_text(
        f"submit_s,run_s,limit_s,{size},user,project\n5,60,600,8,ann,p\n9,60,,8,,\n"
    )
    first, second = read_jobs([tmp_path / "log"], 4, node_gpus).arrivals
    assert (second.at_ms - first.at_ms, first.work.run_ms, first.job.nodes) == (4_000, 60_000, nodes)
    assert [(job.user, job.team, job.time_limit_s) for job in (first.job, second.job)] == [
        ("ann", "p", 600),
        (None, "default", None),
    ]

"""The commands of docs/reference/figures.md, on a few synthetic rows in the shapes of the public logs."""

import json
import re
from pathlib import Path

import pytest

from tests.replay.incident.test_walkthrough import Shell

PAGE = (Path(__file__).resolve().parents[2] / "docs/reference/figures.md").read_text()
COMMANDS = re.search(r"```sh\n(.*?)```", PAGE.partition("### Real queues")[2], re.DOTALL)[1].split("\n\n")
# Each has two jobs of an hour on 4 GPUs that count, and those with dates have one more that does not.
LOGS = {
    "cluster_log.csv": (
        "job_id,user,vc,gpu_num,cpu_num,node_num,state,submit_time,start_time,end_time,duration,queue\n",
        "{n},u{n},v,4,8,1,FAILED,2020-0{late}-01 00:00:00,2020-09-02 00:00:00,2020-09-02 01:00:00,3600,0\n",
    ),
    "ls6-a100.log": (
        "3\n  JobID JobName UID\n------- ------- ---\n",
        "{n}\tx\t0{n}\t2023-01-01T00:00:00\t2022-1{early}-01T00:00:00\t2023-01-01T01:00:00\t{n}\t120\t0:0\t1\n",
    ),
    "data_thetagpu.csv": (
        ",job,user,project,state,gpu_num,cpu_num,node_num,submit_time,wait_time,run_time,wall_time\n",
        "{n},{n},{n}.0,0.0,0,1.0,0,{counts}.0,1672529197.0,5.0,1800.0,3600.0\n",
    ),
    "cluster04.csv": ("job_id,submission_time,duration,num_gpu\n", "{n},0,3600,{gpus}\n"),
}


@pytest.mark.parametrize("name", LOGS)
def test_a_public_log_is_read(name, tmp_path):
    header, row = LOGS[name]
    counted = [(1, 1), (2, 1), (3, 0)]
    rows = (row.format(n=n, counts=c, late=8 + c, early=c, gpus=4 * c) for n, c in counted)
    (tmp_path / name).write_text(header + "".join(rows))
    (command,) = (each for each in COMMANDS if name in each)
    figures = json.loads(Shell(tmp_path).run(command.strip().replace("--compare", "--json")))
    assert (figures["jobs"], figures["gpu_hours_useful"]) == (2, 8)
    assert (figures["user_wait_mean_s"] is None) == (name == "cluster04.csv")

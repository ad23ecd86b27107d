"""Scripts and their steps, with a real process for each rank. The expected results are Slurm's."""

import ast
import json
import os
import signal
import socket
import subprocess
import sys
from collections import Counter

import psutil
import pytest

from keelrack.events.schema import Place, Slice
from keelrack.workers.intake.sbatch.inside.layout import hostlist_of
from keelrack.workers.intake.sbatch.inside.link import JobLink, job_ports
from keelrack.workers.intake.sbatch.launch import program
from keelrack.workers.intake.sbatch.options import names_in
from keelrack.workers.intake.sbatch.reader import read_script
from keelrack.workers.runtime import launch
from tests.support.processes import PATIENCE_S, wait_until

WHO = "sh -c 'echo $SLURM_PROCID:$SLURMD_NODENAME' | sort -n | xargs"
GPUS = "sh -c 'echo $SLURM_PROCID:$CUDA_VISIBLE_DEVICES' | sort -n | xargs"
LOOP = "touch up$SLURM_PROCID; while :; do sleep 0.05; done"


class Job:
    def __init__(self, folder):
        self.folder, self.ranks, self.key = folder, [], launch.new_job_key()

    def start(self, options, body, restarts=0, ranks=None, ignore=(), **fields):
        task = read_script(f"#!/bin/bash\n#SBATCH {options}\n{body}\n", "job.sbatch", fields, ignore=ignore)
        layout = (Slice("r", tuple(f"n{n + 1}" for n in range(task.nodes))),)
        place = Place(
            job="j",
            job_id=7,
            attempt=1,
            generation=1,
            reason="",
            slices=layout,
            run=task.run,
            restarts=restarts,
            time_left_s=task.fields.get("time_limit_s"),
        )
        members = launch.members_of(place, ["127.0.0.1"] * task.nodes)
        (own := self.folder / ".rank").mkdir(exist_ok=True)
        files = launch.RankFiles(**{name: str(own / name) for name in launch.RankFiles.__struct_fields__})
        (own / "members").write_bytes(launch.members_file(members))
        for rank in ranks or range(task.nodes):
            env = launch.launch_environment(place, members, rank, gpus=range(4), files=files, grace_s=1)
            env |= {"PATH": os.defpath, "TMPDIR": str(own), "HOME": str(own), launch.JOB_KEY: self.key}
            env["SLURM_CONF"] = os.devnull  # a real Slurm, if one is reached, must look for no controller
            pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "stdin": subprocess.DEVNULL}
            self.ranks.append(
                subprocess.Popen(task.run.command, env=env, cwd=self.folder, text=True, **pipes)
            )
        return self

    def end(self):
        """The first rank's exit code and lines. The others must end well, and say nothing."""
        (code, said), *others = [
            (each.communicate(timeout=PATIENCE_S)[0], each.returncode)[::-1] for each in self.ranks
        ]
        assert others == [(0, "")] * len(others), said
        return code, said.splitlines()

    def says(self, *script, **more):
        code, lines = self.start(*script, **more).end()
        assert code == 0, lines
        return lines

    def signal(self, number, tasks, **stop):
        wait_until(lambda: len(list(self.folder.glob("up*"))) == tasks)
        if stop:
            (self.folder / ".rank/stop").write_text(json.dumps(stop))
        for rank in self.ranks:
            rank.send_signal(number)
        return self


@pytest.fixture
def job(tmp_path):
    yield (started := Job(tmp_path))
    for rank in started.ranks:
        if rank.poll() is None:
            rank.terminate()
            rank.communicate(timeout=PATIENCE_S)


def test_the_script_runs_once_each_step_waits_for_all_its_tasks_and_nothing_is_left(job):
    body = """echo once $1; export SHARD=$RANDOM
srun sh -c 'sleep 0.$SLURM_NODEID; echo $SHARD $KEELRACK_RANK >shard$SLURM_PROCID'
cat shard* | sed "s/^$SHARD //" | xargs; exit 3"""
    assert job.start("-N 3", body, command=["$(x)"]).end() == (3, ["once $(x)", "0 1 2"])
    assert not list(job.folder.glob(".rank/keelrack-*"))


@pytest.mark.parametrize(
    ("options", "steps"),
    [
        (
            "-N 3",
            {
                "": "0:n1 1:n2 2:n3",
                "-n2": "0:n1 1:n2",
                "-N2 -n1": "0:n1",
                "-w n3": "0:n1 1:n2 2:n3",
                "-N2 -w n3": "0:n1 1:n3",
                "-n1 -w 'n[2-3]'": "0:n2",
                "-N2 -x n1": "0:n2 1:n3",
                "-N1 -r1": "0:n2",
                "-n4 -m cyclic": "0:n1 1:n2 2:n3 3:n1",
            },
        ),
        (
            "-N 2 --ntasks-per-node=2",
            {
                "": "0:n1 1:n1 2:n2 3:n2",
                "-n2": "0:n1 1:n2",
                "-n3": "0:n1 1:n1 2:n2",
                "--tasks-per-node=1": "0:n1 1:n2",
            },
        ),
    ],
)
def test_where_tasks_run(job, options, steps):
    assert job.says(options, "\n".join(f"srun {each} {WHO}" for each in steps)) == list(steps.values())


@pytest.mark.parametrize(
    ("step", "complaint"),
    [
        ("-N4", "asks for 4 nodes"),
        ("-w n9", "n9 is not one of the job's nodes, n[1-2]"),
        ("--gres=gpu:8", "asks for 8 GPUs"),
        ("-n x", "not a number"),
        ("--multi-prog", "--ignore multi-prog"),
        ("--container-name=c", "no step has made a container called c"),
        ("--container=/bundle", "--container has no counterpart"),
        ("--container-save=x.sqsh", "--ignore container-save"),
    ],
)
def test_a_step_that_cannot_be_had_fails_and_says_why(job, step, complaint):
    code, (line,) = job.start("-N 2", f"srun {step} touch ran").end()
    assert code == 1 and complaint in line and not (job.folder / "ran").exists()


def test_a_step_with_an_image_never_runs_on_the_host(job):
    code, lines = job.start("-N 1", "srun --container-image=x touch ran").end()
    assert code == 1 and "n1 has no container runtime" in str(lines) and not (job.folder / "ran").exists()


def test_exit_codes(job):
    body = """exec 2>/dev/null
srun sh -c 'exit $((SLURM_PROCID + 2))'; echo $?
srun -n1 sh -c 'kill -9 $$'; echo $?
srun nosuch; echo $?
srun sh -c '[ $SLURM_PROCID = 0 ] && exit 3; sleep 0.3; echo finished'; echo $?
srun -K sh -c '[ $SLURM_PROCID = 0 ] && exit 3; sleep 600'; echo $?
srun --wait=1 sh -c '[ $SLURM_PROCID = 0 ] || sleep 600'; echo $?"""
    assert job.says("-N 2", body) == ["3", "137", "2", "finished", "3", "143", "143"]


def test_input_reaches_every_task_and_large_output_comes_back_whole(job):
    body = """head -c 3000000 /dev/zero | srun wc -c
seq 200000 | srun -n1 cat | srun -n1 -w n2 wc -l
srun seq 100000 | sort -n | uniq -c | awk '$1 == 2' | wc -l
srun -n1 yes 2>/dev/null | head -1; echo a | srun --input=none cat"""
    assert job.says("-N 2", body) == ["3000000", "3000000", "200000", "100000", "y"]


def test_labels_and_output_files(job):
    body = """srun -l -n11 sh -c '[ $SLURM_PROCID != 3 ] || printf "a\\nb"'; echo
srun -o 'logs/%x-%j.%s-%2t' -e errors sh -c 'echo $SLURM_PROCID; echo e >&2'; echo after >&2"""
    assert job.says("-N 2 -o out-%j", body) == [" 3: a", " 3: b", "after"]
    written = {
        str(path.relative_to(job.folder)): path.read_text()
        for path in job.folder.glob("[eol]*[0-9rs]*")
        if path.is_file()
    }
    assert written == {"out-7": " 3: a\n 3: b\nafter\n", "errors": "e\ne\n"}
    assert [(job.folder / f"logs/j-7.1-0{n}").read_text() for n in (0, 1)] == ["0\n", "1\n"]


def test_tasks_get_the_scripts_variables_directory_and_functions(job):
    body = """export A=1 B=2; unset HOME; greet() { echo hello; }; export -f greet; mkdir d; cd d
tell='echo ${A-no} ${B-no} ${C-no} ${HOME-no} $KEELRACK_NODE ${PWD##*/}'
srun -n1 -w n2 --export=ALL,C="a b" bash -c "$tell; greet"
srun -n1 -w n2 --export=A,C=3 bash -c "$tell"
echo ${PET_NNODES-no} ${SLURM_NTASKS-no}; srun sh -c 'echo $PET_NODE_RANK/$PET_NNODES' | sort | xargs"""
    assert job.says("-N 2", body) == ["1 2 a b no n2 d", "hello", "1 no 3 no n2 d", "no no", "0/2 1/2"]


def test_tasks_get_the_scripts_limits(job):
    assert job.says("-N 2", "ulimit -Sn 321; srun sh -c 'ulimit -Sn'") == ["321", "321"]


def test_srun_is_ours_though_the_script_puts_another_first(job):
    body = "mkdir bin; ln -s /bin/false bin/srun; PATH=$PWD/bin:/usr/bin:/bin\nsrun echo ours"
    assert job.says("-N 1", body) == ["ours"]


def test_a_step_with_an_image_runs_through_the_nodes_container_command(job):
    (runtime := job.folder / "runtime").write_text(
        '#!/bin/sh\necho $KEELRACK_NODE $1 $KEELRACK_MOUNTS; shift; exec "$@"'
    )
    runtime.chmod(0o755)
    body = "srun -N1 -w n2 --container-image=nvcr.io#x/y --container-mounts=/a,/b:/c:ro"
    body += " --container-workdir=/ pwd"
    said = job.says("-N 2", body, env={"KEELRACK_CONTAINER_COMMAND": str(runtime)})
    here = f"{job.folder}:{job.folder} {job.folder}/.rank:{job.folder}/.rank"
    assert said == [f"n2 nvcr.io/x/y /a:/a /b:/c:ro {here}", "/"]


def test_a_step_that_names_an_earlier_steps_container_runs_in_its_image(job):
    (runtime := job.folder / "a runtime").write_text("#!/bin/sh\necho in $1")
    runtime.chmod(0o755)
    body = "srun --container-image=x/y:1 --container-name=c true; srun --container-name=c:exec echo host"
    assert job.says("-N 1", body, env={"KEELRACK_CONTAINER_COMMAND": str(runtime)}) == ["in x/y:1"] * 2


@pytest.mark.parametrize(
    ("options", "fields"),
    [("--container-image=x --container-mounts=/a:/b", {}), ("-N 1", {"image": "x", "mounts": ["/a:/b:ro"]})],
)
def test_a_step_in_the_jobs_container_does_not_run_without_its_mounts(job, options, fields):
    mounts = {"/a:/b": 0, "/a/c/:/b/c": 0, "$PWD": 0, "/a:$PWD": 1, "$PWD/no": 1, "/c:/b": 1}
    body = "".join(f"srun --container-image=x --container-mounts={each} true; echo $?\n" for each in mounts)
    said = job.says(options, body, **fields)
    assert [int(line) for line in said if line.isdigit()] == list(mounts.values())
    assert sum("or give submit --mount" in line for line in said) == 3


def test_a_host_file_names_the_node_of_each_task(job):
    body = f"""printf '# all\nn3\nn1*2,n3\n' >hosts; export SLURM_HOSTFILE=hosts
srun -n4 {WHO}; srun -n3 {WHO}; srun -N1 -w n2 {WHO}
for step in '' -n5 '-n4 -N1' '-n4 -x n3'; do srun $step touch ran || echo refused; done 2>/dev/null"""
    assert job.says("-N 3", body) == ["0:n3 1:n1 2:n1 3:n3", "0:n3 1:n1 2:n1", "0:n2", *["refused"] * 4]


def test_srun_takes_options_from_slurms_variables(job):
    body = """SLURM_LABELIO=1 srun echo a; SLURM_LABELIO=0 srun echo b; SLURM_WORKING_DIR=/ srun pwd
SLURM_WORKING_DIR=/ srun -D /usr pwd; SLURM_TASK_PROLOG=x srun true 2>&1 | grep -o 'ignore .*'"""
    assert job.says("-N 1", body) == ["0: a", "b", "/", "/usr", "ignore task-prolog"]


def test_srun_names_the_variable_that_it_cannot_honour(job):
    typed, inherited = job.says("-N 1", "srun --task-prolog=x true; SLURM_MPI_TYPE=pmix srun true; true")
    assert "$" not in typed and "--mpi (it comes from $SLURM_MPI_TYPE)" in inherited


def test_a_steps_time_is_read_as_the_jobs_and_before_any_task_starts(job):
    endless, refused = job.says("-N 1", "srun -t UNLIMITED echo ran; srun -t 2h touch ran; ! test -e ran")
    assert endless == "ran" and "'2h' is not a time" in refused


def test_a_script_that_a_job_submits_takes_nothing_from_that_job(job):
    options = "-N 2 -n 4 -t 5 -J outer -A a -p p -c 2 --gpus-per-task=1 --signal=USR1"
    inner = "#!/bin/bash\nsrun train $SLURM_JOB_ID $PET_NPROC_PER_NODE $PET_MASTER_PORT\n"
    job.says(options, "env -0 >script.env; srun -n1 env -0 >task.env")
    for name in ("script.env", "task.env"):
        shell = dict(each.split("=", 1) for each in (job.folder / name).read_text().split("\0") if each)
        assert shell["SLURM_JOB_ACCOUNT"] == "a"
        assert read_script(inner, "inner", shell=shell) == read_script(inner, "inner")


def test_a_flag_that_is_cut_short_does_not_swallow_the_command(job):
    assert job.says("-N 1", "srun --kill-on-bad echo true; srun --unbuf echo true") == ["true", "true"]


def test_steps_wait_for_the_gpus_that_the_job_gives_each_task(job):
    step = "srun -n1 sh -c 'd=$CUDA_VISIBLE_DEVICES; mkdir $d && sleep 1 && rmdir $d && echo alone' &"
    assert job.says("-n 2 --gpus-per-task=2", f"{step * 3} wait") == ["alone"] * 3


def test_a_running_script_is_in_no_command_line_for_other_users_to_read(job):
    body = "TOKEN=hunter2; cat /proc/$PPID/cmdline; echo; srun -n1 -w n2 sh -c 'cat /proc/$PPID/cmdline'"
    lines = job.says("-N 2", body)
    assert len(lines) == 2 and all("/program" in line and "hunter2" not in line for line in lines)


def test_gpus_are_dealt_to_tasks_and_steps_wait_for_those_that_they_name(job):
    body = f"""srun {GPUS}; srun --gpu-bind=none {GPUS}; srun -n1 --gres=gpu:1 {GPUS}
for n in 1 2 3 4 5; do
  srun -n1 --gpus=2 sh -c 'd=$CUDA_VISIBLE_DEVICES; mkdir $d && sleep 0.3 && rmdir $d && echo alone' &
done; wait"""
    said = job.says("-n 2 --gpus-per-task=2", body)
    assert said == ["0:0,1 1:2,3", "0:0,1,2,3 1:0,1,2,3", "0:0", *["alone"] * 5]


def test_a_script_for_larger_nodes_runs_on_more_of_ours_when_told_to(job):
    said = job.says("-N 1 -n 1 --gpus-per-task=8", f"srun {GPUS}", nodes=2, ignore=["gpu-count"])
    assert said == ["0:0,1,2,3 1:0,1,2,3"]


def test_steps_in_the_background_spread_out_take_signals_and_end_with_the_script(job):
    body = """serve() { srun -N1 sh -c 'echo $$ >$SLURMD_NODENAME; exec sleep 600' 2>/dev/null; }
serve & until [ -s n1 ]; do sleep 0.05; done
srun -N1 sh -c 'trap "exit 5" USR1; touch $SLURMD_NODENAME; while :; do sleep 0.05; done' 2>/dev/null &
until [ -e n2 ]; do sleep 0.05; done; kill -USR1 $!; wait $!; echo $?"""
    assert job.says("-N 2", body) == ["5"]
    with pytest.raises(ProcessLookupError):
        os.kill(int((job.folder / "n1").read_text()), 0)


def test_what_a_script_can_ask_about_its_job(job):
    body = """scontrol show hostnames | xargs; scontrol show hostlist a1,a2
echo $SLURM_JOB_NODELIST $SLURM_RESTART_COUNT
scontrol show job $SLURM_JOB_ID | grep -o 'TimeLimit=[^ ]*'; squeue -h -j $SLURM_JOB_ID -o '%T|%l|%.3D|%N'
squeue -h -j 7 -O NumNodes:2,Name; sinfo -h -N -o '%N %o' | xargs; srun -n1 -w n2 squeue -h -j 7 -o %i
squeue -j 8 2>&1"""
    code, said = job.start("-N 2 -t 1-2:00", body, restarts=2).end()
    assert [line.strip() for line in said] == [
        *("n1 n2", "a[1-2]", "n[1-2] 2", "TimeLimit=1-02:00:00", "RUNNING|1-02:00:00|  2|n[1-2]"),
        *(
            "2 j",
            "n1 127.0.0.1 n2 127.0.0.1",
            "7",
            "squeue: error: inside a job it knows only of that job, 7",
        ),
    ]
    assert code == 1


def test_a_task_on_any_node_can_have_the_job_requeued(job):
    code, _ = job.start("-N 2", "srun -n1 -w n2 sh -c 'scontrol requeue 7; sleep 600'; touch went-on").end()
    assert (
        code
        and (job.folder / ".rank/restart").read_text() == "requeue\n"
        and not (job.folder / "went-on").exists()
    )


def test_a_script_that_must_not_be_requeued_does_not_run_twice(job):
    code, (line,) = job.start("--no-requeue", "touch ran", restarts=1).end()
    assert code == 1 and "--no-requeue" in line and not (job.folder / "ran").exists()


def test_the_warning_reaches_the_tasks_and_the_script_goes_on(job):
    body = f"srun bash -c 'trap \"echo saved; exit\" USR1; {LOOP}' 2>/dev/null; echo archived"
    job.start("-N 2 --signal=USR1@60", body).signal(signal.SIGUSR1, 2)
    assert job.end() == (0, ["saved", "saved", "archived"])


def test_with_b_the_warning_reaches_the_script_alone(job):
    body = """trap 'touch warned' USR1
srun bash -c 'touch up$SLURM_PROCID; until [ -e warned ]; do sleep 0.05; done' & wait; wait $!"""
    assert job.start("-N 2 --signal=B:USR1@60", body).signal(signal.SIGUSR1, 2).end() == (0, [])


@pytest.mark.parametrize(("options", "heard"), [("", "TERM"), ("--signal=USR1", "USR1")])
def test_a_stopped_job_waits_for_tasks_that_are_saving_and_its_script_does_not_go_on(job, options, heard):
    saver = f'trap "sleep 0.5; echo saved; exit" {heard}; {LOOP}'
    job.start(f"-N 2 {options}", f"srun bash -c '{saver}' 2>/dev/null; echo went on")
    assert job.signal(signal.SIGTERM, 2, resumes=True).end() == (143, ["saved", "saved"])


def test_the_script_does_not_go_on_without_a_node_that_is_lost(job):
    job.start(
        "-N 2",
        "srun sh -c 'touch up$SLURM_PROCID; until [ -e go ]; do sleep 0.05; done; "
        "echo $$ >done$SLURM_PROCID'; echo went on",
    )
    wait_until((job.folder / "up1").exists)
    (lost := job.ranks.pop()).kill()
    (job.folder / "go").touch()
    lost.communicate()
    pid = wait_until(lambda: (job.folder / "done0").exists() and (job.folder / "done0").read_text())
    wait_until(lambda: not psutil.pid_exists(int(pid)))
    assert job.signal(signal.SIGTERM, 2, resumes=True).end() == (143, [])


def test_only_a_holder_of_the_jobs_key_is_heard(job, monkeypatch):
    job.start("-N 2", "echo ran", ranks=[0])
    monkeypatch.setenv(launch.JOB_KEY, job.key)
    ports = job_ports()

    def own_port():
        listening = {each.laddr.port for each in psutil.Process(job.ranks[0].pid).net_connections()}
        return next((port for port in ports if port in listening), None)

    port = wait_until(own_port)
    JobLink.to_head("127.0.0.1", port).close()
    monkeypatch.setenv(launch.JOB_KEY, "another job's")
    with pytest.raises(ConnectionError):
        JobLink.to_head("127.0.0.1", port)
    with socket.create_connection(("127.0.0.1", port)) as stranger:
        stranger.sendall(bytes(48))
        assert len(stranger.makefile("rb").read()) == 48  # its greeting, and then the end
    assert job.start("-N 2", "echo ran", ranks=[1]).end() == (0, ["ran"])


@pytest.mark.parametrize(
    "hostlist", ["n1", "n[08-10,15],login", "a[1-2],b3,a[9-11]", "r1-n[01-02],r2-n01", "n[2,1]"]
)
def test_a_list_of_nodes_keeps_its_order(hostlist):
    assert hostlist_of(names_in(hostlist)) == hostlist


def test_the_program_is_for_python_3_9_and_defines_no_name_twice():
    body = ast.parse(program(), feature_version=(3, 9)).body
    names = [each.name for each in body if isinstance(each, ast.FunctionDef | ast.ClassDef)]
    names += [
        node.id
        for each in body
        if isinstance(each, ast.Assign)
        for target in each.targets
        for node in ast.walk(target)
        if isinstance(node, ast.Name)
    ]
    assert [name for name, times in Counter(names).items() if times > 1] == []
    imported = {alias.name for each in body if isinstance(each, ast.Import) for alias in each.names}
    imported |= {each.module.split(".")[0] for each in body if isinstance(each, ast.ImportFrom)}
    assert imported <= sys.stdlib_module_names

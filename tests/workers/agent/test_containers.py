"""Jobs with an image, under a real Apptainer and under a site's own command."""

import json
import os
import re
import shutil
import signal
import subprocess
from pathlib import Path

import pytest

from keelrack.events.schema import (
    JobSubmitted,
    Place,
    PolicyChanged,
    RackRegistered,
    Run,
    SettingsChange,
    Stop,
)
from keelrack.workers.agent.containers import install_apptainer_command, with_folders
from tests.support.accounts import SYSTEM_PATH, apptainer, build_image, open_folder
from tests.support.processes import wait_until
from tests.support.ranks import is_alive
from tests.support.services import eventually
from tests.workers.agent.test_processes import EXAMPLES, ROOT, Operator, datagram_ports, job, rack

NODES_OWN = {"PATH": SYSTEM_PATH, "PYTHONPATH": "/of/the/node", "NCCL_DEBUG": "WARN"}


@pytest.fixture(scope="module")
def image():
    with open_folder() as folder:
        yield str(build_image(folder / "image"))


@pytest.fixture
def bench(open_bench):
    command = install_apptainer_command(apptainer(), open_bench.folder / "agent")
    open_bench.restart(as_owners=True, allow_root=True, container_command=command, variables=NODES_OWN)
    return open_bench


def program(path, script, shell="/bin/sh"):
    path.write_text(f"#!{shell}\n{script}\n")
    path.chmod(0o755)
    return path


def test_a_rank_in_an_image_has_its_user_variables_directory_mounts_devices_and_files(bench, image, ann):
    for name in ("work", "data", "out"):
        (bench.folder / name).mkdir()
        os.chown(bench.folder / name, ann.pw_uid, -1)
    script = """set -e; test -e /in-the-image; id -u; pwd; touch /out/made "$KEELRACK_CHECKPOINT_FILE"
        touch /data/made 2>/dev/null || echo read-only; echo /dev/*; cat "$KEELRACK_MEMBERS_FILE"
        python3 -S -c 'import json, os; print(json.dumps(dict(os.environ)))'; exit 7"""
    odd = "$(id) `id` \"'\\\n,=;"
    run = {
        "image": image,
        "submit_dir": str(bench.folder / "work"),
        "mounts": (f"{bench.folder}/data:/data:ro", f"{bench.folder}/out:/out"),
        "env": {"COLOUR": "teal", "ODD": odd, "PATH": "/bin:/of/the/job"},
    }
    uid, workdir, data, devices, members, env = bench.output_of(
        script, user=ann.pw_name, run=run
    ).splitlines()
    assert (bench.rank().exit_code, int(uid), workdir, data) == (
        7,
        ann.pw_uid,
        run["submit_dir"],
        "read-only",
    )
    assert (bench.folder / "out" / "made").stat().st_uid == ann.pw_uid
    assert set(devices.split()) == set(map(str, Path("/dev").glob("[!.]*")))
    assert json.loads(members)["job"] == "j" and bench.node.checkpoint_ago_s("j") is not None
    env = json.loads(env)
    wanted = {"FROM_THE_IMAGE": "yes", "NCCL_DEBUG": "WARN", "KEELRACK_JOB_KEY": "key", "PYTHONPATH": None}
    wanted |= run["env"] | {"CUDA_VISIBLE_DEVICES": "0,1,2,3", "KEELRACK_SET_ODD": None}
    assert {name: env.get(name) for name in wanted} == wanted


def test_root_runs_an_image_too_and_a_death_by_signal_is_told(bench, image):
    assert "inside" in bench.output_of(
        "test -e /in-the-image && echo inside; kill -9 $$", run={"image": image}
    )
    assert bench.rank().exit_code == -signal.SIGKILL


def test_the_stop_signal_comes_once_and_the_rank_has_time_to_save(bench, image, ann):
    code = """import os, signal, sys, time
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
print("up")
signal.sigwait([signal.SIGUSR1])
again = signal.sigtimedwait([signal.SIGUSR1], 0.5)
print("saved", open(os.environ["KEELRACK_STOP_FILE"]).read().count("cancelled"), again)"""
    bench.run = Run(command=("python3", "-S", "-c", code), image=image, stop_signal="USR1")
    bench.order(Place, 1, user=ann.pw_name)
    wait_until(lambda: bench.rank() and "up" in bench.log())
    bench.order(Stop, 2)
    bench.gone()
    assert bench.log() == "up\nsaved 1 None\n"


def test_an_image_file_stays_mounted_while_the_child_of_a_dead_shell_saves(bench, image):
    if not os.access("/dev/fuse", os.W_OK):
        pytest.skip("this machine cannot mount an image file")
    file, tools = bench.folder / "image.sqsh", f"{Path(apptainer()).parent}:{SYSTEM_PATH}"
    pack = [shutil.which("mksquashfs", path=tools), image, file, "-quiet", "-no-progress", "-noD", "-noF"]
    subprocess.run(pack, check=True)
    code = """import signal, time
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
print("up")
signal.sigwait([signal.SIGTERM])
time.sleep(0.5)
import argparse
print("saved")"""
    bench.run = Run(command=("sh", "-c", 'python3 -S -c "$0"; true', code), image=str(file), stop_grace_s=600)
    bench.order(Place, 1)
    wait_until(lambda: bench.rank() and "up" in bench.log())
    bench.order(Stop, 2)
    bench.gone()
    assert bench.log() == "up\nsaved\n"


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"image": "/no/such/image.sif"}, "/no/such/image.sif: "),
        ({"command": ("no-such-program",)}, "the image has no program no-such-program"),
        ({"workdir": "/no/such/folder"}, "/no/such/folder"),
        ({"mounts": ("/no/such/source:/data",)}, "/no/such/source"),
        ({"mounts": ("/a,/b",)}, "cannot mount '/a,/b'"),
        ({"command": ()}, "needs a command"),
    ],
)
def test_a_rank_that_does_not_get_into_its_image_is_refused_with_the_reason(bench, image, ann, fields, cause):
    bench.run = Run(**{"command": ("id",), "image": image} | fields)
    bench.order(Place, 1, user=ann.pw_name)
    assert cause in bench.reach("refused").error


def test_with_no_runtime_a_job_with_an_image_never_runs_on_the_node(open_bench):
    open_bench.run = Run(command=("touch", str(open_bench.folder / "ran")), image="trainer:1")
    open_bench.order(Place, 1)
    assert "--container-command" in open_bench.reach("refused").error
    assert not (open_bench.node.folder_of("j") / "fate.json").exists()


@pytest.mark.parametrize("then", ["arrives", "is stopped"])
def test_a_rank_has_not_started_while_its_image_is_pulled(open_bench, then):
    bench, pulled = open_bench, open_bench.folder / "pulled"
    script = f'echo "pulling $1 as $$"; until [ -e {pulled} ]; do sleep 0.05; done; shift; "$@"'
    bench.restart(container_command=program(bench.folder / "runtime", script))
    bench.run = Run(command=("sleep", "600"), image="trainer:1")
    bench.order(Place, 1)
    pid = int(wait_until(lambda: bench.rank() and re.search(r"pulling trainer:1 as (\d+)", bench.log()))[1])
    assert (bench.rank().phase, bench.rank().pulse) == ("waiting", None)
    if then == "arrives":
        pulled.touch()
        assert not bench.reach("running").progressed
    bench.order(Stop, 2)
    bench.gone()
    assert not is_alive(pid)


async def test_a_pull_may_outlast_the_commands_timeout_and_is_no_hang(site):
    script = f'until [ -e {site.folder}/pulled ]; do sleep 0.05; done; shift; exec "$@"'
    site.start_agents("a", container_command=program(site.folder / "runtime", script))
    await site.publish(RackRegistered(rack="r1", nodes=("a",)))
    site.start_executor()
    run = Run(command=("true",), image="trainer:1", hang_after_s=2, hang_start_s=2)
    await site.publish(
        PolicyChanged(settings=SettingsChange(command_timeout_s=3)), JobSubmitted(job="j", run=run)
    )

    async def timeout_has_passed():
        return len(await site.events("command.progressed")) > 5

    await eventually(timeout_has_passed)
    (site.folder / "pulled").touch()
    assert (await site.job_when(state="ended")).outcome == "succeeded"
    assert await site.command_types() == ["place"]


@pytest.mark.parametrize("elsewhere", [False, True])
async def test_a_job_that_a_node_refuses_fails_at_once_only_if_no_other_has_a_runtime(site, elsewhere):
    site.start_agents("b", container_command=Path("/bin/false") if elsewhere else None)
    await site.open(r1="a")
    await site.publish(RackRegistered(rack="r2", nodes=("b",)))
    await site.run_job("first", slice_size=1)  # so that the executor has heard both
    site.exit(0)
    await site.publish(JobSubmitted(job="j", exclude=("b",), run=Run(command=("true",), image="trainer:1")))
    (failed,) = await eventually(lambda: site.events("command.failed"))
    assert "no container runtime" in failed.reason
    await site.job_when(**{"state": "waiting"} if elsewhere else {"outcome": "failed"})


@pytest.mark.parametrize(
    ("image", "source"),
    [
        ("my/trainer:1", "docker://my/trainer:1"),
        ("nvcr.io#nvidia/pytorch:25.01-py3", "docker://nvcr.io/nvidia/pytorch:25.01-py3"),
        ("--help", "docker://--help"),
        ("oras://host/a", "oras://host/a"),
        ("images/a b.sif", "images/a b.sif"),
    ],
)
def test_an_images_name_means_a_registry_unless_it_is_a_path(tmp_path, image, source):
    command = install_apptainer_command(str(program(tmp_path / "an echo", r'printf "%s\n" "$@"')), tmp_path)
    assert subprocess.check_output([command, image, "id"], text=True).splitlines()[-3:] == [
        "--",
        source,
        "id",
    ]


def test_a_folder_is_mounted_unless_it_would_hide_something():
    mounts = ("/big:/work/data:ro", "/code:/app")
    assert with_folders(mounts, ["/", "/app/src", "/work", "/work/run"]) == ("/work:/work", *mounts)


def test_the_example_for_enroot_imports_once_and_passes_on_mounts_and_variables(tmp_path):
    """Enroot itself is not run: a stand-in notes how it is called."""
    stand_in = """echo "$1 $4" >> calls
        if [ $1 = import ]; then touch "$3"
        else ENROOT_ROOTFS=/; . "$3"; mounts; environ | grep -e ^COLOUR= -e ^PATH=; fi"""
    program(tmp_path / "enroot", stand_in, "/bin/bash")
    env = {"PATH": f"{tmp_path}:{SYSTEM_PATH}", "HOME": str(tmp_path), "COLOUR": "teal"}
    env |= {"KEELRACK_MOUNTS": "/a b:/data:ro\n/work:/work"}
    argv = [ROOT / "deploy" / "examples" / "run-in-enroot", "nvcr.io/nvidia/pytorch:25", "id"]
    for _ in range(2):
        assert subprocess.check_output(argv, env=env, cwd=tmp_path, text=True).splitlines() == [
            r"/a\040b /data none x-create=auto,rbind,ro",
            "/work /work none x-create=auto,rbind,rw",
            "COLOUR=teal",
        ]
    calls = (tmp_path / "calls").read_text().splitlines()
    assert calls == ["import docker://nvcr.io#nvidia/pytorch:25", "start --", "start --"]


def test_an_owners_job_in_an_image_is_swapped_hot_and_entered(open_bench, processes, image, ann):
    operator, folder = Operator(processes), open_bench.folder
    processes.directory = folder
    processes.env["PATH"] += f":{Path(apptainer()).parent}"
    del processes.env["KEELRACK_ALLOW_ROOT"]
    operator.up()
    operator.start_agents("abc")
    command = ["python3", "-S", shutil.copy(EXAMPLES / "hot_swap.py", ann.pw_dir), "--steps", 10**6]
    run = {"image": image, "env": {"PET_MASTER_PORT": str(datagram_ports(2) - 100)}}
    operator.publish(rack("r1", "abc"), job(command, 2, run, recovery="hot", user=ann.pw_name))

    def started():
        return re.findall(r"rank (\d) of 2 started as process (\d+)", operator.output())

    wait_until(lambda: operator.output().count("step 10\n") == 2)
    victim = operator.decisions("place")[0]["slices"][0]["nodes"][1]
    operator.agents[victim].kill()
    os.kill(int(dict(started())["1"]), signal.SIGKILL)
    wait_until(lambda: "from the others" in operator.output())
    assert sorted(rank for rank, _ in started()) == ["0", "1", "1"]

    script = "test -e /in-the-image && cat; id -u; pwd; echo $KEELRACK_RANK; exit 7"
    processes.env["KEELRACK_OWNER"] = ann.pw_name
    done = processes.run("exec", "train", "--rank", 1, "--", "sh", "-c", script, input="hi\n", code=7)
    assert done.stdout.split() == ["hi", str(ann.pw_uid), ann.pw_dir, "1"]

"""The systemd units, the compose file and the Dockerfile, under their own validators where there are any."""

import json
import os
import re
import shutil
import subprocess
import tomllib

from tests.support.deployment import DEPLOY, configure
from tests.support.tools import tool


def output_of(*argv, **options):
    done = subprocess.run(argv, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done


def test_systemd_finds_nothing_wrong_with_the_units(tmp_path):
    for unit in (DEPLOY / "systemd").glob("keelrack-*"):
        # It looks for the programs, which are not installed here. test_services.py runs them.
        text = unit.read_text().replace("/opt/keelrack/bin/keelrack", "true").replace("=nats-server", "=true")
        (tmp_path / unit.name).write_text(text.replace("/bin/kill", "true"))
    units = list(tmp_path.iterdir())
    done = output_of(tool("systemd-analyze"), "verify", *units)
    assert len(units) == 8
    assert [line for line in done.stderr.splitlines() if "keelrack" in line] == []  # a bad key only warns


def test_systemd_would_create_the_users_that_the_units_name(tmp_path):
    argv = [tool("systemd-sysusers"), "--dry-run", f"--root={tmp_path}", DEPLOY / "systemd" / "sysusers.conf"]
    created = set(re.findall(r"Creating user '?([\w-]+)", output_of(*argv).stderr))
    units = "".join(unit.read_text() for unit in (DEPLOY / "systemd").glob("*.service"))
    assert created == set(re.findall(r"(?:\nUser=|--run-as )([\w-]+)", units))


def test_compose_accepts_its_file_and_finds_what_configure_wrote(tmp_path):
    shutil.copy(DEPLOY / "compose.yaml", tmp_path)
    assert configure(tmp_path / "site", "nats-1", "nats-2", "nats-3").returncode == 0
    argv = [tool("docker-compose"), "--profile", "cli", "config", "--format", "json"]
    services = json.loads(output_of(*argv, cwd=tmp_path).stdout)["services"]
    mounts = [mount for service in services.values() for mount in service["volumes"]]
    assert all(os.path.exists(mount["source"]) for mount in mounts if mount["type"] == "bind")
    assert {port["host_ip"] for each in services.values() for port in each.get("ports", [])} == {"127.0.0.1"}
    for service in (each for each in services.values() if "build" in each):
        assert service["environment"]["KEELRACK_TLS_CA"] in [mount["target"] for mount in service["volumes"]]


def test_the_image_gets_every_folder_that_the_package_is_built_from():
    project = tomllib.loads((DEPLOY.parent / "pyproject.toml").read_text())
    needed = {path.split("/")[0] for path in project["tool"]["setuptools"]["package-dir"].values()}
    needed |= {"pyproject.toml", "constraints.txt", project["project"]["readme"]}
    copies = re.findall(r"^COPY (?!--from)(.+) \S+$", (DEPLOY / "Dockerfile").read_text(), re.MULTILINE)
    let_through = re.findall(r"^!(.+)", (DEPLOY / "Dockerfile.dockerignore").read_text(), re.MULTILINE)
    assert {name for copy in copies for name in copy.split()} == set(let_through) == needed

"""Real Unix users, and a tiny container image that they can run. Both need root."""

import os
import pwd
import re
import secrets
import shutil
import subprocess
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest

from tests.support.processes import wait_until
from tests.support.ranks import kill_ranks_under
from tests.support.tools import give_up

# The tests' own Python may lie in a home directory that is closed to other users.
SYSTEM_PYTHON = "/usr/bin/python3"
SYSTEM_PATH = "/usr/bin:/bin"
_PROGRAMS = ("sh", "bash", "env", "cat", "id", "sleep", "touch", "mkdir", "rm", "python3")


@contextmanager
def open_folder():
    """A temporary folder that every user can pass through, unlike `tmp_path`."""
    if os.geteuid() != 0:
        pytest.skip("only root can run ranks as other users")
    with tempfile.TemporaryDirectory(prefix="keelrack-") as name:
        os.chmod(name, 0o755)
        try:
            yield Path(name)
        finally:
            kill_ranks_under(Path(name))


@contextmanager
def unix_users(count):
    """New users, as `pwd` describes them. Each has a closed home, and all are also in one more group."""
    group = f"keel{secrets.token_hex(4)}"
    with open_folder() as homes, ExitStack() as undo:
        _change_accounts("groupadd", group)
        undo.callback(_change_accounts, "groupdel", group)
        names = [f"{group}-{index}" for index in range(count)]
        for name in names:
            _change_accounts("useradd", "--create-home", "--home-dir", homes / name, "--groups", group, name)
            undo.callback(_change_accounts, "userdel", "--force", name)
            (homes / name).chmod(0o700)
        yield [pwd.getpwnam(name) for name in names]


def _change_accounts(*argv):
    """It is tried again while another test has locked the files, which gives 1 or 10."""

    def is_done():
        done = subprocess.run(argv, capture_output=True, text=True, env={"PATH": f"/usr/sbin:{SYSTEM_PATH}"})
        assert done.returncode in (0, 1, 10), done.stderr
        return done.returncode == 0

    wait_until(is_done)


def apptainer():
    prefix = os.environ.get("KEELRACK_APPTAINER_TOOLS") or f"/var/tmp/keelrack-apptainer-{os.getuid()}"
    found = shutil.which("apptainer", path=f"{prefix}/bin") or shutil.which("apptainer")
    return found or give_up("apptainer is not installed; see .ci/install-apptainer")


def build_image(root, more_programs=()):
    """Make `root` an image with this system's shells and Python. Only there does /in-the-image exist."""
    if not os.path.exists(SYSTEM_PYTHON):
        give_up(f"{SYSTEM_PYTHON} is not installed")
    for name in ("usr/bin", "etc", "tmp", "var/tmp", "proc", "sys", "dev", ".singularity.d/env"):
        (root / name).mkdir(parents=True)
    (root / "bin").symlink_to("usr/bin")
    for name in ("etc/passwd", "etc/group", "in-the-image"):
        (root / name).touch()
    (root / ".singularity.d/env/90-environment.sh").write_text("export COLOUR=grey FROM_THE_IMAGE=yes\n")
    ask = [SYSTEM_PYTHON, "-c", "import os; print(os.path.dirname(os.__file__))"]
    library = Path(subprocess.check_output(ask, text=True).strip())
    unused = shutil.ignore_patterns("test", "config-*", "lib2to3", "pydoc_data", "site*", "unittest", "xml*")
    shutil.copytree(library, root / library.relative_to("/"), ignore=unused, ignore_dangling_symlinks=True)
    programs = [shutil.which(name, path=SYSTEM_PATH) for name in (*_PROGRAMS, *more_programs)]
    for program in programs:
        shutil.copy(program, root / "usr/bin")
    needs = subprocess.check_output(["ldd", *programs, *library.glob("lib-dynload/_hash*")], text=True)
    for path in set(re.findall(r"(/\S+) \(0x", needs)):
        (root / path[1:]).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(path, root / path[1:])
    return root

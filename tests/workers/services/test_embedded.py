"""Finding nats-server, and running one that is private and cannot be left behind."""

import os
import socket
import stat
import subprocess
import sys

import psutil
import pytest

from keelrack.events import encode
from keelrack.events.errors import BadInput, KeelrackError
from keelrack.events.jetstream.endpoint import LocalServer, card_path, find_local_server
from keelrack.workers.hosting.embedded import binary
from keelrack.workers.hosting.embedded.binary import can_sync, find_nats_server
from keelrack.workers.hosting.embedded.server import embedded_server
from tests.support.processes import wait_until

OWNER = """
import sys, pathlib, time
from keelrack.workers.hosting.embedded.server import embedded_server
with embedded_server(pathlib.Path(sys.argv[1])) as server:
    print(server.process.pid, flush=True)
    time.sleep(60)
"""

# Stands for a machine whose package lists are empty, as a fresh container's are.
APT_GET = """#!/bin/sh
case "$*" in
    indextargets*) echo http://mirror.invalid/debian-security/ http://mirror.invalid/debian/ ;;
    *Dir::State::Lists=*update) : > updated ;;
    *Dir::State::Lists=*download*) test -e updated && /bin/cat sources.list > nats-server_1_all.deb; : ;;
    *) echo "E: Unable to locate package nats-server" >&2; exit 100 ;;
esac
"""
DPKG = """#!/bin/sh
/bin/mkdir -p "$3/usr/sbin"
{ echo '#!/bin/sh'; echo 'echo v2.10.27; exit'; /bin/cat "$2"; } > "$3/usr/sbin/nats-server"
/bin/chmod +x "$3/usr/sbin/nats-server"
"""


@pytest.fixture
def bare_machine(tmp_path, monkeypatch):
    """No nats-server anywhere. Gives a function that installs a script."""
    monkeypatch.delenv("KEELRACK_NATS_SERVER", raising=False)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(binary, "_SYSTEM_DIRECTORIES", str(tmp_path / "sbin"))
    monkeypatch.setattr(binary, "_systems", lambda: ["linuxmint", "ubuntu"])

    def install(name, text):
        (tmp_path / name).write_text(text)
        (tmp_path / name).chmod(0o755)
        return tmp_path / name

    return install


def test_the_variable_comes_before_the_path_and_must_be_right(bare_machine, monkeypatch):
    assert bare_machine("nats-server", "") == find_nats_server()
    monkeypatch.setenv("KEELRACK_NATS_SERVER", str(chosen := bare_machine("other", "")))
    assert find_nats_server() == chosen
    monkeypatch.setenv("KEELRACK_NATS_SERVER", "/nowhere")
    with pytest.raises(BadInput, match="KEELRACK_NATS_SERVER"):
        find_nats_server()


def test_the_distributions_package_is_unpacked_once_and_said_so(bare_machine, tmp_path):
    bare_machine("apt-get", APT_GET)
    bare_machine("dpkg", DPKG)
    said = []
    assert can_sync(find_nats_server(said.append))
    assert find_nats_server(said.append) == tmp_path / "cache" / "keelrack" / "nats-server"
    assert len(said) == 1 and os.listdir(tmp_path / "cache" / "keelrack") == ["nats-server"]


def test_real_work_gets_a_server_that_can_sync_if_there_is_any_way(bare_machine, monkeypatch):
    old = bare_machine("nats-server", "#!/bin/sh\necho nats-server: v2.9.10")
    monkeypatch.setattr(binary, "_systems", lambda: ["debian", "bookworm"])
    bare_machine("apt-get", "#!/bin/sh\necho 'E: no network' >&2; exit 100")
    said = []
    assert find_nats_server(said.append, syncing=True) == old and "no network" in said[-1]
    bare_machine("apt-get", APT_GET)
    bare_machine("dpkg", DPKG)
    fetched = find_nats_server(print, syncing=True)
    assert can_sync(fetched) and "http://mirror.invalid/debian/ trixie main" in fetched.read_text()
    assert find_nats_server(print) == old


@pytest.mark.parametrize(("executor", "syncs"), [("simulated", False), ("none", True), ("agents", True)])
def test_up_syncs_each_write_when_real_work_can_run(processes, cluster_program, tmp_path, executor, syncs):
    processes.env["KEELRACK_NATS_SERVER"] = str(cluster_program)
    options = ("--dir", tmp_path / "data", "--port", 0, "--gateway-port", 0)
    processes.start("up", "--executor", executor, *options).wait_for("Keelrack is up")
    assert ("sync_interval: always" in (tmp_path / "data" / "nats" / "server.conf").read_text()) == syncs


def test_otherwise_the_one_command_is_named(bare_machine, monkeypatch):
    bare_machine("apt-get", "#!/bin/sh\necho 'E: no network' >&2; exit 100")
    with pytest.raises(KeelrackError, match=r"no network.*apt-get install nats-server"):
        find_nats_server(print)
    monkeypatch.setattr(binary, "_systems", lambda: ["darwin"])
    with pytest.raises(KeelrackError, match="brew install nats-server"):
        find_nats_server()


def test_it_listens_on_loopback_and_keeps_its_token_to_itself(tmp_path):
    with embedded_server(tmp_path / 'a "b" $c', secured=True) as server:
        process = psutil.Process(server.process.pid)
        assert [tuple(each.laddr) for each in process.net_connections()] == [("127.0.0.1", server.port)]
        assert server.token not in " ".join(process.cmdline())
        assert stat.S_IMODE(server.log.parent.stat().st_mode) == 0o700
        assert find_local_server(f"localhost:{server.port}").token == server.token
        assert find_local_server(f"nats://elsewhere.invalid:{server.port}") is None
    assert server.process.poll() is not None and find_local_server(server.url) is None


def test_the_token_of_a_dead_owner_is_sent_to_nobody():
    with subprocess.Popen(["true"]) as ended:
        ended.wait()
    card_path(1).parent.mkdir(parents=True, exist_ok=True)
    for pid, is_found in ((os.getpid(), True), (ended.pid, False)):
        card_path(1).write_bytes(encode(LocalServer(pid, "", "token")))
        assert bool(find_local_server("nats://127.0.0.1:1")) == is_found


def test_it_does_not_outlive_a_killed_owner(tmp_path):
    with subprocess.Popen([sys.executable, "-c", OWNER, tmp_path], stdout=subprocess.PIPE) as owner:
        server = psutil.Process(int(owner.stdout.readline()))
        owner.kill()

    def gone():
        try:
            return server.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    assert wait_until(gone)


def test_a_busy_port_and_a_busy_directory_are_named(tmp_path, monkeypatch):
    monkeypatch.setattr("keelrack.workers.hosting.embedded.server._LOCK_TIMEOUT_S", 0.1)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        with pytest.raises(KeelrackError, match=f"port {port} is in use"), embedded_server(tmp_path, port):
            pass
    with (
        embedded_server(tmp_path),
        pytest.raises(KeelrackError, match="another Keelrack"),
        embedded_server(tmp_path),
    ):
        pass

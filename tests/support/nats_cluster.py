"""Real nats-servers from a configuration of the test's own: one alone, or three as a cluster."""

import socket
from contextlib import ExitStack, contextmanager, suppress

import httpx

from keelrack.workers.hosting.embedded.binary import find_nats_server
from keelrack.workers.hosting.embedded.server import start_tethered, stop_tethered
from tests.support.processes import free_port, free_ports, wait_until, web_client


class Server:
    """`process` may be killed, and `start` called again."""

    def __init__(self, directory, settings="", program=None):
        directory.mkdir()
        self.directory = directory
        self.port = free_port()
        self.url = f"nats://127.0.0.1:{self.port}"
        self.process = None
        self._program = program or find_nats_server()
        (directory / "server.conf").write_text(f'listen: "127.0.0.1:{self.port}"\n{settings}\n')

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        stop_tethered(self.process)

    def start(self):
        if self.process:
            stop_tethered(self.process)
        with (self.directory / "server.log").open("ab") as log:
            self.process = start_tethered([self._program, "-c", "server.conf"], self.directory, log.fileno())
        wait_until(self._listens)

    def _listens(self):
        assert self.process.poll() is None, (self.directory / "server.log").read_text()
        with suppress(OSError), socket.create_connection(("127.0.0.1", self.port)):
            return True
        return False


JETSTREAM = 'jetstream { store_dir: "store" }'


@contextmanager
def three_servers(directory, program):
    """By name: n0, n1 and n2."""
    free = free_ports(6)
    ports, monitors = free[:3], free[3:]
    routes = ", ".join(f'"nats://127.0.0.1:{port}"' for port in ports)
    with ExitStack() as stack:
        servers = {}
        for number, port in enumerate(ports):
            name = f"n{number}"
            cluster = f'cluster {{ name: test, listen: "127.0.0.1:{port}", routes: [{routes}] }}'
            settings = f'server_name: {name}\nhttp: "127.0.0.1:{monitors[number]}"\n{JETSTREAM}\n{cluster}'
            servers[name] = stack.enter_context(Server(directory / name, settings, program))
        form_cluster(servers, monitors)
        yield servers


def form_cluster(servers, monitors):
    """Waits until the leader counts all of `servers`, which are by name, as members.

    New 2.10 servers that start together sometimes leave one out for good, although all are healthy.
    The remedy is the runbook's: start that one again.
    """

    def members():
        with suppress(httpx.TransportError), web_client() as client:
            for name, port in zip(servers, monitors, strict=True):
                group = client.get(f"http://127.0.0.1:{port}/jsz").json().get("meta_cluster", {})
                if group.get("leader") == name:
                    return {name, *(replica["name"] for replica in group.get("replicas", ()))}
        return set()

    for name in servers.keys() - wait_until(members):
        servers[name].start()
    wait_until(lambda: members() == servers.keys())

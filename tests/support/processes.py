"""`keelrack` commands as real processes."""

import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import ExitStack

import httpx

PATIENCE_S = 60
KEELRACK = [sys.executable, "-m", "keelrack"]


def free_ports(count):
    """All are held at once, so that none comes twice."""
    with ExitStack() as stack:
        listeners = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [listener.getsockname()[1] for listener in listeners]


def free_port():
    return free_ports(1)[0]


def web_client(**options):
    """For plain HTTP on loopback. Loading the CAs' certificates would cost more than many requests."""
    return httpx.Client(verify=False, trust_env=False, timeout=PATIENCE_S, **options)


def get(port, path, **options):
    with web_client() as web:
        return web.get(f"http://127.0.0.1:{port}{path}", **options)


def wait_until(probe, timeout_s=PATIENCE_S):
    """Call `probe` until it gives something true, and return that."""
    deadline = time.monotonic() + timeout_s
    while not (result := probe()):
        assert time.monotonic() < deadline, f"{probe} stayed false for {timeout_s} s"
        time.sleep(0.03)
    return result


class Process(subprocess.Popen):
    """A running command, with its standard output and error in one file."""

    def __init__(self, argv, log, **options):
        self.log = log
        with log.open("wb") as output:
            super().__init__(argv, stdin=subprocess.DEVNULL, stdout=output, stderr=output, **options)

    @property
    def output(self):
        return self.log.read_text(errors="replace")

    def wait_for(self, text, times=1):
        def printed():
            ended = self.poll() is not None
            found = self.output.count(text) >= times
            assert found or not ended, f"it ended without printing {text!r}:\n{self.output}"
            return found

        wait_until(printed)

    def stop(self):
        """SIGTERM, and the exit code."""
        self.terminate()
        self.send_signal(signal.SIGCONT)
        try:
            return self.wait(20)
        except subprocess.TimeoutExpired:
            self.kill()
            return self.wait()


class Processes:
    """Commands run in `directory` with `env`."""

    def __init__(self, directory):
        self.directory = directory
        self.env = dict(os.environ)
        self._started = []

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.stop_all()

    def start(self, *args):
        log = self.directory / f"{args[0]}-{len(self._started)}.log"
        process = Process([*KEELRACK, *map(str, args)], log, cwd=self.directory, env=self.env)
        self._started.append(process)
        return process

    def run(self, *args, input=None, code=0):
        """Run a command to its end, and check its exit code."""
        argv = [*KEELRACK, *map(str, args)]
        done = subprocess.run(
            argv,
            cwd=self.directory,
            env=self.env,
            input=input or "",
            capture_output=True,
            text=True,
            timeout=120,
        )
        assert done.returncode == code and "Traceback" not in done.stderr, done.stdout + done.stderr
        return done

    def stop_all(self):
        for process in reversed(self._started):
            process.stop()

"""Stands in for the kubelets: runs each pod's commands and hooks as local processes, and serves their output.

Mounts become folders, every rank's address becomes loopback, and the process id of the rank's command takes
the place of a container's 1. A node that is `silent` has its pods killed and reports nothing more.
"""

import contextlib
import json
import os
import re
import signal
import ssl
import subprocess
import threading
import time
from datetime import UTC, datetime
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qs, parse_qsl, urlsplit

from tests.support.kubernetes import Admin, environment, expand, node_of, path_of
from tests.support.kubernetes_exec import serve_exec

MOUNTS = re.compile(r"/run/keelrack|/etc/keelrack-stop|/etc/keelrack")
ADDRESS = re.compile(r"rank-\d+\.[a-z0-9-]+")
PROBE_EVERY_S = 1.1  # conditions are timed to the second


def stamp(time_s, precision="seconds"):
    return datetime.fromtimestamp(time_s, UTC).isoformat(timespec=precision).replace("+00:00", "Z")


class LocalPod:
    def __init__(self, admin, manifest, root):
        self.admin, self.manifest, self.root = admin, manifest, root / manifest["metadata"]["uid"]
        self.container = manifest["spec"]["containers"][0]
        self.output, self.process, self.pre_stop, self.kill_at = [], None, None, None
        self.ready, self.probed_s, self.ended, self.commands = None, 0, False, []
        for folder in ("run/keelrack", "etc/keelrack", "etc/keelrack-stop"):
            (self.root / folder).mkdir(parents=True)
        self.message = Path(self.local(self.container["terminationMessagePath"]))
        self.message.touch()

    def local(self, text):
        return ADDRESS.sub("127.0.0.1", MOUNTS.sub(lambda found: f"{self.root}{found[0]}", text))

    def hook(self, handler):
        shell, flag, script, name, folder, leader, *rest = map(self.local, handler["exec"]["command"])
        assert leader == "1"
        return [shell, flag, script, name, folder, str(self.process.pid), *rest]

    def sync(self, pod, files):
        if "deletionTimestamp" in pod["metadata"]:
            self.terminate(pod["metadata"]["deletionGracePeriodSeconds"])
        elif not self.ended:
            self.refresh(pod, files)
            if self.process is None:
                self.start()
        if self.process and not self.ended:
            if self.process.poll() is not None:
                self.report_exit()
            elif time.time() > self.probed_s + PROBE_EVERY_S:
                self.probe()
        if "deletionTimestamp" in pod["metadata"] and (self.ended or self.process is None):
            self.admin.remove(pod)

    def refresh(self, pod, files):
        """A kubelet does this only until the pod is being deleted."""
        contents, annotations = {}, pod["metadata"]["annotations"]
        for volume in pod["spec"]["volumes"]:
            for item in volume.get("downwardAPI", {}).get("items", ()):
                name = item["fieldRef"]["fieldPath"].split("'")[1]
                contents[f"etc/keelrack-stop/{item['path']}"] = annotations.get(name, "")
        if "members.json" in files:
            contents["etc/keelrack/members.json"] = self.local(files["members.json"])
        for path, text in contents.items():
            (self.root / "new").write_text(text)
            (self.root / "new").rename(self.root / path)

    def start(self):
        variables = {name: self.local(value) for name, value in environment(self.manifest).items()}
        given = {"PATH": os.environ["PATH"], "KUBERNETES_SERVICE_HOST": "127.0.0.1"}
        self.env = {**given, **variables, **self.admin.secrets_of(self.manifest)}
        self.process = subprocess.Popen(
            [expand(word, variables) for word in self.container["command"]],
            env=self.env,
            cwd=self.root,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        threading.Thread(target=self.collect, daemon=True).start()
        self.admin.start(self.manifest)

    def collect(self):
        with self.process.stdout:
            for line in self.process.stdout:
                self.output.append((time.time(), line.decode()))

    def probe(self):
        self.probed_s = time.time()
        command = [expand(word, {}) for word in self.hook(self.container["readinessProbe"])]
        ready = subprocess.run(command, capture_output=True, check=False).returncode == 0
        if ready != self.ready:
            self.ready = ready
            change = {
                "type": "ContainersReady",
                "status": str(ready),
                "lastTransitionTime": stamp(time.time()),
            }
            self.admin.set_status(self.manifest, "Running", conditions=[change])

    def terminate(self, grace_s):
        if self.process and not self.ended and self.pre_stop is None:
            self.pre_stop = subprocess.Popen(self.hook(self.container["lifecycle"]["preStop"]))
            self.kill_at = time.time() + grace_s
        elif self.kill_at and time.time() > self.kill_at:
            self.kill()

    def report_exit(self):
        self.kill()
        self.ended, code = True, self.process.returncode
        exited = {"exitCode": code if code >= 0 else 128 - code, "message": self.message.read_text()}
        self.admin.set_status(self.manifest, "Failed" if code else "Succeeded", {"terminated": exited})

    def kill(self):
        if self.process and not self.ended:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.process.pid, signal.SIGKILL)
            self.process.wait()
        for process in filter(None, (self.pre_stop, *self.commands)):
            process.kill()
            process.wait()

    def text(self):
        return "".join(text for _, text in self.output)


class Kubelets:
    def __init__(self, kube, root):
        self.kube, self.root = kube, root
        self.pods, self.silent = {}, set()
        self.closing, self.error = threading.Event(), None
        self.server = ThreadingHTTPServer(("127.0.0.1", 0), self.handler())
        context, certificate = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), kube.control_plane.certificate
        context.load_cert_chain(certificate, certificate.with_suffix(".key"))
        self.server.socket = context.wrap_socket(self.server.socket, server_side=True)
        poll_s = 0.05  # how soon it sees a shutdown
        serving = threading.Thread(target=self.server.serve_forever, args=[poll_s])
        self.threads = [serving, threading.Thread(target=self.run)]

    def __enter__(self):
        for thread in self.threads:
            thread.start()
        return self

    def __exit__(self, *_):
        self.closing.set()
        self.server.shutdown()
        for thread in self.threads:
            thread.join()
        self.server.server_close()
        for pod in self.pods.values():
            pod.kill()
        if self.error:
            raise self.error

    def add_rack(self, rack, size):
        self.kube.add_rack(rack, size)
        status = {
            "addresses": [{"type": "InternalIP", "address": "127.0.0.1"}],
            "daemonEndpoints": {"kubeletEndpoint": {"Port": self.server.server_port}},
        }
        for index in range(1, size + 1):
            self.kube.patch(path_of("Node", f"{rack}-n{index}") + "/status", {"status": status})

    def lose(self, node):
        self.silent.add(node)
        self.kube.set_conditions(node, Ready="Unknown")

    def of(self, pod):
        return self.pods[pod["metadata"]["uid"]]

    def output(self, pod):
        return self.of(pod).text() if pod["metadata"]["uid"] in self.pods else ""

    def stop_file(self, pod):
        return json.loads((self.of(pod).root / "run/keelrack/stop.json").read_text())

    def run(self):
        admin = Admin(self.kube.control_plane)
        with admin.http:
            try:
                while not self.closing.wait(0.1):
                    self.sync(admin)
            except Exception as error:
                self.error = error

    def sync(self, admin):
        pods = admin.items("Pod")
        records = {each["metadata"]["name"]: each["data"] for each in admin.items("ConfigMap")}
        for pod in pods:
            uid = pod["metadata"]["uid"]
            if uid not in self.pods:
                self.pods[uid] = LocalPod(admin, pod, self.root)
            if node_of(pod) in self.silent:
                self.pods[uid].kill()
                self.pods[uid].ended = True
            else:
                self.pods[uid].sync(pod, records[pod["metadata"]["labels"]["keelrack/key"]])

    def handler(self):
        kubelets = self

        class Handler(BaseHTTPRequestHandler):
            def pod(self):
                name = urlsplit(self.path).path.split("/")[3]
                pods = reversed(list(kubelets.pods.values()))
                return next(each for each in pods if each.manifest["metadata"]["name"] == name)

            def do_POST(self):
                if node_of(self.pod().manifest) in kubelets.silent:
                    self.send_error(500, "the node is down")
                    return
                self.wfile.write(
                    b"HTTP/1.1 101 Switching Protocols\r\nConnection: Upgrade\r\nUpgrade: SPDY/3.1\r\n"
                    b"X-Stream-Protocol-Version: v4.channel.k8s.io\r\n\r\n"
                )
                with contextlib.suppress(OSError):
                    query = parse_qs(urlsplit(self.path).query, keep_blank_values=True)
                    serve_exec(self.connection, query, self.pod())

            def do_GET(self):
                pod, query = self.pod(), dict(parse_qsl(urlsplit(self.path).query))
                lines = pod.output[-int(query.get("tailLines", 0)) :]
                since_s = datetime.fromisoformat(query.get("sinceTime", stamp(0))).timestamp()
                body = "".join(f"{stamp(at, 'microseconds')} {text}" for at, text in lines if at >= since_s)
                self.send_response(500 if node_of(pod.manifest) in kubelets.silent else 200)
                self.end_headers()
                self.wfile.write(body.encode())

            def log_message(self, *_):
                pass

        return Handler

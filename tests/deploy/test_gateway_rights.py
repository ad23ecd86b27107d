"""Logs over HTTP, posted notices and feed positions, with the NATS permissions of a real site."""

import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import httpx

from keelrack.events.client import Client
from tests.support.deployment import Deployment
from tests.support.processes import Processes, free_port, wait_until
from tests.support.units import Host, unit


def test_the_gateway_may_do_all_that_it_offers(production_nats, tmp_path):
    posts = []

    class Receiver(BaseHTTPRequestHandler):
        def do_POST(self):
            posts.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response(204)
            self.end_headers()

    with (
        Deployment(tmp_path / "site", production_nats, "prod", ["ann"]) as deployment,
        Processes(tmp_path) as processes,
        HTTPServer(("127.0.0.1", 0), Receiver) as receiver,
    ):
        threading.Thread(target=receiver.handle_request, daemon=True).start()
        host, port = Host(deployment, processes), free_port()
        url = f"http://127.0.0.1:{receiver.server_port}"
        host.start_cluster(["n1"])
        host.start(*unit("gateway")[0], "--port", port, "--notify-url", url).wait_for("gateway listening")
        host.run("user-ann", "submit", "--name", "a", "--wait", "--", "echo", "hello")
        wait_until(lambda: posts)
        token = deployment.env("user-ann")["KEELRACK_USER_TOKEN"]
        logs = httpx.get(f"http://127.0.0.1:{port}/v1/logs/a", auth=("", token), timeout=60, trust_env=False)
        assert '"text":"hello"' in logs.text

        # A user reads a mirror of the notices, where a position has to mean the same.
        ann = deployment.endpoint("user-ann")
        access = {name: getattr(ann, name) for name in ("user", "password", "tls_ca", "owner")}
        with Client(ann.url, ann.cluster, **access) as client:
            assert next(client.feed(type="job_ended")).position == posts[0]["position"]

"""One replica of an HTTP service. Usage: replica_service.py FOLDER [HOST]

It takes a second to load, as a model would take minutes. Then it puts its address in FOLDER, where a load
balancer could find it, and only then reports progress. Under `--max-disrupted`, that is what lets a drain
go on to the next replica. docs/jobs/commands.md shows how to submit it.
"""

import os
import sys
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from keelrack import rank

folder, host = Path(sys.argv[1]), sys.argv[2] if len(sys.argv) > 2 else "127.0.0.1"
job, node = os.environ["KEELRACK_JOB"], os.environ["KEELRACK_NODE"]


class Handler(BaseHTTPRequestHandler):
    def do_GET(self) -> None:
        self.send_response(200)
        self.end_headers()
        self.wfile.write(f"{job} {node}".encode())


time.sleep(1)
with ThreadingHTTPServer((host, 0), Handler) as server:
    (folder / f".{job}").write_text(f"http://{host}:{server.server_port}")
    (folder / f".{job}").replace(folder / job)
    server.timeout = 1
    while not rank.stop_requested():
        rank.heartbeat()
        server.handle_request()

"""The kubelet's end of an exec, as far as the API server uses it: the frames of SPDY, with a local process.

The streams are told apart by the order in which they are opened. A hang-up ends no process.
"""

import contextlib
import json
import os
import select
import struct
import subprocess
import termios
import zlib

SYN_STREAM, SYN_REPLY, PING, FIN = 1, 2, 6, 1
CONTROL = 0x80030000
STREAMS = ("input", "output", "error", "tty")  # after the one for the exit status


class Frames:
    def __init__(self, connection):
        self.connection, self.headers = connection, zlib.compressobj()

    def send(self, head, data=b"", flags=0):
        self.connection.sendall(struct.pack(">II", head, flags << 24 | len(data)) + data)

    def receive(self):
        head, size = struct.unpack(">II", self.read(8))
        data = self.read(size & 0xFFFFFF)
        if head == CONTROL | SYN_STREAM:
            no_headers = self.headers.compress(bytes(4)) + self.headers.flush(zlib.Z_SYNC_FLUSH)
            self.send(CONTROL | SYN_REPLY, data[:4] + no_headers)
        elif head == CONTROL | PING:
            self.send(head, data)
        return head, size >> 24, data

    def read(self, size):
        data = b""
        while len(data) < size:
            if not (more := self.connection.recv(size - len(data))):
                raise ConnectionResetError
            data += more
        return data


def serve_exec(connection, query, pod):
    frames, ids = Frames(connection), {}
    wanted = ["status", *(name for name in STREAMS if name in query)]
    while len(ids) < len(wanted):
        head, _, data = frames.receive()
        if head == CONTROL | SYN_STREAM:
            ids[wanted[len(ids)]] = int.from_bytes(data[:4], "big")
    with contextlib.ExitStack() as files:
        if "tty" in ids:
            ours, theirs = os.openpty()
            inlet = files.enter_context(open(ours, "r+b", buffering=0))
            streams = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
        else:
            streams = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        process = subprocess.Popen(query["command"], env=pod.env, cwd=pod.root, bufsize=0, **streams)
        pod.commands.append(process)
        if "tty" in ids:
            os.close(theirs)
            outputs = {inlet: ids["output"]}
        else:
            inlet, out, err = map(files.enter_context, (process.stdin, process.stdout, process.stderr))
            outputs = {out: ids["output"], err: ids.get("error")}
        relay(frames, ids, inlet, outputs)
        status = {"status": "Success"}
        if code := process.wait():
            causes = [{"reason": "ExitCode", "message": str(code if code > 0 else 128 - code)}]
            status = {"status": "Failure", "reason": "NonZeroExitCode", "details": {"causes": causes}}
    frames.send(ids["status"], json.dumps(status).encode())
    for stream in ids.values():
        frames.send(stream, flags=FIN)
    while True:  # until the API server hangs up
        frames.receive()


def relay(frames, ids, inlet, outputs):
    typed, last, connection = b"", False, frames.connection
    os.set_blocking(inlet.fileno(), False)
    while outputs:
        patience_s = 0 if connection.pending() else None
        readable, writable, _ = select.select(
            [connection, *outputs], [inlet] if typed else [], [], patience_s
        )
        if connection in readable or connection.pending():
            head, flags, data = frames.receive()
            if head == ids.get("input"):
                typed, last = typed + data, last or flags & FIN
            elif head == ids.get("tty") and data:
                size = json.loads(data)
                termios.tcsetwinsize(inlet, (size["Height"], size["Width"]))
        if writable:
            try:
                typed = typed[inlet.write(typed) or 0 :]
            except BrokenPipeError:
                typed = b""
        if last and not typed and "tty" not in ids:
            inlet.close()
        for output in outputs.keys() & readable:
            data = b""
            with contextlib.suppress(OSError):  # a terminal ends with an error
                data = output.read(32768)
            if data == b"":
                del outputs[output]
            elif data and outputs[output]:
                frames.send(outputs[output], data)

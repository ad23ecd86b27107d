"""What an agent answers when it is asked for a job's output. A user is shown only their own runs."""

import msgspec
from nats.aio.msg import Msg

from keelrack.events.codec import encode
from keelrack.events.jetstream.log_requests import asker_of, goes_to_an_inbox
from keelrack.workers.agent import logfiles
from keelrack.workers.agent.node import Node
from keelrack.workers.runtime.logs.protocol import FindLogs, Piece, ReadLog


def find_logs(node: Node, message: Msg) -> bytes | None:
    folder, user = node.folder_of(msgspec.json.decode(message.data, type=FindLogs).job), asker_of(message)
    logs = [log for log in logfiles.logs_in(folder, node.name) if logfiles.may_read(user, folder, log)]
    return encode(logs) if logs and goes_to_an_inbox(message) else None


def read_log(node: Node, message: Msg) -> bytes | None:
    if not goes_to_an_inbox(message):
        return None
    request = msgspec.json.decode(message.data, type=ReadLog)
    folder = node.folder_of(request.job)
    if not logfiles.may_read(asker_of(message), folder, request.log):
        return msgspec.msgpack.encode(Piece(position=request.position))
    return msgspec.msgpack.encode(logfiles.read(folder, request))

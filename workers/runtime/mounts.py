"""Reads an entry of `run.mounts`."""

import re
from pathlib import PurePosixPath
from typing import NamedTuple

from keelrack.events.errors import BadInput

_MOUNT = re.compile(r"(/[^:,\n\0]*)(?::(/[^:,\n\0]*)(?::(ro|rw))?)?")


class Mount(NamedTuple):
    source: PurePosixPath
    target: PurePosixPath
    read_only: bool


def read_mount(text: str) -> Mount:
    if found := _MOUNT.fullmatch(re.sub("/+", "/", text)):
        source, target = PurePosixPath(found[1]), PurePosixPath(found[2] or found[1])
        if ".." not in (*source.parts, *target.parts):
            return Mount(source, target, found[3] == "ro")
    raise BadInput(
        f"cannot mount {text!r}: write SOURCE[:TARGET[:ro]], with absolute paths that hold no : or , or .."
    )

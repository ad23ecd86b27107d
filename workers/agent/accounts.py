"""The Unix accounts that ranks run under, and the care that an agent needs around them when it is root.

The agent's folders stay root's. An owner is handed single files in them, which they can fill but cannot
replace by links. Whatever path a job names is looked up and entered with the owner's rights.
"""

import os
import pwd
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal

from keelrack.events.errors import KeelrackError

# What a refused job needs. Agents offer the first two or not, and none can offer a `correction` of the job.
Need = Literal["root", "runtime", "correction"]


class CannotRun(KeelrackError):
    """This node cannot run the job. The text says why, and what to do."""

    def __init__(self, reason: str, needs: Need | None = None) -> None:
        super().__init__(reason)
        self.needs = needs


def account_for(owner: str | None, allow_root: bool) -> str | None:
    """The account under which a root agent runs this owner's ranks. None is the agent's own."""
    try:
        uid = 0 if owner is None else pwd.getpwnam(owner).pw_uid
    except (KeyError, ValueError):
        raise CannotRun(
            f"the job's owner {owner!r} is no user of this node. Add that user, "
            "or have the agent run all jobs under one account with --run-as"
        ) from None
    if not allow_root and (uid == 0 or owner == "nobody"):
        whose = "has no owner, and so would run as root" if owner is None else f"belongs to {owner}"
        advice = "start the agent with --allow-root (or KEELRACK_ALLOW_ROOT=1)"
        raise CannotRun(f"the job {whose}. Submit it as an ordinary user, or {advice}", "root")
    return owner if uid else None


def variables_of(user: str) -> dict[str, str]:
    return {"USER": user, "LOGNAME": user, "HOME": pwd.getpwnam(user).pw_dir}


def identity_of(user: str | None) -> dict[str, Any]:
    """Popen's arguments for a process of that user. Its `cwd` must not go with them: root would enter it."""
    if user is None:
        return {}
    account = pwd.getpwnam(user)
    groups = os.getgrouplist(account.pw_name, account.pw_gid)
    return {"user": account.pw_uid, "group": account.pw_gid, "extra_groups": groups}


@contextmanager
def rights_of(identity: dict[str, Any]) -> Iterator[None]:
    """Reach files as that user would. This holds for the whole process, so only a keeper may do it."""
    if not identity:
        yield
        return
    group, groups = os.getegid(), os.getgroups()
    os.setgroups(identity["extra_groups"])
    os.setegid(identity["group"])
    os.seteuid(identity["user"])
    try:
        yield
    finally:
        os.seteuid(0)
        os.setegid(group)
        os.setgroups(groups)


def is_open_to_others(folder: Path) -> bool:
    """Whether anyone but root and the agent's own user may replace what is in it."""
    found = folder.stat()
    is_shared = found.st_mode & (stat.S_IWGRP | stat.S_IWOTH) and not found.st_mode & stat.S_ISVTX
    return found.st_uid not in (0, os.geteuid()) or bool(is_shared)

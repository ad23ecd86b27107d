"""What a rank gets from its host: some of the agent's variables, and secrets. Never NATS credentials."""

import os
import re
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from pathlib import Path

from msgspec import Struct

from keelrack.events.schema import Run
from keelrack.workers.agent import accounts, containers
from keelrack.workers.agent.accounts import CannotRun, Need
from keelrack.workers.agent.keeper import Launch
from keelrack.workers.runtime.stopping import grace_of

# A list of what passes, not of what is kept back: nobody knows what else a site has put there.
PASSED = (
    "PATH", "HOME", "USER", "LOGNAME", "SHELL", "LANG", "LC_*", "TZ", "TMPDIR",
    "LD_LIBRARY_PATH", "PYTHONPATH", "VIRTUAL_ENV", "CONDA_PREFIX",
    "CUDA_*", "NCCL_*", "GLOO_*", "UCX_*", "FI_*",
)  # fmt: skip
_LONGEST_SECRET = 100_000  # a variable holds little more
_OURS = ("KEELRACK_", "NATS_")


class Host(Struct, frozen=True, kw_only=True):
    """`credentials` are the agent's own passwords and tokens: no variable that holds one reaches a job.

    Ranks run `as_owners`, or all as `run_as`, or else as the agent does.
    """

    variables: Mapping[str, str]
    credentials: tuple[str, ...] = ()
    pass_env: tuple[str, ...] = ()
    secrets_dir: Path | None = None
    run_as: str | None = None
    as_owners: bool = False
    allow_root: bool = False
    container_command: Path | None = None
    stop_grace_s: float = 30  # for jobs that state none
    log_bytes: int = 1 << 30  # how much of the end of each log is kept

    @property
    def offers(self) -> tuple[Need, ...]:
        root: tuple[Need, ...] = ("root",) if self.allow_root or not self.as_owners else ()
        return (*root, "runtime") if self.container_command else root

    def launch(self, run: Run, owner: str | None, team: str, variables: Mapping[str, str]) -> Launch:
        """How a rank with these variables of its own is started. Raises CannotRun if it cannot be."""
        account = self.run_as if run.command else None
        if run.command and self.as_owners:
            account = accounts.account_for(owner, self.allow_root)
        container = containers.container_of(
            run, self.container_command, self.variables.get("PATH", os.defpath)
        )
        env = self.inherited() | (accounts.variables_of(account) if account else {})
        if container:
            env = {name: value for name, value in env.items() if name not in containers.NODE_PATHS}
        elif self.container_command:  # for a step that names an image of its own
            env[containers.COMMAND_VARIABLE] = str(self.container_command)
        return Launch(
            argv=run.command,
            container=container,
            env={**env, **variables, **self.secrets(run.secrets, owner, team)},
            user=account,
            starts_at_home=self.as_owners and account is not None,
            stop_grace_s=grace_of(run, self.stop_grace_s),
            log_bytes=self.log_bytes,
            run=run,
        )

    def inherited(self) -> dict[str, str]:
        found = {
            name: value
            for name, value in self.variables.items()
            if any(fnmatchcase(name, pattern) for pattern in PASSED + self.pass_env)
            and not self._is_ours(name, value)
        }
        if self.run_as is not None:
            found |= accounts.variables_of(self.run_as)
        return {"PYTHONUNBUFFERED": "1"} | found  # or `keelrack logs` would lag by a buffer

    def secrets(self, names: Sequence[str], user: str | None, team: str) -> dict[str, str]:
        """Each is the user's secret of that name, or else the team's."""
        owners = [(kind, name) for kind, name in (("users", user), ("teams", team)) if name is not None]
        return {name: self._secret(name, owners) for name in names}

    def _secret(self, name: str, owners: Sequence[tuple[str, str]]) -> str:
        if not containers.VARIABLE.match(name):
            raise CannotRun(f"the secret {name!r} cannot be a variable; use letters, digits and _")
        if self.secrets_dir is None:
            raise CannotRun(f"the secret {name!r} is not on this node, whose agent has no --secrets-dir")
        paths = [self.secrets_dir / kind / _as_folder(owner) / name for kind, owner in owners]
        value = next((found for path in paths if (found := _read(path)) is not None), None)
        if self._is_ours(name, value or ""):
            raise CannotRun(f"the secret {name!r} is the agent's own, and no job may have it")
        if value is None:
            places = " or ".join(map(str, paths))
            raise CannotRun(f"the secret {name!r} is not on this node; put it in {places}")
        return value

    def _is_ours(self, name: str, value: str) -> bool:
        if name.upper().startswith(_OURS):
            return True
        # Whole words only, or the password "bin" would take PATH away.
        return any(
            re.search(rf"(?<![\w/.-]){re.escape(each)}(?![\w/.-])|//{re.escape(each)}@", value)
            for each in self.credentials
        )


def _as_folder(owner: str) -> str:
    """A name such as `../teams/a` must not lead to another owner's folder."""
    return re.sub(r"[%/]|\A\.", lambda found: f"%{ord(found[0]):02X}", owner)


def _read(path: Path) -> str | None:
    """Stricter than for other text files: a mended secret is a wrong one, and no message may quote it."""
    try:
        # A user who keeps their own folder could point a link at another's secret, or make a named pipe.
        wary = os.O_NONBLOCK | (os.O_NOFOLLOW if accounts.is_open_to_others(path.parent) else 0)
        with open(path, "rb", opener=lambda name, flags: os.open(name, flags | wary)) as file:
            content = file.read(_LONGEST_SECRET + 1) or b""
        text = content.decode("utf-16" if content[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
    except FileNotFoundError:
        return None
    except OSError as error:
        raise CannotRun(f"the secret in {path} cannot be read: {error.strerror}") from None
    except UnicodeDecodeError:
        text = ""
    if len(content) > _LONGEST_SECRET:
        raise CannotRun(f"the secret in {path} is longer than {_LONGEST_SECRET:,} bytes")
    if not text.strip() or "\0" in text:
        raise CannotRun(f"the secret in {path} must be text in UTF-8, and not empty")
    return text.rstrip()

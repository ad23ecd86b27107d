"""Finding a nats-server, or unpacking the distribution's own package without root."""

import os
import platform
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from platformdirs.unix import Unix

from keelrack.events.errors import BadInput, KeelrackError

_SYSTEM_DIRECTORIES = "/usr/sbin:/usr/local/sbin"  # where Debian puts it, off a normal user's PATH
_APT_TIMEOUT_S = 180
# The server of Debian 12 cannot sync each write. That of Debian 13 can, and runs on it.
_OLD_SUITE, _NEWER_SUITE = "bookworm", "trixie"
_KEYRING = "/usr/share/keyrings/debian-archive-keyring.gpg"
_INSTALL_COMMANDS = {
    "debian": "sudo apt-get install nats-server",
    "ubuntu": "sudo apt-get install nats-server",
    "fedora": "sudo dnf install nats-server",
    "alpine": "sudo apk add nats-server",
    "nixos": "nix-env -iA nixos.nats-server",
    "darwin": "brew install nats-server",
}
_INSTALL_ANYWHERE = "go install github.com/nats-io/nats-server/v2@latest"


def _to_stderr(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def find_nats_server(say: Callable[[str], None] = _to_stderr, *, syncing: bool = False) -> Path:
    """From KEELRACK_NATS_SERVER, PATH, /usr/sbin or the cache, which Debian and Ubuntu can fill.

    With `syncing` it looks further for one that can sync each write, and takes an older one only if it must.
    """
    if chosen := os.environ.get("KEELRACK_NATS_SERVER"):
        if found := shutil.which(chosen):
            return Path(found).absolute()
        raise BadInput(f"KEELRACK_NATS_SERVER is {chosen!r}, which is not an executable file")
    cached = Unix("keelrack").user_cache_path.expanduser() / "nats-server"
    places = (shutil.which("nats-server", path=each) for each in (None, _SYSTEM_DIRECTORIES, cached.parent))
    programs = [Path(each).absolute() for each in places if each]
    for program in programs:
        if not syncing or can_sync(program):
            return program
    try:
        _fetch(cached, say)
    except KeelrackError as error:
        if not programs:
            raise
        say(str(error))
        return programs[0]
    return cached


def can_sync(program: Path) -> bool:
    """Whether it knows `sync_interval`, which came with 2.10."""
    said = subprocess.run([program, "--version"], capture_output=True, text=True, check=False).stdout
    return tuple(map(int, re.findall(r"\d+", said)[:2])) >= (2, 10)


def _fetch(target: Path, say: Callable[[str], None]) -> None:
    systems = _systems()
    command = next(
        (_INSTALL_COMMANDS[each] for each in systems if each in _INSTALL_COMMANDS), _INSTALL_ANYWHERE
    )
    advice = f"Install it with `{command}`, or set KEELRACK_NATS_SERVER to its path."
    if not ({"debian", "ubuntu"} & set(systems) and shutil.which("apt-get")):
        raise KeelrackError(f"nats-server 2.10 or newer was not found. {advice}")
    say(f"nats-server 2.10 or newer was not found; unpacking the distribution's package into {target.parent}")
    try:
        _unpack(target, _NEWER_SUITE if _OLD_SUITE in systems else None)
    except subprocess.CalledProcessError as error:
        cause = error.stderr.strip().rpartition("\n")[2]
        raise KeelrackError(f"the nats-server package could not be fetched ({cause}). {advice}") from None
    except (subprocess.TimeoutExpired, OSError) as error:
        raise KeelrackError(f"the nats-server package could not be unpacked ({error}). {advice}") from None


def _systems() -> list[str]:
    """This system's name, those of the ones that it derives from, and that of its release."""
    try:
        release = platform.freedesktop_os_release()
    except OSError:
        return [sys.platform]
    return [release["ID"], *release.get("ID_LIKE", "").split(), release.get("VERSION_CODENAME", "")]


def _unpack(target: Path, suite: str | None) -> None:
    """The package lists are private, since the machine's may be stale and only root may update those."""
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=target.parent) as name:
        work = Path(name)

        def run(*argv: str) -> str:
            return subprocess.run(
                argv, cwd=work, check=True, capture_output=True, text=True, timeout=_APT_TIMEOUT_S
            ).stdout

        for folder in ("lists/partial", "cache", "parts"):
            (work / folder).mkdir(parents=True)
        options = [f"Dir::State::Lists={work}/lists", f"Dir::Cache={work}/cache", "Acquire::Languages=none"]
        if suite:  # from the first mirror that the machine has, and under Debian's keys
            listed = run("apt-get", "indextargets", "--no-release-info", "--format", "$(REPO_URI)").split()
            mirror = min(listed, key=lambda each: not each.endswith("/debian/"), default="")
            (work / "sources.list").write_text(f"deb [signed-by={_KEYRING}] {mirror} {suite} main\n")
            options += [f"Dir::Etc::SourceList={work}/sources.list", f"Dir::Etc::SourceParts={work}/parts"]
        apt = ["apt-get", *(f"-o{each}" for each in options)]
        with suppress(subprocess.CalledProcessError):  # one broken source need not matter
            run(*apt, "update")
        run(*apt, "download", "nats-server")
        for package in work.glob("*.deb"):
            run("dpkg", "-x", package.name, "root")
        programs = list(work.glob("root/usr/*bin/nats-server"))
        if not programs:
            raise FileNotFoundError("the package holds no nats-server")
        programs[0].replace(target)

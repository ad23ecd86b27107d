"""Runs a command in a job's image.

The node's container command is a program that is called as `PROGRAM IMAGE COMMAND...`, as the job's owner.
It need only mount KEELRACK_MOUNTS and pass its environment on. The rest is done inside the image by a few
lines of shell, and so works alike under every runtime: they set the job's variables over the image's, enter
the directory, and write their process id to a file. That file tells the keeper that the pull is over, and
which process is the rank rather than the runtime.
"""

import re
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path, PurePosixPath

from msgspec import Struct

from keelrack.events.errors import BadInput
from keelrack.events.schema import Run
from keelrack.workers.agent.accounts import CannotRun
from keelrack.workers.hosting.disk import write_atomically
from keelrack.workers.runtime.mounts import read_mount

COMMAND_VARIABLE = "KEELRACK_CONTAINER_COMMAND"

# Those of the node would hide the image's programs and libraries.
NODE_PATHS = ("PATH", "LD_LIBRARY_PATH", "PYTHONPATH", "VIRTUAL_ENV", "CONDA_PREFIX")
_CARRIED = "KEELRACK_SET_"
VARIABLE = re.compile(r"[A-Za-z_][A-Za-z0-9_]*\Z")
_AWKWARD = re.compile(r"""[\\\n"']""")  # enroot, for one, hands variables over as lines with quotes

# Apptainer shares the node's network and all of /dev, and with it the RDMA and IMEX devices.
_APPTAINER = r"""#!/bin/sh
image=$1; shift
case $image in
    *://* | /* | ./* | ../* | *.sif | *.sqsh) ;;
    *) image=docker://$(printf %s "$image" | tr '#' /) ;;  # enroot writes REGISTRY#NAME
esac
set -- -- "$image" "$@"
[ ! -e /dev/nvidiactl ] || set -- --nv "$@"
[ "$(id -u)" != 0 ] || set -- --userns "$@"  # or root would need every capability
[ -z "${KEELRACK_MOUNTS-}" ] || set -- --bind "$(printf %s "$KEELRACK_MOUNTS" | tr '\n' ,)" "$@"
apptainer=APPTAINER
PATH=$PATH:${apptainer%/*}  # conda keeps its helpers beside it
exec "$apptainer" --silent exec --no-eval "$@"
"""


class Container(Struct, frozen=True, kw_only=True):
    """`path` is the node's PATH, which the runtime needs. Each mount is SOURCE:TARGET or SOURCE:TARGET:ro."""

    program: str
    path: str
    image: str
    mounts: tuple[str, ...]


def install_apptainer_command(apptainer: str, folder: Path) -> Path:
    """Write the default container command where owners can run it, which they may not in the package."""
    program = folder / "run-in-image"
    folder.mkdir(parents=True, exist_ok=True)
    write_atomically(program, _APPTAINER.replace("APPTAINER", shlex.quote(apptainer)).encode(), mode=0o755)
    return program


def container_of(run: Run, program: Path | None, path: str) -> Container | None:
    if not run.image:
        return None
    if program is None:
        raise CannotRun(
            "the job has an image, and this node has no container runtime. "
            "Put apptainer on the agent's PATH, or give the agent a --container-command",
            "runtime",
        )
    if not run.command:
        raise CannotRun("on agents, a job with an image needs a command", "correction")
    return Container(program=str(program), path=path, image=run.image, mounts=tuple(map(_mount, run.mounts)))


def with_folders(mounts: Sequence[str], folders: Sequence[str]) -> tuple[str, ...]:
    """Add folders of the node under their own paths, but for those that a mount already provides."""
    found = list(mounts)
    for folder in map(PurePosixPath, folders):
        is_provided = any(folder.is_relative_to(mount.split(":")[1]) for mount in found)
        if folder.name and not is_provided:  # the node's root would hide the image
            found.insert(0, _mount(str(folder)))  # first, or it would hide a mount below it
    return tuple(found)


def inside(
    container: Container, argv: Sequence[str], env: Mapping[str, str], workdir: str | None, pid_file: str
) -> tuple[list[str], dict[str, str]]:
    """The command line and the environment that run `argv` in the image. No value gets into the former."""
    carried = {name: _AWKWARD.sub(_octal, value) for name, value in env.items() if VARIABLE.match(name)}
    lines = ['[ -z "$2" ] || cd -- "$2" || exit']
    for name, value in carried.items():
        held = _CARRIED + name
        if value != env[name]:  # the dot keeps line ends from being dropped
            lines.append(f'{held}=$(printf %b. "${held}"); {held}=${{{held}%.}}')
        # The runtime has put the GPU driver's libraries on this path.
        rest = "${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}" if name == "LD_LIBRARY_PATH" else ""
        lines.append(f'export {name}="${held}{rest}"; unset {held}')
    lines += [
        'command -v -- "$3" >/dev/null || { echo "the image has no program $3" >&2; exit 127; }',
        'echo $$ >"$1" && shift 2 && exec "$@"',
    ]
    outside = {name: value for name, value in env.items() if name not in NODE_PATHS}
    outside |= {_CARRIED + name: value for name, value in carried.items()}
    outside |= {"PATH": container.path, "KEELRACK_MOUNTS": "\n".join(container.mounts)}
    shell = ["/bin/sh", "-c", "\n".join(lines), "keelrack", pid_file, workdir or ""]
    return [container.program, container.image, *shell, *argv], outside


def _octal(found: re.Match[str]) -> str:
    return f"\\0{ord(found[0]):03o}"


def _mount(text: str) -> str:
    try:
        source, target, read_only = read_mount(text)
    except BadInput as error:
        raise CannotRun(str(error), "correction") from None
    return f"{source}:{target}" + (":ro" if read_only else "")

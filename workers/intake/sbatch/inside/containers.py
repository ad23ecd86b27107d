"""`srun --container-image`, which under Slurm is Pyxis's."""

import os
import sys
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from keelrack.workers.intake.sbatch.inside.link import Message
from keelrack.workers.intake.sbatch.options import image_name

# It runs on the task's node, whose agent says how to start a container and where the rank's files are.
_IN_IMAGE = """\
[ -n "$KEELRACK_CONTAINER_COMMAND" ] || {
  echo "srun: error: $KEELRACK_NODE has no container runtime; give the whole job submit --image" >&2; exit 1
}
files=${KEELRACK_MEMBERS_FILE%/*}
export KEELRACK_MOUNTS="$1$PWD:$PWD
$files:$files"
shift; exec "$KEELRACK_CONTAINER_COMMAND" "$@"
"""


def contained(argv: list[str], options: Mapping[str, str], settings: Message) -> list[str]:
    """The command that runs `argv` in the step's image. A job that has an image is in it already."""
    if workdir := options.get("container-workdir"):
        argv = ["sh", "-c", 'cd "$0" && exec "$@"', workdir, *argv]
    asked = filter(None, options.get("container-mounts", "").split(","))
    mounts = [each if ":" in each else f"{each}:{each}" for each in asked]
    for mount in mounts:
        if settings["mounts"] is not None and not _is_mounted(mount, settings["mounts"]):
            raise ValueError(
                f"the job's container has begun without {mount}; add it to #SBATCH --container-mounts, "
                "or give submit --mount"
            )
    if "container" in settings["ignore"]:
        return argv
    if (image := _image_of(options, settings["image"])) == settings["image"]:
        return argv
    if settings["image"]:
        raise ValueError(f"the job runs in {settings['image']}, so no step can have the image {image}")
    return ["sh", "-c", _IN_IMAGE, "srun", "".join(f"{each}\n" for each in mounts), image, *argv]


def _is_mounted(mount: str, of_the_job: list[str]) -> bool:
    """A folder that is merely there is the image's own, unless it has the path that it has outside."""
    source, target = map(Path, mount.split(":")[:2])
    for paths in (each.split(":")[:2] for each in of_the_job):
        if target.is_relative_to(paths[-1]) and source == paths[0] / target.relative_to(paths[-1]):
            return True
    return os.path.exists(target) if source == target else os.path.ismount(target)


def _image_of(options: Mapping[str, str], of_the_job: str) -> str:
    """Later steps may give a container's name alone. They get a new container of the same image."""
    image = image_name(options.get("container-image", ""))
    if name := options.get("container-name", "").partition(":")[0]:
        note = Path(sys.argv[0]).with_name(f"container-{name.encode().hex()}")
        if note.is_symlink():
            return os.readlink(note)
        if image:
            with suppress(FileExistsError):
                note.symlink_to(image)  # which steps that run side by side never see half written
        elif not of_the_job:
            raise ValueError(f"no step has made a container called {name}; give --container-image")
    return image or of_the_job

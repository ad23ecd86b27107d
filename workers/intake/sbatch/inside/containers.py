"""`srun --container-image`, which under Slurm is Pyxis's."""

from collections.abc import Mapping

from keelrack.workers.intake.sbatch.inside.link import Message
from keelrack.workers.intake.sbatch.inside.spelling import Refusal
from keelrack.workers.intake.sbatch.options import image_name

# It runs on the task's node, whose agent says how to start a container and where the rank's files are.
_IN_IMAGE = """\
[ -n "$KEELRACK_CONTAINER_COMMAND" ] || {
  echo "srun: error: $KEELRACK_NODE has no container runtime; give the whole job submit --image" >&2; exit 1
}
files=${KEELRACK_MEMBERS_FILE%/*}
export KEELRACK_MOUNTS="$1$PWD:$PWD
$files:$files"
shift; exec $KEELRACK_CONTAINER_COMMAND "$@"
"""


def contained(argv: list[str], options: Mapping[str, str], settings: Message) -> list[str]:
    """The command that runs `argv` in the step's image. A job that has an image is in it already."""
    if workdir := options.get("container-workdir"):
        argv = ["sh", "-c", 'cd "$0" && exec "$@"', workdir, *argv]
    image = image_name(options.get("container-image", ""))
    if not image or "container" in settings["ignore"] or image == settings["image"]:
        return argv
    if settings["image"]:
        raise Refusal(f"the job runs in {settings['image']}, so no step can have the image {image}")
    mounts = [
        each if ":" in each else f"{each}:{each}"
        for each in options.get("container-mounts", "").split(",")
        if each
    ]
    return ["sh", "-c", _IN_IMAGE, "srun", "".join(f"{each}\n" for each in mounts), image, *argv]

"""The shell scripts that the kubelet runs in a rank's container, to do there what an agent does on a node.

A pod has no credentials, so its news travels as a line in its own output. The readiness probe writes that
line and then fails once, and the change in the pod's status tells the executor to come and read it.
The scripts avoid `$$` and `$(NAME)`, which the kubelet would expand.
"""

import re

import msgspec
from msgspec import Struct

from keelrack.events.schema import Run
from keelrack.workers.kubernetes.names import Manifest
from keelrack.workers.runtime.launch import RankFiles
from keelrack.workers.runtime.stopping import STOP_VERSION

CONFIG_DIR = "/etc/keelrack"  # the job's ConfigMap
REQUEST_DIR = "/etc/keelrack-stop"  # annotations of the pod, as files
REQUEST_FILE = "request"
WARNING_FILE = "warn-at"
RUN_DIR = "/run/keelrack"  # in memory, and the rank may write there
MEMBERS_FILE = "members.json"
# The container's termination message, which is the only file of a rank that has ended that can be read.
RESTART_FILE = "/run/keelrack-restart"
FILES = RankFiles(
    members=f"{CONFIG_DIR}/{MEMBERS_FILE}",
    stop=f"{RUN_DIR}/stop.json",
    checkpoint=f"{RUN_DIR}/checkpoint",
    heartbeat=f"{RUN_DIR}/heartbeat",
    stall=f"{RUN_DIR}/stall",
    restart=RESTART_FILE,
)

_LEADER = "1"  # the process id of the rank's command
_PROBE_EVERY_S = 5
_RAREST_HEARTBEAT_S = 60

_SIGNS = re.compile(r"keelrack: (?:(stalled)=1 |\w+=[01] )checkpoint=(\d{1,11}) heartbeat=(\d{1,11})\n?")

_LOOK = """\
cd "$1" || exit 0
leader=$2
stamp() { stat -c %Y "$1" 2>/dev/null || echo 0; }
look() {
  saved=$(stamp checkpoint) beat=$(stamp heartbeat) stalled=0
  [ -e stall ] && stalled=1
  signs="keelrack: stalled=$stalled checkpoint=$saved heartbeat=$beat"
}
"""

# The rank's own process gets the warning of the time limit, unless it is already being stopped.
_WARN = """\
read -r due <"$5"
[ -n "$due" ] && [ ! -e .warned ] && [ ! -e stop.json ] && [ "$(date +%s)" -ge "$due" ] &&
  touch .warned && kill -s "$4" "$leader"
"""

# Heartbeats are told only now and then, but the last one always is, so that a rank that hangs can be named.
_PROBE = """\
look
told_saved=0 told_beat=0 told_stalled=0
[ -e .told ] && read -r told_saved told_beat told_stalled <.told
tell() { echo "$signs" >>"/proc/$leader/fd/2" && echo "$saved $beat $stalled" >.told; }
if [ "$saved" != "$told_saved" ] && tell; then
  echo "nothing is wrong: the rank has news for Keelrack"
  exit 1
fi
[ "$beat $stalled" != "$told_beat $told_stalled" ] && [ "$(date +%s)" -ge "$((told_beat + $3))" ] && tell
exit 0
"""

# The kubelet would signal only the first process, and a shell script there passes nothing on.
# Its output goes with the pod, so a last checkpoint is told in the container's termination message.
_PRE_STOP = """\
signal=$3 farewell=$4
if [ -s "$5" ]; then cat "$5"; else printf '%s\\n' "$6, \\"deadline\\": $(($(date +%s) + $7))}"; fi >.stop
mv .stop stop.json
look
before=$saved
group=$leader
for process in /proc/[0-9]*; do
  read -r stat 2>/dev/null <"$process/stat" || continue
  set -- ${stat##*) }
  [ "$3" = "$leader" ] && [ "$process" != "/proc/$leader" ] && group="$group ${process#/proc/}"
done
kill -s "$signal" $group
while kill -0 "$leader" 2>/dev/null; do
  look
  [ "$saved" = "$before" ] || echo "$signs" >"$farewell"
  before=$saved
  sleep 0.1 || sleep 1
done
"""


class Signs(Struct, frozen=True):
    """What a rank has done with its files. The times are in seconds since 1970, and 0 means never."""

    stalled: bool
    checkpoint_s: int
    heartbeat_s: int


def read_signs(text: str) -> Signs | None:
    """The last signs in this output. They may begin in the middle of a line of the rank's own."""
    found = _SIGNS.findall(text)
    return Signs(bool(found[-1][0]), int(found[-1][1]), int(found[-1][2])) if found else None


def without_signs(output: str) -> str:
    """What the rank itself wrote. A line that the signs broke in two is whole again."""
    return _SIGNS.sub("", output)


def heartbeat_lag_s(run: Run) -> int:
    """How much older than the rank's last heartbeat the last one in its output may be."""
    return _heartbeat_every_s(run) + _PROBE_EVERY_S


def warning_time(started_s: float, after_s: float) -> str:
    """What to put into WARNING_FILE. It is a little early, so that the next probe is not late."""
    return str(int(started_s + max(after_s - _PROBE_EVERY_S, after_s / 2)))


def readiness_probe(run: Run) -> Manifest:
    script, arguments = _LOOK + _PROBE, [str(_heartbeat_every_s(run))]
    if run.warn_before_s:
        script = _LOOK + _WARN + _PROBE
        arguments += [run.warn_signal, f"{REQUEST_DIR}/{WARNING_FILE}"]
    command = _shell(script, _LEADER, *arguments)
    timing = {"periodSeconds": _PROBE_EVERY_S, "timeoutSeconds": _PROBE_EVERY_S, "failureThreshold": 1}
    return {"exec": {"command": command}, **timing}


def pre_stop(job: str, run: Run, grace_s: int) -> Manifest:
    """Writes the stop file, signals the rank's process group, and lasts until the rank has ended."""
    unannounced = {
        "version": STOP_VERSION,
        "job": job,
        "reason": "evicted",
        "detail": "the pod is being deleted, and Keelrack has given no reason",
        "resumes": True,
        "signal": run.stop_signal,
        "grace_s": grace_s,
    }
    unclosed = msgspec.json.encode(unannounced).decode().removesuffix("}")
    arguments = (run.stop_signal, RESTART_FILE, f"{REQUEST_DIR}/{REQUEST_FILE}", unclosed, str(grace_s))
    return {"exec": {"command": _shell(_LOOK + _PRE_STOP, _LEADER, *arguments)}}


def _heartbeat_every_s(run: Run) -> int:
    quarter_s = run.hang_after_s // 4 if run.hang_after_s else _RAREST_HEARTBEAT_S
    return max(1, min(quarter_s, _RAREST_HEARTBEAT_S))


def _shell(script: str, *arguments: str) -> list[str]:
    return ["/bin/sh", "-c", script, "keelrack", RUN_DIR, *arguments]

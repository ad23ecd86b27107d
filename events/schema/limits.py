"""Every bound on input. docs/reference/events.md lists them for users."""

EVENT_BYTES = 256 * 1024
RUN_BYTES = 64 * 1024
NESTING = 32
NAME_BYTES = 128
IDENTITY_BYTES = 512  # `source`, `id` and labels: URIs and Kubernetes label keys are longer than names
LABELS = 64
LEVELS = 8
DEPENDENCIES = 4_096
EXCLUDED_NODES = 4_096
RETRIES = 1_000
TEAM_MEMBERS = 4_096

JOB_NODES = 8_192
RACK_NODES = 4_096
NODE_GPUS = 64
PRIORITY = 2**31 - 1
SECONDS = 10 * 366 * 86_400
COUNTER = 2**53 - 1  # the largest integer that every JSON reader keeps exactly

CLUSTER_NODES = 250_000
CLUSTER_RACKS = 32_768
CLUSTER_JOBS = 250_000
USER_JOBS = 50_000  # waiting or placed, so that no one user can use up the cluster's
CLUSTER_TEAMS = 10_000
CLUSTER_WINDOWS = 4_096  # of planned maintenance
NODE_FAULTS = 64

REASON_CHARS = 500  # of a reason, kept in the state and repeated in decisions; the journal keeps all of it
REMEMBERED_IDS = 100_000
REMEMBERED_JOBS = 10_000

/* The history's tables. The line above a table and the remark beside a column become their comments
   in the database. A change here, in the views or in how rows are made needs a new schema.VERSION.
   New columns go last, since that is where schema.upgrade puts them in an older database. */

-- The part of the journal that this database holds. One row, written with the rows that it covers.
CREATE TABLE coverage (
    version INTEGER,  -- Version of these tables.
    first_seq BIGINT,  -- First record. Above 1 if the journal starts from a snapshot.
    last_seq BIGINT,  -- Last record.
    starts_at TIMESTAMPTZ,  -- Time of the first record, or of the snapshot.
    ends_at TIMESTAMPTZ,  -- Time of the last record. Views count what is still open up to here.
    journal VARCHAR  -- The journal's identity. Null if the file that this was built from does not tell it.
);

-- One row per journal record.
CREATE TABLE events (
    seq BIGINT,  -- The record's number.
    time TIMESTAMPTZ,  -- When the scheduler took the event in.
    type VARCHAR,  -- The event's type. Null if the input did not decode.
    status VARCHAR,  -- accepted, rejected or duplicate.
    rejection VARCHAR,  -- Why it was rejected.
    job_id BIGINT,  -- The job that had the name at the time, if any.
    job VARCHAR,  -- The job that the event names.
    node VARCHAR,  -- The node that the event names.
    rack VARCHAR,  -- The rack that the event names.
    source VARCHAR,  -- Who sent it.
    id VARCHAR,  -- The sender's id for it.
    event JSON  -- The whole event, less run.env.
);

-- One row per command.
CREATE TABLE commands (
    generation BIGINT,  -- The command's number.
    seq BIGINT,  -- The record that decided it.
    type VARCHAR,  -- place, swap, relocate, defrag or stop.
    job_id BIGINT,  -- The job's id.
    job VARCHAR,  -- The job's name.
    reason VARCHAR,  -- The cause: a sentence, or for a stop one word such as preempted.
    detail VARCHAR,  -- A stop's cause as a sentence.
    slices STRUCT(rack VARCHAR, nodes VARCHAR[], gpus INTEGER[])[],  -- The job's whole new layout.
    leaving VARCHAR[],  -- Nodes that the job has yet to be confirmed off.
    failed VARCHAR,  -- The node that a swap replaces.
    replacement VARCHAR,  -- The node that a swap puts in its place.
    for_job_id BIGINT,  -- The job that a defrag or a stop makes room for.
    for_job VARCHAR,  -- That job's name.
    issued_at TIMESTAMPTZ,  -- When it was decided.
    confirmed_at TIMESTAMPTZ,  -- When a worker confirmed it, or a later command of the job. Null until then.
    failed_at TIMESTAMPTZ,  -- When a worker first reported that it failed.
    cause VARCHAR  -- What tells apart stops that share a reason, such as fault, drain, maintenance, cap or hang.
);

-- One row per notice: a decision that needs no worker.
CREATE TABLE notices (
    seq BIGINT,  -- The record that decided it.
    time TIMESTAMPTZ,  -- When it was decided.
    type VARCHAR,  -- reject, unplaceable, job_started, job_ended, quarantine, hold, alarm and others.
    job_id BIGINT,  -- The id of the job that it names.
    job VARCHAR,  -- That job's name.
    notice JSON  -- The whole notice.
);

-- One row per job: its request, and where it stands.
CREATE TABLE jobs (
    job_id BIGINT,  -- The seq of its submission. Negative for a job that came with a snapshot.
    job VARCHAR,  -- Its name. Names can be reused, so join on job_id.
    team VARCHAR,  -- Its team.
    priority INTEGER,  -- Its latest priority.
    nodes INTEGER,  -- Nodes asked for.
    gpus INTEGER,  -- Its GPUs. Until it is placed, those that it would have on the smallest nodes open to it.
    slice_size INTEGER,  -- Nodes per slice. Null if left to the policy.
    spares INTEGER,  -- Spares wanted per slice. Null if left to the policy.
    preemptible BOOLEAN,  -- It may be stopped and requeued.
    movable BOOLEAN,  -- Defrag may move it. Null if left to the policy.
    time_limit_s BIGINT,  -- Its latest time limit.
    checkpoint_interval_s BIGINT,  -- How often it says that it saves its work.
    selector JSON,  -- Rack labels that must match.
    same VARCHAR,  -- A label whose value all its slices must share.
    spread BOOLEAN,  -- No two slices on one rack.
    run JSON,  -- Command, image, working directory and names of secrets. Never env.
    state VARCHAR,  -- waiting, starting, running, repairing, stopping or ended.
    outcome VARCHAR,  -- succeeded, failed, cancelled or time_limit. Null until it has ended.
    submitted_at TIMESTAMPTZ,  -- When it was submitted.
    placed_at TIMESTAMPTZ,  -- When it was first given nodes.
    started_at TIMESTAMPTZ,  -- When a worker first confirmed that it runs.
    ended_at TIMESTAMPTZ,  -- When it had ended and left its nodes.
    user VARCHAR,  -- Its owner, if it names one.
    recovery VARCHAR,  -- restart, hot or slice, as it stated or the policy gave it. Null with neither.
    exit_code INTEGER,  -- The exit code with which it ended, if its executor reported one.
    whole_nodes BOOLEAN,  -- It asked for whole nodes, and not for some GPUs of one.
    "group" VARCHAR,  -- Its group among its owner's jobs. The word is SQL's own, so write jobs.group or quote it.
    max_running INTEGER,  -- It starts only while fewer jobs of its group are placed.
    max_disrupted INTEGER,  -- It is moved or drained only while fewer jobs of its group are down.
    after VARCHAR[],  -- The jobs that have to succeed first.
    after_any VARCHAR[],  -- The jobs that have to end first, however they do.
    exclude VARCHAR[],  -- Nodes that it never gets.
    warm_spares BOOLEAN,  -- Idle spares run its command ahead of need.
    metadata JSON,  -- The metadata of its submission.
    estimate_s BIGINT  -- How long the scheduler expected it to run, when it first placed it. Null before that.
);

-- One row per stretch of a job's life in one state, until it ends.
CREATE TABLE job_history (
    job_id BIGINT,  -- The job's id.
    job VARCHAR,  -- The job's name.
    state VARCHAR,  -- waiting, starting, running, repairing or stopping.
    <stretch>
);

-- One row per stretch of a job's time in the queue that had one cause.
CREATE TABLE wait_history (
    job_id BIGINT,  -- The job's id.
    job VARCHAR,  -- The job's name.
    cause VARCHAR,  -- unplaceable, paused, dependency, held, back-off, group, quota, maintenance, queue, fragmentation, capacity or unknown.
    <stretch>
);

-- One row per stay of one job on one node, from the command that gave it the node until it is confirmed off.
CREATE TABLE allocations (
    job_id BIGINT,  -- The job's id.
    job VARCHAR,  -- The job's name.
    team VARCHAR,  -- The job's team.
    node VARCHAR,  -- The node.
    rack VARCHAR,  -- The node's rack.
    gpus INTEGER,  -- How many of the node's GPUs the job has.
    <stretch>
);

-- One row per stretch of one node's life in one state.
CREATE TABLE node_history (
    node VARCHAR,  -- The node.
    rack VARCHAR,  -- Its rack.
    state VARCHAR,  -- The first that applies of down, busy or lent, cordoned, quarantined, held, spare and free.
    gpus INTEGER,  -- GPUs that the node has.
    <stretch>
);

-- One row per change in a rack's totals.
CREATE TABLE rack_history (
    rack VARCHAR,  -- The rack.
    labels JSON,  -- Its labels.
    gpus_per_node INTEGER,  -- GPUs in each of its nodes.
    is_free BOOLEAN,  -- It has usable nodes and no job.
    <nodes by state>
    <stretch>
);

-- One row per change in the cluster's totals.
CREATE TABLE capacity_history (
    <nodes by state>
    gpus INTEGER,  -- All GPUs.
    busy_gpus INTEGER,  -- GPUs of busy nodes, in use or not.
    lent_gpus INTEGER,  -- GPUs of lent nodes.
    spare_gpus INTEGER,  -- GPUs of spare nodes.
    held_gpus INTEGER,  -- GPUs of held nodes.
    free_gpus INTEGER,  -- GPUs of free nodes.
    down_gpus INTEGER,  -- GPUs of nodes that are down.
    cordoned_gpus INTEGER,  -- GPUs of cordoned nodes.
    quarantined_gpus INTEGER,  -- GPUs of quarantined nodes.
    racks INTEGER,  -- All racks.
    free_racks INTEGER,  -- Racks with usable nodes and no job.
    slices_fit INTEGER,  -- Slices of slice_size that the free nodes would hold, each in one rack.
    slice_size INTEGER,  -- The policy's slice_size.
    placed_jobs INTEGER,  -- Jobs that have a layout.
    waiting_jobs INTEGER,  -- Jobs with no layout: those in the queue, and those being stopped.
    <stretch>
);

-- One row per change in a team's use of GPUs or in its limits.
CREATE TABLE team_history (
    team VARCHAR,  -- The team.
    gpus_used INTEGER,  -- GPUs that count against its quota.
    quota_gpus INTEGER,  -- GPUs that it is guaranteed. Null if it has no quota.
    cap_gpus INTEGER,  -- The most that it may use. Null if it has no cap.
    <stretch, and more>
    max_time_limit_s BIGINT  -- The longest time limit that its jobs may have. Null if there is none.
);

-- One row per fault on a node, while it is open. A node can have several at once.
CREATE TABLE faults (
    node VARCHAR,  -- The node.
    fault VARCHAR,  -- The fault's name.
    rack VARCHAR,  -- The node's rack when the fault opened.
    reason VARCHAR,  -- What the report said.
    <stretch, and more>
    kind VARCHAR,  -- What it has in common with faults on other nodes: its name without a device or fingerprint.
    in_maintenance BOOLEAN  -- It opened during the node's planned maintenance, as at a reboot. It is a failure only if it outlasts that.
);

-- One row per plan for maintenance.
CREATE TABLE maintenance (
    seq BIGINT,  -- The record that planned it, or that of the snapshot with which it came.
    name VARCHAR,  -- The plan's name. Names can be reused.
    node VARCHAR,  -- The node that it closes. Null for a rack.
    rack VARCHAR,  -- The rack that it closes. Null for a node.
    planned_at TIMESTAMPTZ,  -- When it was planned.
    starts_at TIMESTAMPTZ,  -- Its planned start.
    ends_at TIMESTAMPTZ,  -- Its planned end. Null if it lasts until it is cancelled.
    cancelled_at TIMESTAMPTZ,  -- When it was called off, ended early or replaced by a plan of the same name.
    began_at TIMESTAMPTZ,  -- When it began. Null if it has not.
    ended_at TIMESTAMPTZ  -- When it ended, as planned or early. Null if it has not, or never began.
);

-- One row per time that a placed job was held up, until it ran again, ended or was held up anew.
CREATE TABLE disruptions (
    job_id BIGINT,  -- The job's id.
    job VARCHAR,  -- The job's name.
    seq BIGINT,  -- The record at which it began.
    cause VARCHAR,  -- failure, node_removed, drain, defrag, preempted, command_failed, retry, crash or time_limit.
    remedy VARCHAR,  -- The most drastic of swap, relocate, defrag and requeue. Null if none was ordered.
    node VARCHAR,  -- The node that the job lost.
    rack VARCHAR,  -- That node's rack.
    rack_down INTEGER,  -- Nodes down in that rack at the time, this one included.
    gpus INTEGER,  -- GPUs of the whole job.
    unsaved_s DOUBLE,  -- Seconds of work since its last checkpoint, which a restart loses.
    began_at TIMESTAMPTZ,  -- When it began.
    ended_at TIMESTAMPTZ,  -- When it ended. Null while it lasts.
    restarted BOOLEAN,  -- Every rank started again, or the job ended, so the unsaved work was lost.
    stalled_gpus INTEGER,  -- GPUs that stood still: all of the job's, or those of stalled_slices.
    stalled_slices INTEGER[],  -- The slices that stood still while the others ran on. Null if all stood still.
    queued_s DOUBLE,  -- Seconds that the job spent back in the queue, apart from a wait that still lasts.
    queued_at TIMESTAMPTZ  -- Since when it is back in the queue. Null once it has left the queue.
);

/* The history's views and macros, commented like tables.sql.

   Hours are cut in whole milliseconds since 1970. That keeps sums exact, is many times quicker than
   calendar arithmetic, and gives UTC hours whatever the reader's time zone. */

-- Seconds from one time to another, or to the end of the history where the second is null.
CREATE MACRO span_s(since, until) AS
    (epoch_ms(coalesce(until, (SELECT ends_at FROM coverage))) - epoch_ms(since)) / 1000;

-- The time that the views of this file cover: all of it. `keelrack sql --month` puts its own in this one's place.
CREATE VIEW scope (
    since,  -- Its start.
    until  -- Its end.
) AS SELECT '-infinity'::TIMESTAMPTZ AS since, 'infinity'::TIMESTAMPTZ AS until;

-- Whether a time lies within the view `scope`.
CREATE MACRO in_scope(instant) AS instant >= (SELECT since FROM scope) AND instant < (SELECT until FROM scope);

-- Every node at one instant: node, rack, state, since, jobs and gpus_used.
CREATE MACRO nodes_at(instant) AS TABLE
    SELECT node, rack, state, valid_from AS since, coalesce(jobs, []) AS jobs, coalesce(gpus_used, 0) AS gpus_used
    FROM node_history
    LEFT JOIN (
        SELECT node, list_sort(list(job)) AS jobs, sum(gpus)::INTEGER AS gpus_used
        FROM allocations WHERE <holds at instant> GROUP BY node
    ) USING (node)
    WHERE <holds at instant>;

-- Every waiting or placed job at one instant: job_id, job, team, nodes, state, since and racks.
CREATE MACRO jobs_at(instant) AS TABLE
    SELECT job_id, jobs.job, team, nodes, job_history.state, valid_from AS since, coalesce(racks, []) AS racks
    FROM job_history
    JOIN jobs USING (job_id)
    LEFT JOIN (
        SELECT job_id, list_sort(list(DISTINCT rack)) AS racks
        FROM allocations WHERE <holds at instant> GROUP BY job_id
    ) USING (job_id)
    WHERE <holds at instant>;

-- GPU-hours by hour and node state. The states of an hour sum to the fleet.
CREATE VIEW gpu_hours (
    hour,  -- Start of the hour.
    state,  -- busy, lent, spare, held, free, down, cordoned or quarantined.
    gpu_hours,  -- GPUs of the nodes in that state, times the hours that they spent in it.
    gpu_ms  -- The same in whole GPU-milliseconds, for sums without rounding.
) AS
    SELECT to_timestamp(hour * 3600), state, gpu_ms / 3600000, gpu_ms::BIGINT
    FROM (
        SELECT
            hour, <each state and its gpu_ms>
        FROM <capacity_history cut into hours>
        GROUP BY hour
    );

-- Free nodes against the slices that they would hold, averaged over each hour by time.
CREATE VIEW fragmentation (
    hour,  -- Start of the hour.
    free_nodes,  -- Free nodes.
    slices_fit,  -- Slices of the policy's size that they would hold where they are.
    slices_if_packed,  -- Slices that they would hold if racks did not matter.
    stranded_nodes,  -- Free nodes that are part of no such slice.
    free_racks,  -- Racks with usable nodes and no job.
    waiting_jobs  -- Jobs with no layout.
) AS
    SELECT
        to_timestamp(hour * 3600),
        sum(free_nodes * ms) / sum(ms),
        sum(slices_fit * ms) / sum(ms),
        sum(free_nodes // slice_size * ms) / sum(ms),
        sum((free_nodes - slices_fit * slice_size) * ms) / sum(ms),
        sum(free_racks * ms) / sum(ms),
        sum(waiting_jobs * ms) / sum(ms)
    FROM <capacity_history cut into hours>
    GROUP BY hour;

-- Each team's use against its quota, by hour.
CREATE VIEW team_hours (
    hour,  -- Start of the hour.
    team,  -- The team.
    gpu_hours,  -- GPU-hours that it used.
    quota_gpu_hours,  -- GPU-hours that it was guaranteed. Null if it had no quota.
    borrowed_gpu_hours,  -- GPU-hours that it used beyond its quota. Null if it had no quota.
    peak_gpus  -- The most GPUs that it used at once.
) AS
    SELECT
        to_timestamp(hour * 3600),
        team,
        sum(gpus_used * ms) / 3600000,
        sum(quota_gpus * ms) / 3600000,
        sum((gpus_used - least(gpus_used, quota_gpus)) * ms) FILTER (quota_gpus IS NOT NULL) / 3600000,
        max(gpus_used)
    FROM <team_history cut into hours>
    GROUP BY hour, team;

-- How long each job waited.
CREATE VIEW waits (
    job_id,  -- The job's id.
    job,  -- The job's name.
    team,  -- Its team.
    priority,  -- Its latest priority.
    nodes,  -- Nodes asked for.
    gpus,  -- Its GPUs.
    submitted_at,  -- When it was submitted.
    placed,  -- It got nodes. If not, wait_s runs to its cancellation or the end of the history.
    wait_s,  -- Seconds until it first got nodes, less those in which it was blocked.
    requeued_s,  -- Seconds in the queue after that, less the same.
    blocked_s  -- Seconds in which it was held, awaited another job, or had its group at its max_running.
) AS
    SELECT
        job_id, job, team, priority, nodes, gpus, submitted_at,
        placed_at IS NOT NULL,
        span_s(submitted_at, coalesce(placed_at, ended_at)) - coalesce(blocked_s - blocked_again_s, 0),
        coalesce(requeued_s - blocked_again_s, 0),
        coalesce(blocked_s, 0)
    FROM jobs
    LEFT JOIN (
        SELECT
            job_id, sum(ms * again) / 1000 AS requeued_s, sum(blocked_ms) / 1000 AS blocked_s,
            sum(blocked_ms * again) / 1000 AS blocked_again_s
        FROM (
            SELECT *, coalesce(coalesce(valid_to, 'infinity') > placed_at, false)::INTEGER AS again
            FROM <waits within the history> JOIN (SELECT job_id, placed_at FROM jobs) USING (job_id)
        )
        GROUP BY job_id
    ) USING (job_id)
    WHERE in_scope(submitted_at);

-- How long each job that has ended ran, beside what the scheduler expected and what its owner asked for.
CREATE VIEW run_times (
    job_id,  -- The job's id.
    job,  -- The job's name.
    user,  -- Its owner, if it names one.
    team,  -- Its team.
    gpus,  -- Its GPUs.
    outcome,  -- succeeded, failed, cancelled or time_limit.
    time_limit_s,  -- Its latest time limit.
    estimate_s,  -- What the scheduler expected when it first placed it. Null under the earlier releases.
    run_s  -- Seconds for which it had nodes.
) AS
    SELECT job_id, job, "user", team, gpus, outcome, time_limit_s, estimate_s, run_s
    FROM jobs
    JOIN (
        SELECT job_id, sum(span_s(valid_from, valid_to)) AS run_s FROM job_history
        WHERE state <> 'waiting' GROUP BY job_id
    ) USING (job_id)
    WHERE in_scope(ended_at);

-- What each disruption cost.
CREATE VIEW disruption_costs (
    job_id,  -- The job's id.
    job,  -- The job's name.
    seq,  -- The record at which it began.
    began_at,  -- When it began.
    cause,  -- failure, node_removed, drain, defrag, preempted, command_failed, retry, crash or time_limit.
    remedy,  -- swap, relocate, defrag or requeue. Null if none was ordered.
    node,  -- The node that the job lost.
    gpus,  -- GPUs of the whole job.
    stalled_s,  -- Seconds until the job ran again, time back in the queue included.
    lost_work_s,  -- Seconds of work that it lost.
    lost_gpu_hours,  -- The waste: stalled_s less queued_s, plus lost_work_s, times stalled_gpus.
    restarted,  -- Every rank started again.
    stalled_gpus,  -- GPUs that stood still: all of the job's, unless its other slices ran on.
    queued_s  -- The delay: the part of stalled_s that the job spent in the queue, where it held no GPUs.
) AS
    SELECT
        * EXCLUDE (restarted, stalled_gpus, queued_s),
        stalled_gpus * (stalled_s - queued_s + lost_work_s) / 3600,
        restarted, stalled_gpus, queued_s
    FROM (
        SELECT
            job_id, job, seq, began_at, cause, remedy, node, gpus,
            span_s(began_at, ended_at) AS stalled_s,
            CASE WHEN restarted THEN unsaved_s ELSE 0 END AS lost_work_s,
            restarted, stalled_gpus,
            queued_s + coalesce(span_s(queued_at, NULL), 0) AS queued_s
        FROM disruptions WHERE in_scope(began_at)
    );

-- One row per fault that opened within the history, unless it came and went in maintenance, with what it cost the jobs that it hit.
CREATE VIEW failures (
    seq,  -- The record that opened the fault.
    time,  -- When it opened, or when the maintenance ended in which it did.
    node,  -- The node.
    rack,  -- Its rack.
    fault,  -- The fault's name.
    reason,  -- What the report said.
    repair_hours,  -- Hours from then until it closed. Null while it is open.
    jobs,  -- Names of the jobs that it hit, the costliest first.
    remedy,  -- What was done for the first of them.
    lost_gpu_hours,  -- The waste that it caused them all.
    repeats,  -- A fault of its kind opened in the same rack up to a minute before, so this is no new interruption.
    kind  -- The fault's kind.
) AS
    SELECT
        from_seq, valid_from, node, rack, fault, reason,
        (epoch_ms(valid_to) - epoch_ms(valid_from)) / 3600000,
        coalesce(jobs, []), remedy, coalesce(lost, 0),
        coalesce(gap <= <a minute>, false), kind
    FROM (
        SELECT *, valid_from - lag(valid_from) OVER (PARTITION BY rack, kind ORDER BY valid_from, from_seq) AS gap
        FROM <faults past maintenance> WHERE from_seq >= (SELECT first_seq FROM coverage)
    )
    LEFT JOIN (
        SELECT
            seq AS from_seq,
            node,
            list(job ORDER BY lost_gpu_hours DESC, job_id) AS jobs,
            first(remedy ORDER BY lost_gpu_hours DESC, job_id) AS remedy,
            sum(lost_gpu_hours) AS lost
        FROM disruption_costs WHERE cause = 'failure' GROUP BY seq, node
    ) USING (from_seq, node)
    WHERE in_scope(valid_from);

-- One row per time that a node went down within the history, unless only during maintenance. Faults that overlap are one outage.
CREATE VIEW outages (
    seq,  -- The record with which it began.
    time,  -- When it began, or when the maintenance ended in which it did.
    node,  -- The node.
    rack,  -- Its rack.
    repair_hours,  -- Hours until the node was up again. Null while it is down.
    interruption  -- The seq of the first of the outages in this rack that came within a minute of one another.
) AS
    WITH down AS (FROM node_history WHERE state = 'down')
    SELECT
        from_seq, valid_from, node, rack, (epoch_ms(valid_to) - epoch_ms(valid_from)) / 3600000,
        last_value(CASE WHEN gap IS NULL OR gap > <a minute> THEN from_seq END IGNORE NULLS)
            OVER (PARTITION BY rack ORDER BY valid_from, from_seq)
    FROM (
        SELECT *, valid_from - lag(valid_from) OVER (PARTITION BY rack ORDER BY valid_from, from_seq) AS gap
        FROM <down past maintenance>
        -- A node that is registered anew while it is down gets a new stretch, but did not fail again.
        ANTI JOIN (SELECT node, to_seq AS from_seq FROM down) USING (node, from_seq)
        WHERE from_seq >= (SELECT first_seq FROM coverage)
    )
    QUALIFY in_scope(valid_from);

-- Each node's outages. Faults that overlap are one outage.
CREATE VIEW node_reliability (
    node,  -- The node.
    rack,  -- Its rack. A node that moved has a row for each.
    outages,  -- Times that it went down.
    repairs,  -- Outages that are over.
    up_hours,  -- Hours not down.
    down_hours,  -- Hours down.
    mtbi_hours,  -- Mean time between interruptions: up_hours for each outage.
    mttr_hours  -- Mean time to repair, of the outages that are over.
) AS
    SELECT
        node, rack, coalesce(outages, 0), coalesce(repairs, 0),
        up_ms / 3600000, down_ms / 3600000, up_ms / 3600000 / outages, mttr_hours
    FROM (
        SELECT
            node, rack,
            coalesce(sum(ms) FILTER (state <> 'down'), 0) AS up_ms,
            coalesce(sum(ms) FILTER (state = 'down'), 0) AS down_ms
        FROM <node_history within the scope> GROUP BY node, rack
    )
    LEFT JOIN (
        SELECT node, rack, count(*) AS outages, count(repair_hours) AS repairs, avg(repair_hours) AS mttr_hours
        FROM outages GROUP BY node, rack
    ) USING (node, rack);

-- The outages of each rack's nodes.
CREATE VIEW rack_reliability (
    rack,  -- The rack.
    outages,  -- Times that one of its nodes went down.
    hours,  -- Hours for which it has been registered under this name.
    mtbi_hours,  -- Mean time between interruptions: hours for each of them.
    mttr_hours,  -- Mean time to repair, of the outages that are over.
    interruptions  -- The outages, with those that came within a minute of one another counted as one.
) AS
    SELECT rack, coalesce(outages, 0), hours, hours / interruptions, mttr_hours, coalesce(interruptions, 0)
    FROM (SELECT rack, sum(ms) / 3600000 AS hours FROM <rack_history within the scope> GROUP BY rack)
    LEFT JOIN (
        SELECT
            rack, count(*) AS outages, count(DISTINCT interruption) AS interruptions,
            avg(repair_hours) AS mttr_hours
        FROM outages GROUP BY rack
    ) USING (rack);

-- Faults by kind.
CREATE VIEW fault_reliability (
    fault,  -- The faults' kind.
    failures,  -- Times that it opened.
    nodes,  -- Different nodes that had it.
    mtbi_hours,  -- Mean time between two interruptions of this kind anywhere in the cluster.
    mttr_hours,  -- Mean time to repair, of those that are closed.
    lost_gpu_hours,  -- What they cost the jobs that they hit.
    interruptions  -- The failures, with those in one rack within a minute of one another counted as one.
) AS
    SELECT
        kind, count(*), count(DISTINCT node),
        (SELECT (to_ms - from_ms) / 3600000 FROM <the scope>) / nullif(count(*) FILTER (NOT repeats), 0),
        avg(repair_hours), sum(lost_gpu_hours), count(*) FILTER (NOT repeats)
    FROM failures
    GROUP BY kind;

-- One row per defrag move: what it cost, and which job it let start.
CREATE VIEW defrags (
    generation,  -- The command's number.
    seq,  -- The record that decided it.
    issued_at,  -- When it was decided.
    job_id,  -- The id of the job that was moved.
    job,  -- That job's name.
    gpus,  -- GPUs that restarted: all of that job's, unless its other slices ran on.
    stalled_s,  -- Seconds until it ran again.
    lost_work_s,  -- Seconds of work that it had to do again.
    lost_gpu_hours,  -- Both, times its GPUs.
    for_job_id,  -- The job that needed the room. Null for a move that keeps a rack free.
    for_job,  -- That job's name.
    for_job_placed_at  -- When that job was next placed or relocated. Null if it never was.
) AS
    SELECT
        move.generation, move.seq, move.issued_at, move.job_id, move.job,
        cost.stalled_gpus, cost.stalled_s, cost.lost_work_s, cost.lost_gpu_hours,
        move.for_job_id, move.for_job,
        (
            SELECT min(later.issued_at) FROM commands AS later
            WHERE later.job_id = move.for_job_id AND later.generation > move.generation
                AND later.type IN ('place', 'relocate')
        )
    FROM commands AS move
    LEFT JOIN disruption_costs AS cost ON cost.job_id = move.job_id AND cost.seq = move.seq
    WHERE move.type = 'defrag' AND in_scope(move.issued_at);

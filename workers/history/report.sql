/* The views of `keelrack report`, commented like tables.sql. docs/history/sql.md defines each figure.

   They cover the days from the variable first_day to last_day, in the reader's time zone.
   Where a variable is not set, they go to that end of the history. */

-- The start of the variable first_day, or minus infinity if it is not set.
CREATE MACRO period_start() AS coalesce(getvariable('first_day')::DATE::TIMESTAMPTZ, '-infinity');

-- The end of the variable last_day, or infinity if it is not set.
CREATE MACRO period_end() AS coalesce((getvariable('last_day')::DATE + 1)::TIMESTAMPTZ, 'infinity');

-- Whether a time lies within the days that were asked for.
CREATE MACRO in_period(instant) AS instant >= period_start() AND instant < period_end();

-- GPU-hours times the variable price, or null if that is not set.
CREATE MACRO priced(gpu_hours) AS round(gpu_hours * getvariable('price')::DOUBLE, 2);

-- The class of a job's size, as the report groups them.
CREATE MACRO size_class(nodes, whole_nodes) AS CASE
    WHEN NOT whole_nodes THEN 'part of a node'
    WHEN nodes = 1 THEN '1 node'
    WHEN nodes < 8 THEN '2 to 7 nodes'
    WHEN nodes < 16 THEN '8 to 15 nodes'
    WHEN nodes < 64 THEN '16 to 63 nodes'
    ELSE '64 nodes or more' END;

-- The time that the report's views cover: the days that were asked for, as far as the history has them.
CREATE VIEW period (
    starts_at,  -- Its start.
    ends_at,  -- Its end.
    time_zone,  -- The zone whose midnights part the days.
    whole  -- The history covers all the days that were asked for.
) AS
    SELECT
        greatest(starts_at, period_start()), least(ends_at, period_end()), current_setting('TimeZone'),
        (starts_at <= period_start() OR isinf(period_start())) AND (ends_at >= period_end() OR isinf(period_end()))
    FROM coverage WHERE starts_at IS NOT NULL;

-- GPU-hours by day of the period and node state. The states of a day sum to the fleet.
CREATE VIEW daily_use (
    day,  -- The day, in the period's time zone.
    state,  -- busy, lent, spare, held, free, down, cordoned or quarantined.
    gpu_hours  -- GPUs of the nodes in that state, times the hours that they spent in it.
) AS
    SELECT day, state, sum(gpu_ms) / 3600000
    FROM (
        -- Every zone's midnight falls on a quarter of an hour, and calendar arithmetic is slow.
        SELECT to_timestamp(quarter * 900)::DATE AS day, <each state and its gpu_ms>
        FROM (
            SELECT * REPLACE (least(to_ms, (quarter + 1) * 900000) - greatest(from_ms, quarter * 900000) AS ms)
            FROM (
                SELECT *, unnest(range(from_ms // 900000, (to_ms - 1) // 900000 + 1)) AS quarter
                FROM <capacity_history within the period>
            )
        )
        GROUP BY quarter
    )
    GROUP BY day, state
    ORDER BY day, state;

-- Where the fleet's GPU-hours went in the period.
CREATE VIEW fleet_use (
    state,  -- A node state.
    gpu_hours,  -- GPU-hours in that state.
    share  -- Its part of the fleet's GPU-hours, from 0 to 1.
) AS
    SELECT state, gpu_ms / 3600000, gpu_ms / sum(gpu_ms) OVER ()
    FROM (SELECT <each state and its gpu_ms> FROM <capacity_history within the period>)
    WHERE gpu_ms IS NOT NULL;

-- The period's calendar months, as far as the history has them.
CREATE VIEW months (
    month,  -- The month's first day, in the period's time zone.
    starts_at,  -- Its start.
    ends_at  -- Its end.
) AS
    SELECT midnight::DATE, greatest(midnight, starts_at) AS since, least(midnight + INTERVAL 1 MONTH, ends_at) AS until
    FROM (
        SELECT *, unnest(generate_series(date_trunc('month', starts_at), ends_at, INTERVAL 1 MONTH)) AS midnight FROM period
    )
    WHERE until > since;

-- The part of each disruption's waste that lies in each month of the period. Lost work lies where it was done.
CREATE VIEW losses (
    month,  -- The month's first day.
    job_id,  -- The job's id.
    seq,  -- The record at which the disruption began.
    cause,  -- The disruption's cause.
    began,  -- It began in this month.
    lost_gpu_hours,  -- Its waste in this month.
    redone_gpu_hours,  -- The part of that which was unsaved work. For the rest the job stood still.
    queued_s  -- Its delay in this month, less the time for which the job was held or had its group at its max_running.
) AS
    WITH stalls AS (
        SELECT
            job_id, seq, cause, gpus, stalled_gpus, stalled_gpus / gpus AS part,
            epoch_ms(began_at) AS began_ms, epoch_ms(coalesce(ended_at, (SELECT ends_at FROM coverage))) AS ended_ms,
            CASE WHEN restarted THEN 1000 * unsaved_s ELSE 0 END AS unsaved_ms
        FROM disruptions
    ), queued AS (
        SELECT month, job_id, seq, sum(ms) AS queued_ms
        FROM (FROM <job_history within the months> WHERE state = 'waiting')
        ASOF JOIN (SELECT job_id, seq, seq AS from_seq FROM disruptions) USING (job_id, from_seq)
        GROUP BY ALL
    ), held AS (
        SELECT month, job_id, seq, sum(blocked_ms) AS held_ms
        FROM (FROM <waits within the months> WHERE blocked_ms > 0)
        ASOF JOIN (SELECT job_id, seq, seq AS from_seq FROM disruptions) USING (job_id, from_seq)
        GROUP BY ALL
    ), clocks AS (
        -- A job's own clock stands still while the job does. On it, lost work is one unbroken stretch.
        SELECT
            *,
            began_ms - sum(part * (ended_ms - began_ms)) OVER (job ORDER BY seq) + part * (ended_ms - began_ms) AS hit,
            from_ms - sum(part * greatest(0, least(ended_ms, from_ms) - began_ms)) OVER job AS since,
            to_ms - sum(part * greatest(0, least(ended_ms, to_ms) - began_ms)) OVER job AS until
        FROM stalls
        JOIN (SELECT job_id, epoch_ms(submitted_at) AS submitted_ms, epoch_ms(ended_at) AS gone_ms FROM jobs) USING (job_id)
        JOIN <the months> ON submitted_ms <= to_ms AND coalesce(gone_ms, to_ms) >= from_ms
        WINDOW job AS (PARTITION BY job_id, month)
    )
    SELECT
        month, job_id, seq, cause, began,
        stalled_gpus * (stalled_ms - coalesce(queued_ms, 0) + work_ms) / 3600000, stalled_gpus * work_ms / 3600000,
        (coalesce(queued_ms, 0) - coalesce(held_ms, 0)) / 1000
    FROM (
        SELECT
            *,
            to_timestamp(began_ms / 1000) >= month::TIMESTAMPTZ
                AND to_timestamp(began_ms / 1000) < (month + INTERVAL 1 MONTH)::TIMESTAMPTZ AS began,
            greatest(0, least(ended_ms, to_ms) - greatest(began_ms, from_ms)) AS stalled_ms,
            round(greatest(0, least(hit, until) - greatest(hit - unsaved_ms, since))) AS work_ms
        FROM clocks
    )
    LEFT JOIN queued USING (month, job_id, seq)
    LEFT JOIN held USING (month, job_id, seq)
    WHERE began OR stalled_ms > 0 OR work_ms > 0;

-- Use and waste by month of the period, and by team.
CREATE VIEW monthly_use (
    month,  -- The month's first day.
    team,  -- The team.
    jobs,  -- Its jobs that had nodes.
    gpu_hours,  -- GPU-hours that they had.
    share_of_fleet,  -- Its part of the fleet's GPU-hours in that month, from 0 to 1.
    lost_gpu_hours,  -- The part of gpu_hours that was wasted.
    cost  -- gpu_hours times the variable price. Null if that is not set.
) AS
    SELECT month, team, jobs, used, used / fleet, coalesce(lost, 0), priced(used)
    FROM (
        SELECT month, team, count(DISTINCT job_id) AS jobs, sum(gpus * ms) / 3600000 AS used
        FROM <allocations within the months> GROUP BY ALL
    )
    JOIN (SELECT month, sum(gpus * ms) / 3600000 AS fleet FROM <capacity_history within the months> GROUP BY ALL) USING (month)
    LEFT JOIN (SELECT month, team, sum(lost_gpu_hours) AS lost FROM losses JOIN jobs USING (job_id) GROUP BY ALL) USING (month, team)
    ORDER BY month, used DESC, team;

-- How much of the fleet was in use, and how often it failed, by month of the period.
CREATE VIEW monthly_fleet (
    month,  -- The month's first day.
    gpu_hours,  -- GPU-hours in the fleet.
    in_use,  -- The part of them on nodes with a job, from 0 to 1.
    down,  -- The part of them on nodes that were down.
    outages,  -- Times that a node went down, unless only during maintenance.
    interruptions,  -- The same, with those in one rack within a minute of one another counted as one.
    node_mtbf_hours,  -- One node's mean time between failures: the nodes' hours up for each outage.
    mtbf_hours,  -- The whole cluster's: the month's hours for each interruption.
    mttr_hours  -- Mean time to repair, of the month's outages that are over.
) AS
    SELECT
        month, fleet / 3600000, used / nullif(fleet, 0), down / nullif(fleet, 0), coalesce(outages, 0), coalesce(interruptions, 0),
        up / 3600000 / outages, (to_ms - from_ms) / 3600000 / nullif(interruptions, 0), mttr_hours
    FROM <the months>
    JOIN (
        SELECT
            month, sum(gpus * ms) AS fleet, sum((busy_gpus + lent_gpus) * ms) AS used, sum(down_gpus * ms) AS down,
            sum((nodes - down_nodes) * ms) AS up
        FROM <capacity_history within the months> GROUP BY month
    ) USING (month)
    LEFT JOIN (
        SELECT
            date_trunc('month', time)::DATE AS month, count(*) AS outages,
            count(*) FILTER (seq = interruption) AS interruptions, avg(repair_hours) AS mttr_hours
        FROM outages WHERE in_period(time) GROUP BY ALL
    ) USING (month)
    ORDER BY month;

-- What each job that had nodes in the period used and wasted in it.
CREATE VIEW job_use (
    job_id,  -- The job's id.
    job,  -- The job's name.
    team,  -- Its team.
    user,  -- Its owner, if it names one.
    gpu_hours,  -- GPU-hours of its allocations.
    lost_gpu_hours,  -- The part of them that was wasted.
    cost  -- gpu_hours times the variable price. Null if that is not set.
) AS
    SELECT job_id, job, team, "user", gpu_ms / 3600000, coalesce(lost, 0), priced(gpu_ms / 3600000)
    FROM (SELECT job_id, sum(gpus * ms) AS gpu_ms FROM <allocations within the period> GROUP BY job_id)
    JOIN jobs USING (job_id)
    LEFT JOIN (SELECT job_id, sum(lost_gpu_hours) AS lost FROM losses GROUP BY job_id) USING (job_id);

-- Use by team in the period.
CREATE VIEW team_use (
    team,  -- The team.
    jobs,  -- Its jobs that had nodes.
    gpu_hours,  -- GPU-hours that they had.
    share,  -- Its part of all teams' GPU-hours, from 0 to 1.
    lost_gpu_hours,  -- The waste of their disruptions.
    quota_gpu_hours,  -- GPU-hours that it was guaranteed. Null if it had no quota.
    borrowed_gpu_hours,  -- GPU-hours that it used beyond its quota. Null if it had no quota.
    cost  -- gpu_hours times the variable price. Null if that is not set.
) AS
    SELECT
        team, coalesce(jobs, 0), coalesce(used, 0), coalesce(used / sum(used) OVER (), 0), coalesce(lost, 0),
        quota, borrowed, priced(coalesce(used, 0))
    FROM (SELECT team, count(*) AS jobs, sum(gpu_hours) AS used, sum(lost_gpu_hours) AS lost FROM job_use GROUP BY team)
    FULL JOIN (
        SELECT
            team, sum(quota_gpus * ms) / 3600000 AS quota,
            sum(greatest(0, gpus_used - quota_gpus) * ms) / 3600000 AS borrowed
        FROM <team_history within the period> WHERE quota_gpus IS NOT NULL GROUP BY team
    ) USING (team)
    ORDER BY used DESC, team;

-- Use by user in the period. A user who works for two teams has two rows.
CREATE VIEW user_use (
    user,  -- The owner. Null for jobs that name none.
    team,  -- The team.
    jobs,  -- Their jobs that had nodes.
    gpu_hours,  -- GPU-hours that those had.
    share,  -- Their part of all users' GPU-hours, from 0 to 1.
    lost_gpu_hours,  -- The waste of those jobs' disruptions.
    cost  -- gpu_hours times the variable price. Null if that is not set.
) AS
    SELECT "user", team, count(*), sum(gpu_hours) AS used, used / sum(used) OVER (), sum(lost_gpu_hours), priced(used)
    FROM job_use GROUP BY "user", team ORDER BY used DESC, "user", team;

-- Use in the period by the value that jobs' metadata has under the key in the variable group_by.
CREATE VIEW metadata_use (
    value,  -- The value, as text. Null for the jobs that have none.
    jobs,  -- The jobs with this value that had nodes.
    gpu_hours,  -- GPU-hours that they had.
    share,  -- Their part of all jobs' GPU-hours, from 0 to 1.
    lost_gpu_hours,  -- The waste of their disruptions.
    cost  -- gpu_hours times the variable price. Null if that is not set.
) AS
    SELECT
        -- As a JSON pointer, the key is taken word for word.
        metadata ->> ('/' || replace(replace(getvariable('group_by')::VARCHAR, '~', '~0'), '/', '~1')) AS value,
        count(*), sum(gpu_hours) AS used, used / sum(used) OVER (), sum(lost_gpu_hours), priced(used)
    FROM job_use JOIN (SELECT job_id, metadata FROM jobs) USING (job_id)
    WHERE getvariable('group_by') IS NOT NULL
    GROUP BY value ORDER BY used DESC, value;

-- How each large job spent the period. A large job has more nodes than half of the commonest rack.
CREATE VIEW job_training_time (
    job_id,  -- The job's id.
    job,  -- The job's name.
    nodes,  -- Its nodes.
    gpus,  -- Its GPUs.
    wanted_s,  -- Seconds in which it wanted to run: all but those when it was blocked, as in `waits`, or could never fit.
    queued_s,  -- The part of them in the queue.
    productive_s  -- The part of them in which it did work that it kept.
) AS
    SELECT
        job_id, job, nodes, gpus,
        (life_ms - coalesce(excused_ms, 0)) / 1000,
        (queued_ms - coalesce(excused_ms, 0)) / 1000,
        greatest(0, started_ms / 1000 - coalesce(lost, 0) * 3600 / gpus)
    FROM (
        SELECT
            job_id, jobs.job, nodes, gpus, sum(ms) AS life_ms,
            coalesce(sum(ms) FILTER (stretch.state = 'waiting'), 0) AS queued_ms,
            coalesce(sum(ms) FILTER (stretch.state <> 'waiting' AND valid_from >= started_at), 0) AS started_ms
        FROM <job_history within the period> AS stretch
        JOIN jobs USING (job_id)
        WHERE whole_nodes AND nodes > (
            SELECT mode(nodes ORDER BY nodes) / 2 FROM (SELECT max(nodes) AS nodes FROM rack_history GROUP BY rack)
        )
        GROUP BY ALL
    )
    LEFT JOIN (
        SELECT job_id, sum(CASE WHEN cause = 'unplaceable' THEN ms ELSE blocked_ms END) AS excused_ms
        FROM <waits within the period> GROUP BY job_id
    ) USING (job_id)
    LEFT JOIN (SELECT job_id, sum(lost_gpu_hours) AS lost FROM losses GROUP BY job_id) USING (job_id)
    WHERE life_ms > coalesce(excused_ms, 0);

-- The effective training time ratio of large jobs in the period, by size and for all of them.
CREATE VIEW training_time (
    size,  -- The class of size, or `all`.
    jobs,  -- Large jobs that wanted to run.
    ettr,  -- Their productive time over the time in which they wanted to run, both weighted by GPUs.
    ettr_placed  -- The same, with time in the queue left out.
) AS
    SELECT
        coalesce(size, 'all'), count(*),
        sum(gpus * productive_s) / sum(gpus * wanted_s),
        sum(gpus * productive_s) / nullif(sum(gpus * (wanted_s - queued_s)), 0)
    FROM (SELECT *, size_class(nodes, true) AS size FROM job_training_time)
    GROUP BY ROLLUP (size) HAVING count(*) > 0 ORDER BY size IS NULL, min(nodes);

-- How long the jobs that were submitted in the period waited for their first nodes, by size.
CREATE VIEW waits_by_size (
    size,  -- The class of size.
    jobs,  -- Jobs submitted.
    never_placed,  -- Those that have had no nodes. Each counts with its wait until it ended, or so far.
    mean_s,  -- The mean wait.
    median_s,  -- The median wait.
    p95_s,  -- The wait that 95% of them did not exceed.
    max_s,  -- The longest wait.
    requeued_mean_s  -- Their mean time back in the queue afterwards.
) AS
    SELECT
        size_class(nodes, whole_nodes) AS size, count(*), count(*) FILTER (NOT placed),
        avg(wait_s), median(wait_s), quantile_disc(wait_s, 0.95), max(wait_s), avg(requeued_s)
    FROM waits JOIN (SELECT job_id, whole_nodes FROM jobs) USING (job_id)
    WHERE in_period(submitted_at)
    GROUP BY size ORDER BY bool_or(whole_nodes), min(nodes);

-- The period's time in the queue, by what kept the jobs there.
CREATE VIEW waits_by_cause (
    cause,  -- A cause of wait_history.
    jobs,  -- Jobs that waited for this cause.
    job_hours,  -- The hours that they waited for it, added up.
    demand_gpu_hours,  -- Those hours, times the GPUs that each job wanted.
    share  -- Its part of all demand_gpu_hours, from 0 to 1.
) AS
    SELECT
        cause, count(DISTINCT job_id), sum(ms) / 3600000,
        coalesce(sum(gpus * ms), 0) / 3600000 AS demand, demand / nullif(sum(demand) OVER (), 0)
    FROM <wait_history within the period> JOIN jobs USING (job_id)
    GROUP BY cause ORDER BY demand DESC, cause;

-- The period's waste and delay, by the cause of the disruption.
CREATE VIEW waste_by_cause (
    cause,  -- A cause of disruptions.
    disruptions,  -- Those that began in the period.
    lost_gpu_hours,  -- The waste in the period.
    redone_gpu_hours,  -- The part of it that was unsaved work. For the rest the jobs stood still.
    queued_hours,  -- The delay: hours that jobs spent back in the queue and were not blocked, as in `waits`.
    cost  -- lost_gpu_hours times the variable price. Null if that is not set.
) AS
    SELECT cause, count(*) FILTER (began), sum(lost_gpu_hours) AS lost, sum(redone_gpu_hours), sum(queued_s) / 3600, priced(lost)
    FROM losses GROUP BY cause ORDER BY lost DESC, cause;

-- What spares, loans of spares and defrag cost and saved in the period.
CREATE VIEW trade_offs (
    mechanism,  -- spares, loans or defrag.
    times,  -- Failures mended by a swap; borrowers stopped; or jobs moved.
    cost_gpu_hours,  -- Idle spares; the waste of stopped borrowers; or the waste of moved jobs.
    saved_gpu_hours,  -- Work that swaps kept; the time of lent spares; or what jobs ran sooner for the moves.
    saved_is  -- measured, or `an estimate` or `an upper bound` where it rests on what did not happen.
) AS
    WITH idle AS MATERIALIZED (FROM fleet_use)
    SELECT
        'spares', count(*), coalesce((SELECT gpu_hours FROM idle WHERE state = 'spare'), 0),
        coalesce(sum(gpus * unsaved_s) FILTER (NOT restarted), 0) / 3600, 'an estimate'
    FROM disruptions WHERE cause = 'failure' AND remedy = 'swap' AND in_period(began_at)
    UNION ALL
    SELECT
        'loans', count(*) FILTER (began), coalesce(sum(lost_gpu_hours), 0),
        coalesce((SELECT gpu_hours FROM idle WHERE state = 'lent'), 0), 'measured'
    FROM losses
    SEMI JOIN (
        SELECT job_id, seq
        FROM (
            SELECT job_id, seq, unnest(leaving) AS node FROM commands WHERE reason = 'preempted' AND type = 'stop'
        ) AS stop
        ASOF JOIN (SELECT node, from_seq, to_seq FROM node_history WHERE state = 'lent') AS loan
            ON stop.node = loan.node AND seq > from_seq
        WHERE seq <= coalesce(to_seq, seq)
    ) USING (job_id, seq)
    UNION ALL
    SELECT
        'defrag', coalesce(sum(moves), 0)::BIGINT,
        (SELECT coalesce(sum(lost_gpu_hours), 0) FROM losses WHERE cause = 'defrag'),
        coalesce(sum(sooner), 0), 'an upper bound'
    FROM (
        -- With no move, the job would have had these nodes when the last of the moved jobs ended.
        SELECT
            count(*) AS moves,
            any_value(helped.gpus) / 3600 * greatest(0, least(
                max(span_s(for_job_placed_at, moved.ended_at)), any_value(span_s(for_job_placed_at, helped.ended_at))
            )) AS sooner
        FROM defrags
        JOIN jobs AS moved USING (job_id)
        LEFT JOIN jobs AS helped ON helped.job_id = for_job_id
        WHERE in_period(issued_at)
        GROUP BY for_job_id, for_job_placed_at
    );

-- The period's failures, and the waste in it that faults caused, by kind.
CREATE VIEW failures_by_kind (
    fault,  -- The faults' kind.
    failures,  -- Times that it opened.
    interruptions,  -- The same, with those in one rack within a minute of one another counted as one.
    nodes,  -- Different nodes that had it.
    jobs_hit,  -- Times that it took a node from a job.
    mttr_hours,  -- Mean time to repair, of those that are closed.
    lost_gpu_hours  -- The waste in the period that faults of this kind caused, whenever they opened.
) AS
    SELECT
        kind, coalesce(times, 0), coalesce(interruptions, 0), coalesce(nodes, 0), coalesce(jobs_hit, 0),
        mttr_hours, coalesce(lost, 0)
    FROM (
        SELECT
            kind, count(*) AS times, count(*) FILTER (NOT repeats) AS interruptions, count(DISTINCT node) AS nodes,
            sum(len(jobs))::BIGINT AS jobs_hit, avg(repair_hours) AS mttr_hours
        FROM failures WHERE in_period(time) GROUP BY kind
    )
    FULL JOIN (
        SELECT kind, sum(lost_gpu_hours) AS lost
        FROM losses
        JOIN (SELECT job_id, seq, node FROM disruptions WHERE cause = 'failure') USING (job_id, seq)
        JOIN (SELECT from_seq AS seq, node, kind FROM faults) USING (seq, node)
        GROUP BY kind HAVING lost > 0
    ) USING (kind)
    ORDER BY times DESC NULLS LAST, kind;

-- Nodes that went down by themselves in the period more often than chance explains.
CREATE VIEW suspect_nodes (
    node,  -- The node.
    rack,  -- Its rack at its latest outage.
    outages,  -- Times that it went down with no other node of its rack.
    expected,  -- How many it would have had, on average, if all nodes were alike.
    chance  -- At most this likely that any node of such a fleet fails so often. Below 0.05 for every row.
) AS
    WITH life AS (
        SELECT node, sum(ms) / sum(sum(ms)) OVER () AS share, count(*) OVER () AS fleet
        FROM <node_history within the period> GROUP BY node
    ), own AS (
        SELECT node, arg_max(rack, seq) AS rack, count(*) AS n, (sum(count(*)) OVER ())::BIGINT AS total
        FROM (FROM outages QUALIFY count(DISTINCT node) OVER (PARTITION BY interruption) = 1)
        WHERE in_period(time) GROUP BY node
    )
    -- The tail of the binomial distribution, times the number of nodes that had the chance to stand out.
    SELECT
        node, rack, n, total * share,
        fleet * sum(exp(
            lgamma(total + 1) - lgamma(k + 1) - lgamma(total - k + 1) + k * ln(share) + (total - k) * ln(1 - share)
        )) AS chance
    FROM (
        SELECT *, unnest(range(n, least(total, 2 * n + 50) + 1)) AS k
        FROM own JOIN life USING (node) WHERE n > greatest(1, total * share)
    )
    GROUP BY node, rack, n, total, share, fleet HAVING chance < 0.05 ORDER BY chance, node;

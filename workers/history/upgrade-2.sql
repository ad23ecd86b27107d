/* Fills in what a database of version 2 lacks. Its new columns are there already, and so is `kinds`. */

UPDATE jobs SET after = [], after_any = [], exclude = [], warm_spares = false;
UPDATE jobs SET metadata = event -> 'metadata', after = coalesce((event -> 'after')::VARCHAR[], [])
FROM events WHERE events.seq = jobs.job_id;

UPDATE maintenance SET began_at = greatest(starts_at, planned_at)
WHERE starts_at <= coalesce(cancelled_at, (SELECT ends_at FROM coverage));
UPDATE maintenance SET ended_at = coalesce(cancelled_at, ends_at)
WHERE began_at IS NOT NULL AND coalesce(cancelled_at, ends_at) <= (SELECT ends_at FROM coverage);

UPDATE faults SET kind = kinds.kind FROM kinds WHERE kinds.fault = faults.fault;
UPDATE faults SET in_maintenance = EXISTS (
    FROM maintenance
    WHERE (maintenance.node = faults.node OR maintenance.rack = faults.rack)
        AND valid_from >= began_at AND valid_from < coalesce(ended_at, 'infinity')
);

-- A job that crashed and never ran again, or that saves and ran out of time, lost its unsaved work.
INSERT INTO disruptions BY NAME
WITH stops AS (
    SELECT job_id, jobs.job, seq, jobs.gpus, jobs.ended_at, issued_at, reason, checkpoint_interval_s
    FROM commands JOIN jobs USING (job_id)
    WHERE type = 'stop' AND reason IN ('failed', 'time_limit', 'cancelled') AND reason = outcome
    QUALIFY seq = min(seq) FILTER (seq > coalesce((SELECT max(seq) FROM disruptions AS d WHERE d.job_id = jobs.job_id), 0))
        OVER (PARTITION BY job_id)
), saves AS (
    SELECT job_id, max(time) AS saved_at FROM events WHERE type = 'job.checkpointed' AND status = 'accepted' GROUP BY job_id
), crashes AS (
    SELECT job_id, min(time) AS crashed_at FROM events JOIN stops USING (job_id)
    WHERE type = 'job.completed' AND status = 'accepted' AND events.seq <= stops.seq
        AND events.seq > (SELECT coalesce(max(seq), 0) FROM commands WHERE commands.job_id = stops.job_id AND commands.seq < stops.seq)
        AND (reason = 'failed' OR NOT EXISTS (
            FROM disruptions AS d WHERE d.job_id = stops.job_id AND cause = 'failure' AND coalesce(d.ended_at, issued_at) >= issued_at
        ))
    GROUP BY job_id
), work AS (
    SELECT
        *, epoch_ms(coalesce(crashed_at, issued_at)) AS until_ms,
        epoch_ms(greatest(
            (SELECT started_at FROM jobs WHERE jobs.job_id = stops.job_id), saved_at,
            (SELECT max(ended_at) FROM disruptions AS d WHERE d.job_id = stops.job_id AND restarted)
        )) AS since_ms
    FROM stops LEFT JOIN saves USING (job_id) LEFT JOIN crashes USING (job_id)
    WHERE reason = 'failed' OR crashed_at IS NOT NULL
        OR (reason = 'time_limit' AND (checkpoint_interval_s IS NOT NULL OR saved_at IS NOT NULL))
), unsaved AS (
    SELECT *, coalesce(CASE
        WHEN saved_at IS NULL THEN until_ms - (until_ms - since_ms) % (1000 * checkpoint_interval_s)
    END, since_ms, until_ms) AS saved_ms FROM work
)
SELECT
    job_id, job, seq, CASE WHEN reason = 'failed' OR crashed_at IS NOT NULL THEN 'crash' ELSE reason END AS cause, gpus,
    greatest(0, epoch_ms(issued_at) - saved_ms - (
        SELECT coalesce(sum(greatest(0, epoch_ms(ended_at) - greatest(epoch_ms(began_at), saved_ms)) * stalled_gpus // gpus), 0)
        FROM disruptions AS d WHERE d.job_id = unsaved.job_id
    )) / 1000 AS unsaved_s,
    issued_at AS began_at, ended_at, true AS restarted, gpus AS stalled_gpus, 0 AS queued_s
FROM unsaved;

/* Fills in what a database of version 1 lacks. Its new tables and columns are there already. */

UPDATE jobs SET whole_nodes = gpus IS NULL, gpus = coalesce(gpus, nodes * coalesce(
    (SELECT arg_max(gpus, from_seq) FROM allocations WHERE allocations.job_id = jobs.job_id),
    (SELECT min(gpus_per_node) FROM rack_history WHERE nodes > 0)
));
UPDATE disruptions SET restarted = coalesce(remedy <> 'swap', false), stalled_gpus = gpus, queued_s = 0;
UPDATE disruptions SET queued_s = queued.ms / 1000, queued_at = queued.since
FROM (
    SELECT
        job_id, seq,
        coalesce(sum(epoch_ms(valid_to) - epoch_ms(valid_from)), 0) AS ms,
        max(valid_from) FILTER (valid_to IS NULL) AS since
    FROM (FROM job_history WHERE state = 'waiting') AS wait
    ASOF JOIN (SELECT job_id, seq, seq AS from_seq FROM disruptions) USING (job_id, from_seq)
    GROUP BY ALL
) AS queued
WHERE (queued.job_id, queued.seq) = (disruptions.job_id, disruptions.seq);
-- A rack with no nodes no longer counts, and the open rows must agree with the books.
UPDATE capacity_history SET racks = (SELECT count(*) FROM rack_history WHERE to_seq IS NULL AND nodes > 0)
WHERE to_seq IS NULL;
UPDATE rack_history SET valid_to = valid_from, to_seq = from_seq WHERE to_seq IS NULL AND nodes = 0;
INSERT INTO wait_history BY NAME SELECT * EXCLUDE (state), 'unknown' AS cause FROM job_history WHERE state = 'waiting';

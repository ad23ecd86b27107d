"""Creates the tables and views of the .sql files, with their remarks as comments.

A macro of DuckDB's cannot stand for columns, so the files name what they would repeat in angle brackets, as
in `FROM <job_history within the period>`. Each such name is replaced by one of the phrases below.
"""

import re
from functools import cache
from importlib.resources import files

from duckdb import DuckDBPyConnection

from keelrack.events.faults import kind_in_name
from keelrack.replay.disruptions import SAME_INTERRUPTION_MS

VERSION = 3

_FILES = ("tables.sql", "views.sql", "report.sql")

TABLES_QUERY = """
    SELECT table_name AS name, 'table' AS kind, comment FROM duckdb_tables() WHERE database_name = 'history'
    UNION ALL
    SELECT view_name, 'view', comment FROM duckdb_views() WHERE database_name = 'history' AND NOT internal
    UNION ALL
    SELECT function_name || '(' || array_to_string(parameters, ', ') || ')', 'macro', comment
    FROM duckdb_functions() WHERE database_name = 'history'
    ORDER BY name
"""

# Stretches of time that views are cut to, each with its ends in milliseconds.
_SPANS = {
    "scope": "(SELECT epoch_ms(greatest(starts_at, since)) AS from_ms, "
    "epoch_ms(least(ends_at, until)) AS to_ms FROM coverage, scope)",
    "history": "(SELECT epoch_ms(starts_at) AS from_ms, epoch_ms(ends_at) AS to_ms FROM coverage)",
    "period": "(SELECT epoch_ms(starts_at) AS from_ms, epoch_ms(ends_at) AS to_ms FROM period)",
    "months": "(SELECT month, epoch_ms(starts_at) AS from_ms, epoch_ms(ends_at) AS to_ms FROM months)",
}

# The rows of a table that overlap a span, each with the milliseconds of the overlap.
_WITHIN = """(
    SELECT *, to_ms - from_ms AS ms
    FROM (
        SELECT * REPLACE (
            greatest(epoch_ms(valid_from), from_ms) AS from_ms, least(epoch_ms(valid_to), to_ms) AS to_ms
        )
        FROM \\1, <the \\2>
    )
    WHERE to_ms > from_ms
)"""

_HOURS = """(
    SELECT * REPLACE (least(to_ms, (hour + 1) * 3600000) - greatest(from_ms, hour * 3600000) AS ms)
    FROM (
        SELECT *, unnest(range(from_ms // 3600000, (to_ms - 1) // 3600000 + 1)) AS hour
        FROM <{} within the scope>
    )
)"""

# The faults that opened in maintenance, each with the time at which no plan had its node any longer.
_EXCUSED = """(
    WITH excused AS (SELECT node, rack, from_seq, valid_from FROM faults WHERE in_maintenance),
    -- A rack can be renamed meanwhile, and then its plans and its outages take the new name.
    places AS (FROM excused UNION SELECT node, down.rack, excused.from_seq, excused.valid_from
        FROM excused JOIN node_history AS down USING (node)
        WHERE excused.from_seq >= down.from_seq AND excused.from_seq < coalesce(to_seq, excused.from_seq + 1)
    ), plans AS (
        SELECT places.node, from_seq, valid_from, began_at, coalesce(ended_at, 'infinity') AS ended_at
        FROM places JOIN maintenance ON maintenance.node = places.node
        UNION
        SELECT places.node, from_seq, valid_from, began_at, coalesce(ended_at, 'infinity')
        FROM places JOIN maintenance USING (rack)
    )
    SELECT node, from_seq, coalesce(until, 'infinity') AS excused_until
    FROM (SELECT DISTINCT node, from_seq FROM excused)
    LEFT JOIN (
        SELECT node, from_seq, min(ended_at) AS until FROM plans
        WHERE began_at IS NOT NULL AND ended_at >= valid_from AND NOT EXISTS (
            FROM plans AS next WHERE next.node = plans.node AND next.from_seq = plans.from_seq
                AND next.began_at <= plans.ended_at AND next.ended_at > plans.ended_at
        )
        GROUP BY ALL
    ) USING (node, from_seq)
)"""

# A table's rows, where one that began in maintenance begins at the end of that, if it lasts so long.
_PAST_MAINTENANCE = """(
    SELECT * REPLACE (coalesce(excused_until, valid_from) AS valid_from)
    FROM {} LEFT JOIN <faults in maintenance> USING (node, from_seq)
    WHERE excused_until IS NULL OR excused_until < coalesce(valid_to, 'infinity')
)"""

# Waits, each with the `blocked_ms` in which the job was held, awaited another or had its group at its limit.
# A row for each waiting job whenever a group fills would grow with the square of an array's size. So each
# `max_running` of a group has one clock, which runs while so many are placed, and a wait reads it twice.
# From `at_ms` on, a clock shows `runs` times the time, less `zero`.
_BLOCKED = """(
    WITH members AS (
        SELECT job_id, max_running AS most,
            dense_rank() OVER (ORDER BY "group", "user", CASE WHEN "user" IS NULL THEN team END) AS id
        FROM jobs WHERE "group" IS NOT NULL
    ), counts AS (
        SELECT id, at_ms, sum(sum(step)) OVER (PARTITION BY id ORDER BY at_ms) AS placed FROM (
            SELECT id, epoch_ms(unnest([valid_from, valid_to])) AS at_ms, unnest([1, -1]) AS step
            FROM job_history JOIN members USING (job_id) WHERE state <> 'waiting'
        ) WHERE at_ms IS NOT NULL GROUP BY id, at_ms
    ), turns AS (
        SELECT id, most, at_ms, (placed >= most)::INTEGER AS runs,
            runs - lag(runs, 1, 0) OVER (PARTITION BY id, most ORDER BY at_ms) AS turn
        FROM counts JOIN (SELECT DISTINCT id, most FROM members WHERE most > 0) USING (id)
    ), clocks AS (
        SELECT *, (sum(turn * at_ms) OVER (PARTITION BY id, most ORDER BY at_ms))::BIGINT AS zero FROM turns
    ), behind AS (
        SELECT job_id, from_ms, b.runs * to_ms - b.zero - coalesce(a.runs * from_ms - a.zero, 0) AS behind_ms
        FROM <wait_history within the {0}> JOIN members AS job USING (job_id)
        ASOF LEFT JOIN clocks AS a ON a.id = job.id AND a.most = job.most AND from_ms >= a.at_ms
        ASOF JOIN clocks AS b ON b.id = job.id AND b.most = job.most AND to_ms >= b.at_ms
    )
    SELECT *, CASE WHEN cause IN ('held', 'dependency') THEN ms ELSE coalesce(behind_ms, 0) END AS blocked_ms
    FROM <wait_history within the {0}> LEFT JOIN behind USING (job_id, from_ms)
)"""

_STRETCH = """valid_from TIMESTAMPTZ,  -- When the row began to hold.
    valid_to TIMESTAMPTZ,  -- When it ceased to. Null while it still holds.
    from_seq BIGINT,  -- The record with which it began. Orders rows of the same millisecond.
    to_seq BIGINT{}  -- The record with which it ceased."""

# Text that the files would repeat, which they name in angle brackets.
_PHRASES = {
    "<stretch>": _STRETCH.format(""),
    "<stretch, and more>": _STRETCH.format(","),
    "<nodes by state>": """nodes INTEGER,  -- All nodes.
    busy_nodes INTEGER,  -- Nodes with a job on them.
    lent_nodes INTEGER,  -- Spares that a preemptible job has borrowed.
    spare_nodes INTEGER,  -- Idle nodes kept to replace one that fails.
    held_nodes INTEGER,  -- Idle nodes kept for a job that waits for room.
    free_nodes INTEGER,  -- Idle nodes that any job may have.
    down_nodes INTEGER,  -- Nodes with an open fault.
    cordoned_nodes INTEGER,  -- Idle nodes closed to new work.
    quarantined_nodes INTEGER,  -- Idle nodes kept out for failing too often.
    gpus_used INTEGER,  -- GPUs that jobs have.""",
    "<holds at instant>": (
        "valid_from <= instant::TIMESTAMPTZ AND (valid_to IS NULL OR valid_to > instant::TIMESTAMPTZ)"
    ),
    "<faults past maintenance>": _PAST_MAINTENANCE.format("faults"),
    "<down past maintenance>": _PAST_MAINTENANCE.format("down"),
    "<faults in maintenance>": _EXCUSED,
    **{f"<waits within the {span}>": _BLOCKED.format(span) for span in _SPANS},
    "<a minute>": f"INTERVAL {SAME_INTERRUPTION_MS} MILLISECONDS",
    "<capacity_history cut into hours>": _HOURS.format("capacity_history"),
    "<team_history cut into hours>": _HOURS.format("team_history"),
    "<each state and its gpu_ms>": """
        unnest(['busy', 'lent', 'spare', 'held', 'free', 'down', 'cordoned', 'quarantined']) AS state,
        unnest([
            sum(busy_gpus * ms), sum(lent_gpus * ms), sum(spare_gpus * ms), sum(held_gpus * ms),
            sum(free_gpus * ms), sum(down_gpus * ms), sum(cordoned_gpus * ms), sum(quarantined_gpus * ms)
        ]) AS gpu_ms""",
}
_DEFINITION = re.compile(r"^-- ([^\n]+)\n(CREATE (\w+) (\w+).*?;)$", re.MULTILINE | re.DOTALL)
_COLUMN = re.compile(r'^    "?(\w+)"?(.*?),?  -- (.+)$', re.MULTILINE)


def create_schema(connection: DuckDBPyConnection) -> None:
    connection.begin()
    _define(connection)
    connection.execute("INSERT INTO coverage (version, first_seq, last_seq) VALUES (?, 1, 0)", [VERSION])
    connection.commit()


def upgrade(connection: DuckDBPyConnection, version: int) -> None:
    """In place, since the records that it was made from may have left the server."""
    connection.begin()
    for _, definition, kind, name in _definitions():
        if kind == "TABLE":
            connection.execute(definition.replace("TABLE", "TABLE IF NOT EXISTS", 1))
            has = connection.table(name).columns
            for column, declaration, _ in _COLUMN.findall(definition):
                if column not in has:
                    connection.execute(f'ALTER TABLE {name} ADD COLUMN "{column}" {declaration}')
    faults = [fault for (fault,) in connection.execute("SELECT DISTINCT fault FROM faults").fetchall()]
    connection.execute(
        "CREATE TEMP TABLE kinds AS SELECT unnest(?::VARCHAR[]) AS fault, unnest(?::VARCHAR[]) AS kind",
        [faults, [kind_in_name(fault) for fault in faults]],
    )
    _define(connection)
    for old in range(version, VERSION):
        connection.execute(files(__package__).joinpath(f"upgrade-{old}.sql").read_text())
    connection.execute("UPDATE coverage SET version = ?", [VERSION])
    connection.commit()


def names(kinds: tuple[str, ...] = ("TABLE", "VIEW")) -> list[str]:
    return [name for _, _, kind, name in _definitions() if kind in kinds]


@cache
def columns(table: str) -> list[str]:
    return next(
        [each[0] for each in _COLUMN.findall(text)] for _, text, _, name in _definitions() if name == table
    )


@cache
def _definitions() -> list[tuple[str, str, str, str]]:
    """Each one's remark, statement, kind and name."""
    script = "".join(files(__package__).joinpath(name).read_text() for name in _FILES)
    for name, phrase in _PHRASES.items():
        script = script.replace(name, phrase)
    script = re.sub(r"<(\w+) within the (\w+)>", _WITHIN, script)
    return _DEFINITION.findall(re.sub(r"<the (\w+)>", lambda found: _SPANS[found[1]], script))


def _define(connection: DuckDBPyConnection) -> None:
    statements = []
    for remark, definition, kind, name in _definitions():
        target = "MACRO TABLE" if ") AS TABLE" in definition else kind
        create = "CREATE TABLE IF NOT EXISTS" if kind == "TABLE" else f"CREATE OR REPLACE {kind}"
        statements += [
            definition.replace(f"CREATE {kind}", create, 1),
            f"COMMENT ON {target} {name} IS {quoted(remark)};",
        ]
        statements += [
            f'COMMENT ON COLUMN {name}."{column}" IS {quoted(text)};'
            for column, _, text in _COLUMN.findall(definition)
        ]
    connection.execute("\n".join(statements))


def columns_query(table: str) -> str:
    """The join makes a name that is no table's an error, with DuckDB's guess at what was meant."""
    return f"""
        SELECT column_name AS name, replace(data_type, ' WITH TIME ZONE', 'TZ') AS type, comment
        FROM duckdb_columns() SEMI JOIN (DESCRIBE FROM query_table({quoted(table)})) USING (column_name)
        WHERE database_name = 'history' AND table_name = lower({quoted(table)})
        ORDER BY column_index
    """


def quoted(text: object) -> str:
    """A string literal, for the statements that take no parameters."""
    return "'" + str(text).replace("'", "''") + "'"

"""The rows against the core's own views, on seeded storms that the real policy decides."""

import random
from itertools import pairwise

import pytest

from keelrack.core import snapshot
from keelrack.core.queries import views
from keelrack.events import decode_event, encode
from keelrack.events.schema import CommandFailed, CommandSucceeded
from keelrack.replay.journal.decide import Decider
from keelrack.workers.history.projection import Projection
from keelrack.workers.history.query import fetch
from keelrack.workers.history.store import open_store
from tests.support.histories import differences
from tests.workers.history.paper import database_of, rows

NODES = [f"n{number}" for number in range(20)]


def any_event(rng, state):
    job, node, rack = f"j{rng.randrange(14)}", rng.choice(NODES), rng.randrange(3)
    size = rng.choice(
        [{"gpus": 1}, {"gpus": 2}, {}, {"nodes": 2}, {"nodes": 4}, {"nodes": 8, "slice_size": 4}]
    )
    request = {"team": rng.choice("xy"), "priority": rng.randrange(3), "preemptible": rng.random() < 0.5}
    request |= {"recovery": rng.choice([None, "hot", "restart", "slice"]), "retries": rng.randrange(2)}
    known = views.rack_status(state, rng.choice(views.rack_names(state)))
    renamed = {"rack": f"r{rng.randrange(5)}", "nodes": [each.node for each in known.nodes]}
    members = rng.sample(NODES, 6) if rng.random() < 0.3 else NODES[6 * rack : 6 * rack + 6]
    settings = rng.choice(
        [{"lend_spares": rng.random() < 0.7}, {"slice_size": rng.choice([2, 4])}, {"spares": 1}]
    )
    weights = {
        encode(event): weight
        for weight, event in [
            (20, {"type": "job.submitted", "job": job, "movable": True, **size, **request}),
            (8, {"type": "job.completed", "job": job, "outcome": rng.choice(["succeeded", "failed"])}),
            (3, {"type": "job.cancelled", "job": job}),
            (2, {"type": "job.updated", "job": job, "priority": rng.randrange(3)}),
            (2, {"type": "job.checkpointed", "job": job}),
            (7, {"type": "node.failed", "node": node, "fault": rng.choice("fg")}),
            (25, {"type": "node.recovered", "node": node, "fault": rng.choice("fg**")}),
            (2, {"type": "node.cordoned", "node": node, "drain": rng.random() < 0.5}),
            (8, {"type": "node.uncordoned", "node": node}),
            (
                2,
                {
                    "type": "rack.registered",
                    "rack": f"r{rack}",
                    "nodes": members,
                    "gpus_per_node": 4 + rack // 2 * 4,
                },
            ),
            (2, {"type": "rack.registered", "gpus_per_node": known.gpus_per_node, **renamed}),
            (2, {"type": "policy.changed", "settings": settings}),
            (1, {"type": "team.configured", "team": "x", "quota_gpus": rng.choice([None, 16])}),
            (6, {"type": "clock.ticked"}),
        ]
    }
    if (commands := views.open_commands(state)) and rng.random() < 0.5:
        command = rng.choice(commands)
        kind = CommandSucceeded if rng.random() < 0.9 else CommandFailed
        return kind(job=command.job, generation=command.generation)
    return decode_event(rng.choices(list(weights), list(weights.values()))[0])


@pytest.fixture(scope="module", params=[1, 2, 3])
def storm(request, tmp_path_factory):
    """Records, the state after each (from 0), and their database."""
    rng, decider = random.Random(request.param), Decider()
    opening = [{"type": "policy.changed", "settings": {"min_run_s": 0, "quarantine_s": 900}}]
    opening += [
        {"type": "rack.registered", "rack": f"r{n}", "nodes": NODES[6 * n : 6 * n + 6]} for n in range(3)
    ]
    records, states = [], [decider.state]
    for number in range(900):
        event = decode_event(encode(opening[number])) if number < 4 else any_event(rng, decider.state)
        records.append(decider.decide(event, max(decider.now_ms, 10**12) + rng.choice([0, 1, 1_000, 40_000])))
        states.append(decider.state)
    return records, states, database_of(records, tmp_path_factory.mktemp("storm"))


def holding(table, seq):
    return [row for row in table if row["from_seq"] <= seq < (row["to_seq"] or seq + 1)]


def as_named_then(row, renames, seq):
    """An allocation or an outage takes its rack's new name, so undo the renames that it lived through."""
    if "rack" not in row or row.get("state", "down") != "down" or "fault" in row:
        return row
    for at, rack, was in renames:
        if seq < at <= (row["to_seq"] or at) and row["rack"] == rack:
            row = row | {"rack": was}
    return row


def assert_rows_tell(database, states, first_seq):
    names = ("node_history", "allocations", "job_history", "faults", "team_history", "capacity_history")
    tables = {name: fetch(database, f"SELECT * EXCLUDE (valid_from, valid_to) FROM {name}") for name in names}
    renames = rows(
        database,
        "SELECT seq, notice->>'rack', notice->>'was' FROM notices "
        "WHERE type = 'rack_renamed' ORDER BY seq DESC",
    )
    assert renames
    for seq, state in list(enumerate(states))[first_seq:]:
        status = views.status(state, state.now_ms)
        nodes = [(rack, node) for rack in status.racks for node in rack.nodes]

        def now(table, *columns, seq=seq):
            held = (as_named_then(row, renames, seq) for row in holding(tables[table], seq))
            return sorted(tuple(row[column] for column in columns) for row in held)

        assert now("node_history", "node", "rack", "state", "gpus") == sorted(
            (node.node, rack.rack, node.state, rack.gpus_per_node) for rack, node in nodes
        )
        assert now("allocations", "node", "rack", "job") == sorted(
            {(node.node, rack.rack, job) for rack, node in nodes for job in node.jobs}
        )
        assert now("faults", "node", "fault") == sorted(
            (node.node, fault) for _, node in nodes for fault in node.faults
        )
        assert now("job_history", "job", "state") == sorted(
            (name, views.job_status(state, name).state) for name in state.jobs
        )
        assert now("team_history", "team", "gpus_used", "quota_gpus") == [
            (team.team, team.gpus_used, team.quota_gpus)
            for team in status.teams
            if team.gpus_used or team.team in state.teams  # status also lists those that were busy lately
        ]
        (capacity,) = holding(tables["capacity_history"], seq)
        assert {kind: capacity[f"{kind}_nodes"] for kind in views.NODE_STATES} == status.totals.nodes
        for total in ("gpus", "gpus_used", "racks", "free_racks", "placed_jobs", "waiting_jobs"):
            assert capacity[total] == getattr(status.totals, total)
        assert capacity["slices_fit"] == sum(
            sum(node.state == "free" for node in rack.nodes) // state.settings.slice_size
            for rack in status.racks
        )


def test_after_every_record_the_rows_say_what_the_core_says(storm):
    _, states, database = storm
    assert {"place", "swap", "stop"} <= {kind for (kind,) in rows(database, "SELECT type FROM commands")}
    assert_rows_tell(database, states, 1)


def test_a_history_from_a_snapshot_says_the_same_from_there_on(storm, tmp_path):
    records, states, _ = storm
    database = database_of(records[500:], tmp_path, after_seq=500, snapshot=snapshot.dump(states[500]))
    assert_rows_tell(database, states, 500)
    assert rows(database, "SELECT first_seq, last_seq FROM coverage") == [(501, 900)]
    assert rows(database, "SELECT count(*) FROM jobs WHERE job_id < 0") == [(len(states[500].jobs),)]


def test_where_it_was_stopped_makes_no_difference(storm, tmp_path):
    records, states, straight = storm
    cuts = [0, *sorted(random.Random(0).sample(range(1, 900), 6)), 900]
    with open_store(tmp_path / "resumed.duckdb", create=True) as store:
        for start, end in pairwise(cuts):
            projection = Projection(states[start], start, store.stored())
            assert projection.in_step
            for record in records[start:end]:
                projection.add(record)
            store.write(projection.take())
        assert not Projection(states[cuts[1]], 900, store.stored()).in_step
    assert differences(straight, tmp_path / "resumed.duckdb") == []


def test_gpu_hours_sum_exactly_to_the_life_of_the_nodes(storm):
    _, _, database = storm
    by_node = """
        SELECT state, sum(gpus * (epoch_ms(coalesce(valid_to, ends_at)) - epoch_ms(valid_from))) AS ms
        FROM node_history, coverage GROUP BY state HAVING ms > 0 ORDER BY state
    """
    by_hour = "SELECT state, sum(gpu_ms) AS ms FROM gpu_hours GROUP BY state HAVING ms > 0 ORDER BY state"
    assert rows(database, by_hour) == rows(database, by_node) != []


def test_every_repair_and_move_is_in_one_disruption(storm):
    _, _, database = storm
    uncounted = """
        SELECT generation FROM commands
        ANTI JOIN disruptions ON commands.job_id = disruptions.job_id AND remedy IS NOT NULL
            AND issued_at BETWEEN began_at AND coalesce(ended_at, issued_at)
        WHERE type IN ('swap', 'relocate', 'defrag')
    """
    overlapping = """
        SELECT a.seq FROM disruptions a JOIN disruptions b ON a.job_id = b.job_id AND a.seq < b.seq
        WHERE a.ended_at IS NULL OR a.ended_at > b.began_at
    """
    outliving = """
        SELECT seq FROM disruptions d JOIN jobs USING (job_id) WHERE d.ended_at IS NULL AND state = 'ended'
    """
    assert rows(database, f"{uncounted} UNION ALL {overlapping} UNION ALL {outliving}") == []
    in_all = "SELECT round(sum(lost_gpu_hours), 6) FROM"
    assert rows(database, f"{in_all} failures") == rows(
        database, f"{in_all} disruption_costs WHERE cause = 'failure'"
    )

"""One chaos run: a stormy phase for safety, a calm one for progress, and then the checks."""

import json
import os
import sys
import time
from collections import Counter
from statistics import median

import anyio
import psutil
from anyio.to_thread import run_sync

from keelrack.core import apply, initial_state
from keelrack.core.queries import views
from keelrack.events import schema
from keelrack.events.errors import first_error
from keelrack.events.jetstream.journal import follow_journal, last_head
from keelrack.replay.journal.files import read_journal
from keelrack.workers.following.replica import Replica
from keelrack.workers.history.build import build_database
from keelrack.workers.history.status import read_status
from tests.chaos import checks, faults, load
from tests.chaos.site import Stuck, running_site, until
from tests.support.histories import differences
from tests.support.processes import KEELRACK


async def run_chaos(directory, program, rounds, *, seed, rate=30, referee=None, say=print):
    """Return the figures, with `breaches`: for each check, what broke it."""
    started, outcome, stuck = time.monotonic(), faults.Outcome(), []
    async with running_site(directory, program, seed, rate) as site:
        try:
            await faults.carry_out(site, rounds, outcome, say)
            await _calm(site)
        except* Stuck as errors:
            stuck.append(str(first_error(errors)))
        if stuck:  # the other checks would take work that is still under way for work that was lost
            return {"faults": len(outcome.done), "breaches": {"recovers by itself": stuck}}
        ranks = site.ranks_started()
        lost = [f"rank process {pid} has ended" for pid in ranks if not psutil.pid_exists(pid)]
        async with follow_journal(site.admin) as entries:
            early = sum([len(entry.head.passed) async for entry in entries.backlog()])
        journal = directory / "journal.jsonl"
        exported = await _breaches_of(*KEELRACK, "export", "-o", journal, env=site.deployment.env("reader"))
        if exported:
            return {"breaches": {"the journal can be exported": exported}}
    seconds = time.monotonic() - started

    records = [line for line in _json_lines(journal) if "seq" in line]
    traced = [command for trace in site.traces.iterdir() for command in _json_lines(trace)]
    ledger = site.ledger
    breaches = {
        "recovers by itself": stuck,
        "no process ends by itself": site.crashes,
        "no service is refused a permission": site.deployment.refusals(),
        "acknowledged events are in the journal exactly once": checks.exactly_once(records, ledger),
        "each publisher's events are in order": checks.in_order(records, ledger, _overdue(journal)),
        "every verdict was heard, and stands": checks.verdicts_stand(records, ledger),
        "every command was carried out or superseded": checks.commands_done(records, traced),
        "only the journal's commands were carried out": checks.commands_genuine(records, traced),
        "no sound job was stopped": checks.no_sound_job_stopped(records, load.WITNESS) + lost,
        "the journal's time is true": checks.time_is_true(records, ledger),
        "every step of a clock raised an alarm": outcome.unnoticed,
        "the policy raised no alarm": checks.no_alarm(records),
        "replay --verify accepts every record": await _verify(journal, len(records)),
        "DuckDB equals a fresh rebuild": await run_sync(_compare_history, journal, site.database),
    }
    if referee:
        breaches["the referee accepts the journal"] = await _breaches_of(sys.executable, referee, journal)

    commands, found = checks.commands_in(records), checks.records_by_event(records)
    carried_out = len({command["generation"] for command in traced})
    return {
        "nats_server": ".".join(map(str, site.deployment.version)),
        "seed": seed,
        "seconds": round(seconds),
        "faults": len(outcome.done),
        "faults_by_kind": dict(sorted(Counter(outcome.done).items())),
        "floods": outcome.floods,
        "events_decided_early": early,
        "load_average": round(os.getloadavg()[2], 1),
        "resumed_after_round_s": _spread(outcome.resumed_s),
        "resumed_during_cut_s": _spread(outcome.resumed_while_cut_s),
        "take_overs": sum(each.log.read_text().count('"leading"') for each in site.schedulers) - 1,
        "events_acknowledged": len(ledger.acknowledged),
        "events_unacknowledged": len(ledger.sent) - len(ledger.acknowledged),
        "unacknowledged_but_stored": len(found.keys() - set(ledger.acknowledged)),
        "second_copies_from_retries": sum(len(copies) - 1 for copies in found.values()),
        "records": len(records),
        "commands": len(commands),
        "commands_by_type": dict(sorted(Counter(command["type"] for command in commands).items())),
        "commands_carried_out": carried_out,
        "commands_superseded": len(commands) - carried_out,
        "commands_repeated": len(traced) - carried_out,
        "breaches": breaches,
    }


def _overdue(journal):
    state, found = initial_state(), set()
    for record in read_journal(journal).records:
        due = {job for at_ms, job in state.timers if at_ms <= record.time_ms}
        if isinstance(record.event, schema.JobCompleted | schema.JobUpdated) and record.event.job in due:
            found.add(record.seq)
        state = apply(state, record)
    return found


def _spread(seconds):
    if not seconds:
        return {}
    return {"times": len(seconds), "median": round(median(seconds), 1), "most": round(max(seconds), 1)}


async def _calm(site):
    """Let the work run out. Nothing is restarted to help: that would send open commands again."""
    await site.all_started()
    await site.decided()
    site.enough.set()
    await site.decided(schema.PolicyChanged(settings=schema.SettingsChange(paused=True)))

    async with Replica(site.admin) as replica:

        async def confirmed():
            await replica.catch_up()
            return not views.open_commands(replica.state)

        await until("every command to be confirmed", confirmed)
    for executor in site.executors:
        await site.stop(executor)
    await site.decided()
    for scheduler in site.schedulers:
        await site.stop(scheduler)
    end = (await last_head(site.admin)).last

    async def projected():
        return (status := read_status(site.database)) and status.last_seq >= end

    await until("the projector to catch up", projected)
    await site.stop(site.projector)


async def _breaches_of(*argv, env=None):
    done = await anyio.run_process(argv, check=False, env={**os.environ, **(env or {})})
    return [(done.stdout + done.stderr).decode()[-2000:]] if done.returncode else []


async def _verify(journal, records):
    """Records of another policy version would be skipped, and the command would still succeed."""
    done = await anyio.run_process([*KEELRACK, "replay", journal, "--verify", "--json"], check=False)
    accepted = done.returncode == 0 and json.loads(done.stdout)["passed"] == records
    return [] if accepted else [(done.stdout + done.stderr).decode()[-2000:]]


def _compare_history(journal, database):
    if not database.exists():
        return ["the projector left no database"]
    rebuilt = journal.with_name("rebuilt.duckdb")
    build_database(journal, rebuilt)
    return differences(database, rebuilt)


def _json_lines(path):
    """Without a last line that a kill cut off."""
    return [json.loads(line) for line in path.read_bytes().split(b"\n")[:-1]]

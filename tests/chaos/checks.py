"""What must hold after a run. Each check takes plain JSON and returns a sentence for each breach."""

from collections import defaultdict
from datetime import datetime
from itertools import pairwise

COMMANDS = ("place", "swap", "relocate", "defrag", "stop")
_SLACK_S = 2


def records_by_event(records):
    found = defaultdict(list)
    for record in records:
        if (event := record["event"]) and "id" in event:
            found[event["source"], event["id"]].append(record)
    return found


def commands_in(records):
    return [each for record in records for each in record["decisions"] if each["type"] in COMMANDS]


def took_effect(record):
    return not any(each["type"] in ("reject", "duplicate") for each in record["decisions"])


def exactly_once(records, ledger):
    """A publisher that tries again may store a second copy, which must then change nothing."""
    found, sent = records_by_event(records), set(ledger.sent)
    breaches = [
        f"{key} was acknowledged and has no record" for key in ledger.acknowledged if key not in found
    ]
    for key, copies in found.items():
        counted = copies if key[0].startswith("once") else [each for each in copies if took_effect(each)]
        if len(counted) > 1:
            breaches.append(f"{key} is in records {[each['seq'] for each in counted]}")
        if key not in sent:
            breaches.append(f"{key} was never sent")
    return breaches


def in_order(records, ledger, overdue=()):
    """Each publisher waits for one acknowledgement before it sends the next event, or sends one batch.

    The records `overdue` are about a job whose time was up, and so may have come early.
    """
    found, by_source = records_by_event(records), defaultdict(list)
    for key in ledger.acknowledged:
        if key in found and found[key][0]["seq"] not in overdue:
            by_source[key[0]].append((found[key][0]["seq"], key))
    return [
        f"{later} is in record {later_seq}, before {earlier} in {seq}"
        for sequence in by_source.values()
        for (seq, earlier), (later_seq, later) in pairwise(sequence)
        if later_seq < seq
    ]


def verdicts_stand(records, ledger):
    """What a subscriber heard at the time is what the journal says in the end."""
    found = records_by_event(records)
    breaches = []
    for key in dict.fromkeys([*found, *ledger.verdicts]):
        heard, recorded = ledger.verdicts.get(key, set()), {each["seq"] for each in found.get(key, [])}
        if heard != recorded:
            breaches.append(f"{key} is in records {sorted(recorded)}, and verdicts named {sorted(heard)}")
    return breaches


def commands_done(records, traced):
    """Each job's newest command was carried out and confirmed. That supersedes all its older ones."""
    newest = {command["job"]: command["generation"] for command in commands_in(records)}
    carried_out = {(command["job"], command["generation"]) for command in traced}
    confirmed = {
        (event["job"], event["generation"])
        for record in records
        if (event := record["event"]) and event["type"] == "command.succeeded"
    }
    breaches = [f"{key} was confirmed and never carried out" for key in sorted(confirmed - carried_out)]
    return breaches + [f"{key} was never confirmed" for key in newest.items() if key not in confirmed]


def commands_genuine(records, traced):
    """No executor got a command that the journal does not hold, as from a leader that had been replaced."""
    issued = {command["generation"]: command for command in commands_in(records)}
    return [f"not in the journal: {each}" for each in traced if issued.get(each["generation"]) != each]


def no_sound_job_stopped(records, witness):
    """Nothing in the run gives cause to fail a command, to fail a real node, or to touch the witness."""
    events = [(record["seq"], record["event"]) for record in records if record["event"]]
    blamed = [
        f"record {seq}: {event}"
        for seq, event in events
        if event["type"] == "command.failed"
        or (event["type"] in ("node.failed", "job.completed") and event.get("source") == "keelrack/agents")
    ]
    return blamed + [str(each) for each in commands_in(records) if each["job"] == witness][1:]


def time_is_true(records, ledger):
    """An event's first record is dated between its sending and its verdict, by the clock of the machine."""
    breaches = []
    for key, (record, *_) in records_by_event(records).items():
        at = datetime.fromisoformat(record["time"]).timestamp()
        if not ledger.sent_at.get(key, at) - _SLACK_S <= at <= ledger.heard_at.get(key, at) + _SLACK_S:
            breaches.append(
                f"record {record['seq']} is dated {at - ledger.sent_at[key]:+.0f} s from its event"
            )
    return breaches


def no_alarm(records):
    return [
        f"record {record['seq']}: {each['reason']}"
        for record in records
        for each in record["decisions"]
        if each["type"] == "alarm"
    ]

from datetime import UTC, datetime
from zoneinfo import ZoneInfo

import pytest

from keelrack.events.errors import BadInput
from keelrack.events.times import parse_time
from tests.support.command_line import rack

NOW = datetime(
    2027, 3, 24, 15, 0, tzinfo=ZoneInfo("Europe/Paris")
)  # a Wednesday; summer time begins on Sunday


@pytest.mark.parametrize(
    ("text", "in_utc"),
    [
        ("now", "03-24 14:00"),
        ("in 2h", "03-24 16:00"),
        ("+90m", "03-24 15:30"),
        ("5d", "03-29 14:00"),
        ("22:00", "03-24 21:00"),
        ("2am", "03-25 01:00"),
        ("14:30 UTC", "03-24 14:30"),
        ("13:30 utc", "03-25 13:30"),
        ("Tomorrow 6 PM", "03-25 17:00"),
        ("sat 02:00", "03-27 01:00"),
        ("wed 02:00", "03-31 00:00"),
        ("2027-04-05", "04-04 22:00"),
        ("2027-04-05T02:00:00Z", "04-05 02:00"),
        ("2027-04-05 02:00 UTC", "04-05 02:00"),
        ("2027-04-05 02:00 UTC+2", "04-05 00:00"),
        ("2027-04-05 2:00 -0700", "04-05 09:00"),
        ("2027/04/05 02:00 America/New_York", "04-05 06:00"),
        ("5 April 2027  02:00", "04-05 00:00"),
        ("25.04.2027 02:00", "04-25 00:00"),
    ],
)
def test_times_as_people_type_them(text, in_utc):
    assert f"{parse_time(text, NOW).astimezone(UTC):%m-%d %H:%M}" == in_utc


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("04/05/2027 02:00", "April 05 or May 04"),
        ("22:00 CST", "several zones"),
        ("22:00 cst", "not a time"),
        ("2027-03-28 02:30", "clocks change"),
        ("2027-10-31 02:30", "clocks change"),
        ("22:00 Mars/Olympus", "not a time"),
        ("5", "not a time"),
        ("tomorrow", "not a time"),
        ("", "not a time"),
        ("99999999999d", "not a time"),
    ],
)
def test_a_doubtful_time_is_refused(text, message):
    with pytest.raises(BadInput, match=message):
        parse_time(text, NOW)


def test_an_hour_alone_ends_what_it_follows():
    starts = parse_time("sat 22:00 UTC", NOW)
    assert parse_time("06:00 UTC", NOW, after=starts) == datetime(2027, 3, 28, 6, tzinfo=UTC)


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["--start", "2020-01-01 10:00"], "has passed"),
        (["--start", "in 2h", "--end", "in 1h"], "must come after"),
        (["--start", "now", "--for", "0"], "must come after"),
        (["--start", "now", "--end", "in 1h", "--for", "1h"], "not both"),
        (["--start", "now", "--for", "9" * 30], "ten years"),
        (["--start", "2999-12-31 23:00"], "ten years"),
    ],
)
def test_mistakes_are_reported_without_a_server(offline, args, message):
    assert message in offline("maintenance", "plan", "r1", *args, code=2).stderr


def test_plan_list_and_cancel(keelrack, client):
    client.send_all([rack("r1"), rack("r2")])
    assert "No maintenance" in keelrack("maintenance").stdout
    year = datetime.now(UTC).year + 1
    start = f"{year}-07-01 02:00 Europe/Paris"
    said = keelrack("maintenance", "plan", "r2", "r1-n[1-2]", "--start", start, "--for", "4h", "--name", "fw")
    assert f"{year}-07-01 06:00 +0200 ({year}-07-01T04:00:00Z)" in said.stdout
    keelrack("maintenance", "plan", "r1-n3", "--start", start)
    rows = [line.split()[:5] for line in keelrack("status").stdout.splitlines()]
    assert ["fw/r2", "rack", "r2", f"{year}-07-01T00:00:00Z", f"{year}-07-01T04:00:00Z"] in rows
    assert len(keelrack.json("maintenance")) == 4
    keelrack("maintenance", "cancel", "fw")
    assert [each["name"] for each in keelrack.json("maintenance")] == [f"r1-n3-{year}0701T0000Z"]
    assert "'fw'" in keelrack("maintenance", "cancel", "fw", code=1).stderr


def test_a_host_list_may_name_racks(keelrack, client):
    client.send_all([rack("r1"), rack("r2"), rack("r3")])
    keelrack("maintenance", "plan", "r[2-3],r1-n1", "--start", "in 1h")
    planned = {(each["rack"], each["node"]) for each in keelrack.json("maintenance")}
    assert planned == {("r2", None), ("r3", None), (None, "r1-n1")}

"""Synthetic clusters for the dashboard's tests."""

from tests.support.incident import RUN, Script, clock

HOUR = 3_600
SWEEPS = 220


def crowded():
    """Four racks of four nodes, all taken or closed, and a long queue.

    After one hour `pretrain` ends, and `forever` leaves r3, which has a draining node. From then on the
    other three nodes of r3 start three sweeps an hour.
    """
    script = Script()
    script.racks("r1", "r2", "r3", "r4", size=4)
    script.at(0, "policy.changed", settings={"spares": 0, "order": "fifo"})
    script.at(0, "team.configured", team="vision", quota_gpus=32, cap_gpus=48, members=["Alice", "bob"])
    script.at(0, "team.configured", team="speech", quota_gpus=96)
    script.at(1, "node.cordoned", rack="r4", reason="coolant leak")
    script.at(1, "node.failed", node="r4-n04", fault="xid79", reason="GPU fell off the bus")
    script.at(
        2, "job.submitted", job="pretrain", nodes=4, team="vision", user="Alice", time_limit_s=HOUR, run=RUN
    )
    large = {"nodes": 8, "slice_size": 4, "time_limit_s": 24 * HOUR * 1000}
    script.at(2, "job.submitted", job="forever", **large, team="speech", user="carol", run=RUN)
    script.at(4, "node.cordoned", node="r2-n01", reason="firmware")
    script.at(4, "node.cordoned", node="r3-n02", reason="loose cable", drain=True)
    script.at(
        5, "maintenance.planned", name="pumps", rack="r4", starts=clock(30 * HOUR), ends=clock(34 * HOUR)
    )
    for number in range(1, SWEEPS + 1):
        user = "bob" if number == 200 else "Alice"
        script.at(
            10,
            "job.submitted",
            job=f"sweep-{number:03}",
            team="vision",
            user=user,
            time_limit_s=HOUR,
            run=RUN,
            metadata={"for": "ticket-4711"},
        )
    script.at(20, "job.submitted", job="report", team="interns", user="dave", held=True, run=RUN)
    script.at(30, "job.submitted", job="mistake", team="speech", user="carol", run=RUN)
    script.at(40, "job.cancelled", job="mistake")
    return script

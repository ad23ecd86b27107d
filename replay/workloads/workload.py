"""Makes a seed's scenario from traces, or from synthetic jobs and faults where there are none."""

from typing import NamedTuple

from msgspec import structs

from keelrack.events.schema.fields import Recovery
from keelrack.replay.workloads.scenario import START_MS, Scenario, UniformFleet, assemble
from keelrack.replay.workloads.synthetic import synthetic_jobs, synthetic_outages
from keelrack.replay.workloads.traces.faults import FaultTrace
from keelrack.replay.workloads.traces.jobs import JobTrace


class Workload(NamedTuple):
    """`days` and `load` shape synthetic jobs only."""

    fleet: UniformFleet
    jobs: JobTrace | None = None
    faults: FaultTrace | None = None
    days: float = 7
    load: float = 1
    time_limits: bool = True
    recovery: Recovery | None = None

    def scenario(self, seed: int) -> Scenario:
        arrivals = self.jobs.arrivals if self.jobs else synthetic_jobs(self.fleet, self.days, seed, self.load)
        changes: dict[str, object] = {} if self.time_limits else {"time_limit_s": None}
        if self.recovery:
            changes["recovery"] = self.recovery
        if changes:
            arrivals = [structs.replace(each, job=structs.replace(each.job, **changes)) for each in arrivals]
        if self.faults:
            outages = self.faults.deal(self.fleet.nodes(), seed)
        else:
            outages = [] if self.jobs else synthetic_outages(self.fleet, self.days, seed)
        return assemble(self.fleet, arrivals, outages, self.jobs.start_ms if self.jobs else START_MS)

    def describe(self) -> list[str]:
        fleet = self.fleet
        synthetic = f"Synthetic jobs: {self.days:g} days at {self.load:.0%} load"
        return [
            f"Racks: {fleet.racks:,} of {fleet.rack_size} nodes with {fleet.gpus_per_node} GPUs each",
            *(self.jobs.notes if self.jobs else [synthetic]),
            *([] if self.time_limits else ["No job states a time limit"]),
            f"Every job's recovery is {self.recovery}"
            if self.recovery
            else "Jobs state no recovery, so a swap restarts them unless default_recovery is set",
            self.faults.describe() if self.faults else "No faults" if self.jobs else "Synthetic faults",
        ]

"""A model of Slurm's multifactor priority, with the factors for age and for classic fair share."""

from dataclasses import dataclass

from keelrack.replay.workloads.scenario import DAY_MS

# Slurm's defaults for PriorityDecayHalfLife and PriorityMaxAge. Each site chooses the weights.
# With these, use counts for much more than age.
_HALF_LIFE_MS = _MAX_AGE_MS = 7 * DAY_MS
_AGE_WEIGHT, _FAIR_SHARE_WEIGHT = 1_000, 10_000


@dataclass(slots=True)
class _Use:
    """What has not faded of some GPU time, in units that only matter relative to one another."""

    amount: float = 0
    gpus: int = 0
    at_ms: int = 0

    def at(self, now_ms: int) -> float:
        kept: float = 0.5 ** ((now_ms - self.at_ms) / _HALF_LIFE_MS)
        return self.amount * kept + self.gpus * (1 - kept)

    def change(self, gpus: int, now_ms: int) -> None:
        self.amount, self.gpus, self.at_ms = self.at(now_ms), self.gpus + gpus, now_ms


class FairShare:
    """Every user who has had GPUs has an equal share. Jobs that name no user are one user's."""

    def __init__(self) -> None:
        self._all = _Use()
        self._users: dict[str | None, _Use] = {}

    def change(self, user: str | None, gpus: int, now_ms: int) -> None:
        """The user has this many more GPUs from now on, or fewer."""
        self._all.change(gpus, now_ms)
        self._users.setdefault(user, _Use()).change(gpus, now_ms)

    def priority(self, user: str | None, submitted_ms: int, now_ms: int) -> float:
        total, use = self._all.at(now_ms), self._users.get(user)
        shares_used = use.at(now_ms) / total * len(self._users) if use and total > 0 else 0
        age = min(1, (now_ms - submitted_ms) / _MAX_AGE_MS)
        return float(_FAIR_SHARE_WEIGHT * 0.5**shares_used + _AGE_WEIGHT * age)

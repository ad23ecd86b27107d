"""The pure reducer: no I/O, clock or randomness. Start reading at `reducer.step`."""

from keelrack.core.books.state import State, initial_state
from keelrack.core.policy import POLICY_VERSION
from keelrack.core.rebuilding import apply
from keelrack.core.reducer import next_deadline_ms, step

__all__ = ["POLICY_VERSION", "State", "apply", "initial_state", "next_deadline_ms", "step"]

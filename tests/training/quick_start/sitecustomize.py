"""Nearly half of an import of PyTorch goes to collecting garbage. Programs under test collect less often."""

import gc

gc.set_threshold(1_000_000)

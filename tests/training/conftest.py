import os
from pathlib import Path

import pytest

from tests.training.trials import needs


@pytest.fixture
def pytorch(monkeypatch):
    """Programs that the test starts import PyTorch sooner. Agents pass the path on to their ranks."""
    needs("torch")
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).with_name("quick_start")), prepend=os.pathsep)

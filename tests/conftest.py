"""Fixtures that tests of every area use."""

from pathlib import Path

import pytest


@pytest.fixture
def shared():
    """The folder of public traces and samples beside the checkout, which is no part of the project."""
    folder = Path(__file__).resolve().parents[2] / "shared"
    if not (folder / "data").is_dir():
        pytest.skip("the public traces and samples are not beside this checkout")
    return folder

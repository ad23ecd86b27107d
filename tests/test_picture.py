"""The README's picture shows what the reducer decides today."""

import runpy
from pathlib import Path

PICTURES = Path(__file__).resolve().parents[1] / "docs" / "pictures"


def test_the_committed_picture_is_what_its_script_draws():
    drawn = runpy.run_path(str(PICTURES / "swap.py"))["picture"]()
    assert drawn == (PICTURES / "swap.svg").read_text(), "draw it again with `make picture`"

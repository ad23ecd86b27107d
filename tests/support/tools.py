"""Finds the programs that only some tests need."""

import os
import shutil
from pathlib import Path

import pytest

# By the script in .ci that installs them: the variable that says where to.
_PREFIXES = {"validators": "KEELRACK_VALIDATORS", "kubernetes": "KEELRACK_KUBERNETES_TOOLS"}


def installed(name, kit="validators"):
    """A program that .ci/install-KIT put in place, or one on the PATH, or None."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    prefix = Path(os.environ.get(_PREFIXES[kit]) or cache / "keelrack" / kit)
    return shutil.which(name, path=prefix / "bin") or shutil.which(name)


def tool(name, kit="validators"):
    return installed(name, kit) or give_up(f"{name} is not installed; see .ci/install-{kit}")


def give_up(reason):
    (pytest.fail if os.environ.get("KEELRACK_REQUIRE_TOOLS") == "1" else pytest.skip)(reason)

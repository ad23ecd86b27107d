import json

import pytest
from click.testing import CliRunner

from keelrack.cli.main import cli
from tests.support import incident as scenario


@pytest.fixture(scope="session")
def incident():
    return scenario.incident()


@pytest.fixture
def journal(incident, tmp_path):
    return incident.script.write(tmp_path / "journal.jsonl")


@pytest.fixture
def replay():
    """Runs `keelrack replay` and checks its exit code. With --json, the result has `data`."""

    def run(*args, code=0, input=None):
        result = CliRunner().invoke(cli, ["replay", *map(str, args)], input=input, catch_exceptions=False)
        assert result.exit_code == code, result.output
        if "--json" in args and result.stdout:
            result.data = json.loads(result.stdout)
        return result

    return run

"""`keelrack` commands run in the test's own process, which is much quicker than starting one each."""

import json

from click.testing import CliRunner

from keelrack.cli.main import cli
from keelrack.events.schema import RackRegistered


def rack(name, size=4, **fields):
    return RackRegistered(rack=name, nodes=tuple(f"{name}-n{n}" for n in range(1, size + 1)), **fields)


class CommandLine:
    def __init__(self, url=None):
        self.url = url

    def __call__(self, *args, input=None, code=0, env=None):
        environment = {"KEELRACK_URL": self.url, "COLUMNS": "120", **(env or {})}
        arguments = list(map(str, args))
        result = CliRunner().invoke(cli, arguments, input, environment, catch_exceptions=False)
        assert result.exit_code == code, result.output
        return result

    def json(self, command, *args, **options):
        return json.loads(self(command, "--json", *args, **options).stdout)

    def lines(self, *args, **options):
        return [json.loads(line) for line in self(*args, **options).stdout.splitlines()]

    def nodes(self):
        return {node["node"]: node for rack in self.json("status")["racks"] for node in rack["nodes"]}

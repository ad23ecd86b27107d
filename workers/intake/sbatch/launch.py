"""The command that runs an sbatch script. It carries the package `inside`, so a node needs only Python."""

import ast
import base64
import inspect
import json
import re
import zlib
from collections.abc import Mapping, Sequence
from functools import cache
from importlib.resources import files

from keelrack.events.hostlist import compress
from keelrack.events.times import slurm_seconds

# Each comes after those that it imports.
_INSIDE = "link layout variables containers node head srun questions rank"
_MODULES = ("options.py", *(f"inside/{name}.py" for name in _INSIDE.split()))
_BORROWED = (compress, slurm_seconds)  # all that they import from the rest of Keelrack
_FIND_PYTHON = """\
for python in /usr/bin/python3 python3 python; do
  "$python" -ISc 'import sys; sys.exit(sys.version_info < (3, 9))' 2>/dev/null && exec "$python" -ISc "$@"
done
echo "keelrack: an sbatch script needs Python 3.9 or newer on the node, or in its image" >&2; exit 127
"""
_UNPACK = (
    "import base64,sys,zlib;PROGRAM=zlib.decompress(base64.b85decode(sys.argv.pop(1))).decode();exec(PROGRAM)"
)


def launch_command(script: str, arguments: Sequence[str], settings: Mapping[str, object]) -> tuple[str, ...]:
    """`settings` are what the program inside needs of the script's options."""
    told = json.dumps({**settings, "interpreter": _interpreter(script)})
    return "sh", "-c", _FIND_PYTHON, "sbatch", _UNPACK, _packed(), told, script, *arguments


def _interpreter(script: str) -> list[str]:
    found = re.match(r"#!\s*(.*)", script.lstrip())
    words = re.sub(r"^\S*/env\s+(-S\s+)?|\s#.*", "", found[1]).split() if found else []
    if words and words[0].rpartition("/")[2] not in ("bash", "sh"):
        return words
    needs_login = re.search(r"(?m)^\s*(module|ml) ", script)  # a login shell has that function
    return ["bash", *(["--login"] if needs_login else []), *words[1:]]


def program() -> str:
    """The modules as one, without comments, docstrings and types, since every job carries it."""
    parts = ["from __future__ import annotations", "BadInput = ValueError"]
    sources = (files(__package__).joinpath(name).read_text("utf-8") for name in _MODULES)
    for module in map(ast.parse, (*map(inspect.getsource, _BORROWED), *sources)):
        for node in ast.walk(module):
            if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef):
                node.body = [each for each in node.body if not _is_left_out(each)] or [ast.Pass()]
            if isinstance(node, ast.FunctionDef):
                node.returns = None
            elif isinstance(node, ast.arg):
                node.annotation = None
        parts.append(ast.unparse(module))
    return "\n".join([*parts, "sys.exit(main(globals().get('PROGRAM', '')))\n"])


def _is_left_out(statement: ast.stmt) -> bool:
    if isinstance(statement, ast.ImportFrom):
        return (statement.module or "").startswith("keelrack")
    return isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant)


@cache
def _packed() -> str:
    return base64.b85encode(zlib.compress(program().encode(), 9)).decode()

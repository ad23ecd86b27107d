"""JSON and YAML in users' files, with errors that name the line."""

import json
import re
from collections.abc import Iterator
from itertools import chain
from typing import Any

import msgspec
import yaml

from keelrack.events.errors import BadInput
from keelrack.events.textfile import DOCUMENT_VALUES, check_values

# A kernel log's lines begin with "[" too, so an array counts only if an object or its end follows.
_JSON_START = re.compile(r"^[ \t]*(?:\{|\[\s*[{\]])", re.MULTILINE)
_FENCE = re.compile(r"\A(\s*)```\w*$(.*)^```\s*\Z", re.MULTILINE | re.DOTALL)
_SPACE = re.compile(r"\s*")
_SURROGATE_ESCAPE = re.compile(r"\\u[dD][89a-fA-F]")
_SURROGATE = re.compile("[\ud800-\udfff]")
_TITLE_LINES = 5
_YAML_BYTES = 64 << 20  # YAML is read far more slowly than JSON
_YAML_WRITTEN_VALUES = 1_500_000


def json_start(text: str) -> int | None:
    """Where JSON begins, after at most a few title lines such as a pasted prompt; None if it does not."""
    found = _JSON_START.search(text)
    if found is None:
        return None
    titles = [line for line in text[: found.start()].split("\n") if line.strip()]
    if len(titles) > _TITLE_LINES or any(line.rstrip().endswith((":", "|", ">")) for line in titles[1:]):
        return None
    return found.start()


def json_documents(text: str, name: str) -> Iterator[tuple[int, Any]]:
    """Each document with its first line: one, one a line, or several printed one after another."""
    check_values(text, name)
    text = _unfenced(text)
    decoder, at = json.JSONDecoder(), json_start(text) or 0
    line, counted = 1, 0
    while (at := _skip_space(text, at)) < len(text):
        line, counted = line + text.count("\n", counted, at), at
        if text[at] not in "{[":  # only those are counted as values
            raise BadInput(f"{name}, line {line}: not valid JSON: text follows the end of an object or array")
        try:
            document, at = decoder.raw_decode(text, at)
        except json.JSONDecodeError as error:
            hint = "; is it cut off?" if _skip_space(text, error.pos) == len(text) else ""
            raise BadInput(f"{name}, line {error.lineno}: not valid JSON: {error.msg}{hint}") from None
        except (RecursionError, ValueError):
            raise BadInput(f"{name}, line {line}: the JSON nests too deeply or holds a huge number") from None
        if _SURROGATE_ESCAPE.search(text, counted, at) and _SURROGATE.search(
            json.dumps(document, ensure_ascii=False)
        ):
            raise BadInput(f"{name}, line {line}: a \\u escape in this JSON is half a character")
        yield line, document


class _TextLoader(yaml.BaseLoader):
    """Keeps each scalar as it was written, so that `010`, `1.10` and `no` are not 8, 1.1 and false."""

    def construct_document(self, node: yaml.Node) -> Any:
        values, size = _measure(node, {})
        if values > DOCUMENT_VALUES or size > _YAML_BYTES:
            raise BadInput(
                f"with its aliases written out, the YAML is over the limit of {DOCUMENT_VALUES:,} values, "
                f"or {_YAML_BYTES >> 20} MiB"
            )
        return super().construct_document(node)

    def construct_scalar(self, node: yaml.ScalarNode) -> Any:
        if _SURROGATE.search(node.value):
            raise yaml.MarkedYAMLError(
                problem="a \\u escape is half a character", problem_mark=node.start_mark
            )
        is_null = node.style is None and node.value in ("", "~", "null", "Null", "NULL")
        return None if is_null else super().construct_scalar(node)

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        keys = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in keys:
                    problem = f"`{key.value}` is given twice"
                    raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
                keys.add(key.value)
        mapping = super().construct_mapping(node, deep=True)
        merged = mapping.pop("<<", ())
        for defaults in [merged] if isinstance(merged, dict) else merged or ():
            if isinstance(defaults, dict):
                mapping = defaults | mapping
        return mapping


def _measure(node: yaml.Node, known: dict[yaml.Node, tuple[int, int]]) -> tuple[int, int]:
    """How many values and characters a node stands for. Aliases of aliases multiply them."""
    if isinstance(node, yaml.ScalarNode):
        return 1, len(node.value)
    if node not in known:
        children = chain.from_iterable(node.value) if isinstance(node, yaml.MappingNode) else node.value
        sizes = [_measure(child, known) for child in children]
        known[node] = 1 + sum(values for values, _ in sizes), sum(size for _, size in sizes)
    return known[node]


def yaml_documents(text: str, name: str) -> list[Any]:
    """The documents that are not empty. Scalars are strings or None."""
    if len(text) > _YAML_BYTES:
        raise BadInput(f"{name}: the YAML is over the limit of {_YAML_BYTES >> 20} MiB; give it as JSON")
    check_values(text, name, "\n,[{", _YAML_WRITTEN_VALUES)
    try:
        return [document for document in yaml.load_all(_unfenced(text), _TextLoader) if document is not None]
    except BadInput as error:
        raise BadInput(f"{name}: {error}") from None
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        hint = "; YAML is indented with spaces, not tabs" if "'\\t'" in str(error.problem) else ""
        if not hint and "\u00a0" in text:
            hint = "; the file holds no-break spaces, which YAML does not take for spaces"
        raise BadInput(f"{name}{line}: not valid YAML: {error.problem}{hint}") from None
    except yaml.YAMLError as error:
        raise BadInput(f"{name}: not valid YAML: {str(error).splitlines()[0]}") from None
    except (ValueError, OverflowError):
        raise BadInput(f"{name}: not valid YAML: an escape or a number is out of range") from None
    except RecursionError:
        raise BadInput(f"{name}: the YAML nests too deeply") from None


class Folded(msgspec.Struct, rename=lambda name: name.replace("_", "")):
    """A struct whose keys `convert` takes in any spelling: `check_name`, `checkName` or `CheckName`."""


def fold_keys(mapping: dict[Any, Any]) -> dict[str, Any]:
    """The mapping with its keys in lower case and stripped of `_` and `-`, so that spellings agree."""
    return {re.sub(r"[_\s-]", "", str(key)).lower(): value for key, value in mapping.items()}


def convert(document: Any, kind: Any, what: str) -> Any:
    """Check a document against a type. Numbers and truth values may be written as text."""
    if isinstance(document, dict) and isinstance(kind, type) and issubclass(kind, Folded):
        document = fold_keys(document)
    try:
        return msgspec.convert(document, kind, strict=False)
    except msgspec.ValidationError as error:
        raise BadInput(f"{what}: {str(error)[:300]}") from None


def _unfenced(text: str) -> str:
    """Without the Markdown fence that it may have been pasted with. Lines keep their numbers."""
    return _FENCE.sub(r"\1\2", text)


def _skip_space(text: str, at: int) -> int:
    found = _SPACE.match(text, at)
    return found.end() if found else at

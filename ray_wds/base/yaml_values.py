"""Reads YAML as people mean it: `1e-3` is a number, `010` is ten, and `1:30` or a date is text."""

import re
from typing import Any

import yaml

from ray_wds.base.errors import ConfigError

NULL = "tag:yaml.org,2002:null"
_TEXT = "tag:yaml.org,2002:str"
_MERGE = "tag:yaml.org,2002:merge"
_FLOAT = "tag:yaml.org,2002:float"
_MOST_REPEATED_VALUES = 100_000  # that aliases may add


class Reader(yaml.SafeLoader):
    """PyYAML's safe loader without octal numbers, base 60 and dates, and with text for keys."""

    def __init__(self, text: str) -> None:
        super().__init__(text)
        self._most_values = len(text) + _MOST_REPEATED_VALUES

    def checked_root(self) -> yaml.Node | None:
        """Return the document's tree, unless it repeats a key or grows too large by aliases."""
        root = self.get_single_node()
        waiting = [] if root is None else [root]
        values = 0
        while waiting:
            node = waiting.pop()
            if isinstance(node, yaml.ScalarNode):
                continue
            is_mapping = isinstance(node, yaml.MappingNode)
            children = _checked_entries(node) if is_mapping else node.value
            values += len(children)
            if values > self._most_values:
                raise _problem(node, "its aliases repeat too many values. Write them out")
            waiting += children
        return root


def read_value(text: str) -> Any:
    """Read one value from a command line. Only brackets and quotes make it more than a word."""
    if not text.startswith(("[", "{", '"', "'")):
        reader = Reader("")
        tag = reader.resolve(yaml.ScalarNode, text, (True, False))
        is_known = bool(text) and tag in reader.yaml_constructors
        return reader.construct_document(yaml.ScalarNode(tag, text)) if is_known else text
    try:
        reader = Reader(text)
        return reader.construct_document(reader.checked_root())
    except (yaml.YAMLError, ValueError, KeyError, RecursionError) as error:
        cause = getattr(error, "problem", None) or error
        raise ConfigError(f"Cannot read {text!r}: {cause}. Write it as JSON or YAML.") from None


def _checked_entries(mapping: yaml.Node) -> list[yaml.Node]:
    lines: dict[str, int] = {}
    for key, _ in mapping.value:
        if not isinstance(key, yaml.ScalarNode):
            raise _problem(key, "a key must be a name. Quote a value that begins with a brace")
        name = key.value.replace("-", "_")
        if name in lines:
            raise _problem(key, f"{key.value} is already set on line {lines[name]}. Keep one")
        lines[name] = key.start_mark.line + 1
        if key.tag != _MERGE and name.isidentifier():  # such as `on` or `no`
            key.tag = _TEXT
    return [value for _, value in mapping.value]


def _problem(node: yaml.Node, problem: str) -> yaml.MarkedYAMLError:
    return yaml.MarkedYAMLError(problem=problem, problem_mark=node.start_mark)


def _integer(reader: Reader, node: yaml.ScalarNode) -> int | str:
    if ":" in node.value:
        return str(node.value)
    digits = node.value.replace("_", "")
    try:
        return int(digits) if digits.lstrip("+-").isdigit() else int(digits, 0)
    except ValueError:
        return str(node.value)


def _real(reader: Reader, node: yaml.ScalarNode) -> float | str:
    return str(node.value) if ":" in node.value else reader.construct_yaml_float(node)


Reader.add_constructor("tag:yaml.org,2002:int", _integer)
Reader.add_constructor(_FLOAT, _real)
Reader.add_constructor("tag:yaml.org,2002:timestamp", Reader.construct_yaml_str)
Reader.add_implicit_resolver("tag:yaml.org,2002:int", re.compile(r"[-+]?\d+$"), list("-+0"))
Reader.add_implicit_resolver(
    _FLOAT, re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?$"), list("-+.0123456789")
)
Reader.add_implicit_resolver(NULL, re.compile("None$"), ["N"])

"""YAML parsing with size limits, and with line numbers in error messages."""

from pathlib import Path
from typing import Any

import yaml

from latentmc.settings.errors import InputError, prefix_input_errors

MAX_NESTING_DEPTH = 40
MAX_VALUE_COUNT = 1_000_000  # after expanding aliases


class _UniqueKeyLoader(yaml.CSafeLoader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen_keys = set()
        for key, _ in node.value:
            if str(key.value) in seen_keys:
                raise InputError(
                    f"line {key.start_mark.line + 1}: the key '{key.value}' is repeated"
                )
            seen_keys.add(str(key.value))
        return super().construct_mapping(node, deep)


def _check_depth_and_value_count(text: bytes | str) -> None:
    """Enforce the size limits on parser events, as loading nested aliases can take too long."""
    count, sizes, stack = 0, dict[str, int](), list[tuple[str | None, int]]()
    for event in yaml.parse(text, yaml.CSafeLoader):
        if isinstance(event, yaml.CollectionStartEvent):
            stack.append((event.anchor, count))
            sizes[str(event.anchor)] = MAX_VALUE_COUNT  # for an alias inside its own anchor
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, start_count = stack.pop()
            sizes[str(anchor)] = count - start_count
        count += sizes.get(str(event.anchor), 1) if isinstance(event, yaml.AliasEvent) else 1
        line = event.start_mark.line + 1 if event.start_mark else 1
        if len(stack) > MAX_NESTING_DEPTH:
            raise InputError(f"line {line}: is nested over {MAX_NESTING_DEPTH} levels deep")
        if count > MAX_VALUE_COUNT:
            raise InputError(f"line {line}: its aliases expand to over {MAX_VALUE_COUNT:,} values")


def parse_yaml(text: bytes | str) -> Any:
    """Parse `text`. Raise `InputError` for invalid YAML, a repeated key or an exceeded limit."""
    try:
        _check_depth_and_value_count(text)
        return yaml.load(text, _UniqueKeyLoader)
    except yaml.MarkedYAMLError as error:
        lines = [mark.line + 1 for mark in (error.problem_mark, error.context_mark) if mark]
        context = f" ({error.context}, from line {lines[-1]})" if error.context else ""
        raise InputError(f"line {lines[0]}: is not valid YAML: {error.problem}{context}") from None
    except yaml.YAMLError as error:
        raise InputError(f"is not valid YAML: {' '.join(str(error).split())}") from None


def read_yaml(path: Path) -> Any:
    with prefix_input_errors(str(path), ", "):
        return parse_yaml(path.read_bytes())

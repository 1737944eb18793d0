"""Reading settings from YAML, with errors that name the key."""

from collections.abc import Mapping
from itertools import chain
from pathlib import Path
from typing import Any, get_args

import yaml
from pydantic import BaseModel, ValidationError

from potstill.errors import BadInput, suggest

MAX_YAML_BYTES = 2**20
_MAX_VALUES = 2**19
"""Counting what aliases stand for. No file within the size limit has more without them."""
_PROBLEMS_SHOWN = 10


class _TextLoader(yaml.SafeLoader):
    """Leaves scalars as text for the schema to convert, since YAML reads a class `no` as false and `010` as 8."""

    def construct_document(self, node: yaml.Node) -> Any:
        """Refuse a document whose aliases would expand beyond any sensible size."""
        nodes = [node]
        for visited in nodes:
            if isinstance(visited, yaml.MappingNode):
                nodes += chain.from_iterable(visited.value)
            elif isinstance(visited, yaml.SequenceNode):
                nodes += visited.value
            if len(nodes) > _MAX_VALUES:
                raise yaml.YAMLError(f"its aliases stand for more than {_MAX_VALUES:,} values")
        return super().construct_document(node)

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        """Refuse a repeated key, of which YAML would keep only the last value."""
        seen = set()
        for key, _ in node.value:
            if isinstance(key.value, str) and key.value in seen:
                raise yaml.MarkedYAMLError(problem=f"the key {key.value!r} is given twice", problem_mark=key.start_mark)
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)


_TextLoader.yaml_implicit_resolvers = {
    first: [(tag, pattern) for tag, pattern in resolvers if tag.endswith((":null", ":merge"))]
    for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    if first  # A value that was left out is not null, which would lift a gate's limit unnoticed.
}


def parse_yaml(text: str, origin: str) -> Any:
    """The values in a YAML text, with scalars left as text. `origin` names the text in errors."""
    try:
        return yaml.load(text, _TextLoader)
    except (yaml.YAMLError, RecursionError) as error:
        mark = getattr(error, "problem_mark", None)
        place = f", line {mark.line + 1}" if mark else ""
        raise BadInput(f"{origin}{place}: {getattr(error, 'problem', error)}. Correct the YAML.") from error


def read_yaml(path: Path) -> dict[str, Any]:
    """The settings in a YAML file. Raises `BadInput` unless it is a small UTF-8 file that holds a mapping."""
    if not path.is_file():
        raise BadInput(f"{path} does not exist. Check the path.")
    if path.stat().st_size > MAX_YAML_BYTES:
        raise BadInput(f"{path} is over the limit of 1 MB for settings. Check that it is the right file.")
    try:
        values = parse_yaml(path.read_text(encoding="utf-8-sig"), str(path))
    except UnicodeDecodeError as error:
        raise BadInput(f"{path} is not UTF-8 text (byte {error.start}). Save it as UTF-8.") from error
    if not isinstance(values, dict):
        raise BadInput(f"{path} holds no settings. Write lines of the form `key: value`.")
    return values


def validate[Model: BaseModel](schema: type[Model], values: Any, origin: str) -> Model:
    """The values as an instance of `schema`. Raises `BadInput` with a line per problem, each naming `origin`."""
    try:
        return schema.model_validate(values)
    except ValidationError as error:
        lines = [f"{origin}: {_describe(problem, schema)}" for problem in error.errors()[:_PROBLEMS_SHOWN]]
        raise BadInput("\n".join(lines)) from error


def _describe(problem: Mapping[str, Any], schema: type[BaseModel]) -> str:
    key = ".".join(map(str, problem["loc"]))
    if problem["type"] == "extra_forbidden":
        choices = _keys_at(schema, problem["loc"][:-1])
        return f"unknown key {key!r}. {suggest(str(problem['loc'][-1]), choices)}"
    if problem["type"] == "missing":
        return f"{key} is missing. Add it."
    value = "" if isinstance(problem["input"], dict | list) else f" (got {problem['input']!r})"
    return f"{key or 'invalid'}: {problem['msg'].removeprefix('Value error, ')}{value}"


def section_schema(annotation: Any) -> type[BaseModel] | None:
    """The settings class that a field holds, also inside a list, a mapping or an optional."""
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        return annotation
    return next(filter(None, map(section_schema, get_args(annotation))), None)


def _keys_at(schema: type[BaseModel], location: tuple[int | str, ...]) -> list[str]:
    for key in location:
        if key in schema.model_fields:
            schema = section_schema(schema.model_fields[str(key)].annotation) or schema
    return list(schema.model_fields)

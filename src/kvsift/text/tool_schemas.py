"""Reads the names, types and order of a tool's arguments from its JSON schema."""

import json
import math
import re
from typing import Any
from urllib.parse import unquote

Json = dict[str, Any]

_COMBINATORS = ("anyOf", "oneOf", "allOf")
_TYPE_NAMES = {
    type(None): "null",
    bool: "boolean",
    int: "integer",
    float: "number",
    str: "string",
    list: "array",
    dict: "object",
}
# Some templates print values with Jinja's `string`, so their models write True, False and None.
_CONSTANTS = {"true": True, "false": False, "none": None, "null": None}


def _without_duplicates(pairs: list[tuple[str, Any]]) -> Json:
    if len(members := dict(pairs)) < len(pairs):
        raise ValueError("A key is given twice.")
    return members


def _finite(literal: str) -> float:
    if not math.isfinite(number := float(literal)):
        raise ValueError(f"JSON has no {literal}.")
    return number


EXACT_JSON = json.JSONDecoder(
    object_pairs_hook=_without_duplicates, parse_float=_finite, parse_constant=_finite
)
"""A decoder that rejects what would not survive a round trip, such as NaN or a repeated key."""


class ToolSchema:
    def __init__(self, parameters: Json | None) -> None:
        self._root = parameters or {}

    def takes(self, name: str) -> bool:
        """Returns whether the tool declares this argument, or accepts undeclared ones."""
        branches = self._branches([self._root])
        is_open = any(b.get("additionalProperties") or b.get("patternProperties") for b in branches)
        declared = {key for branch in branches for key in _properties(branch)}
        return name in declared or is_open or not declared

    def from_text(self, name: str, text: str) -> Any:
        """Parses an unquoted argument as a type that the schema allows, or else keeps the string.

        Where the schema allows both, `3` is the number and `null` is null.
        """
        literal = text.strip()
        value: Any
        try:
            if re.fullmatch(r"[+-]?[0-9]+", literal):
                value = int(literal)
                if str(value) != literal and self._allows(name, text):
                    return text  # A code such as 007 would lose its zeros.
            elif literal.lower() in _CONSTANTS:
                value = _CONSTANTS[literal.lower()]
                if literal not in (str(value), json.dumps(value)) and self._allows(name, text):
                    return text
            else:
                value = EXACT_JSON.decode(literal)
        except ValueError:
            return text
        return value if not isinstance(value, str) and self._allows(name, value) else text

    def typed(self, arguments: Json) -> Json:
        """Converts the quoted arguments that the schema does not allow as strings."""
        return {
            name: self.from_text(name, value)
            if isinstance(value, str) and not self._allows(name, value)
            else value
            for name, value in arguments.items()
        }

    def in_declared_order(self, arguments: Json) -> Json:
        """Sorts every object's keys into the schema's order, as the grammar requires."""
        return self._ordered(arguments, [self._root])

    def _ordered(self, value: Any, schemas: list[Any]) -> Any:
        branches = self._branches(schemas)
        if isinstance(value, list):
            return [self._ordered(item, _item_schemas(branches, i)) for i, item in enumerate(value)]
        if not isinstance(value, dict):
            return value
        best_first = sorted(map(_properties, branches), key=lambda keys: len(value.keys() - keys))
        keys = [key for properties in best_first for key in properties if key in value]
        return {
            key: self._ordered(value[key], _member_schemas(branches, key))
            for key in dict.fromkeys([*keys, *value])
        }

    def _allows(self, name: str, value: Any) -> bool:
        schemas = _member_schemas(self._branches([self._root]), name)
        return any(_schema_allows(branch, value) for branch in self._branches(schemas))

    def _branches(self, schemas: list[Any]) -> list[Json]:
        """Returns these schemas and all that they refer to or combine, each once."""
        pending, visited = list(schemas), dict[int, Json]()
        for schema in pending:
            if isinstance(schema, dict) and id(schema) not in visited:
                visited[id(schema)] = schema
                pending.append(self._resolve(schema.get("$ref")))
                for combinator in _COMBINATORS:
                    pending += _as_list(schema.get(combinator))
        return list(visited.values())

    def _resolve(self, reference: Any) -> Any:
        """Follows a reference within the schema. Nothing is fetched."""
        if not (isinstance(reference, str) and reference.startswith("#")):
            return None
        target: Any = self._root
        for step in unquote(reference).split("/")[1:]:
            if isinstance(target, list):
                target = {str(index): item for index, item in enumerate(target)}
            if not isinstance(target, dict):
                return None
            target = target.get(step.replace("~1", "/").replace("~0", "~"))
        return target


def _schema_allows(schema: Json, value: Any) -> bool:
    """Returns whether the schema lists this value, or else its type."""
    if value is None and schema.get("nullable"):
        return True
    if "const" in schema or "enum" in schema:
        listed = [schema["const"]] if "const" in schema else _as_list(schema["enum"])
        # In Python, True equals 1.
        return any(x == value and isinstance(x, bool) == isinstance(value, bool) for x in listed)
    types, kind = _as_list(schema.get("type")), _TYPE_NAMES[type(value)]
    if not types:
        return {"object": "properties", "array": "items"}.get(kind) in schema
    if kind == "integer" or (kind == "number" and value.is_integer()):
        return "integer" in types or "number" in types
    return kind in types


def _member_schemas(branches: list[Json], key: str) -> list[Any]:
    return [_properties(b).get(key, b.get("additionalProperties")) for b in branches]


def _item_schemas(branches: list[Json], index: int) -> list[Any]:
    prefixes = [_as_list(branch.get("prefixItems")) for branch in branches]
    return [
        prefix[index] if index < len(prefix) else branch.get("items")
        for branch, prefix in zip(branches, prefixes, strict=True)
    ]


def _properties(schema: Json) -> Json:
    return properties if isinstance(properties := schema.get("properties"), dict) else {}


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]

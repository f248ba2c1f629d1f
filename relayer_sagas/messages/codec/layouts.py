"""Where the fields of each model and dataclass stand in a body, and what their defaults are."""

from collections import deque
from collections.abc import Iterator
from functools import cached_property
from typing import Any

from pydantic_core import to_json

from relayer_sagas.messages.codec.comparison import difference
from relayer_sagas.messages.codec.schemas import (
    RECORDS,
    Schema,
    definitions_in,
    fields_of,
    kinds_in,
    nodes,
    read_paths,
    records,
)
from relayer_sagas.messages.codec.values import MISSING, SEQUENCES, SETS, Path, fails

_CONTAINERS = {"list", "tuple", "set", "frozenset", "dict", "any"}
_NAMED_BY_KIND = {"str": str, "int": int, "any": object, "function-plain": object, "deque": deque}


class Field:
    def __init__(self, record: Schema, name: str, field: Schema) -> None:
        self.name = name
        self.written: str = field.get("serialization_alias", name)  # the name that pydantic writes
        paths = read_paths(record, name, field)
        self.place: Path = (self.written,) if (self.written,) in paths else min(paths, key=len)  # where it is read
        self._schema: Schema = field["schema"]
        self._kinds = kinds_in(self._schema, into_records=False)
        self.has_default = self._schema["type"] == "default"
        config = record.get("config", {})
        self._validates_default = self._schema.get("validate_default", config.get("validate_default"))
        self.holds_records = not self._kinds.isdisjoint((*RECORDS, "definition-ref"))
        self.is_tag = self.has_default and self._schema["schema"]["type"] == "literal"

    @cached_property
    def default(self) -> Any:
        """The default if it is the same each time, or `MISSING`. A factory is asked only for an empty container."""
        factory = self._schema.get("default_factory")
        if factory is None:
            return self._schema.get("default", MISSING)
        if self._schema.get("default_factory_takes_data") or self._kinds.isdisjoint(_CONTAINERS):
            return MISSING
        try:
            made = factory()
        except Exception:
            return MISSING  # It may need a request's context, which is not there.
        return made if isinstance(made, (dict, *SEQUENCES, *SETS)) and not made else MISSING

    @cached_property
    def _default_json(self) -> bytes | None:
        """How the default is written, if validation does not see it on its way into an instance."""
        if self._validates_default or self.default is MISSING or fails(to_json, self.default):
            return None
        return to_json(self.default)

    def is_written_default(self, data: object) -> bool:
        return self._default_json is not None and self._default_json == to_json(data)

    def is_default(self, value: object) -> bool:
        default = self.default
        is_misfit = type(value) is tuple and "tuple" not in self._kinds  # as in a Sequence, which is read as a list
        if default is MISSING and is_misfit and "default_factory" in self._schema:
            default = MISSING if self._schema.get("default_factory_takes_data") else self._schema["default_factory"]()
        return default is not MISSING and difference(value, default) is None


class Layout:
    def __init__(self, record: Schema) -> None:
        self.is_model = record["type"] == "model"
        self.is_root = bool(record.get("root_model"))
        self.fields = {name: Field(record, name, field) for name, field in fields_of(record)}
        self.defaulted = [field for field in self.fields.values() if field.has_default]
        # A generic dataclass has one layout, whatever its parameters.
        is_generic = not self.is_model and hasattr(record["cls"], "__parameters__")
        self.nested = [field for field in self.fields.values() if field.holds_records or is_generic]


def layouts_in(schema: Schema) -> dict[type, Layout]:
    return {record["cls"]: Layout(record) for record in records(schema) if record["type"] != "typed-dict"}


def declared_in(schema: Schema) -> dict[type, dict[str, tuple[type, ...]]]:
    """For each class and field, the classes that its annotation names, with `object` for `Any`."""
    definitions = definitions_in(schema)
    declared: dict[type, dict[str, tuple[type, ...]]] = {}
    for record in records(schema):
        fields = declared.setdefault(record.get("cls", dict), {})
        for name, field in fields_of(record):
            fields[name] = (*fields.get(name, ()), *_classes(field, definitions, set()))
    return declared


def _classes(schema: Schema, definitions: dict[str, Schema], followed: set[str]) -> Iterator[type]:
    for node in nodes(schema, into_records=False):
        kind = node.get("type")
        if kind in _NAMED_BY_KIND:
            yield _NAMED_BY_KIND[kind]
        elif kind == "typed-dict":
            for _, field in fields_of(node):
                yield from _classes(field, definitions, followed)
        elif kind == "literal":
            yield from map(type, node["expected"])
        elif isinstance(cls := node.get("cls", node.get("function")), type):
            yield cls
        elif (ref := node.get("schema_ref")) and ref not in followed:
            followed.add(ref)
            yield from _classes(definitions[ref], definitions, followed)

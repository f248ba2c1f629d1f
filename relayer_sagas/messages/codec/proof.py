"""Knowing, without reading a body back, that pydantic's own JSON carries a value exactly.

A class qualifies if its schema holds only what is listed here, so no validator or serializer of the application's takes
part. What is left for each send is to see that the values are what the schema says, since an instance may have been
constructed without validation, or changed since. That check is compiled into one expression for each class, because a
call for each field would cost as much as reading the body back.
"""

import math
from collections.abc import Callable
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from enum import Flag
from keyword import iskeyword
from types import MemberDescriptorType
from typing import Any
from uuid import UUID

from pydantic_core import SchemaSerializer, SchemaValidator

from relayer_sagas.messages.codec.layouts import Layout
from relayer_sagas.messages.codec.schemas import Schema, definitions_in, fields_of, post_init_of, read_paths
from relayer_sagas.messages.codec.values import MISSING, fails, field_names, slot_names

Check = Callable[[Any], object]

_LARGEST_INT = 10**100  # JSON's readers limit the digits
_DEEPEST = 30  # and the nesting.
_MINUTE, _CENTURY = timedelta(minutes=1), timedelta(days=36500)

_HARMLESS = {"type", "ref", "metadata", "strict", "microseconds_precision", "fail_fast"}
_CONSTRAINTS = {"gt", "ge", "lt", "le", "multiple_of", "allow_inf_nan", "max_digits", "decimal_places", "version"}
_CONSTRAINTS |= {"min_length", "max_length", "pattern", "strip_whitespace", "to_lower", "to_upper", "tz_constraint"}
_TEXT_SETTINGS = {"str_max_length", "str_min_length", "str_strip_whitespace", "str_to_lower", "str_to_upper"}
_SETTINGS = {"title", "strict", "extra_fields_behavior", "from_attributes", "loc_by_alias", "revalidate_instances"}
_SETTINGS |= {"validate_default", "allow_inf_nan", "hide_input_in_errors", "validation_error_cause", "regex_engine"}
_SETTINGS |= {"populate_by_name", "validate_by_name", "validate_by_alias", "serialize_by_alias", "cache_strings"}
_SETTINGS |= {"coerce_numbers_to_str", "ser_json_inf_nan", *_TEXT_SETTINGS}
_FIELD = {"schema", "name", "kw_only", "init", "frozen", "validation_alias", "serialization_alias"}
_RECORD = {
    "cls",
    "schema",
    "config",
    "fields",
    "frozen",
    "slots",
    "post_init",
    "generic_origin",
    "revalidate_instances",
}
_PARTS = {
    "definitions": {"schema", "definitions"},
    "definition-ref": {"schema_ref"},
    "default": {"schema", "default", "default_factory", "default_factory_takes_data", "validate_default"},
    "nullable": {"schema"},
    "any": set(),
    "enum": {"cls", "members", "sub_type", "missing"},
    "literal": {"expected"},
    "list": {"items_schema", "min_length", "max_length"},
    "tuple": {"items_schema", "variadic_item_index", "min_length", "max_length"},
    "dict": {"keys_schema", "values_schema", "min_length", "max_length"},
    "model": _RECORD,
    "dataclass": _RECORD,
    "model-fields": {"fields", "model_name", "computed_fields"},
    "dataclass-args": {"fields", "dataclass_name", "computed_fields"},
    "model-field": _FIELD,
    "dataclass-field": _FIELD,
}


def _is_unicode(text: str) -> bool:
    return text.isascii() or not fails(text.encode)  # In a key, pydantic would replace a lone surrogate.


def _has_whole_offset(moment: datetime | time) -> bool:
    offset = moment.utcoffset()
    return not offset or not offset % _MINUTE


def _is_json(value: Any, depth: int = 0) -> bool:
    kind = type(value)
    if kind is dict:
        if not all(type(key) is str and _is_unicode(key) for key in value):
            return False
        value = value.values()
    elif kind is not list:
        is_number = (kind is int and abs(value) < _LARGEST_INT) or (kind is float and math.isfinite(value))
        return is_number or value is None or kind is bool or (kind is str and _is_unicode(value))
    return depth < _DEEPEST and all(_is_json(item, depth + 1) for item in value)


# The class of each, and what else must hold of a value `v`.
_SCALARS: dict[str, tuple[type, str]] = {
    "none": (type(None), ""),
    "bool": (bool, ""),
    "uuid": (UUID, ""),
    "date": (date, ""),
    "str": (str, "(v.isascii() or _is_unicode(v))"),
    "int": (int, f"-{_LARGEST_INT} < v < {_LARGEST_INT}"),
    "float": (float, "_is_finite(v)"),
    "decimal": (Decimal, "v.is_finite()"),
    "datetime": (datetime, "_has_whole_offset(v)"),
    "time": (time, "_has_whole_offset(v)"),
    "timedelta": (timedelta, "0 <= v.days and v < _CENTURY"),
}
_HELPERS = {
    "_is_unicode": _is_unicode,
    "_is_finite": math.isfinite,
    "_has_whole_offset": _has_whole_offset,
    "_is_json": _is_json,
    "_CENTURY": _CENTURY,
}


class _UnprovableError(Exception):
    pass


def proof_for(schema: Schema, layouts: dict[type, Layout], *, allows_unset: bool) -> Check | None:
    """A check that passes only a value which arrives exactly. It may raise instead of failing."""
    try:
        return _Prover(schema, layouts, allows_unset).function(schema, {}, 0)
    except _UnprovableError:
        return None


def _require(condition: object) -> None:
    if not condition:
        raise _UnprovableError


def _require_known(node: Schema) -> None:
    parts = _CONSTRAINTS if node["type"] in _SCALARS else _PARTS.get(node["type"])
    _require(parts is not None)
    options = {name for name, item in node.items() if item is not None and item is not False}
    _require(options <= _HARMLESS.union(parts or ()))


class _Prover:
    """Writes the checks. Of the application's text, only the names of fields stand in them."""

    def __init__(self, schema: Schema, layouts: dict[type, Layout], allows_unset: bool) -> None:
        self._definitions = definitions_in(schema)
        self._layouts = layouts
        self._allows_unset = allows_unset
        self._names: dict[str, Any] = dict(_HELPERS)
        self._records: dict[int, Check | None] = {}  # `None` while a record is being written

    def function(self, node: Schema, config: Schema, depth: int) -> Check:
        condition = self._condition(node, config, depth)
        called = condition.removesuffix("(v)")
        function: Check = self._names.get(called) or self._compiled(condition)
        return function

    def _compiled(self, condition: str, argument: str = "v") -> Check:
        function: Check = eval(f"lambda {argument}: {condition}", self._names)
        return function

    def _name(self, value: object) -> str:
        name = f"_{len(self._names)}"
        self._names[name] = value
        return name

    def _condition(self, node: Schema, config: Schema, depth: int) -> str:
        """An expression about the value `v`."""
        _require(depth < _DEEPEST)
        _require_known(node)
        anything = {"type": "any"}
        match node["type"]:
            case "definitions" | "default":
                return self._condition(node["schema"], config, depth)
            case "definition-ref":
                target = self._definitions[node["schema_ref"]]
                _require(target["type"] in ("model", "dataclass", "enum"))  # Others take the outermost settings.
                return self._condition(target, config, depth)
            case "nullable":
                return f"(v is None or {self._condition(node['schema'], config, depth)})"
            case "any":
                return "_is_json(v)"
            case "enum":
                return f"id(v) in {self._name(set(map(id, _members(node))))}"
            case "literal":
                return f"(type(v), v) in {self._name({(type(member), member) for member in _members(node)})}"
            case "list":
                return f"{self._sized(list, node)} and {self._all(node.get('items_schema', anything), config, depth)}"
            case "tuple":
                _require(len(node["items_schema"]) == 1 and node.get("variadic_item_index") == 0)
                return f"{self._sized(tuple, node)} and {self._all(node['items_schema'][0], config, depth)}"
            case "dict":
                keys = node.get("keys_schema", anything)
                _require(keys["type"] in ("str", "any"))
                names = self._all(keys if keys["type"] == "str" else {"type": "str"}, config, depth)
                items = self._all(node.get("values_schema", anything), config, depth, "v.values()")
                return f"{self._sized(dict, node)} and {names} and {items}"
            case "model" | "dataclass":
                if id(node) not in self._records:
                    self._records[id(node)] = None
                    self._records[id(node)] = self._record(node, depth + 1)
                _require(self._records[id(node)])  # A class that holds itself has no limit to its nesting.
                return f"{self._name(self._records[id(node)])}(v)"
        return self._scalar(node, config)

    def _sized(self, cls: type, node: Schema) -> str:
        limits = [(node.get("min_length"), ">="), (node.get("max_length"), "<=")]
        sizes = [f" and len(v) {sign} {self._name(size)}" for size, sign in limits if size is not None]
        return f"type(v) is {self._name(cls)}{''.join(sizes)}"

    def _all(self, node: Schema, config: Schema, depth: int, items: str = "v") -> str:
        return f"all(map({self._name(self.function(node, config, depth + 1))}, {items}))"

    def _scalar(self, node: Any, config: Any) -> str:
        _require(node["type"] in _SCALARS)
        cls, condition = _SCALARS[node["type"]]
        conditions = [f"type(v) is {self._name(cls)}", condition]
        if not _CONSTRAINTS.isdisjoint(node) or (cls is str and not _TEXT_SETTINGS.isdisjoint(config)):
            conditions.append(f"{self._name(SchemaValidator(node, config).validate_python)}(v) == v")
        return " and ".join(filter(None, conditions))

    def _record(self, node: Schema, depth: int) -> Check:
        cls, config, is_model = node["cls"], node.get("config", {}), node["type"] == "model"
        _require(config.keys() <= _SETTINGS and config.get("extra_fields_behavior") != "allow")
        _require(post_init_of(node) is None and node["schema"]["type"] in ("model-fields", "dataclass-args"))
        _require_known(node["schema"])
        fields, layout = dict(fields_of(node)), self._layouts[cls]
        _require(set(fields) == set(field_names(cls) or ()) and fields.keys() >= set(slot_names(cls)))
        written = {name: field.get("serialization_alias", name) for name, field in fields.items()}
        _require(len(set(written.values())) == len(written))
        lines, must_be_set = [], set()
        for name, field in fields.items():
            _require_known(field)
            _require(read_paths(node, name, field)[0] == layout.fields[name].place == (written[name],))
            _require(field.get("init") is not False and not _is_computed(cls, name))
            _require(is_model or (name.isidentifier() and not iskeyword(name)))
            condition = self._condition(field["schema"], config, depth)
            lines.append(f"((v := {f'held[{name!r}]' if is_model else f'record.{name}'}) is v and {condition})")
            # Reading puts a default that does not fit its type in the place of any unset value that looks like it.
            known = layout.fields[name]
            if known.has_default and not (self._allows_unset and _passes(self._compiled(condition), known.default)):
                must_be_set.add(name)
        start = [f"type(record) is {self._name(cls)}"]
        if is_model:
            start += [f"{self._name(must_be_set)} <= record.__pydantic_fields_set__"] if must_be_set else []
            start.append(f"len(held := record.__dict__) == {len(fields)}")
        elif any("__dict__" in vars(base) for base in cls.__mro__):
            start.append(f"record.__dict__.keys() <= {self._name(set(fields))}")
        return self._compiled(" and ".join(start + lines), "record")


def _members(node: Any) -> list[Any]:
    """Those of an enum or a `Literal`. There are few enough to try each."""
    members: list[Any] = node.get("expected") or node["members"]
    _require(not any(isinstance(member, Flag) for member in members))
    _require(all(type(getattr(member, "value", member)) in (str, int, bool, type(None)) for member in members))
    write, read = SchemaSerializer(node).to_json, SchemaValidator(node).validate_json
    try:
        pairs = [(member, read(write(member, warnings=False))) for member in members]
    except ValueError:
        raise _UnprovableError from None
    _require(all(type(sent) is type(arrived) and sent == arrived for sent, arrived in pairs))
    return members


def _passes(check: Check, default: object) -> bool:
    try:
        return default is MISSING or bool(check(default))
    except Exception:
        return False


def _is_computed(cls: type, name: str) -> bool:
    members = (vars(base)[name] for base in cls.__mro__ if name in vars(base))
    return any(hasattr(member, "__set__") and not isinstance(member, MemberDescriptorType) for member in members)

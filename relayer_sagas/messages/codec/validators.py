"""Changing a class's schema, so that it reads all that the class writes and its rules come under review."""

from enum import Enum
from typing import Any

from pydantic_core import SchemaValidator, from_json, to_json

from relayer_sagas.messages.codec.drafts import drafted, inside, outside_init
from relayer_sagas.messages.codec.rules import is_rule, reviewed, reviewed_wrap, rule_number
from relayer_sagas.messages.codec.schemas import NOT_VALIDATION, RECORDS, Schema, definitions_in, kinds_in, post_init_of
from relayer_sagas.messages.codec.values import fails

_REVIEWERS = {
    "function-before": reviewed,
    "function-after": reviewed,
    "function-plain": reviewed,
    "function-wrap": reviewed_wrap,
}


class Validators:
    """The validators to try in turn. For most classes that is the class's own."""

    def __init__(self, schema: Schema, own: Any) -> None:
        whole = _Rewriter(reads_members=True)
        self.in_turn: list[Any] = [whole.validator(schema, own)]
        self.has_rules = whole.has_rules
        if whole.has_members and "union" in kinds_in(schema):
            # A member of a union that takes the text as it is comes first, as it does for every other reader.
            self.in_turn.insert(0, _Rewriter(reads_members=False).validator(schema, own))


class _Rewriter:
    def __init__(self, *, reads_members: bool) -> None:
        self._reads_members = reads_members
        self.has_rules = self.has_members = False
        self._changes = 0
        self._definitions: dict[str, Schema] = {}

    def validator(self, schema: Schema, own: Any) -> Any:
        self._definitions = definitions_in(schema)
        changed = self._copy(schema, "")
        return SchemaValidator(changed, _config_of(schema)) if self._changes else own

    def _copy(self, schema: Any, field: str, *, is_key: bool = False) -> Any:
        if isinstance(schema, list | tuple):
            return type(schema)(self._copy(item, field, is_key=is_key) for item in schema)
        if not isinstance(schema, dict):
            return schema
        field = "" if schema.get("type") in RECORDS else schema.get("name", field)
        node, changes = dict(schema), self._changes
        for name, item in schema.items():
            if name == "fields" and isinstance(item, dict):
                node[name] = {key: self._copy(each, key) for key, each in item.items()}
            elif name == "choices" and isinstance(item, dict):
                node[name] = {tag: self._copy(each, field) for tag, each in item.items()}
            elif name == "choices":
                node[name] = [self._labelled(each, self._copy(each, field, is_key=is_key)) for each in item]
            elif name not in (*NOT_VALIDATION, "function", "custom_error_context"):
                node[name] = self._copy(item, field, is_key=is_key or name == "keys_schema")
        if node.get("type") in ("model", "dataclass"):
            return self._record(node, holds_changes=self._changes > changes)
        return self._changed(node, field, is_key)

    def _labelled(self, choice: Any, copy: Any) -> Any:
        """Errors go on naming a member of a union by its class."""
        if isinstance(choice, dict):
            choice = self._definitions.get(choice.get("schema_ref", ""), choice)
            if choice["type"] in ("model", "dataclass"):
                return copy, choice["cls"].__name__
        return copy

    def _record(self, node: dict[str, Any], *, holds_changes: bool) -> Schema:
        if node.get("custom_init"):
            return node  # Its `__init__` validates with the class's own validator.
        has_rule = post_init_of(node) is not None
        self.has_rules |= has_rule
        self._changes += has_rule or bool(outside_init(node))
        may_hold_changes = holds_changes or "definition-ref" in kinds_in(node)
        return drafted(node) if may_hold_changes or has_rule or outside_init(node) else node

    def _changed(self, node: dict[str, Any], field: str, is_key: bool) -> Schema:
        kind = node.get("type")
        if kind in _REVIEWERS and is_rule(function := node["function"]["function"]):
            self.has_rules = True
            self._changes += 1
            validator = _REVIEWERS[kind](rule_number(field, function), function)
            validator.__name__ = getattr(function, "__name__", "validator")  # Errors in unions show it.
            node["function"] = node["function"] | {"function": validator}
        elif "now_op" in node:
            self.has_rules = True
            self._changes += 1
            clock: dict[str, Any] = {name: node.pop(name) for name in ("now_op", "now_utc_offset") if name in node}
            check = SchemaValidator({"type": kind, **clock}).validate_python
            return inside(reviewed(rule_number(f"{field} {clock['now_op']}", None), check), node)
        elif kind in ("literal", "enum") and self._reads_members:
            return self._reading_members(node, is_key)
        elif kind == "tagged-union" and self._reads_members:
            tags = {tag: choice for tag, choice in node["choices"].items() if _is_unreadable(tag, "literal")}
            spelled = ((from_json(to_json(tag)), choice) for tag, choice in tags.items())
            node["choices"] = {tag: choice for tag, choice in spelled if isinstance(tag, str | int)} | node["choices"]
        return node

    def _reading_members(self, node: dict[str, Any], is_key: bool) -> Schema:
        """Pydantic compares JSON with the Python values of a `Literal` or an enum, so it never finds some of them."""
        members = [member for member in node.get("expected") or node["members"] if not fails(to_json, member)]
        unread = {to_json(member) for member in members if _is_unreadable(member, node["type"])}
        by_json = {to_json(member): member for member in reversed(members)}
        if is_key:
            as_keys = {to_json({each: 0})[1:-3]: each for each in members if not fails(to_json, {each: 0})}
            unread |= as_keys.keys() - by_json.keys()
            by_json = as_keys | by_json
        if not unread:
            return node
        self.has_members = True
        self._changes += 1

        def member(data: Any) -> Any:
            is_json = data is None or type(data) in (str, int, float, bool, list, dict)
            return by_json.get(to_json(data, serialize_unknown=True), data) if is_json else data

        return inside(member, node, "function-before")


def _is_unreadable(member: object, kind: str) -> bool:
    if isinstance(member, Enum):
        return not isinstance(member, str) if kind == "literal" else type(member.value) not in (str, int, float, bool)
    return isinstance(member, bytes)


def _config_of(schema: Schema) -> Any:
    """The class's own settings, which also govern the definitions that stand outside it."""
    definitions = {each["ref"]: each for each in schema.get("definitions", ())}
    while "config" not in schema and ("schema" in schema or schema.get("schema_ref") in definitions):
        schema = schema.get("schema") or definitions[schema["schema_ref"]]
    return schema.get("config")

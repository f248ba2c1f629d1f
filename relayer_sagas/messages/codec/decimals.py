"""Reading amounts that are written as JSON numbers."""

import re
from typing import Any

from pydantic_core import to_json

from relayer_sagas.messages.codec.json_text import Number, dump_json, load_json
from relayer_sagas.messages.codec.schemas import Schema, definitions_in, fields_of, nodes, read_paths, records
from relayer_sagas.messages.codec.values import Path


class DecimalQuoter:
    """Puts quotes round the JSON numbers that are bound for Decimal fields.

    Other programs write amounts as numbers, and pydantic would round those to a float on their way to a Decimal.
    """

    def __init__(self, schema: Schema) -> None:
        self._schema = schema
        self._definitions = definitions_in(schema)
        names = {
            re.escape(to_json(step))
            for record in records(schema)
            for name, field in fields_of(record)
            if self._holds_decimals(field, set())
            for path in read_paths(record, name, field)
            for step in path
            if isinstance(step, str)
        }
        # Our own bodies have their Decimals quoted already, and this spares most of them a second parse.
        self._may_need_quotes = re.compile(rb"(?:%s)\s*:\s*(?:[-0-9{]|\[\s*[^]\s])" % b"|".join(sorted(names)))
        self.is_needed = bool(names)

    def quote(self, body: bytes) -> bytes:
        if not self._may_need_quotes.search(body):
            return body
        try:
            data = load_json(body)
            quoted = self._quoted(self._schema, data)
            return body if quoted == data else dump_json(quoted)
        except (ValueError, RecursionError):
            return body  # Validation says what is wrong with it.

    def _holds_decimals(self, schema: Schema, followed: set[str]) -> bool:
        for node in nodes(schema, into_records=False):
            if node.get("type") == "decimal":
                return True
            if node.get("root_model") and self._holds_decimals(node["schema"], followed):
                return True
            if (ref := node.get("schema_ref")) and ref not in followed:
                followed.add(ref)
                if self._holds_decimals(self._definitions[ref], followed):
                    return True
        return False

    def _quoted(self, schema: Schema, data: Any) -> Any:
        if not isinstance(data, dict | list | Number):
            return data
        match schema.get("type"):
            case "decimal":
                return data.text if isinstance(data, Number) else data
            case "definition-ref":
                return self._quoted(self._definitions[schema["schema_ref"]], data)
            case "model" | "dataclass" | "typed-dict" if not schema.get("root_model"):
                for name, field in fields_of(schema):
                    for path in read_paths(schema, name, field):
                        data = self._quoted_at(path, field["schema"], data)
                return data
            case "list" | "set" | "frozenset" if isinstance(data, list):
                return [self._quoted(schema.get("items_schema", {}), item) for item in data]
            case "tuple" if isinstance(data, list) and schema["items_schema"]:
                items = schema["items_schema"]
                return [self._quoted(items[min(index, len(items) - 1)], item) for index, item in enumerate(data)]
            case "dict" if isinstance(data, dict):
                return {name: self._quoted(schema.get("values_schema", {}), item) for name, item in data.items()}
            case "union" | "tagged-union":
                # Which member will take the data is not known yet, so only what they all agree on is quoted.
                first, *others = [self._quoted(member, data) for member in _candidates(schema, data)] or [data]
                return first if all(other == first for other in others) else data
            case "json":
                return data
        return self._quoted(schema["schema"], data) if "schema" in schema else data

    def _quoted_at(self, path: Path, schema: Schema, data: Any) -> Any:
        if not path:
            return self._quoted(schema, data)
        step = path[0]
        is_item = isinstance(data, list) and isinstance(step, int) and -len(data) <= step < len(data)
        if is_item or (isinstance(data, dict) and step in data):
            data = data.copy()
            data[step] = self._quoted_at(path[1:], schema, data[step])
        return data


def _candidates(union: Schema, data: object) -> list[Schema]:
    """The members of a union that might take a JSON fraction, array or object."""
    choices, tag = union["choices"], union.get("discriminator")
    if isinstance(choices, dict):
        if isinstance(tag, str) and isinstance(data, dict):
            return [member for name, member in choices.items() if name == data.get(tag)]
        choices = choices.values()
    members = [choice[0] if isinstance(choice, tuple) else choice for choice in choices]
    return [member for member in members if member["type"] not in ("int", "bool", "none")]

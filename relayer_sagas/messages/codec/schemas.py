"""What a class's pydantic schema says about its JSON."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, TypeVar

import pydantic  # Its attributes are loaded on first use, so they are not imported by name.

from relayer_sagas.base.errors import ConfigurationError
from relayer_sagas.messages.codec.values import Path

_T = TypeVar("_T")
Schema = Mapping[str, Any]

RECORDS = ("model", "dataclass", "typed-dict")
NOT_VALIDATION = ("default", "metadata", "config", "serialization", "expected", "members", "computed_fields")


def adapter_for(cls: type[_T], namespace: dict[str, Any]) -> "pydantic.TypeAdapter[_T]":
    try:
        if issubclass(cls, pydantic.BaseModel):
            cls.model_rebuild(_types_namespace=namespace)
        elif pydantic.dataclasses.is_pydantic_dataclass(cls):
            pydantic.dataclasses.rebuild_dataclass(cls, _types_namespace=namespace)
        adapter = pydantic.TypeAdapter(cls)
        adapter.rebuild(_types_namespace=namespace)
    except (pydantic.PydanticUndefinedAnnotation, pydantic.PydanticUserError) as error:
        raise ConfigurationError(
            f"The fields of {cls.__name__} cannot be stored as JSON. Each needs a type that pydantic supports and "
            f"that is defined at run time. {error.message}"
        ) from None
    return adapter


def nodes(schema: object, *, into_records: bool = True) -> Iterator[Schema]:
    if isinstance(schema, dict):
        yield schema
        if into_records or schema.get("type") not in RECORDS:
            for name, item in schema.items():
                if name in ("fields", "choices") and isinstance(item, dict):
                    item = list(item.values())  # Its keys are the application's, and may be "type" or "default".
                if name not in NOT_VALIDATION:
                    yield from nodes(item, into_records=into_records)
    elif isinstance(schema, list | tuple):
        for item in schema:
            yield from nodes(item, into_records=into_records)


def records(schema: Schema) -> Iterator[Schema]:
    return (node for node in nodes(schema) if node.get("type") in RECORDS)


def fields_of(record: Schema) -> Iterable[tuple[str, Schema]]:
    if record.get("root_model"):
        return ()
    while "fields" not in record or record["type"] == "dataclass":
        if "schema" not in record:
            return ()
        record = record["schema"]
    fields = record["fields"]
    return fields.items() if isinstance(fields, dict) else [(field["name"], field) for field in fields]


def read_paths(record: Schema, name: str, field: Schema) -> list[Path]:
    """Every place in a JSON object where validation looks for this field."""
    config, alias = record.get("config", {}), field.get("validation_alias")
    if alias is None or config.get("validate_by_alias") is False:
        return [(name,)]
    choices = [[alias]] if isinstance(alias, str) else alias if isinstance(alias[0], list) else [alias]
    by_name = config.get("populate_by_name") or config.get("validate_by_name")
    return [tuple(choice) for choice in choices] + ([(name,)] if by_name else [])


def kinds_in(schema: Schema, *, into_records: bool = True) -> set[object]:
    return {node.get("type") for node in nodes(schema, into_records=into_records)}


def definitions_in(schema: Schema) -> dict[str, Schema]:
    return {node["ref"]: node for node in nodes(schema) if "ref" in node}


def post_init_of(record: Schema) -> Any:
    """The application's `model_post_init` or `__post_init__`, or `None`."""
    if not (name := record.get("post_init")):
        return None
    method = getattr(record["cls"], "__post_init__" if name is True else name)
    return None if getattr(method, "__name__", "") == "init_private_attributes" else method

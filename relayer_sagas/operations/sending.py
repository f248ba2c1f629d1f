"""Sending a message that an operator has written as JSON."""

import json
from collections.abc import Mapping
from dataclasses import fields, is_dataclass
from typing import Any

from pydantic_core import to_json

from relayer_sagas.app.wiring import Wiring
from relayer_sagas.base.errors import DecodeError, MessageError
from relayer_sagas.delivery.effects import write_set
from relayer_sagas.messages.declare import MessageType
from relayer_sagas.storage.slot import transaction_on


def send(wiring: Wiring, type: str, body: str | bytes | Mapping[str, Any], options: dict[str, Any]) -> str:
    environment, kind = wiring.environment, _kind(wiring, type)
    try:
        text = body.encode() if isinstance(body, str) else body if isinstance(body, bytes) else to_json(body)
        text = text.decode("utf-8-sig").strip().encode()  # with no seal, so that every validator is asked
        given = json.loads(text)
    except UnicodeError as error:
        raise MessageError(f"The body must be text in UTF-8: {error}.") from None
    except (ValueError, RecursionError) as error:
        raise MessageError(f"The body must be JSON, with double quotes around names and text: {error}.") from None
    _fields_given(kind.cls, kind.name, given)
    try:
        message = environment.serializer.decode(kind, text, kind.version)
    except DecodeError as error:
        raise MessageError(f"{error} Nothing was sent.") from None
    _refuse_unknown_fields(message, kind.name, given)
    outgoing = environment.router.address(message, causation_id=None, **options)
    dialect = wiring.database.dialect
    with transaction_on(wiring.database) as connection:
        due = dialect.write(connection, write_set(outgoing.effects()), dialect.given_time(), notify=True)
    environment.signals.committed(outgoing.effects(), due)
    return outgoing.envelope.id


def _kind(wiring: Wiring, name: str) -> MessageType:
    """By its name on the wire, or else its class's."""
    types = {each: kind for each, kind in wiring.environment.router.types.items() if not each.startswith("relayer.")}
    by_class = [kind for kind in types.values() if kind.cls.__name__ == name]
    if kind := types.get(name) or (by_class[0] if len(by_class) == 1 else None):
        return kind
    raise MessageError(
        f"There is no message type named {name!r:.120}. This application has: {', '.join(types) or 'none'}."
    )


def _refuse_unknown_fields(value: object, place: str, given: object) -> None:
    """At any depth. A reader ignores them, so a mistyped name would send the field's default."""
    if isinstance(value, list | tuple) and isinstance(given, list):
        inner = [(each, place, its) for each, its in zip(value, given, strict=False)]
    elif isinstance(value, dict) and isinstance(given, dict):
        inner = [(each, place, its) for each, its in zip(value.values(), given.values(), strict=False)]
    else:
        named = _fields_given(type(value), place, given).items()
        inner = [(getattr(value, name, None), f"{place}.{name}", its) for name, its in named]
    for each in inner:
        _refuse_unknown_fields(*each)


def _fields_given(cls: Any, place: str, given: object) -> dict[str, object]:
    """By attribute; none where it cannot tell which names the class takes."""
    config = getattr(cls, "model_config", None) or getattr(cls, "__pydantic_config__", {})
    if not isinstance(given, dict) or config.get("extra") == "allow" or getattr(cls, "__pydantic_root_model__", False):
        return {}
    described = getattr(cls, "__pydantic_fields__", None)
    if described is None and is_dataclass(cls):
        names = {each.name: each.name for each in fields(cls)}
    elif described is not None and all(isinstance(field.validation_alias, str | None) for field in described.values()):
        names = {field.validation_alias or name: name for name, field in described.items()}
        if config.get("populate_by_name") or config.get("validate_by_name"):
            names |= {name: name for name in described}
    else:
        return {}
    for name in given.keys() - names.keys():
        raise MessageError(
            f"{place} has no field {name!r:.120}. It has: {', '.join(names) or 'none'}. Nothing was sent."
        )
    return {names[name]: value for name, value in given.items()}

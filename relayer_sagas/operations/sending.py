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
    _refuse_unknown_fields(kind, given)
    try:
        message = environment.serializer.decode(kind, text, kind.version)
    except DecodeError as error:
        raise MessageError(f"{error} Nothing was sent.") from None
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


def _refuse_unknown_fields(kind: MessageType, given: object) -> None:
    """A reader ignores them, so a mistyped name would send the field's default."""
    cls: Any = kind.cls
    config = getattr(cls, "model_config", None) or getattr(cls, "__pydantic_config__", {})
    if not isinstance(given, dict) or config.get("extra") == "allow" or getattr(cls, "__pydantic_root_model__", False):
        return
    described = getattr(cls, "__pydantic_fields__", None)
    if described is None:
        names = [each.name for each in fields(cls)] if is_dataclass(cls) else list(given)
    elif all(isinstance(field.validation_alias, str | None) for field in described.values()):
        names = [field.validation_alias or name for name, field in described.items()]
        names += described if config.get("populate_by_name") or config.get("validate_by_name") else ()
    else:
        return
    for name in given.keys() - set(names):
        raise MessageError(
            f"{kind.name} has no field {name!r:.120}. It has: {', '.join(names) or 'none'}. Nothing was sent."
        )

"""Saying which field is at fault, without quoting a value."""

import traceback

from pydantic_core import ValidationError, to_json

from relayer_sagas.messages.codec.comparison import Change, describe
from relayer_sagas.messages.codec.json_text import without_binary
from relayer_sagas.messages.codec.schemas import Schema, fields_of, nodes, records
from relayer_sagas.messages.codec.values import Path, children, fails, redacted
from relayer_sagas.messages.codec.writer import Writer


class Problems:
    def __init__(self, name: str, schema: Schema, writer: Writer) -> None:
        self._name = name
        self._schema = schema
        self._writer = writer

    def of_send(self, value: object, fault: Exception | Change) -> str:
        if isinstance(fault, ValidationError):
            return f"it would not be read back. {self.invalid(fault, value)}"
        if isinstance(fault, Exception):
            cause = f"{type(fault).__name__}: {redacted(str(fault), value)}"
            return f"{self.where(self._unwritable(value) or self.raised_in(fault))} does not survive JSON: {cause}"
        return f"{self.where(fault[0])} {describe(*fault[1:])}"

    def _unwritable(self, value: object) -> Path:
        """Find the field that cannot be dumped, since pydantic's error does not say."""
        for name, item in children(value):
            if fails(lambda only: to_json(self._writer.dump(value, only)), {name}):
                path = [name]
                while len(path) < 8 and (inner := next(filter(_has_no_json, children(item)), None)):
                    path.append(inner[0])
                    item = inner[1]
                return tuple(path)
        return ()

    def raised_in(self, error: Exception) -> Path:
        """Find the field whose validator raised. Pydantic says so only for ValueError and AssertionError."""
        running = {frame.f_code for frame, _ in traceback.walk_tb(error.__traceback__)}
        names = {
            name: None
            for record in records(self._schema)
            for name, field in fields_of(record)
            for node in nodes(field, into_records=False)
            if getattr(node.get("function"), "__code__", None) in running
        }
        return (_Either(" or ".join(names)),) if names else ()

    def invalid(self, error: ValidationError, sent: object = None) -> str:
        errors = error.errors(include_url=False, include_input=False, include_context=False)
        lines = [
            f"{self.where(entry['loc'])}: {redacted(entry['msg'], sent)[:300].rstrip('.')}." for entry in errors[:5]
        ]
        return " ".join(lines) + (f" And {len(errors) - 5} more." if len(errors) > 5 else "")

    def where(self, path: Path) -> str:
        steps = (
            f".{step}"
            if isinstance(step, _Either) or (isinstance(step, str) and len(step) < 100 and step.isidentifier())
            else f"[{step!a:.100}]"
            for step in path[:20]
        )
        return self._name + "".join(steps)


class _Either(str):
    """A step of a path that is shown as it is."""


def _has_no_json(child: tuple[object, object]) -> bool:
    return fails(lambda: to_json(without_binary(child[1])))

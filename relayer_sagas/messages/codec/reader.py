"""Reading a body."""

import json
from typing import Any

from pydantic_core import ValidationError

from relayer_sagas.messages.codec.decimals import DecimalQuoter
from relayer_sagas.messages.codec.json_text import BINARY, has_marks, is_binary, read_binary
from relayer_sagas.messages.codec.rules import REVIEW, Review
from relayer_sagas.messages.codec.schemas import Schema
from relayer_sagas.messages.codec.unset import UnsetFields
from relayer_sagas.messages.codec.validators import Validators


class Reader:
    def __init__(self, schema: Schema, validator: Any, unset: UnsetFields) -> None:
        validators = Validators(schema, validator)
        self.has_rules = validators.has_rules
        *self._first_validators, self._validator = validators.in_turn
        self._decimals = DecimalQuoter(schema)
        self._unset = unset

    def read(self, body: bytes, review: Review | None = None) -> tuple[Any, bool]:
        """The value, and whether a default took the place of something that was read. Raises what validation does."""
        if not self.has_rules:
            return self._read(body, None)
        token = REVIEW.set(review)  # Also to None: a validator may be reading another message.
        try:
            return self._read(body, review)
        finally:
            REVIEW.reset(token)

    def _read(self, body: bytes, review: Review | None) -> tuple[Any, bool]:
        quoted = self._decimals.quote(body) if self._decimals.is_needed else body
        for validator in self._first_validators:
            try:
                value = _validated(validator, quoted, review)
                break
            except ValidationError:
                continue
        else:
            value = _validated(self._validator, quoted, review)
        return value, has_marks(body) and self._unset.restore(value, body)


def _validated(validator: Any, body: bytes, review: Review | None) -> Any:
    if review:
        review.start_again()
    try:
        return validator.validate_json(body)
    except ValidationError as error:
        if BINARY.encode() not in body or not _only_binary_is_wrong(error):
            raise
    if review:
        review.start_again()
    # JSON input cannot give pydantic such bytes. Python input can, but it reads dates from text only when lax.
    return validator.validate_python(json.loads(body, object_hook=read_binary), strict=False)


def _only_binary_is_wrong(error: ValidationError) -> bool:
    """Whether every field that failed holds binary data. The other members of a union fail beside it."""
    errors = error.errors(include_url=False, include_context=False)
    return {entry["loc"][:1] for entry in errors} == {entry["loc"][:1] for entry in errors if is_binary(entry["input"])}

"""Turning a pydantic model or a dataclass into JSON and back, exactly or not at all.

Pydantic writes the body. Unless its types prove that it will arrive as it is, the body is read back and compared with
what was sent. So no rule here has to foresee a lossy type, serializer or validator: whatever would arrive changed is
refused. Where pydantic's JSON is known not to read back, a second, slower form is tried:

- A secret is written as its value.
- A field is written under the name that validation reads.
- NaN and the infinities are the strings "NaN", "Infinity" and "-Infinity".
- Bytes that are not UTF-8 are {"$base64": "..."}.
- An unset field is left out if the class would reject its default as input.

Two things travel as whitespace, which every other reader skips, even one that forbids extra fields: a mark on each
unset field, and a seal with the verdicts of the send's validators.

An aware datetime keeps its instant and its offset, not its zone's name. Private attributes are no part of a message.
"""

from collections.abc import Mapping
from typing import Any, Generic, TypeVar

_T = TypeVar("_T")


class Codec(Generic[_T]):
    """Writes and reads the bodies of one class. `namespace` holds local names that its annotations use."""

    def __init__(self, cls: type[_T], namespace: Mapping[str, Any] | None = None) -> None:
        from relayer_sagas.messages.codec.carrier import Carrier  # Importing the library does not pay for it.

        self.cls = cls
        self._carrier = Carrier(cls, namespace or {})

    def encode(self, value: _T) -> bytes:
        """Return JSON that decodes to this very value, or raise `MessageError` naming the field that would not."""
        return self._carrier.encode(value)

    def decode(self, body: bytes, *, lifted_from: bytes | None = None) -> _T:
        """Return the value that a body holds, or raise `DecodeError` naming the field that does not fit.

        `lifted_from` is the stored body from which upcasters made this one.
        """
        value: _T = self._carrier.decode(body, lifted_from)
        return value

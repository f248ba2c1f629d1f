"""Lifting bodies that older code wrote to the version that this code reads."""

from collections.abc import Callable
from typing import Any, TypeVar

from relayer_sagas.base.errors import ConfigurationError, DecodeError, UnknownMessageError
from relayer_sagas.messages.codec import Codec
from relayer_sagas.messages.codec.json_text import dump_json, load_json
from relayer_sagas.messages.declare import check_name, check_version

Upcaster = Callable[[dict[str, Any]], dict[str, Any]]

_T = TypeVar("_T")


class Upcasters:
    """One application's upcasters, by the name they apply to and the version they lift from."""

    def __init__(self) -> None:
        self._steps: dict[tuple[str, int], Upcaster] = {}

    def add(self, name: str, from_version: int, fn: Upcaster) -> None:
        """Register `fn` to turn a body of `from_version` into one of the next version."""
        check_name(name, '@app.upcast("orders.placed", from_version=1)')
        check_version(from_version, f"The from_version of an upcaster for {name!r}")
        if not callable(fn):
            raise ConfigurationError(f"{_decorator(name, from_version)} needs a function from dict to dict.")
        if (name, from_version) in self._steps:
            raise ConfigurationError(f"{_decorator(name, from_version)} is declared twice. Keep one of the two.")
        self._steps[name, from_version] = fn

    def decode(self, codec: Codec[_T], name: str, body: bytes, *, stored: int, current: int) -> _T:
        """Decode a body written as version `stored` with the codec of version `current`."""
        if stored == current:
            return codec.decode(body)
        if stored > current:
            raise UnknownMessageError(
                f"This {name!r} has version {stored}, but this code reads up to version {current}. "
                "Deploy the release that reads it."
            )
        for version in range(stored, current):
            if (name, version) not in self._steps:
                raise DecodeError(
                    f"This {name!r} has version {stored} and this code reads version {current}, but nothing lifts "
                    f"version {version} to {version + 1}. Add a function with {_decorator(name, version)}."
                )
        lifted = body
        for version in range(stored, current):
            lifted = self._lift(name, version, lifted)
        try:
            return codec.decode(lifted, lifted_from=body)
        except DecodeError as error:
            raise DecodeError(
                f"{error} It was lifted from version {stored}, last by {_decorator(name, current - 1)}."
            ) from error.__cause__

    def _lift(self, name: str, version: int, body: bytes) -> bytes:
        # Each step goes from bytes to bytes, so an upcaster sees the same plain JSON whether its input was stored
        # in that version or came from the step before.
        upcaster = f"The upcaster {_decorator(name, version)}"
        data = load_json(body)
        if not isinstance(data, dict):
            raise DecodeError(f"{upcaster} takes a dict, but the body is not a JSON object.")
        try:
            lifted = self._steps[name, version](data)
        except Exception as error:
            raise DecodeError(f"{upcaster} raised {type(error).__name__}: {error}") from error
        if not isinstance(lifted, dict):
            raise DecodeError(f"{upcaster} returned {type(lifted).__name__}. It must return the new body as a dict.")
        try:
            return dump_json(lifted)
        except (ValueError, RecursionError) as error:
            raise DecodeError(f"{upcaster} returned a dict that JSON cannot hold: {error}") from None


def _decorator(name: str, version: int) -> str:
    return f'@app.upcast("{name}", from_version={version})'

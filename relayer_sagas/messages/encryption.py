"""Bodies at rest. An encrypted one is stored as `MARK`, eight characters that name its key, and a Fernet token."""

from base64 import urlsafe_b64decode
from collections.abc import Sequence
from hashlib import blake2b
from typing import TYPE_CHECKING

from relayer_sagas.base.errors import ConfigurationError, DecodeError, MissingKeyError

if TYPE_CHECKING:
    from cryptography.fernet import Fernet

Keys = Sequence[str | bytes]

MARK = b"\0relayer:"
EMPTY = b"{}"  # the body of a flow's step
# In place of a key's name, before a body that is stored as it is.
_ESCAPED = MARK + b"in-clear"  # it begins with the mark by itself
_ANY_KEY = MARK + b"any-key:"  # it is empty, but a worker with no key would store what it sends in clear
STORED_EMPTY = (EMPTY, _ANY_KEY + EMPTY)
_HEAD = len(_ESCAPED)


class Encrypted(bytes):
    """A body as it was stored. It can be stored again without its key."""

    __slots__ = ()


def from_storage(stored: bytes) -> bytes:
    if not stored.startswith(MARK):
        return stored
    return stored[_HEAD:] if stored.startswith(_ESCAPED) else Encrypted(stored)


class Cipher:
    """With no keys, it stores bodies in clear."""

    def __init__(self, keys: Keys | None = None) -> None:
        fernets = {} if keys is None else _fernets(keys)
        self.head = next(iter(fernets), None)  # how all that it encrypts begins
        self._heads = frozenset(fernets)
        if fernets:
            from cryptography.fernet import InvalidToken, MultiFernet

            self._fernet, self._invalid = MultiFernet(list(fernets.values())), InvalidToken

    def encrypt(self, body: bytes) -> bytes:
        """What to store. A body that was stored under an older key is moved to the first, if it can be read."""
        if type(body) is Encrypted:
            try:
                body = self.decrypt(body)
            except (MissingKeyError, DecodeError):
                return bytes(body)
        if self.head is None:
            return _ESCAPED + body if body.startswith(MARK) else body
        return _ANY_KEY + body if body == EMPTY else self.head + self._fernet.encrypt(body)

    def decrypt(self, body: bytes) -> bytes:
        """Of what `from_storage` gave."""
        if type(body) is not Encrypted:
            return body
        head, token = body[:_HEAD], body[_HEAD:]
        if head == _ANY_KEY and self.head:
            return token
        if head not in self._heads:
            raise MissingKeyError(self._lack_of(head))
        try:
            return self._fernet.decrypt(token)
        except self._invalid:
            raise DecodeError(f"The body was changed after it was encrypted with the key {_name(head)}.") from None

    def _lack_of(self, head: bytes) -> str:
        if self.head is None:
            return "It was stored encrypted, and this application has no keys. Give it Relayer(encryption_keys=[...])."
        return (
            f"It is encrypted with the key {_name(head)}, and this application has only "
            f"{', '.join(sorted(map(_name, self._heads)))}. Add that key to encryption_keys."
        )


def _name(head: bytes) -> str:
    return ascii(head[len(MARK) :])[1:]


def _fernets(keys: Keys) -> "dict[bytes, Fernet]":
    if isinstance(keys, str | bytes) or not isinstance(keys, Sequence) or not keys:
        raise ConfigurationError("encryption_keys is a list of one or more Fernet keys, the newest first.")
    try:
        from cryptography.fernet import Fernet
    except ModuleNotFoundError:
        raise ConfigurationError(
            "encryption_keys needs cryptography: install this package with its 'encryption' extra, "
            "or run: pip install cryptography"
        ) from None
    fernets = {}
    for place, key in enumerate(keys):
        try:
            fernet, secret = Fernet(key), urlsafe_b64decode(key)
        except (TypeError, ValueError):
            raise ConfigurationError(
                f"encryption_keys[{place}] is not a Fernet key, which has 44 characters. "
                "Make one with cryptography.fernet.Fernet.generate_key()."
            ) from None
        fernets[MARK + blake2b(secret, digest_size=4, person=b"relayer key").hexdigest().encode()] = fernet
    return fernets

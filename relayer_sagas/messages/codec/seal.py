"""The tabs and spaces after a body that say how the send's validators judged it.

Each verdict is 24 bits: a rule's number, and whether the value passed. A checksum of the body and the verdicts follows,
so a body that was edited has no seal. This guards against accidents, and is no signature.
"""

from zlib import crc32

RULE_BITS = 23
Verdicts = dict[int, bool]

_VERDICT, _CHECKSUM = RULE_BITS + 1, 32
_AS_SPACE, _AS_DIGITS = bytes.maketrans(b"01", b" \t"), bytes.maketrans(b" \t", b"01")


def sealed(body: bytes, verdicts: Verdicts) -> bytes:
    if not verdicts:
        return body
    body += b"".join([_spaces(rule << 1 | passed, _VERDICT) for rule, passed in sorted(verdicts.items())])
    return body + _spaces(crc32(body), _CHECKSUM)


def verdicts_of(body: bytes) -> Verdicts:
    start, end = len(body.rstrip(b" \t")), len(body) - _CHECKSUM
    if end <= start or (end - start) % _VERDICT or body[end:] != _spaces(crc32(body[:end]), _CHECKSUM):
        return {}
    numbers = (int(body[at : at + _VERDICT].translate(_AS_DIGITS), 2) for at in range(start, end, _VERDICT))
    return {number >> 1: bool(number & 1) for number in numbers}


def unsealed(body: bytes) -> bytes:
    return body.rstrip(b" \t") if body.endswith((b" ", b"\t")) and verdicts_of(body) else body


def _spaces(number: int, width: int) -> bytes:
    return f"{number:0{width}b}".encode().translate(_AS_SPACE)

"""Stored text, made safe for a terminal."""

import re

_PASSWORDS = re.compile(r"(://[^\s:/@]*:)\S{1,256}(?=@)|((?:password|pwd)=)(?:'[^']{0,256}'|[^\s&]+)", re.IGNORECASE)


def printable(text: str) -> str:
    """One line, with whatever could steer a terminal or reorder the line spelled out as an escape."""
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def without_passwords(text: str) -> str:
    """For error text, which may quote a URL or a connection string."""
    return _PASSWORDS.sub(lambda found: f"{found[1] or found[2]}***", text)

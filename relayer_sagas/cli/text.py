"""Keeping passwords out of what is printed."""

import re

_PASSWORDS = re.compile(r"(://[^\s:/@]*:)\S{1,256}(?=@)|((?:password|pwd)=)(?:'[^']{0,256}'|[^\s&]+)", re.IGNORECASE)


def without_passwords(text: str) -> str:
    """For error text, which may quote a URL or a connection string."""
    return _PASSWORDS.sub(lambda found: f"{found[1] or found[2]}***", text)

"""Stored text, made safe to show."""

from unicodedata import category


def visible(text: str, *, keeping: str = "") -> str:
    """With whatever could steer a terminal, or hide or reorder the text around it, spelled out as an escape."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() or c in keeping or category(c) == "Zs" else ascii(c)[1:-1] for c in text)

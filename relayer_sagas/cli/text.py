"""Stored text, made safe for a terminal."""


def printable(text: str) -> str:
    """One line, with whatever could steer a terminal or reorder the line spelled out as an escape."""
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)

"""Following the savepoints that a session knows nothing of: those made on its connection, or in SQL."""

import re

_NOT_CODE = re.compile(r"--[^\n]*|/\*.*?\*/|'[^']*'|(\$\w*\$).*?\1", re.DOTALL)
_STATEMENT = re.compile(
    r"(?:^|;)\s*(?P<verb>savepoint|release|rollback(?:\s+(?:work|transaction))?\s+to)\s+(?:savepoint\s+)?"
    r'(?:["`](?P<quoted>[^"`]+)["`]|(?P<name>[\w$]+))',
    re.IGNORECASE,
)


def _mentions_one(sql: str) -> bool:
    lowered = sql.lower()
    return "savepoint" in lowered or "rollback" in lowered or "release" in lowered


class Savepoints:
    """One connection's open savepoints, each with how many effects were buffered when it began."""

    __slots__ = ("_earliest", "_open")

    def __init__(self, earliest: int = 0) -> None:
        """`earliest` effects are older than any savepoint that began before this did."""
        self._earliest = earliest
        self._open: list[tuple[str, int]] = []

    def follow(self, sql: str, buffered: int) -> int | None:
        """If these statements roll back to a savepoint, returns how many of the effects outlast that."""
        kept = None
        for found in _STATEMENT.finditer(_NOT_CODE.sub(" ", sql)) if _mentions_one(sql) else ():
            verb, name = found["verb"].lower(), found["quoted"] or found["name"].lower()
            if verb == "savepoint":
                self._open.append((name, buffered if kept is None else kept))
                continue
            while self._open and self._open[-1][0] != name:
                self._open.pop()
            if verb != "release":
                kept = self._open[-1][1] if self._open else self._earliest
            elif self._open:
                self._open.pop()
        return kept

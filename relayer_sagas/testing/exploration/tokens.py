"""Ids and timestamps in text: telling generated ones from data, and naming them so that equal states read alike."""

import re
from collections.abc import Iterable
from datetime import UTC, datetime, timedelta

_TOKEN = re.compile(
    r"([0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}|[0-9a-f]{16,}|\d{4}-\d\d-\d\d[T ]\d\d:\d\d:\d\d(?:\.\d{1,6})?)"
)
_MOST_LINES_KEPT = 50_000

Parts = list[str]  # text and tokens in turn


def _spelled(token: str) -> str:
    """One spelling for a value, whether it stands in JSON or in a column."""
    if ":" not in token:
        return token.replace("-", "")
    return f"{token[:10]} {token[11:19]}.{token[20:]:0<6}"


def skeleton(lines: Iterable[str]) -> list[str]:
    """Without any id or timestamp."""
    return sorted(_TOKEN.sub("*", line) for line in lines)


def holds_time_after(lines: Iterable[str], moment: datetime) -> bool:
    tokens = (token for line in lines for token in _TOKEN.findall(line) if ":" in token)
    return any(_spelled(token) > f"{moment:%F %T}" for token in tokens)


class Tokens:
    """Looks prove nothing: a UUID in a reply is data. A token is generated if running its step again changes it."""

    def __init__(self) -> None:
        self._generated: dict[str, tuple[str, str]] = {}  # the id that it derives from, or itself; and how
        self._data: set[str] = set()
        self._parts: dict[str, Parts] = {}
        self._began = _spelled(f"{datetime.now(UTC) - timedelta(seconds=1):%F %T}")

    def split(self, line: str) -> Parts:
        parts = self._parts.get(line)
        if parts is None:
            if len(self._parts) > _MOST_LINES_KEPT:
                self._parts.clear()
            parts = self._parts[line] = _TOKEN.split(line)
            parts[1::2] = map(_spelled, parts[1::2])
        return parts

    def found_in(self, lines: Iterable[str]) -> set[str]:
        return {token for line in lines for token in self.split(line)[1::2]}

    def unknown_in(self, lines: Iterable[str]) -> set[str]:
        return {token for token in self.found_in(lines) if token not in self._generated and token not in self._data}

    def add_data(self, tokens: Iterable[str]) -> None:
        self._data.update(tokens)

    def add_generated(self, token: str) -> None:
        token = _spelled(token)
        if token not in self._data:
            self._generated[token] = (token, "")

    def add_derived(self, token: str, source: str, how: str) -> None:
        """`token` is a function of `source`, as an idempotency key is of a message's id."""
        if generated := [part for part in self.split(source)[1::2] if part in self._generated]:
            base, earlier = self._generated[generated[0]]
            if len(generated) == 1:
                self._generated[token] = (base, f"{earlier}/{how}/{self.masked(source)}")

    def classify(self, unknown: set[str], second_run: set[str]) -> None:
        for token in unknown:
            if token not in second_run or self._is_wall_second(token):
                self.add_generated(token)
            else:
                self._data.add(token)

    def _is_wall_second(self, token: str) -> bool:
        """SQLite's CURRENT_TIMESTAMP counts whole seconds, so two runs often agree on it."""
        return token.endswith(".000000") and self._began <= token <= f"{datetime.now(UTC):%F %T}.000000"

    def masked(self, line: str) -> str:
        parts = self.split(line)[:]
        parts[1::2] = ["*" if token in self._generated else token for token in parts[1::2]]
        return "".join(parts)

    def holds_generated(self, lines: Iterable[str]) -> bool:
        return any(token in self._generated for token in self.found_in(lines))

    def bases(self, line: str) -> list[str]:
        """The generated ids and times that it holds or derives from."""
        generated = self._generated
        return [generated[token][0] for token in self.split(line)[1::2] if token in generated]

    def renamed(self, lines: list[str]) -> dict[str, str]:
        """Each line with names in place of what was generated. Ids keep their equalities, and times their order.

        Two sets of lines come out equal only if they differ by no more than such a renaming.
        """
        generated = self._generated
        times = {base for line in lines for base in self.bases(line) if ":" in base and not base.endswith(".000000")}
        names = {token: f"t{rank}" for rank, token in enumerate(sorted(times))}
        renamed = {}
        for line in sorted(lines, key=self.masked):
            parts = self.split(line)[:]
            for index in range(1, len(parts), 2):
                if parts[index] in generated:
                    base, how = generated[parts[index]]
                    name = "t" if ":" in base and base not in names else names.setdefault(base, f"#{len(names)}")
                    parts[index] = f"<{name}{how}>"
            renamed[line] = "".join(parts)
        return renamed

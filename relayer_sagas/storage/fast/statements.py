"""A statement compiled once, with the conversions that SQLAlchemy would apply to its values and its result."""

from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache
from typing import Any

from sqlalchemy import Dialect, Executable

_Reader = tuple[int, Callable[[Any], Any]]


class Compiled:
    def __init__(self, compiled: Any) -> None:
        self.sql: str = compiled.string
        self._compiled = compiled
        self._order = compiled.positiontup if compiled.positional else None
        self._escaped = compiled.escaped_bind_names
        self._fixed = {name: compiled.binds[name].value for name in compiled.bind_names.values()}
        self._writers = [(name, write) for name in self._fixed if (write := compiled._bind_processors.get(name))]
        self._readers: dict[tuple[object, ...], list[_Reader]] = {}

    def parameters(self, values: dict[str, Any]) -> Any:
        """As the driver takes them."""
        given = self._fixed | values
        for name, write in self._writers:
            given[name] = write(given[name])
        if self._order is not None:
            return tuple(map(given.__getitem__, self._order))
        return {self._escaped.get(name, name): value for name, value in given.items()} if self._escaped else given

    def readers(self, type_codes: tuple[object, ...]) -> list[_Reader]:
        """The conversions of a result whose columns have these types in the database, which a migration can change."""
        if (readers := self._readers.get(type_codes)) is None:
            dialect, described = self._compiled.dialect, zip(self._compiled._result_columns, type_codes, strict=True)
            found = (column.type._cached_result_processor(dialect, code) for column, code in described)
            readers = self._readers[type_codes] = [(index, read) for index, read in enumerate(found) if read]
        return readers


class Call:
    """One run of a statement that returns at most one row."""

    __slots__ = ("bound", "bound_by", "readers", "record", "statement", "values", "wants_record")

    def __init__(self, statement: Executable, values: dict[str, Any], *, wants_record: bool = True) -> None:
        self.statement = statement  # the same object each time, since it is looked up by identity
        self.values = values
        self.wants_record = wants_record
        self.bound: Any = None  # the values in the form of the channel `bound_by`
        self.bound_by: object = None
        self.record: Sequence[Any] = ()  # as the driver gave it
        self.readers: Iterable[_Reader] = ()

    def read(self, start: int = 0, stop: int | None = None) -> list[Any]:
        """Those columns of the row, converted."""
        record = list(self.record[:stop])
        for index, read in self.readers:
            if start <= index < len(record):
                record[index] = read(record[index])
        return record[start:]


@lru_cache(maxsize=2048)
def compile_once(dialect: Dialect, statement: Any) -> Compiled | None:
    """None if its text or some of its values are worked out at each run."""
    compiled = statement.compile(dialect=dialect)
    is_dynamic = compiled.post_compile_params or compiled.literal_execute_params or compiled.prefetch
    return None if is_dynamic or any(bind.callable for bind in compiled.bind_names) else Compiled(compiled)

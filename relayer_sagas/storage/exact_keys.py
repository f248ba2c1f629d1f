"""On MySQL, making a state's text key so that it tells case, accents and trailing spaces apart, as no default does."""

from typing import Any
from weakref import WeakSet

from sqlalchemy import Column, Connection, Dialect, Enum, MetaData, String, Table, TypeDecorator, event
from sqlalchemy.exc import NoReferenceError
from sqlalchemy.ext.compiler import compiles
from sqlalchemy.types import TypeEngine

from relayer_sagas.storage.compat import variants_of, with_variants
from relayer_sagas.storage.types import MYSQL

_states: WeakSet[Table] = WeakSet()


class ExactText(TypeDecorator[Any]):
    """The variant for MySQL of a key's type. It differs only in DDL."""

    impl: Any = String
    cache_ok = True

    def __init__(self, declared: TypeEngine[Any]) -> None:
        self.impl = self.declared = declared


@compiles(ExactText)
def _exact_text(element: ExactText, compiler: Any, **options: Any) -> str:
    return f"{compiler.process(element.declared, **options)} COLLATE {exact_collation(compiler.dialect)}"


def exact_collation(dialect: Dialect) -> str:
    return "utf8mb4_nopad_bin" if getattr(dialect, "is_mariadb", False) else "utf8mb4_0900_bin"


def is_exact(collation: str) -> bool:
    """`utf8mb4_bin` is not: it ignores trailing spaces."""
    return collation.lower() in ("utf8mb4_nopad_bin", "utf8mb4_0900_bin", "binary")


def watch(table: Table) -> None:
    """Of a state: have its key made exact whenever it is created on MySQL."""
    _states.add(table)
    for target in (table, table.metadata):
        if not event.contains(target, "before_create", _before_create):
            event.listen(target, "before_create", _before_create)


def apply(metadata: MetaData, dialect: Dialect) -> None:
    """To its states' keys, and to the columns that refer to them, which MySQL requires to be alike."""
    if dialect.name not in MYSQL:
        return
    for column in (column for table in metadata.tables.values() for column in table.columns):
        text, declared = text_type(column, dialect), variants_of(column.type).get(dialect.name, column.type)
        if text is not None and text.collation is None and not isinstance(declared, ExactText) and holds_key(column):
            column.type = with_variants(column.type, {dialect.name: ExactText(declared)})


def text_type(column: Column[Any], dialect: Dialect) -> String | None:
    """What it is stored as, if that is free text."""
    kind = stored_type(column.type, dialect)
    return kind if isinstance(kind, String) and not isinstance(kind, Enum) else None


def stored_type(declared: TypeEngine[Any], dialect: Dialect) -> TypeEngine[Any]:
    kind = variants_of(declared).get(dialect.name, declared)
    return stored_type(kind.load_dialect_impl(dialect), dialect) if isinstance(kind, TypeDecorator) else kind


def holds_key(column: Column[Any], seen: frozenset[Column[Any]] = frozenset()) -> bool:
    """Whether it is a state's key, or refers to one."""
    if column.primary_key and column.table in _states:
        return True
    targets = targets_of(column) - seen
    return any(holds_key(each, seen | targets) for each in targets)


def targets_of(column: Column[Any]) -> set[Column[Any]]:
    try:
        return {each.column for each in column.foreign_keys}
    except NoReferenceError:
        return set()


def _before_create(target: Table | MetaData, connection: Connection, **_: Any) -> None:
    apply(target.metadata if isinstance(target, Table) else target, connection.dialect)

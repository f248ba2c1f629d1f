"""Runs a case, gathers all that it stored and saw, and names the first differences between two runs."""

from itertools import zip_longest

UNCOMPARED_COLUMNS = {"saga_updated_at", "saga_last_delivery", "xmin"}


def create_tables(stack, case):
    def create(connection):
        case.draft.Base.metadata.create_all(connection, checkfirst=False)
        for statement in case.draft.ddl:
            connection.exec_driver_sql(statement)

    stack.transact(create)


def observe(stack, case, way=None):
    """A list of lines for each topic, from a run on emptied tables. Without a `way`, that of a plain session."""
    draft = case.draft
    tables = draft.Base.metadata.sorted_tables

    def reset(connection):
        for table in reversed(tables):
            connection.execute(table.delete())
        for statement in draft.rows:
            connection.exec_driver_sql(statement)

    stack.transact(reset)
    draft.journal.clear()
    failures = stack.deliver(case.code, case.steps, way) if way else stack.plainly(case.code, case.steps)
    stored = stack.transact(lambda connection: {f"table {table.name}": _read(connection, table) for table in tables})
    failed = [f"step {number}: {error}" for number, error in sorted(failures.items())]
    return {"failures": failed, **draft.journal.read(failures), **stored}


def first_differences(expected, actual, way):
    """The first of each sort: in failures, in what was seen, in events, in tables and so on."""
    found = {}
    for topic in {**expected, **actual}:
        if way.batch > 1 and topic.startswith("loads of"):
            continue
        for plain, library in zip_longest(expected.get(topic, ()), actual.get(topic, ()), fillvalue="(nothing)"):
            if plain != library:
                text = f"{way}: {topic}\n    plain session: {plain}\n    library:       {library}"
                found.setdefault(topic.split()[0], text)
    return list(found.values())


def _read(connection, table):
    """As the database's own text. Rollbacks use up keys that the server makes, so those count only for their order."""
    order, quote = table.info.get("order"), connection.dialect.identifier_preparer.quote
    names = [column.name for column in table.c if column.name not in UNCOMPARED_COLUMNS]
    if order:
        names.remove("id")
    spellings = {"postgresql": 'CAST("{}" AS text)', "sqlite": 'quote("{}")', "mysql": "CAST(`{}` AS BINARY)"}
    as_text = spellings[connection.dialect.name]
    qualified = ", ".join(f"{quote(table.name)}.{name}" for name in order or ["id"])
    query = f"SELECT {', '.join(map(as_text.format, names))} FROM {quote(table.name)} ORDER BY {qualified}"
    rows = [dict(zip(names, row, strict=True)) for row in connection.exec_driver_sql(query)]
    return [
        f"row {row.get('id', index)}: {name} = {value!r}"
        for index, row in enumerate(rows)
        for name, value in row.items()
    ]

"""`Operations` for either API, and a search of all that the library stores."""

from sqlalchemy import select

from relayer_sagas.operations import AsyncOperations, Operations
from relayer_sagas.storage.tables import tables_in


def operations_of(app):
    """For an application from `tests.support.apps`."""
    return app.blocking(AsyncOperations(app.real)) if app.is_async else Operations(app)


def holding(app, text):
    """Each of the library's columns in which some row has this text, as `table.column`."""
    found = set()
    with app.session() as session:
        for table in tables_in(None).metadata.tables.values():
            for row in session.execute(select(table)).mappings():
                found |= {f"{table.name}.{name}" for name, value in row.items() if text in str(value)}
    return {each.removeprefix("relayer_") for each in found}

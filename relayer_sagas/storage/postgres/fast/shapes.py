"""A row's statement on PostgreSQL. An UPDATE that matches no row fails, so that a COMMIT may be sent behind it."""

from typing import Any

from sqlalchemy import Executable, Insert, Integer, Text, Update, case, cast, func, literal_column, select

from relayer_sagas.storage.fast.rows import Shape

# PostgreSQL has no function that raises, but quotes a text that is no number.
STALE = "relayer_sagas: another transaction changed this state first"


class GuardedShape(Shape):
    as_column: Any = None  # the same write as a column of another query, unless it returns something

    def finish_insert(self, statement: Insert) -> Executable:
        if not self.returned:
            saved = statement.returning(literal_column("1")).cte("relayer_saved")
            self.as_column = select(func.count()).select_from(saved).scalar_subquery()
        return super().finish_insert(statement)

    def finish_update(self, statement: Update) -> Executable:
        saved = statement.returning(literal_column("1")).cte("relayer_saved")
        outcome = case((func.count() == literal_column("1"), literal_column("'1'")), else_=literal_column(f"'{STALE}'"))
        guard = select(cast(cast(outcome, Text), Integer)).select_from(saved)
        self.as_column = guard.scalar_subquery()
        return guard

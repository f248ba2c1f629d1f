"""The `rows` fixture. Each rule runs through a plain `Session` too, which proves the value that it expects."""

import contextlib

import pytest
from sqlalchemy import Integer, make_url
from sqlalchemy.orm import DeclarativeBase, Session, mapped_column

from relayer_sagas import SagaState
from tests.sagas.ordinary_rows.stack import Code, Stack, Step, Way

WAYS = {"plain": None, "unbatched": Way(), "batched": Way(32)}

unbatched = pytest.mark.parametrize("rows", ["plain", "unbatched"], indirect=True)
batched = pytest.mark.parametrize("rows", ["plain", "batched"], indirect=True)


def nothing(state, ctx):
    pass


def setting(**values):
    def change(state, ctx):
        for name, value in values.items():
            setattr(state, name, value)

    return change


class Rows:
    """One state class, whose table is `states`, on PostgreSQL."""

    def __init__(self, url, way, exits):
        class Base(DeclarativeBase):
            pass

        self.Base = Base
        self._url, self._way, self._exits = make_url(url), way, exits
        self._has_tables = False
        self.connect()

    def connect(self, **query):
        self._stack = self._exits.enter_context(Stack(self._url.update_query_dict(query), "psycopg"))

    def state(self, **body):
        key = mapped_column(Integer, primary_key=True, autoincrement=False)
        self.State = type("State", (SagaState, self.Base), {"__tablename__": "states", "id": key, **body})
        return self.State

    def sql(self, statement):
        """The first column of what it returns."""

        def run(connection):
            if not self._has_tables:
                self.Base.metadata.create_all(connection, checkfirst=False)
                self._has_tables = True
            result = connection.exec_driver_sql(statement)
            return result.scalars().all() if result.returns_rows else None

        return self._stack.transact(run)

    def given(self, *keys, **sql_values):
        """Sagas that have already started."""
        rows = ", ".join(f"({', '.join(map(str, [key, *sql_values.values()]))})" for key in keys)
        self.sql(f"INSERT INTO states ({', '.join(['id', *sql_values])}) VALUES {rows}")

    def stored(self, expression):
        return self.sql(f"SELECT {expression} FROM states ORDER BY id")

    def run(self, *changes, session_class=Session, before_dispatch=None):
        """Each change is a key and a function of `(state, ctx)`. Returns the errors' class names by position."""
        self.sql("SELECT 1")
        code = Code(
            self.State,
            lambda step: self.State(id=step.key),
            lambda state, step, ctx: changes[step.number][1](state, ctx),
            session_class,
            before_dispatch=before_dispatch,
        )
        steps = [Step(key, number) for number, (key, _) in enumerate(changes)]
        return self._stack.deliver(code, steps, self._way) if self._way else self._stack.plainly(code, steps)

    def each(self, keys, change, **options):
        return self.run(*((key, change) for key in keys), **options)

    def assign(self, name, *values):
        """The first value for key 1, the second for key 2, and so on."""
        return self.run(*((key, setting(**{name: value})) for key, value in enumerate(values, 1)))


@pytest.fixture
def rows(request, postgres_url):
    with contextlib.ExitStack() as exits:
        yield Rows(postgres_url, WAYS[request.param], exits)

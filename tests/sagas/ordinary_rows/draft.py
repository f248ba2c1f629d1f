"""A model in the making, to which features add columns, listeners, SQL and things for a transition to do."""

from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass

from sqlalchemy import Integer, String
from sqlalchemy.orm import DeclarativeBase, Session, mapped_column

from relayer_sagas import SagaState
from tests.sagas.ordinary_rows.journal import Journal

KEYS = range(1, 6)
FEATURES = {}


@dataclass(frozen=True)
class Feature:
    name: str
    add: Callable
    group: str
    needs_postgres: bool


def feature(group, *, needs_postgres=False):
    """Registers a function of a `Draft`."""

    def register(add):
        FEATURES[add.__name__] = Feature(add.__name__, add, group, needs_postgres)
        return add

    return register


@dataclass
class Action:
    text: str
    run: Callable  # (state, ctx); what it returns is compared


@dataclass
class Sql:
    """A SQL expression as a column's value."""

    expression: object

    def __repr__(self):
        return f"SQL({self.expression.compile(compile_kwargs={'literal_binds': True})})"


def fresh(value):
    return value.expression if isinstance(value, Sql) else deepcopy(value)


class Draft:
    def __init__(self, random, driver):
        class Base(DeclarativeBase):
            pass

        class Audit(Base):
            """Written by triggers and listeners."""

            __tablename__ = "audit"
            __table_args__ = ({"info": {"order": ["state_id", "id"]}},)
            id = mapped_column(Integer, primary_key=True)
            state_id = mapped_column(Integer)
            what = mapped_column(String)

        self.random = random
        self.is_postgres = "pg" in driver
        self.is_mysql = "my" in driver
        self.journal = Journal()
        self.Base, self.Audit, self.State = Base, Audit, None
        self.mixin = SagaState
        self.body = {
            "__tablename__": "states",
            "__mapper_args__": {},
            "id": mapped_column(Integer, primary_key=True, autoincrement=False),
            "total": mapped_column(Integer, nullable=False),
        }
        self.values = {}  # what a script may assign, by attribute
        self.doubtful = {}  # values that may be refused, which it assigns less often
        self.shown = ["total"]  # what a transition reads of a stored state
        self.actions = []  # functions of a key and a unique tag, which return an `Action`
        self.subclasses = []
        self.ddl = []
        self.rows = []  # SQL for the rows that each run starts with
        self.session_class = Session
        self.session_options = {}
        self._later = []

    def column(self, name, column_type, values, *args, doubtful=(), **options):
        self.body[name] = mapped_column(column_type, *args, **options)
        self.shown.append(name)
        if values:
            self.values[name], self.doubtful[name] = values, doubtful

    def action(self, make):
        self.actions.append(make)
        return make

    def once_mapped(self, function):
        self._later.append(function)

    def own_session_class(self):
        """A class on which to listen."""
        if self.session_class is Session:
            self.session_class = type("OwnSession", (Session,), {})
        return self.session_class

    def other_key(self, key):
        return self.random.choice([other for other in KEYS if other != key])

    def map(self):
        self.State = type("State", (self.mixin, self.Base), self.body)
        for function in self._later:
            function(self.State)
        self.Base.registry.configure()

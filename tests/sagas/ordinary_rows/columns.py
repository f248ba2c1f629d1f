"""Features that add a column: its type, its defaults, and values that are awkward beside each other."""

import enum
import json
from datetime import UTC, date, datetime, time, timedelta, timezone
from decimal import Decimal
from uuid import UUID

import sqlalchemy as sa
from sqlalchemy.dialects import postgresql
from sqlalchemy.orm.attributes import flag_modified

from tests.sagas.ordinary_rows.draft import Action, Sql, feature

NOON = datetime(2030, 1, 2, 12, tzinfo=UTC)
NAIVE = NOON.replace(tzinfo=None)
EAST = NOON.replace(tzinfo=timezone(timedelta(hours=5)))


class Payment(enum.Enum):
    OPEN = "o"
    PAID = "p"


class Colour(enum.StrEnum):
    RED = "red"
    BLUE = "blue"


class Rank(enum.IntEnum):
    FIRST = 1


class Cents(sa.TypeDecorator):
    impl = sa.Integer
    cache_ok = True

    def process_bind_param(self, value, dialect):
        if value is not None and value < 0:
            raise ValueError("negative")
        return None if value is None else int(value * 100)

    def process_result_value(self, value, dialect):
        return None if value is None else Decimal(value) / 100


class Shouted(sa.TypeDecorator):
    impl = sa.String
    cache_ok = True

    def bind_expression(self, value):
        return sa.func.upper(value)

    def column_expression(self, column):
        return sa.func.lower(column)


class JsonText(sa.TypeDecorator):
    """It stores None as text."""

    impl = sa.Text
    cache_ok = True

    def process_bind_param(self, value, dialect):
        return json.dumps(value)

    def process_result_value(self, value, dialect):
        return value and json.loads(value)


@feature("type")
def datetimes(draft):
    draft.column("aware", sa.DateTime(timezone=True), [NAIVE, NAIVE + timedelta(microseconds=1), EAST, NOON, None])
    draft.column("naive", sa.DateTime, [NAIVE, NAIVE + timedelta(days=1), None], doubtful=[EAST, date(2030, 5, 6)])


@feature("type")
def dates_and_intervals(draft):
    draft.column("day", sa.Date, [date(2030, 1, 2), date.max, NAIVE, None], doubtful=[EAST])
    draft.column("clock", sa.Time, [time(1, 2, 3, 4), time(0), None])
    draft.column("span", sa.Interval, [timedelta(days=40, microseconds=1), timedelta(hours=-1), timedelta(0), None])


@feature("type")
def non_native_enums(draft):
    kind = sa.Enum(Payment, native_enum=False)
    draft.column("payment", kind, [*Payment, "OPEN", "PAID_PARTLY", None], doubtful=[Colour.RED])
    draft.column("word", sa.Enum("yes", "no", native_enum=False), ["yes", "no", None], doubtful=["yes!"])


@feature("type")
def native_enums(draft):
    draft.column("colour", sa.Enum(Colour, name="colour"), [*Colour, "RED", None], doubtful=["GREEN"])


@feature("type")
def strings(draft):
    values = ["", "abc", "NULL", '{a,"b"}\\', "é 100%", Colour.RED, Colour.BLUE, Payment.OPEN, None]
    draft.column("name", sa.String(8), values, doubtful=["far too long", "padded      ", "a\0b", 7])


@feature("type")
def chars(draft):
    draft.column("code", sa.CHAR(4), ["a", "ab  ", "abcd", None], doubtful=["abcde", "abcd  "])


@feature("type")
def numerics(draft):
    values = [Decimal("0.10"), Decimal("1.005"), 0, 0.5, 2.675, None]
    draft.column("price", sa.Numeric(6, 2), values, doubtful=[Decimal("1e6"), Decimal("NaN")])
    draft.column("exact", sa.Numeric, [Decimal("0.12345678901234567890123"), 0.1 + 0.2, 3, None])


@feature("type")
def floats(draft):
    kind = draft.random.choice([sa.Float, sa.Double, sa.Float(24), sa.REAL])
    draft.column("ratio", kind, [0, 0.5, 0.1, 2**53 + 1, Decimal("0.3"), float("inf"), None], doubtful=[1e300])


@feature("type")
def integers_and_booleans(draft):
    draft.column("small", sa.SmallInteger, [0, -7, 2.5, 3.5, Rank.FIRST, None], doubtful=[40_000, True, "12"])
    draft.column("big", sa.BigInteger, [1, 2**62 + 1, 2.0, None])
    draft.column("flag", sa.Boolean, [True, False, 1, None], doubtful=[2])


@feature("type")
def uuids(draft):
    draft.column("token", sa.Uuid, [UUID(int=7), UUID(int=2**127), None], doubtful=[str(UUID(int=8))])
    draft.column("token_text", sa.Uuid(as_uuid=False), [str(UUID(int=171)).upper(), str(UUID(int=9)), None])


@feature("type")
def binaries(draft):
    draft.column("raw", sa.LargeBinary, [b"", b"\x00\xff", bytearray(b"\\x41"), None], doubtful=["text"])


@feature("type")
def json_values(draft):
    kinds = [sa.JSON(), sa.JSON(none_as_null=True), *[postgresql.JSONB()] * draft.is_postgres]
    values = [{"b": 1, "a": [None]}, {"a": [None], "b": True}, {"b": 2}, [], [[1], [2]], "text", 0, None]
    draft.column("extras", draft.random.choice(kinds), [*values, Sql(sa.null())], doubtful=[{"a": {1}}])


@feature("type")
def json_edited_in_place(draft):
    draft.column("notes", sa.JSON, [{"seen": []}, {"seen": ["x"]}])

    @draft.action
    def edit(key, tag):
        def run(state, ctx):
            if state.notes is None:
                state.notes = {"seen": []}
            state.notes["seen"].append(tag)
            if ctx.is_plain:
                flag_modified(state, "notes")

        return Action(f"notes['seen'].append({tag!r})", run)


@feature("type", needs_postgres=True)
def arrays(draft):
    draft.column("tags", postgresql.ARRAY(sa.String(3)), [[], ["a", None], ["b", "c,d"], None], doubtful=[["long"]])
    draft.column("grid", sa.ARRAY(sa.Integer), [[1], [2, 3], [[1, 2], [3, 4]], None])


@feature("type")
def variants(draft):
    kind = sa.String(20).with_variant(sa.String(3), draft.random.choice(["postgresql", "sqlite"]))
    draft.column("short", kind, ["a", "abc", None], doubtful=["abcdef"])
    draft.column("amount", sa.Integer().with_variant(sa.Numeric(8, 2), "postgresql"), [1, 2.25, None])


@feature("type")
def type_decorators(draft):
    draft.column("cents", Cents, [Decimal("1.25"), 3, None], doubtful=[-1])
    draft.column("shout", Shouted, ["Hush", "quiet", None])
    draft.column("blob", JsonText, [{"a": 1}, [2], None])


@feature("type")
def sql_values(draft):
    draft.column("computed_text", sa.String, ["plain", Sql(sa.func.lower("ABC")), Sql(sa.null()), None])

    @draft.action
    def increment(key, tag):
        def run(state, ctx):
            state.total = sa.func.abs(-3) if ctx.is_new else draft.State.total + 3

        return Action("total = SQL(total + 3)", run)


@feature("type")
def unique_column(draft):
    draft.column("seat", sa.Integer, [1, 2, 3, 4, None, None], unique=True)


@feature("type")
def check_constraint(draft):
    draft.column("stock", sa.Integer, [0, 5, None], sa.CheckConstraint("stock >= 0"), doubtful=[-1])


@feature("default")
def scalar_default(draft):
    draft.column("step", sa.String, ["packed", "", None], default="new")


@feature("default")
def callable_default(draft):
    draft.column("made", sa.Integer, [0, 4, None], default=lambda: 41)
    draft.column("basket", sa.JSON, [["x"], None], default=list)


@feature("default")
def context_sensitive_default(draft):
    def tenfold(context):
        return context.get_current_parameters()["id"] * 10

    def guarded(context):
        return context.get_current_parameters()["id"] if context else -1

    draft.column("derived", sa.Integer, [1, None], default=draft.random.choice([tenfold, guarded]))


@feature("default")
def sql_default(draft):
    draft.column("lowered", sa.String, ["given", None], default=sa.func.lower("SQL"))


@feature("default")
def server_default(draft):
    draft.column("region", sa.String, ["south", None], server_default="north")
    draft.body["__mapper_args__"]["eager_defaults"] = draft.random.choice([True, False, "auto"])


@feature("default")
def database_only_default(draft):
    draft.column("legacy", sa.String, ["given", None])
    draft.ddl += ["ALTER TABLE states DROP COLUMN legacy", "ALTER TABLE states ADD legacy varchar(255) DEFAULT 'old'"]


@feature("default")
def none_is_a_value(draft):
    draft.column("choice", sa.String().evaluates_none(), ["given", None], default="default")


@feature("default")
def onupdate(draft):
    def new_total(context):
        return context.get_current_parameters().get("total", -1)

    update = draft.random.choice([7, lambda: 8, new_total, sa.text("coalesce(touches, 0) + 1")])
    draft.column("touches", sa.Integer, [100, None], onupdate=update)

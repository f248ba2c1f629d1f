"""What is stored is what a plain `Session` stores: values, defaults, and nothing that did not change."""

import enum
import json
from datetime import UTC, datetime, timedelta, timezone
from decimal import Decimal

from sqlalchemy import JSON, DateTime, Enum, Float, Integer, Numeric, String, TypeDecorator, event, text
from sqlalchemy.dialects.postgresql import JSONB
from sqlalchemy.orm import Session, mapped_column, validates

from tests.sagas.ordinary_rows.rows import batched, nothing, setting, unbatched

NAIVE_NOON = datetime(2030, 1, 2, 12, tzinfo=UTC).replace(tzinfo=None)
EASTERN_NOON = NAIVE_NOON.replace(tzinfo=timezone(timedelta(hours=5)))
LONG_NUMBER = '{"rate": 0.12345678901234567890123}'


class Payment(enum.Enum):
    OPEN = 1
    PAID = 2


class Colour(enum.StrEnum):
    RED = "red"


class JsonText(TypeDecorator):
    impl = String
    cache_ok = True

    def process_bind_param(self, value, dialect):
        return json.dumps(value)


@batched
def test_an_aware_datetime_keeps_its_offset_beside_a_naive_one(rows):
    rows.state(at=mapped_column(DateTime(timezone=True)))
    rows.given(1, 2, 3)
    assert rows.assign("at", NAIVE_NOON, EASTERN_NOON, NAIVE_NOON) == {}
    assert rows.stored("at")[1] == EASTERN_NOON


@batched
def test_a_new_states_aware_datetime_keeps_its_offset_beside_a_naive_one(rows):
    rows.state(at=mapped_column(DateTime(timezone=True)))
    assert rows.assign("at", NAIVE_NOON, EASTERN_NOON, NAIVE_NOON) == {}
    assert rows.stored("at")[1] == EASTERN_NOON


@batched
def test_members_of_two_enums_each_store_their_own_text(rows):
    rows.state(word=mapped_column(String))
    rows.given(1, 2)
    assert rows.assign("word", Colour.RED, Payment.OPEN) == {}
    assert rows.stored("word") == ["red", "OPEN"]


@batched
def test_integers_beside_floats_cost_no_reruns(rows):
    rows.state(ratio=mapped_column(Float))
    rows.given(*range(16))
    runs = []

    def change(state, ctx):
        runs.append(state.id)
        state.ratio = 0.5 if state.id % 2 else 0

    assert rows.each(range(16), change) == {}
    assert rows.stored("ratio") == [0, 0.5] * 8
    assert runs == list(range(16))


@batched
def test_text_that_is_too_long_for_a_non_native_enum_is_refused_and_not_cut(rows):
    rows.state(payment=mapped_column(Enum(Payment, native_enum=False)))
    rows.given(1, 2)
    assert rows.assign("payment", Payment.OPEN, "PAID_PARTLY") == {1: "DataError"}
    assert rows.stored("payment") == ["OPEN", None]


@batched
def test_a_non_native_enum_whose_column_was_widened_stores_the_whole_text(rows):
    rows.state(payment=mapped_column(Enum(Payment, native_enum=False)))
    rows.sql("ALTER TABLE states ALTER payment TYPE varchar(20)")
    assert rows.assign("payment", Payment.OPEN, "PAID_PARTLY") == {}
    assert rows.stored("payment") == ["OPEN", "PAID_PARTLY"]


@batched
def test_a_number_is_rounded_by_its_column_and_not_by_its_mapped_type(rows):
    rows.state(price=mapped_column(Numeric(6, 2)))
    rows.sql("ALTER TABLE states ALTER price TYPE numeric(8, 4)")
    assert rows.assign("price", Decimal("1.2345"), Decimal("2.3456")) == {}
    assert rows.stored("price") == [Decimal("1.2345"), Decimal("2.3456")]


@batched
def test_a_float_is_rounded_by_its_column_and_not_by_its_mapped_type(rows):
    rows.state(ratio=mapped_column(Float(24)))
    rows.sql("ALTER TABLE states ALTER ratio TYPE double precision")
    assert rows.assign("ratio", 0.1, 0.2) == {}
    assert rows.stored("ratio") == [0.1, 0.2]


@unbatched
def test_a_value_that_the_driver_refuses_fails_with_the_drivers_error(rows):
    rows.state(extras=mapped_column(JSON))
    assert rows.assign("extras", {"not json": {1}}) == {0: "TypeError"}


@unbatched
def test_a_table_with_a_rule_can_be_written(rows):
    rows.state(total=mapped_column(Integer))
    rows.sql("CREATE TABLE audit (total integer)")
    for change in ("INSERT", "UPDATE"):
        rows.sql(f"CREATE RULE on_{change} AS ON {change} TO states DO ALSO INSERT INTO audit VALUES (NEW.total)")
    assert rows.run((1, setting(total=1)), (1, setting(total=2))) == {}
    assert rows.stored("total") == [2]


@unbatched
def test_a_default_passes_no_validator(rows):
    rows.state(fee=mapped_column(Integer, default=500), cents=validates("fee")(lambda state, name, fee: fee * 100))
    assert rows.each([1], nothing) == {}
    assert rows.stored("fee") == [500]


@unbatched
def test_a_default_passes_no_attribute_listener(rows):
    state, seen = rows.state(step=mapped_column(String, default=lambda: "new")), []
    event.listen(state.step, "set", lambda state, value, old, initiator: seen.append(value))
    assert rows.each([1], nothing) == {}
    assert seen == []


@unbatched
def test_before_insert_can_fill_a_column_that_has_a_default(rows):
    @event.listens_for(rows.state(slug=mapped_column(String, default="default")), "before_insert")
    def fill(mapper, connection, state):
        state.slug = state.slug or "filled"

    assert rows.each([1], nothing) == {}
    assert rows.stored("slug") == ["filled"]


@unbatched
def test_before_flush_can_fill_a_column_that_has_a_default(rows):
    class Filling(Session):
        pass

    @event.listens_for(Filling, "before_flush")
    def fill(session, context, instances):
        for state in session.new:
            state.slug = state.slug or "filled"

    rows.state(slug=mapped_column(String, default="default"))
    assert rows.each([1], nothing, session_class=Filling) == {}
    assert rows.stored("slug") == ["filled"]


@unbatched
def test_a_default_that_takes_a_context_is_given_the_inserts(rows):
    def tenfold(context):
        return context.get_current_parameters()["total"] * 10 if context else -1

    rows.state(total=mapped_column(Integer), derived=mapped_column(Integer, default=tenfold))
    assert rows.assign("total", 4) == {}
    assert rows.stored("derived") == [40]


@unbatched
def test_an_explicit_none_is_inserted_as_null_despite_a_default_in_the_database(rows):
    rows.state(region=mapped_column(String))
    rows.sql("ALTER TABLE states ALTER region SET DEFAULT 'north'")
    assert rows.assign("region", None) == {}
    assert rows.stored("region") == [None]


@batched
def test_an_unset_column_is_inserted_as_null_despite_a_default_in_the_database(rows):
    rows.state(region=mapped_column(String))
    rows.sql("ALTER TABLE states ALTER region SET DEFAULT 'north'")
    assert rows.each([1, 2], nothing) == {}
    assert rows.stored("region") == [None, None]


@unbatched
def test_an_unset_column_is_inserted_through_its_type(rows):
    rows.state(extras=mapped_column(JsonText))
    assert rows.each([1], nothing) == {}
    assert rows.stored("extras") == ["null"]


@unbatched
def test_reading_a_deferred_json_column_does_not_rewrite_it(rows):
    rows.state(rates=mapped_column(JSONB, deferred=True))
    rows.given(1, rates=f"'{LONG_NUMBER}'")
    assert rows.each([1], lambda state, ctx: state.rates) == {}
    assert rows.stored("rates::text") == [LONG_NUMBER]


@unbatched
def test_refreshing_a_state_does_not_rewrite_its_json(rows):
    rows.state(rates=mapped_column(JSONB))
    rows.given(1, rates=f"'{LONG_NUMBER}'")
    assert rows.each([1], lambda state, ctx: ctx.session.refresh(state)) == {}
    assert rows.stored("rates::text") == [LONG_NUMBER]


@unbatched
def test_reading_json_that_the_server_made_does_not_rewrite_it(rows):
    def flush_and_read(state, ctx):
        ctx.session.flush()
        return state.rates

    rows.state(rates=mapped_column(JSONB, server_default=LONG_NUMBER), __mapper_args__={"eager_defaults": False})
    assert rows.each([1], flush_and_read) == {}
    assert rows.stored("rates::text") == [LONG_NUMBER]


@unbatched
def test_assigning_an_equal_json_value_writes_nothing(rows):
    rows.state(extras=mapped_column(JSON))
    rows.given(1, extras="""'{"a":   1}'""")
    assert rows.assign("extras", {"a": 1}) == {}
    assert rows.stored("extras::text") == ['{"a":   1}']


@unbatched
def test_a_reloaded_json_value_does_not_undo_an_update_in_sql(rows):
    def change(state, ctx):
        assert state.rates == {}
        ctx.session.connection().execute(text("""UPDATE states SET rates = '{"new": 1}'"""))

    rows.state(rates=mapped_column(JSONB, deferred=True))
    rows.given(1, rates="'{}'")
    assert rows.each([1], change) == {}
    assert rows.stored("rates") == [{"new": 1}]


@unbatched
def test_a_change_to_an_expired_state_is_one_update(rows):
    def change(state, ctx):
        ctx.session.expire(state)
        state.total = 1

    rows.state(total=mapped_column(Integer))
    rows.given(1)
    assert rows.each([1], change) == {}
    assert rows.stored("saga_version") == [2]

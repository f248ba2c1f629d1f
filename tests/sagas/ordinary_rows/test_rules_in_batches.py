"""A delivery in a batch finds what it would have found had those before it committed."""

import pytest
from sqlalchemy import ForeignKey, Integer, String, event, func, select, text
from sqlalchemy.orm import Session, column_property, mapped_column, object_session, relationship, with_loader_criteria

from tests.sagas.ordinary_rows.rows import batched, nothing, setting

TAKEN = text("SELECT count(*) FROM states WHERE seat = 12")


def seats_after(rows, count_taken):
    """Only the second delivery asks, so nothing but that tells the library that the first must be written."""

    def take_if_free(state, ctx):
        if not count_taken(state, ctx):
            state.seat = 12

    rows.given(1, 2)
    assert rows.run((1, setting(seat=12)), (2, take_if_free)) == {}
    return rows.stored("seat")


@batched
def test_a_read_on_the_sessions_connection_sees_the_deliveries_before(rows):
    rows.state(seat=mapped_column(Integer))
    assert seats_after(rows, lambda state, ctx: ctx.session.connection().scalar(TAKEN)) == [12, None]


@batched
def test_a_read_through_the_states_own_session_sees_the_deliveries_before(rows):
    rows.state(seat=mapped_column(Integer))
    assert seats_after(rows, lambda state, ctx: object_session(state).connection().scalar(TAKEN)) == [12, None]


@batched
def test_a_query_without_autoflush_sees_the_deliveries_before(rows):
    def count(state, ctx):
        with ctx.session.no_autoflush:
            return ctx.session.scalar(TAKEN)

    rows.state(seat=mapped_column(Integer))
    assert seats_after(rows, count) == [12, None]


@batched
def test_a_column_property_sees_the_deliveries_before(rows):
    state = rows.state(seat=mapped_column(Integer))
    others = state.__table__.alias()
    state.taken = column_property(select(func.count()).where(others.c.seat == 12).scalar_subquery())
    assert seats_after(rows, lambda state, ctx: state.taken) == [12, None]


@batched
def test_a_write_to_a_later_state_in_sql_is_not_lost(rows):
    def credit_the_next(state, ctx):
        object_session(state).execute(text("UPDATE states SET total = total + 100 WHERE id = 2"))

    def add_one(state, ctx):
        state.total += 1

    rows.state(total=mapped_column(Integer))
    rows.given(1, 2, total=0)
    assert rows.run((1, credit_the_next), (2, add_one)) == {}
    assert rows.stored("total") == [0, 101]


@batched
def test_a_write_to_an_earlier_state_in_sql_is_not_lost(rows):
    def credit_the_first(state, ctx):
        ctx.session.connection().execute(text("UPDATE states SET total = total + 100 WHERE id = 1"))

    rows.state(total=mapped_column(Integer))
    rows.given(1, 2, total=0)
    assert rows.run((1, setting(total=1)), (2, credit_the_first)) == {}
    assert rows.stored("total") == [101, 0]


@batched
def test_a_write_to_another_state_has_a_version_of_its_own(rows):
    def credit_the_first(state, ctx):
        ctx.session.get(rows.State, 1).total += 100

    rows.state(total=mapped_column(Integer))
    rows.given(1, 2, total=0)
    assert rows.run((1, setting(total=1)), (2, credit_the_first)) == {}
    assert (rows.stored("total"), rows.stored("saga_version")) == ([101, 0], [3, 2])


@batched
def test_a_state_that_an_earlier_delivery_added_is_found_without_a_rerun(rows):
    def add_the_next(state, ctx):
        object_session(state).add(rows.State(id=2))

    seen = []
    rows.state()
    assert rows.run((1, add_the_next), (2, lambda state, ctx: seen.append(ctx.is_new))) == {}
    assert seen == [False]


@batched
def test_a_later_state_shows_what_a_trigger_did_to_it(rows):
    def add_one(state, ctx):
        state.total += 1

    rows.state(total=mapped_column(Integer), parent=mapped_column(Integer))
    rows.given(1, total=0, parent=2)
    rows.given(2, total=0)
    body = "BEGIN UPDATE states SET total = total + 100 WHERE id = NEW.parent; RETURN NEW; END"
    rows.sql(f"CREATE FUNCTION credit() RETURNS trigger LANGUAGE plpgsql AS $$ {body} $$")
    rows.sql("CREATE TRIGGER credit AFTER UPDATE ON states FOR EACH ROW EXECUTE FUNCTION credit()")
    assert rows.each([1, 2], add_one) == {}
    assert rows.stored("total") == [1, 101]


@batched
def test_a_unique_value_is_refused_though_a_later_delivery_frees_it(rows):
    rows.state(seat=mapped_column(Integer, unique=True))
    rows.given(1, seat=12)
    rows.given(2)
    assert rows.run((2, setting(seat=12)), (1, setting(seat=13))) == {0: "IntegrityError"}
    assert rows.stored("seat") == [13, None]


@batched
def test_a_foreign_key_is_refused_though_a_later_delivery_creates_its_row(rows):
    rows.state(parent=mapped_column(ForeignKey("states.id")))
    assert rows.run((1, setting(parent=2)), (2, setting(parent=2))) == {0: "IntegrityError"}
    assert rows.stored("id") == [2]


@batched
def test_getting_a_later_state_autoflushes_as_any_load_does(rows):
    seen = []

    def take_and_look(state, ctx):
        state.seat = 12
        ctx.session.get(rows.State, 2)
        seen.append(ctx.session.connection().scalar(TAKEN))

    rows.state(seat=mapped_column(Integer))
    rows.given(1, 2)
    assert rows.run((1, take_and_look), (2, nothing)) == {}
    assert seen == [1]


@batched
def test_a_savepoint_that_rolls_back_takes_nothing_from_other_deliveries(rows):
    def undo(state, ctx):
        object_session(state).begin_nested().rollback()

    rows.state(seat=mapped_column(Integer))
    rows.given(1, 2, 3)
    assert rows.run((1, setting(seat=1)), (2, undo), (3, setting(seat=3))) == {}
    assert (rows.stored("seat"), rows.stored("saga_version")) == ([1, None, 3], [2, 2, 2])


@batched
def test_an_eager_relationship_sees_the_deliveries_before(rows):
    class Customer(rows.Base):
        __tablename__ = "customers"
        id = mapped_column(Integer, primary_key=True)
        spent = mapped_column(Integer)

    def spend(state, ctx):
        state.customer.spent += 1

    rows.state(customer_id=mapped_column(ForeignKey(Customer.id)), customer=relationship(Customer, lazy="joined"))
    rows.sql("INSERT INTO customers VALUES (1, 0)")
    rows.given(1, 2, 3, customer_id=1)
    assert rows.each([1, 2, 3], spend) == {}
    assert rows.sql("SELECT spent FROM customers") == [3]


@batched
@pytest.mark.direct_connection
def test_a_hook_sets_up_row_security_before_the_state_loads(rows):
    def set_tenant(session, number):
        session.execute(select(func.set_config("app.tenant", "north", True)))

    seen = []
    rows.state(tenant=mapped_column(String))
    rows.given(1, 2, 3, tenant="'north'")
    rows.sql("ALTER TABLE states ENABLE ROW LEVEL SECURITY")
    rows.sql("CREATE POLICY own ON states USING (tenant = current_setting('app.tenant', true))")
    rows.sql("GRANT ALL ON states TO PUBLIC; GRANT ALL ON SCHEMA public TO PUBLIC")
    rows.connect(options="-c role=pg_monitor")  # policies do not bind a superuser, and every server has this role
    assert rows.each([1, 2, 3], lambda state, ctx: seen.append(ctx.is_new), before_dispatch=set_tenant) == {}
    assert seen == [False] * 3


@batched
def test_a_hook_sets_up_loader_criteria_before_the_state_loads(rows):
    class Filtered(Session):
        pass

    @event.listens_for(Filtered, "do_orm_execute")
    def only_the_tenants(execution):
        if execution.is_select:
            criteria = with_loader_criteria(rows.State, rows.State.tenant == execution.session.info.get("tenant"))
            execution.statement = execution.statement.options(criteria)

    def set_tenant(session, number):
        session.info["tenant"] = "north"

    seen = []
    rows.state(tenant=mapped_column(String))
    rows.given(1, 2, tenant="'north'")
    options = {"session_class": Filtered, "before_dispatch": set_tenant}
    assert rows.each([1, 2], lambda state, ctx: seen.append(ctx.is_new), **options) == {}
    assert seen == [False] * 2

import pytest
from sqlalchemy import JSON, select, update
from sqlalchemy.orm import DeclarativeBase, Mapped, aliased, mapped_column

from relayer_sagas import MessageError, Outcome, Saga, TenantSagaState
from tests.sagas.trips import (
    MINUTE,
    Logging,
    Note,
    Start,
    Step,
    TripEvent,
    Trips,
    Undoing,
    error_of,
    log_of,
    no_retry,
    serve,
)


class Base(DeclarativeBase):
    pass


class Tour(TenantSagaState, Base):
    __tablename__ = "tours"
    id: Mapped[int] = mapped_column(primary_key=True)
    log: Mapped[list[str]] = mapped_column(JSON, default=list)
    guide: Mapped[str] = mapped_column(default="nobody")


class Tours(Undoing, Logging, Saga[Tour, TripEvent]):
    def create(self, message, ctx):
        return Tour(id=message.id) if isinstance(message, Start) else None


def tour(app, tenant, key=1):
    return app.sagas.get(Tour, key, tenant=tenant)


def test_two_tenants_with_one_key_have_their_own_state_history_timers_and_compensation(app, clock):
    deliver = serve(app, Tours())
    for tenant in ("north", "south", "west"):
        deliver(Start(), "set pay 10", tenant=tenant)
    deliver("cancel pay", tenant="south")
    app.sagas.reject(Tour, 1, "closed", tenant="west")
    clock.advance(app, MINUTE)

    assert tour(app, "north").log[2:] == ["pay after 10"]
    assert tour(app, "south").log[2:] == ["cancel pay"]
    assert tour(app, "west").log[2:] == ["undo set pay 10", "undo start", "rejected: closed"]
    assert [entry.envelope.tenant for entry in app.sagas.history(Tour, 1, tenant="north")] == ["north"] * 3
    assert tour(app, "east") is None


def test_the_tenant_is_part_of_a_messages_identity_even_for_a_plain_state(app):
    deliver = serve(app, Trips())
    outcomes = [deliver(Start(), id="same", tenant=tenant) for tenant in ("north", "south", "south")]
    assert outcomes == [Outcome.APPLIED, Outcome.APPLIED, Outcome.DUPLICATE]
    assert log_of(app) == ["start", "start"]


def test_sends_inherit_the_tenant_unless_they_name_one(app):
    seen = []

    class Chatty(Tours):
        def transition(self, tour, message, ctx):
            ctx.send(Note(text="inherited"))
            ctx.send(Note(text="named"), tenant="south")

    def take(note: Note, ctx):
        seen.append((note.text, ctx.envelope.tenant, ctx.envelope.correlation_id))

    app.consumer("notes").handler(take).build()
    serve(app, Chatty())(Start(), tenant="north")
    app.run_until_idle()
    assert seen == [("inherited", "north", "1"), ("named", "south", "1")]


def test_a_missing_tenant_is_named_and_the_message_is_kept(app):
    assert serve(app, Tours())(Start()) is Outcome.DEAD_LETTERED
    assert "Tour is a TenantSagaState, but no tenant was given" in error_of(app)
    for read in (app.sagas.get, app.sagas.history):
        with pytest.raises(MessageError, match="Pass tenant="):
            read(Tour, 1)


QUERIES = {
    "select": lambda session: session.scalar(select(Tour)),
    "named": lambda session: session.scalar(select(Tour).where(Tour.tenant_id == "north")),
    "alias": lambda session: session.scalar(select(aliased(Tour))),
    "get": lambda session: session.get(Tour, {"tenant_id": "north", "id": 1}),
    "query": lambda session: session.query(Tour).first(),
}


def test_whatever_load_asks_for_it_finds_no_other_tenants_state(app):
    class Curious(Tours):
        def load(self, message, ctx):
            return QUERIES[message.name](ctx.session) if isinstance(message, Step) else None

    deliver = serve(app, Curious(), no_retry)
    deliver(Start(), *QUERIES, tenant="north")
    deliver(*QUERIES, tenant="south")

    assert tour(app, "north").log == ["start", *QUERIES]
    assert [letter.error_type for letter in app.dead_letters.find()] == ["SagaNotFoundError"] * len(QUERIES)


def test_a_handlers_orm_statements_are_limited_to_its_tenant_if_it_has_one(app):
    seen = []

    def appoint(note: Note, ctx):
        seen.append(sorted(ctx.session.scalars(select(Tour.tenant_id))))
        if note.text:
            ctx.session.execute(update(Tour).values(guide=note.text))

    deliver = serve(app, Tours(), lambda consumer: consumer.handler(appoint))
    deliver(Start(), tenant="north")
    deliver(Start(), Note(text="ada"), tenant="south")
    deliver(Note(text=""))
    assert seen == [["south"], ["north", "south"]]
    assert (tour(app, "north").guide, tour(app, "south").guide) == ("nobody", "ada")


@pytest.mark.parametrize(("method", "cause"), [("create", "create set tenant_id"), ("transition", "key was changed")])
def test_saga_code_cannot_move_a_state_to_another_tenant(app, method, cause):
    class Moving(Tours):
        def create(self, message, ctx):
            return Tour(id=1, tenant_id="south" if method == "create" else None)

        def transition(self, tour, message, ctx):
            tour.tenant_id = "south"

    serve(app, Moving(), no_retry)(Start(), tenant="north")
    assert cause in error_of(app)
    assert app.scalars(select(Tour)) == []


def test_a_batch_keeps_tenants_apart(app):
    serve(app, Tours(), lambda consumer: no_retry(consumer).batch(32))
    for kind in (Start, Step):
        for tenant in ("north", "south"):
            app.post(kind(id=1, name=tenant), kind(id=2, name=tenant), tenant=tenant)
    app.run_until_idle()
    for tenant in ("north", "south"):
        assert [tour(app, tenant, key).log for key in (1, 2)] == [[tenant, tenant]] * 2

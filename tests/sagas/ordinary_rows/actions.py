"""Features with which a transition reaches beyond its state: reads, writes to other rows, and savepoints."""

from contextlib import suppress

import sqlalchemy as sa
from sqlalchemy.exc import IntegrityError
from sqlalchemy.orm import mapped_column, object_session

from tests.sagas.ordinary_rows.draft import Action, feature

ROUTES = {
    "ctx.session": lambda state, ctx: ctx.session,
    "object_session(state)": lambda state, ctx: object_session(state),
}
TOTALS = sa.text("SELECT id, total FROM states ORDER BY id")
AUDITS = sa.text("SELECT count(*) FROM audit")


class Undone(Exception):
    pass


def through_a_session(draft, text, run):
    """`run(session, state)`, by one route or the other."""
    route = draft.random.choice(list(ROUTES))
    return Action(f"{route}: {text}", lambda state, ctx: run(ROUTES[route](state, ctx), state))


def add_read(draft, text, read):
    draft.action(lambda key, tag: through_a_session(draft, text, lambda session, state: read(session)))


def rows(result):
    return [tuple(row) for row in result]


@feature("action")
def orm_reads(draft):
    def objects(session):
        found = draft.journal.hold(session.scalars(sa.select(draft.State).order_by(draft.State.id)).unique().all())
        return [(state.id, state.total) for state in found]

    add_read(draft, "select(State)", objects)
    add_read(draft, "select(sum(total))", lambda session: session.scalar(sa.select(sa.func.sum(draft.State.total))))

    @draft.action
    def get(key, tag):
        other = draft.other_key(key)
        return through_a_session(
            draft,
            f"get(State, {other})",
            lambda session, state: getattr(draft.journal.hold(session.get(draft.State, other)), "total", None),
        )


@feature("action")
def text_reads(draft):
    add_read(draft, "execute(text) of totals", lambda session: rows(session.execute(TOTALS)))
    add_read(draft, "execute(text) of audits", lambda session: session.scalar(AUDITS))


@feature("action")
def connection_reads(draft):
    add_read(draft, "connection() reads totals", lambda session: rows(session.connection().execute(TOTALS)))
    add_read(draft, "connection() reads audits", lambda session: session.connection().scalar(AUDITS))


@feature("action")
def orm_writes_to_other_states(draft):
    @draft.action
    def write(key, tag):
        other = draft.other_key(key)

        def run(session, state):
            if found := draft.journal.hold(session.get(draft.State, other)):
                found.total += 100

        return through_a_session(draft, f"get(State, {other}).total += 100", run)


@feature("action")
def sql_writes_to_other_states(draft):
    @draft.action
    def write(key, tag):
        sql = f"UPDATE states SET total = total + 1000 WHERE id = {draft.other_key(key)}"
        return through_a_session(draft, sql, lambda session, state: session.connection().execute(sa.text(sql)).rowcount)

    @draft.action
    def update(key, tag):
        other = draft.other_key(key)

        def run(session, state):
            statement = sa.update(draft.State).where(draft.State.id == other).values(total=draft.State.total + 1000)
            session.execute(statement)

        return through_a_session(draft, f"update(State) adds 1000 to {other}", run)


@feature("action")
def ledger(draft):
    class Entry(draft.Base):
        __tablename__ = "entries"
        __table_args__ = ({"info": {"order": ["id"]}},)
        id = mapped_column(sa.Integer, primary_key=True)
        label = mapped_column(sa.String)

    class Receipt(draft.Base):
        __tablename__ = "receipts"
        id = mapped_column(sa.String, primary_key=True)
        note = mapped_column(sa.String, default="none")

    @draft.action
    def add_entry(key, tag):
        return through_a_session(draft, f"add(Entry({tag}))", lambda session, state: session.add(Entry(label=tag)))

    @draft.action
    def add_receipt(key, tag):
        name = draft.random.choice([tag, tag, "taken"])
        return through_a_session(draft, f"add(Receipt({name}))", lambda session, state: session.add(Receipt(id=name)))

    add_read(draft, "select(Entry.label)", lambda s: s.scalars(sa.select(Entry.label).order_by(Entry.id)).all())


@feature("action")
def savepoints(draft):
    def kept(session, state):
        with session.begin_nested():
            state.total = 20

    def undone(session, state):
        with suppress(Undone), session.begin_nested():
            state.total = 30
            session.flush()
            raise Undone

    def refused(session, state):
        session.flush()
        with suppress(IntegrityError), session.begin_nested():
            state.total = None
        return state.total

    for run in (kept, undone, refused):
        draft.action(lambda key, tag, run=run: through_a_session(draft, f"a savepoint that is {run.__name__}", run))


@feature("action")
def flushes_and_refreshes(draft):
    def flush(session, state):
        session.flush()

    def flush_and_refresh(session, state):
        session.flush()
        session.refresh(state)
        return [getattr(state, name) for name in draft.shown]

    def flush_and_expire(session, state):
        session.flush()
        session.expire(state)

    for run in (flush, flush_and_refresh, flush_and_expire):
        draft.action(lambda key, tag, run=run: through_a_session(draft, run.__name__, run))

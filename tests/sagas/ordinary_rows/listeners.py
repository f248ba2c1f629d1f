"""Features with which the application's code watches, or joins in: validators, events and `Session` subclasses."""

import sqlalchemy as sa
from sqlalchemy import event, inspect
from sqlalchemy.orm import object_session, reconstructor, validates

from tests.sagas.ordinary_rows.draft import feature
from tests.sagas.ordinary_rows.journal import changes, show


def note_unflushed(draft, session, name):
    for group, rows in {"new": session.new, "dirty": session.dirty, "deleted": session.deleted}.items():
        for row in rows:
            if not isinstance(row, draft.Audit):
                draft.journal.event(session, row, f"{name}, {group}", changes(row))


@feature("listener")
def validator(draft):
    draft.column("fee", sa.Integer, [1, 2, None], doubtful=[-1], default=draft.random.choice([500, None]))

    def to_cents(state, name, value):
        draft.journal.saw("validator's value", value)
        if value is not None and value < 0:
            raise ValueError("negative")
        return value and value * 100

    draft.body["to_cents"] = validates("fee")(to_cents)


@feature("listener")
def attribute_events(draft):
    has_active_history = draft.random.random() < 0.5

    def note_set(state, value, old, initiator):
        draft.journal.saw(f"set {initiator.key}", [value, old] if inspect(state).has_identity else [value])

    def note_modified(state, initiator):
        draft.journal.saw("modified", initiator.key)

    @draft.once_mapped
    def listen(state):
        for name in ("total", *(name for name in draft.values if name not in ("notes", "point"))):
            event.listen(getattr(state, name), "set", note_set, propagate=True, active_history=has_active_history)
            event.listen(getattr(state, name), "modified", note_modified, propagate=True)


@feature("listener")
def mapper_events(draft):
    def listen(name):
        def note(mapper, connection, row):
            if not isinstance(row, draft.Audit):
                draft.journal.event(object_session(row), row, name, changes(row))

        event.listen(draft.Base, name, note, propagate=True)

    for name in draft.random.sample(["before_insert", "after_insert", "before_update", "after_update"], 2):
        listen(name)
    listen("after_delete")


@feature("listener")
def mapper_events_that_write(draft):
    draft.column("slug", sa.String, ["given", None], default=draft.random.choice(["default", None]))

    def fill(mapper, connection, state):
        if state.slug is None:
            state.slug = f"filled {state.id}"

    def audit(mapper, connection, state):
        connection.execute(sa.insert(draft.Audit), {"state_id": state.id, "what": changes(state)})

    @draft.once_mapped
    def listen(state):
        event.listen(state, "before_insert", fill, propagate=True)
        event.listen(state, "after_update", audit, propagate=True)


@feature("listener")
def load_events(draft):
    def on_load(state):
        state.total_when_loaded = state.total
        draft.journal.load(object_session(state), state, "reconstructor")

    draft.body |= {"total_when_loaded": None, "on_load": reconstructor(on_load)}
    draft.shown.append("total_when_loaded")


@feature("listener")
def flush_events(draft):
    def listen(name):
        event.listen(draft.own_session_class(), name, lambda session, *_: note_unflushed(draft, session, name))

    for name in draft.random.sample(["before_flush", "after_flush"], draft.random.randint(1, 2)):
        listen(name)


@feature("listener")
def flush_event_that_writes(draft):
    @event.listens_for(draft.own_session_class(), "before_flush")
    def audit(session, context, instances):
        for row in [*session.new, *session.dirty]:
            if isinstance(row, draft.State):
                session.add(draft.Audit(state_id=(inspect(row).identity or [row.__dict__["id"]])[0], what=changes(row)))


@feature("listener")
def lifecycle_events(draft):
    def listen(name):
        def note(session, row):
            if not isinstance(row, draft.Audit):
                draft.journal.event(session, row, name)

        event.listen(draft.own_session_class(), name, note)

    def note_load(session, row):
        if isinstance(row, draft.State):
            draft.journal.load(session, row, "loaded_as_persistent")

    for name in ("transient_to_pending", "pending_to_persistent", "persistent_to_deleted"):
        listen(name)
    if draft.random.random() < 0.5:
        event.listen(draft.own_session_class(), "loaded_as_persistent", note_load)


@feature("listener")
def commit_events(draft):
    sessions = draft.own_session_class()

    @event.listens_for(sessions, "after_begin")
    def after_begin(session, transaction, connection):
        if not transaction.nested:
            draft.journal.commit_event(session, "after_begin")

    @event.listens_for(sessions, "before_commit")
    def before_commit(session):
        if not session.in_nested_transaction():
            draft.journal.commit_event(session, "before_commit", session)

    @event.listens_for(sessions, "after_commit")
    def after_commit(session):
        if not session.in_nested_transaction():
            draft.journal.commit_event(session, "after_commit")


@feature("listener")
def session_subclass(draft):
    class Auditing(draft.own_session_class()):
        def add(self, row, *args, **options):
            if not isinstance(row, draft.Audit):
                draft.journal.event(self, row, "add()", show(self.info["owner"]))
            super().add(row, *args, **options)

        def flush(self, objects=None):
            note_unflushed(draft, self, "flush()")
            super().flush(objects)

    draft.session_class = Auditing
    draft.session_options["info"] = {"owner": "shop"}


@feature("listener")
def no_autoflush(draft):
    draft.session_options["autoflush"] = False

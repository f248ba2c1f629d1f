"""Overrides, events and attribute history see what they see in a plain `Session`."""

from sqlalchemy import ARRAY, JSON, Integer, event, inspect
from sqlalchemy.orm import Session, mapped_column

from tests.sagas.ordinary_rows.rows import batched, nothing, setting, unbatched


def audited_in_flush(rows):
    seen = []

    class Auditing(Session):
        def flush(self, objects=None):
            seen.extend(("new", state.total) for state in self.new)
            seen.extend(("dirty", state.total) for state in self.dirty)
            super().flush(objects)

    rows.state(total=mapped_column(Integer))
    rows.given(2)
    assert rows.run((1, setting(total=10)), (2, setting(total=20)), session_class=Auditing) == {}
    return seen


@unbatched
def test_a_flush_override_sees_new_and_changed_states(rows):
    assert audited_in_flush(rows) == [("new", 10), ("dirty", 20)]


@batched
def test_a_flush_override_sees_the_new_and_changed_states_of_a_batch(rows):
    assert audited_in_flush(rows) == [("new", 10), ("dirty", 20)]


@unbatched
def test_a_flush_override_can_refuse_a_change(rows):
    class Frozen(Session):
        def flush(self, objects=None):
            if self.dirty:
                raise PermissionError
            super().flush(objects)

    rows.state(total=mapped_column(Integer))
    rows.given(1)
    assert rows.each([1], setting(total=1), session_class=Frozen) == {0: "PermissionError"}


def replaced_values(rows, column_type, stored, value):
    seen = []

    @event.listens_for(rows.state(value=mapped_column(column_type)), "before_update")
    def note(mapper, connection, state):
        seen.extend(inspect(state).attrs.value.history.deleted)

    rows.given(1, value=stored)
    assert rows.assign("value", value) == {}
    return seen


@unbatched
def test_the_history_of_a_reassigned_json_column_has_the_old_value(rows):
    assert replaced_values(rows, JSON, """'{"a": 1}'""", {"a": 2}) == [{"a": 1}]


@unbatched
def test_the_history_of_a_reassigned_array_has_the_old_value(rows):
    assert replaced_values(rows, ARRAY(Integer), "'{1}'", [2]) == [[1]]


@unbatched
def test_reassigning_a_json_column_fires_no_modified_event(rows):
    state, seen = rows.state(extras=mapped_column(JSON)), []
    event.listen(state.extras, "modified", lambda state, initiator: seen.append(initiator.key))
    rows.given(1, extras="'{}'")
    assert rows.assign("extras", {"a": 1}) == {}
    assert seen == []


def found_before_commit(rows, keys, change):
    found = set()

    class Watched(Session):
        pass

    event.listen(Watched, "before_commit", lambda session: found.update(state.id for state in session))
    rows.state()
    rows.given(1, 2)
    assert rows.each(keys, change, session_class=Watched) == {}
    return found


@batched
def test_before_commit_finds_every_state_of_a_batch_that_repeats_a_key(rows):
    assert found_before_commit(rows, [1, 2, 3, 1], nothing) == {1, 2, 3}


@batched
def test_before_commit_finds_every_state_of_a_batch_that_uses_the_session(rows):
    assert found_before_commit(rows, [1, 2, 3], lambda state, ctx: ctx.session.flush()) == {1, 2, 3}


@batched
def test_a_change_that_before_commit_makes_to_any_state_of_a_batch_is_stored(rows):
    class Stamping(Session):
        pass

    @event.listens_for(Stamping, "before_commit")
    def stamp(session):
        for state in session:
            state.stamp = 7

    rows.state(stamp=mapped_column(Integer))
    assert rows.each([1, 2, 1], nothing, session_class=Stamping) == {}
    assert rows.stored("stamp") == [7, 7]


@batched
def test_a_delivery_finds_no_other_deliverys_changes_unflushed(rows):
    seen = []
    rows.state(total=mapped_column(Integer))
    rows.given(1, 2)
    assert rows.run((1, setting(total=1)), (2, lambda state, ctx: seen.extend(ctx.session.dirty))) == {}
    assert seen == []


@batched
def test_an_unmapped_attribute_does_not_outlive_its_delivery(rows):
    seen = []
    rows.state(scratch=None)
    assert rows.run((1, setting(scratch="left")), (1, lambda state, ctx: seen.append(state.scratch))) == {}
    assert seen == [None]

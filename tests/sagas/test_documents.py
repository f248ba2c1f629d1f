"""A document as the state of a `Saga`. `test_saga_hook.py` has documents for plain handlers."""

import pytest
from pydantic import Field

from relayer_sagas import ConfigurationError, Outcome, Relayer, Saga, SagaDocument
from tests.sagas.trips import MINUTE, Alarm, Logging, Start, Step, TripEvent, Undoing, error_of, no_retry, serve


class Diary(SagaDocument, name="diary"):
    log: list[str] = Field(default_factory=list)


class Diaries(Undoing, Logging, Saga[Diary, TripEvent]):
    def create(self, message, ctx):
        return None if isinstance(message, Step) else Diary()

    def on_late(self, diary, message, ctx):
        if message.name == "postscript":
            diary.log.append(message.name)


def test_timeouts_holding_history_and_compensation_work_for_a_document(app, clock):
    deliver = serve(app, Diaries(), lambda consumer: consumer.hold_early())
    deliver("set pay 10", Start(), "set ship 600")
    app.run_until_idle()
    clock.advance(app, MINUTE)
    deliver("reject")
    clock.advance(app, 60 * MINUTE)

    done = ["start", "set ship 600", "set pay 10", "pay after 10", "reject"]
    diary = app.sagas.get(Diary, 1)
    assert diary.log == [*done, *(f"undo {name}" for name in reversed(done)), "rejected: no seats"]
    assert diary.saga_status == "rejected"
    assert [entry.message.name for entry in app.sagas.history(Diary, 1)] == done


def test_a_transition_may_change_and_complete_and_only_a_changing_on_late_adds_a_version(app):
    deliver = serve(app, Diaries())
    assert deliver(Start(), "complete", "ignored") is Outcome.LATE
    diary = app.sagas.get(Diary, 1)
    assert (diary, diary.saga_version, diary.is_completed) == (Diary(log=["start", "complete"]), 2, True)

    deliver("postscript")
    diary = app.sagas.get(Diary, 1)
    assert (diary.log[-1], diary.saga_version, diary.is_completed) == ("postscript", 3, True)


def test_each_tenant_and_no_tenant_have_a_document_of_their_own(app):
    deliver, tenants = serve(app, Diaries()), [None, "north", "south"]
    for tenant in tenants:
        deliver(Start(name=str(tenant)), tenant=tenant)
    assert [app.sagas.get(Diary, 1, tenant=tenant).log for tenant in tenants] == [["None"], ["north"], ["south"]]


def test_a_document_is_keyed_by_the_correlation_id_and_needs_some_key(app):
    deliver = serve(app, Diaries(), no_retry)
    deliver(Alarm(name="ring"), correlation_id="seven")
    deliver(Alarm(name="ring"))
    assert app.sagas.get(Diary, "seven").log == ["ring"]
    assert "Declare key= in @message(), or send it with a correlation_id" in error_of(app)


def test_a_value_that_could_not_be_read_back_is_not_stored(app):
    class Sloppy(Diaries):
        def transition(self, diary, message, ctx):
            diary.log.append("start" if ctx.is_new else 7)

    assert serve(app, Sloppy(), no_retry)(Start(), "spoil") is Outcome.DEAD_LETTERED
    assert "log" in error_of(app)
    assert app.sagas.get(Diary, 1).log == ["start"]


def test_a_document_needs_a_name_of_its_own():
    class Nameless(Diary):
        pass

    class Namesake(SagaDocument, name="diary"):
        pass

    app = Relayer("sqlite://")
    app.consumer("diaries").saga(Diaries()).build()
    for state, text in ((Nameless, "has no name"), (Namesake, "are both the saga 'diary'")):

        class Other(Logging, Saga[state, Start]):
            pass

        with pytest.raises(ConfigurationError, match=text):
            app.consumer("other").saga(Other()).build()

"""Release 1 stores bodies. Release 2, with other classes under the same names, has to read them."""

import pytest
from pydantic import BaseModel

from relayer_sagas import DecodeError, Envelope, Outcome, Saga, SagaDocument, message
from tests.sagas.trips import (
    MINUTE,
    SECOND,
    Logging,
    Start,
    Step,
    Trip,
    Trips,
    UndoableTrips,
    Undoing,
    error_of,
    log_of,
    no_retry,
    serve,
)

MONTH = 30 * 86_400


@message("trips.step", key="id", version=3)
class Leg(BaseModel):
    id: int = 1
    words: list[str]

    @property
    def name(self):
        return "+".join(self.words)


@message("trips.alarm", version=2)
class Reminder(BaseModel):
    text: str

    @property
    def name(self):
        return self.text.upper()


class Journeys(Undoing, Logging, Saga[Trip, Start | Leg | Reminder]):
    pass


UPCASTERS = {
    ("trips.step", 1): lambda body: {"id": body["id"], "title": body["name"]},
    ("trips.step", 2): lambda body: {"id": body["id"], "words": body["title"].split()},
    ("trips.alarm", 1): lambda body: {"text": body["name"]},
}


@pytest.fixture
def release_two(apps, clock):
    def release(without=None):
        app = clock.drive(apps())
        for (name, version), upcaster in UPCASTERS.items():
            if (name, version) != without:
                app.upcast(name, from_version=version)(upcaster)
        serve(app, Journeys(), no_retry)
        return app

    return release


def test_queued_messages_timers_and_dead_letters_are_lifted_through_the_chain(app, clock, release_two):
    serve(app, Trips(), no_retry)("too early", Start(), f"set pay {MONTH}")
    app.post(Step(name="still queued"))

    new = release_two()
    new.dead_letters.replay(new.dead_letters.find()[0].id)
    clock.advance(new, MONTH * SECOND)
    assert log_of(new)[2:] == ["too+early", "still+queued", f"PAY AFTER {MONTH}"]


def test_history_is_lifted_when_it_is_read_and_when_it_is_undone(app, release_two):
    serve(app, UndoableTrips())(Start(), "night train")

    new = release_two()
    entry = new.sagas.history(Trip, 1)[1]
    assert (entry.message, entry.envelope.version) == (Leg(words=["night", "train"]), 1)
    new.sagas.reject(Trip, 1, "strike")
    new.run_until_idle()
    assert log_of(new)[2:] == ["undo night+train", "undo start", "rejected: strike"]


def test_without_its_upcaster_only_that_timer_is_dead_lettered(app, clock, release_two):
    serve(app, Trips())(Start(), f"set pay {MONTH}")
    app.post(Step(name="by air"), after=MONTH * SECOND)

    new = release_two(without=("trips.alarm", 1))
    clock.advance(new, MONTH * SECOND)
    assert log_of(new)[2:] == ["by+air"]
    assert '@app.upcast("trips.alarm", from_version=1)' in error_of(new)


def test_a_gap_in_the_chain_is_named_and_the_message_waits_for_the_fix(app, release_two):
    serve(app, Trips())(Start(), "by sea")
    app.post(Step(name="by air"))

    gapped = release_two(without=("trips.step", 2))
    gapped.run_until_idle()
    assert "nothing lifts version 2 to 3" in error_of(gapped)
    [letter] = gapped.dead_letters.find()
    assert letter.envelope.body == Envelope.of(Step(name="by air")).body
    entry = gapped.sagas.history(Trip, 1)[1]
    with pytest.raises(DecodeError, match="nothing lifts version 2 to 3"):
        _ = entry.message

    fixed = release_two()
    fixed.dead_letters.replay(letter.id)
    fixed.run_until_idle()
    assert log_of(fixed)[2:] == ["by+air"]


def test_old_code_leaves_a_newer_version_for_new_code(app, clock, release_two):
    assert serve(app, Trips())(Start(), Leg(words=["by", "air"])) is Outcome.RETRYING
    clock.advance(release_two(), MINUTE)
    assert log_of(app) == ["start", "by+air"]


def test_a_document_is_lifted_on_reading_and_stored_in_the_new_version(apps):
    class Diary(SagaDocument, name="diary"):
        text: str = ""

    class Journal(SagaDocument, name="diary", version=2):
        log: list[str]

    class Old(Saga[Diary, Start | Step]):
        def create(self, message, ctx):
            return Diary()

        def transition(self, diary, message, ctx):
            diary.text += f"{message.name} "

    class New(Logging, Saga[Journal, Step]):
        pass

    old, new = apps(), apps()
    new.upcast("diary")(lambda body: {"log": body["text"].split()})
    deliver_to_old = serve(old, Old())
    deliver_to_old(Start(), "hotel")
    serve(new, New())("car")

    assert new.sagas.get(Journal, 1).log == ["start", "hotel", "car"]
    assert new.scalars("SELECT body_version FROM relayer_documents") == [2]
    assert deliver_to_old("boat") is Outcome.RETRYING

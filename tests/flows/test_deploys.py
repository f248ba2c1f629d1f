"""A running flow meets new code."""

import pytest

from relayer_sagas import Action, Flow, step
from relayer_sagas.operations import Operations
from tests.delivery.shop import make_due
from tests.flows.travel import Approved, Approving, Booking, Cancelled, Requested, Trip, TripFlow, run, serve, standing
from tests.support.apps import Apps


@pytest.fixture
def deploy(url):
    with Apps(url, "sync", "") as apps:

        def deploy(flow, configure=lambda consumer: consumer):
            app = apps()
            serve(app, flow, configure)
            return app, flow

        yield deploy


def findings(app):
    return {(each.place, each.type, each.example) for each in Operations(app).check().findings if each.is_breaking}


class Reordered(TripFlow):
    @step
    def confirm(self, trip, ctx):
        self.do("confirm", trip, ctx)

    @step(on=Approved, name="approval")
    def sign_off(self, trip, message, ctx):
        self.do("sign off", trip, ctx)

    @step
    def added(self, trip, ctx):
        self.do("added", trip, ctx)


def test_a_flow_goes_on_from_its_step_in_the_new_order(deploy):
    run(deploy(Approving())[0], Requested())
    app, flow = deploy(Reordered())
    assert (run(app, Approved()).is_completed, flow.calls) == (True, ["sign off", "added"])


def test_check_names_a_flow_that_may_have_to_undo_a_step_that_is_gone_and_it_is_not_skipped(deploy):
    old, flow = deploy(Approving())
    run(old, Requested())
    assert findings(old) == set()
    app, _ = deploy(Reordered())
    assert findings(app) == {("history", "undo:quote", "key 1")}
    app.sagas.reject(Trip, 1, "cancelled")
    run(app)
    make_due(app)  # it was queued after this code was built, so newer code is given a retry's time to take it
    run(app)
    [letter] = app.dead_letters.find(type="undo:quote")
    old.dead_letters.replay(letter.id)
    assert (run(old).saga_status, flow.calls[1]) == ("rejected", "undo quote")


@pytest.mark.parametrize("action", [Action.DISCARD, Action.REJECT])
def test_a_flow_at_a_step_that_is_gone_is_dead_lettered_whatever_the_policy(deploy, action):
    old, _ = deploy(Booking(flight=OSError()), lambda it: it.retry([]))
    run(old, Requested())
    old.dead_letters.replay(old.dead_letters.find()[0].id)
    app, flow = deploy(Reordered(), lambda it: it.on_error(Exception, action).when_exhausted(action))
    assert findings(app) == {("step", "step:flight", "key 1"), ("flow", "step:flight", "key 1")}
    run(app)
    assert "has no step named 'flight'" in app.dead_letters.find()[0].error
    assert (standing(app), flow.calls) == (("active", "flight"), [])


def test_an_old_worker_leaves_a_new_step_for_a_retry(deploy):
    old, _ = deploy(Reordered())
    app, _ = deploy(Booking(flight=OSError()), lambda it: it.retry([]))
    run(app, Requested())
    app.dead_letters.replay(app.dead_letters.find()[0].id)
    assert (old.run_until_idle(), old.dead_letters.find()) == (1, [])
    assert old.scalars("SELECT attempts FROM relayer_outbox") == [1]


def test_check_names_a_flow_that_waits_at_a_step_that_no_longer_does(deploy):
    class Impatient(Approving):
        @step
        def approval(self, trip, ctx):
            pass

    run(deploy(Approving())[0], Requested())
    assert findings(deploy(Impatient())[0]) == {("flow", "step:approval", "key 1")}


def test_a_flow_is_undone_after_its_starting_message_was_replaced(deploy):
    class Restarted(Flow[Trip, Cancelled]):
        def create(self, message, ctx):
            return Trip(id=message.trip_id)

        @step
        def quote(self, trip, ctx):
            pass

        @step(on=Approved)
        def approval(self, trip, message, ctx):
            pass

    run(deploy(Approving())[0], Requested())
    app, _ = deploy(Restarted())
    app.sagas.reject(Trip, 1, "cancelled")
    assert (findings(app), run(app).saga_status) == (set(), "rejected")

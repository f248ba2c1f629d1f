"""Mistakes in a flow's declaration are refused by `build()`, with the fix."""

import functools
from textwrap import dedent, indent

import pytest

import relayer_sagas
from relayer_sagas import AsyncRelayer, ChildEnded, ConfigurationError, Relayer, Saga
from tests.delivery.shop import Order
from tests.flows import travel
from tests.flows.travel import Approving, Booking, Trip


def traced(function):
    return functools.wraps(function)(lambda *args: function(*args))


def declare(body, base="TripFlow"):
    names = {**vars(relayer_sagas), **vars(travel), "Order": Order, "traced": traced}
    exec(f"class Wrong({base}):\n{indent(dedent(body), '    ')}", names)
    return names["Wrong"]()


MISTAKES = {
    "has no steps": "pass",
    "two steps named 'a': a and b": "@step\ndef a(s, t, c): pass\n@step(name='a')\ndef b(s, t, c): pass",
    "defines a twice": "@step\ndef a(s, t, c): pass\n@step\ndef a(s, t, c): pass",
    "defines b twice": "@step\ndef a(s, t, c): pass\n@a.undo\ndef b(s, t, c): pass\ndef b(s): pass",
    "two undo methods": "@step\ndef a(s, t, c): pass\n@a.undo\ndef b(s, t, c): pass\n@a.undo\ndef c(s, t, c): pass",
    r"takes \(state, ctx\). A step is given a message only if it has on=": "@step\ndef a(s, t, m, c): pass",
    r"takes \(state, message, ctx\)": "@step(on=Approved)\ndef a(s, t, c): pass",
    r"Wrong.b must be a function that takes \(state, ctx\)": "@step\ndef a(s, t, c): pass\n@a.undo\ndef b(s, t): pass",
    "is async, but Wrong is a blocking Flow": "@step\nasync def a(s, t, c): pass",
    "is a generator": "@step\ndef a(s, t, c): yield",
    "has within= but no on=": "@step(within=DAY)\ndef a(s, t, c): pass",
    "timeout method, which would never run": "@step\ndef a(s, t, c): pass\n@a.timeout\ndef b(s, t, c): pass",
    "after= of Wrong.a must be a timedelta": "@step(after=5)\ndef a(s, t, c): pass",
    "retry= of Wrong.a must be a list": "@step(retry=3)\ndef a(s, t, c): pass",
    "must be True or False": "@step(transaction='no')\ndef a(s, t, c): pass",
    r"must be a function that takes \(state\)": "@step(when=True)\ndef a(s, t, c): pass",
    "no option timeout=": "@step(timeout=DAY)\ndef a(s, t, c): pass",
    "takes its options by name": "@step(Approved)\ndef a(s, t, m, c): pass",
    "SoldOut is not a message": "@step(on=SoldOut)\ndef a(s, t, m, c): pass",
    "cannot wait for ChildEnded": "@step(on=ChildEnded)\ndef a(s, t, m, c): pass",
    "1 to 100 printable": "@step(name='a\\n')\ndef a(s, t, c): pass",
    "Put @step first": "@step\ndef a(s, t, c): pass\n@traced\n@step\ndef b(s, t, c): pass",
    "undo of a step that Wrong does not have": "@step\ndef a(s, t, c): pass\n@Booking.hotel.undo\ndef b(s, t, c): pass",
    "given a Trip as t, which is annotated as Order": "@step\ndef a(s, t: 'Order', c): pass",
    "given a Refused as m": "@step(on=Approved | Refused)\ndef a(s, t, m: Approved, c): pass",
}


@pytest.mark.parametrize(("text", "body"), MISTAKES.items(), ids=range(len(MISTAKES)))
def test_a_mistake_in_a_step_is_refused(text, body):
    with pytest.raises(ConfigurationError, match=text):
        Relayer("sqlite://").consumer("trips").saga(declare(body)).build()


def test_a_state_without_saga_step_is_refused():
    flow = declare("def create(s, m, c): pass\n@step\ndef a(s, t, c): pass", "Flow[Order, Requested]")
    with pytest.raises(ConfigurationError, match=r"Order has no saga_step.*class Order\(FlowState, Base\)"):
        Relayer("sqlite://").consumer("trips").saga(flow).build()


class Listening(Saga[Trip, ChildEnded]):
    def transition(self, trip, message, ctx):
        pass


def listen(ended: ChildEnded, ctx):
    pass


@pytest.mark.parametrize(
    ("text", "compose"),
    [
        (r"Write .saga\(Booking\(\)\)", lambda it: it.saga(Booking)),
        (r"Remove .history\(False\)", lambda it: it.saga(Booking()).history(False)),
        ("would both hear of the children", lambda it: it.saga(Booking()).saga(Listening())),
        ("would never get a ChildEnded", lambda it: it.handler(listen)),
    ],
)
def test_a_consumer_that_could_not_serve_it_is_refused(text, compose):
    with pytest.raises(ConfigurationError, match=text):
        compose(Relayer("sqlite://").consumer("trips")).build()


def test_a_state_has_one_flow_and_a_flow_suits_its_application():
    app = Relayer("sqlite://")
    app.consumer("one").saga(Booking()).build()
    with pytest.raises(ConfigurationError, match="both flows of Trip"):
        app.consumer("two").saga(Approving()).build()
    with pytest.raises(ConfigurationError, match="Derive it from AsyncFlow"):
        AsyncRelayer("sqlite://").consumer("one").saga(Booking()).build()


def test_a_step_is_an_ordinary_method_to_call():
    trip, flow = Trip(id=1), declare("@step\n@traced\ndef a(s, t, c): t.room = c")
    flow.a(trip, "given")
    assert trip.room == "given"

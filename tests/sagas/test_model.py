"""The real pipeline against `reference`, under duplicated, reordered and failing deliveries, timers and rejections."""

import json
from collections import Counter
from dataclasses import asdict

import pytest
from hypothesis import HealthCheck, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, precondition, rule, run_state_machine_as_test
from pydantic import BaseModel
from sqlalchemy.orm.exc import StaleDataError

from relayer_sagas import Action, Envelope, Outcome, Saga, message
from relayer_sagas.storage.slot import ConnectionSlot
from tests.sagas.reference import RETRY_SECONDS, Job, Reference
from tests.sagas.test_documents import Diary
from tests.sagas.trips import SECOND, Clock, Note, Trip, collect_notes, serve
from tests.support.apps import SyncApp
from tests.support.internals import claim, database_of, runner_of

KEYS = (1, 2)
STEPS = 60
LEASE = 10**6
TABLES = ["trips", *(f"relayer_{name}" for name in "outbox inbox history timeouts dead_letters documents".split())]  # noqa: SIM905

faults = st.sampled_from([None] * 9 + ["error", "conflict", "error", "conflict", "fatal"])
verbs = st.sampled_from(["set", "cancel", "set", "step", "set", "start"] * 3 + ["reject", "complete"])
picks = st.integers(0, 20)


@message("model.order", key="key")
class Order(BaseModel):
    label: str
    key: int
    verb: str
    timer: str = ""
    seconds: int = 0


def saga_of(state):
    class Obedient(Saga[state, Order]):
        fault = None

        def create(self, order, ctx):
            return (Trip(id=order.key) if state is Trip else state()) if order.verb == "start" else None

        def transition(self, trip, order, ctx):
            match order.verb:
                case "set":
                    alarm = Order(label=f"alarm of {order.label}", key=order.key, verb="alarm", timer=order.timer)
                    ctx.set_timeout(order.timer, alarm, after=order.seconds * SECOND)
                case "cancel":
                    ctx.cancel_timeout(order.timer)
                case "complete":
                    ctx.complete()
                case "reject":
                    ctx.reject("ordered")
            self.write(trip, order.label, ctx)

        def compensate(self, trip, order, ctx):
            self.write(trip, f"undo {'' if ctx.was_applied else 'failed '}{order.label}", ctx)

        def on_rejected(self, trip, ctx):
            self.write(trip, f"close {ctx.envelope.correlation_id}", ctx)

        def on_late(self, trip, order, ctx):
            self.write(trip, f"late {order.label}", ctx)

        def write(self, trip, text, ctx):
            trip.log.append(text)
            ctx.send(Note(text=text))
            fault, self.fault = self.fault, None
            if fault:
                raise {"error": ConnectionError, "conflict": StaleDataError, "fatal": PermissionError}[fault]

    return Obedient()


def job_of(row):
    body = json.loads(row.envelope.body)
    if row.undo is None:
        return Job(**body)
    if "label" not in body:
        return Job(f"close {row.key}", int(row.key), "close")
    return Job(f"undo {'' if json.loads(row.undo)['was_applied'] else 'failed '}{body['label']}", body["key"], "undo")


class Machine(RuleBasedStateMachine):
    """A worker's claim and its delivery are separate steps, so that anything may happen between them."""

    def __init__(self, app, state, saga, deliver, seen):
        super().__init__()
        self.app, self.state, self.saga, self.deliver, self.seen = app, state, saga, deliver, seen
        self.model, self.clock = Reference(), Clock()
        self.clock.drive(app)
        self.sent, self.claimed, self.dead_lettered = [], [], {}
        for table in TABLES:
            app.execute(f"DELETE FROM {table}")

    @initialize()
    def start_one(self):
        self.send(KEYS[0], "start", "a", 0, None)

    @rule(key=st.sampled_from(KEYS), verb=verbs, timer=st.sampled_from("ab"), seconds=st.integers(0, 2), fault=faults)
    def send(self, key, verb, timer, seconds, fault):
        self.sent.append(Job(f"m{len(self.sent)}", key, verb, timer, seconds))
        self.redeliver(len(self.sent) - 1, fault)

    @rule(key=st.sampled_from(KEYS), then=st.sampled_from(["set", "cancel", "reject"]), fault=faults)
    def overtake_a_claimed_timer(self, key, then, fault):
        self.send(key, "set", "a", 0, None)
        self.wait_and_claim(0)
        self.send(key, then, "a", 2, fault)

    @rule(pick=picks, fault=faults)
    def redeliver(self, pick, fault):
        job, self.saga.fault = self.sent[pick % len(self.sent)], fault
        self.compare(job, self.deliver(Envelope.of(Order(**asdict(job)), id=job.label)), self.model.arrive(job, fault))

    @rule(seconds=st.integers(0, 2))
    def wait_and_claim(self, seconds):
        model = self.model
        model.now += seconds
        self.clock.now += seconds * SECOND
        with ConnectionSlot(database_of(self.app)) as slot:
            rows = claim(slot, "trips", 1000, LEASE)
        self.claimed += rows
        due = {job for job, at in model.queue.items() if at is not None and at <= model.now}
        held = {job for job, at in model.queue.items() if at is None}
        assert {job_of(row) for row in rows} <= due | held
        assert due <= {job_of(row) for row in self.claimed}

    @precondition(lambda self: self.claimed)
    @rule(pick=picks, fault=faults)
    def work(self, pick, fault):
        row, self.saga.fault = self.claimed.pop(pick % len(self.claimed)), fault
        with ConnectionSlot(database_of(self.app)) as slot:
            [outcome] = runner_of(self.app, "trips").process(slot, [row], LEASE)
        # A cancellation may delete the claimed row, and then there is nothing to discard.
        self.compare(job_of(row), outcome or Outcome.DISCARDED, self.model.run(job_of(row), fault))

    @precondition(lambda self: self.sagas_are_old())
    @rule(key=st.sampled_from(KEYS))
    def reject_from_outside(self, key):
        if key in self.model.sagas:
            assert self.app.sagas.reject(self.state, key, "by hand") == self.model.reject(key)

    @precondition(lambda self: self.dead_lettered)
    @rule()
    def replay(self):
        number, job = self.dead_lettered.popitem()
        self.app.dead_letters.replay(number)
        self.model.replay(job)

    def sagas_are_old(self):
        return len(self.sent) > 8

    def compare(self, job, outcome, expected):
        assert outcome is Outcome[expected.upper()]
        self.seen[expected] += 1
        if outcome is Outcome.DEAD_LETTERED:
            [number] = {letter.id for letter in self.app.dead_letters.find()} - set(self.dead_lettered)
            self.dead_lettered[number] = job
        real, saga = self.app.sagas.get(self.state, job.key), self.model.sagas.get(job.key)
        assert (real and (real.saga_status, real.log)) == (saga and (saga.status, saga.log))

    def teardown(self):
        """With no more faults, everything finishes."""
        for key in KEYS:
            self.send(key, "start", "a", 0, None)
        while self.dead_lettered:
            self.replay()
        while self.model.queue or self.claimed:
            self.wait_and_claim(60)
            assert self.claimed
            while self.claimed:
                self.work(0, None)

        left = self.app.scalars("SELECT body FROM relayer_outbox")
        logged = [text for saga in self.model.sagas.values() for text in saga.log]
        assert Counter(json.loads(body).get("text") for body in left) == dict.fromkeys(logged, 1)
        assert all(job.label in {text.split()[-1] for text in logged} for job in self.sent)
        for key in KEYS:
            self.check_undoing(self.app.sagas.get(self.state, key))

    def check_undoing(self, real):
        done = [text for text in real.log if text.startswith(("m", "alarm"))]
        undone = [text.removeprefix("undo ") for text in real.log if text.startswith(("undo m", "undo alarm"))]
        assert undone == (done[::-1] if real.saga_status == "rejected" else [])


@pytest.mark.parametrize(("database", "state"), [("sqlite_url", Diary), ("postgres_url", Trip)])
@pytest.mark.database
def test_the_pipeline_agrees_with_the_reference_model(request, database, state):
    app, saga, seen = SyncApp(request.getfixturevalue(database)), saga_of(state), Counter()
    collect_notes(app)
    retries = [RETRY_SECONDS * SECOND] * STEPS
    deliver = serve(app, saga, lambda each: each.retry(retries).on_error(PermissionError, Action.REJECT).hold_early())
    app.create(Trip.metadata)

    @seed(3)
    def machine():
        return Machine(app, state, saga, deliver, seen)

    checks = {"deadline": None, "database": None, "suppress_health_check": list(HealthCheck)}
    run_state_machine_as_test(machine, settings=settings(max_examples=20, stateful_step_count=STEPS, **checks))
    app.close()
    print(seen)
    assert set(seen) == {outcome.name.lower() for outcome in Outcome} - {"unknown"}  # which only flows have

"""The real pipeline on a throwaway database and a virtual clock."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from functools import partial
from typing import Any, Self, TypeVar, overload

from sqlalchemy import URL, MetaData
from sqlalchemy.orm import Session

from relayer_sagas.app.relayer import BaseRelayer
from relayer_sagas.base.durations import seconds
from relayer_sagas.base.errors import DecodeError, GivenUpError, RelayerError
from relayer_sagas.base.interruptions import Interruption
from relayer_sagas.base.outcomes import Outcome
from relayer_sagas.delivery.conflicts import ConflictError
from relayer_sagas.delivery.dead_letters import DeadLetter, DeadLetters
from relayer_sagas.messages.declare import MessageType, message_types
from relayer_sagas.messages.envelope import Envelope
from relayer_sagas.messages.steps import FlowStep
from relayer_sagas.sagas.access import Sagas
from relayer_sagas.sagas.records import HistoryEntry
from relayer_sagas.storage.queue import outbox
from relayer_sagas.testing.errors import HarnessError
from relayer_sagas.testing.faults import Faults
from relayer_sagas.testing.focus import Focus
from relayer_sagas.testing.sandbox import Attempt, Sandbox, Send
from relayer_sagas.testing.seeding import seed
from relayer_sagas.testing.steps import find_step, is_step

T = TypeVar("T")


class Harness:
    """Inside `with Harness(app) as h`, the application runs on a throwaway database, and reaches no broker.

    The database is SQLite, or a new one on the server of `url`. It has the library's tables, those in the
    states' `MetaData`, and those in `metadata`. The clock starts at `now`, and moves only by `advance`.
    A handler's exception is raised in the test; with `raise_errors=False` only the failure policy sees it.
    More than `max_deliveries` at one instant raise `HarnessError`. No call is awaited, for an `AsyncRelayer` either.
    """

    def __init__(
        self,
        app: BaseRelayer,
        url: str | URL | None = None,
        *,
        raise_errors: bool = True,
        metadata: MetaData | Iterable[MetaData] = (),
        now: datetime | None = None,
        max_deliveries: int = 5_000,
    ) -> None:
        if now is not None and (not isinstance(now, datetime) or now.utcoffset() is None):
            raise HarnessError(f"now= must be a datetime with a time zone, such as tzinfo=UTC, not {now!r}.")
        metadatas = list(metadata) if isinstance(metadata, Iterable) else [metadata]
        if not all(isinstance(each, MetaData) for each in metadatas):
            raise HarnessError("metadata= takes a MetaData, such as Base.metadata, or a list of them.")
        self.app: Any = app
        self.raise_errors = raise_errors
        self._url, self._metadatas, self._start = url, metadatas, now
        self._max_deliveries = require_count(max_deliveries, "max_deliveries")
        self._open: Sandbox | None = None
        self._focus = Focus()

    def __enter__(self) -> Self:
        now = self._start.astimezone(UTC) if self._start else datetime.now(UTC)
        with ExitStack() as stack:
            self._open = Sandbox(self.app, self._url, self._metadatas, now, stack)
            self._open.on_outside_attempt = self._raise_error
            self._open.wiring.catalog.watcher.stand_in = self._work_for_waiter
            self._faults, self._delivered = Faults(), Counter[str]()
            self._stack = stack.pop_all()
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._open = None
        self._stack.close()
        if error is None:
            self._faults.require_all_struck()

    # Acting

    def stub(self, message: type[T], reply: Callable[[T], object] = lambda message: None) -> None:
        """Replace every consumer of this type, or union. `reply` returns a message, a list of them, or None."""
        if not callable(reply):
            raise HarnessError(f"A stub is a function of the message. Write h.stub(..., lambda message: {reply!r}).")
        for kind in message_types(message):
            self._act(self._sandbox.stub, kind, reply)

    def send(self, message: object, *, run: bool = True, **fields: Any) -> str:
        """Send a message or an `Envelope`, then run until idle, unless `run` is false. Returns its id.

        `fields` are those of `app.send`, such as `id`, `tenant`, `after` and `priority`.
        """
        if fields and isinstance(message, Envelope):
            raise HarnessError(f"An Envelope is sent as it is. Leave out {', '.join(fields)}.")
        id = self._act(self._sandbox.send, message, fields)
        if run:
            self.run()
        return id

    def run(self) -> int:
        """Deliver all that is due, in the order of sending. Returns the number of attempts."""
        return self._act(self._run)

    def advance(self, duration: timedelta) -> int:
        """Move the clock, stopping at each timer, retry and recheck on the way. Returns the number of attempts."""
        seconds(duration, "The duration of advance()", error=HarnessError)
        self._focus.on("time")
        return self._act(self._advance, self._sandbox.now + duration)

    def given(
        self,
        state: T,
        *,
        key: object = None,
        tenant: str | None = None,
        history: Iterable[object] = (),
        timeouts: Mapping[str, tuple[object, timedelta]] | None = None,
        step: object = None,
    ) -> T:
        """Store a saga in mid-flight. None of its code runs. A document needs its `key`.

        `history` lists the messages that it has applied, oldest first, which is what a rejection will compensate.
        `timeouts` gives, for each name, the message and the time left.
        A flow is about to begin `step`, or its `saga_step`. Unless `history` lists steps, those before it have run.
        """
        self._act(seed, self._sandbox, state, key, tenant, history, timeouts or {}, step)
        return state

    # Faults

    def redeliver(self, message: object) -> list[Outcome]:
        """Deliver the last sent message of this type again, as a broker might. Returns each consumer's outcome."""
        sends = self._sends(message)
        if not sends:
            raise HarnessError(f"No {getattr(message, '__name__', message)} has been sent, so none can be redelivered.")
        sandbox, envelope, outcomes = self._sandbox, sends[-1].envelope, []
        for consumer in sandbox.router.consumers_of(envelope.type):
            attempt = self._act(sandbox.receive, consumer, envelope)
            self._raise_error(attempt)
            outcomes.append(attempt.outcome)
        self.run()
        return outcomes

    def conflict(self, message: object, *, times: int = 1, consumer: str | None = None) -> None:
        """Have the next delivery of this type, or step, lose a version conflict once its code has run, and rerun."""
        self._add_fault(message, consumer, partial(ConflictError, "The test forced a version conflict."), times)

    def fail_before_commit(
        self, message: object, error: BaseException | None = None, *, times: int = 1, consumer: str | None = None
    ) -> None:
        """Fail the next attempt at this type, or step, once everything is written. The failure policy then decides."""
        self._add_fault(message, consumer, lambda: error or HarnessError("The test failed this attempt."), times)

    # Looking

    @property
    def now(self) -> datetime:
        self._focus.on("time")
        return self._sandbox.now

    @overload
    def sent(self, message: type[T]) -> list[T]: ...
    @overload
    def sent(self, message: object = None) -> list[Any]: ...
    def sent(self, message: object = None) -> list[Any]:
        """Every committed send of this type or union, or of any, oldest first. Timeouts are not sends."""
        found = []
        for send in self._sends(message):
            with suppress(DecodeError):  # only an envelope that the test broke on purpose
                found.append(self._sandbox.decode(send.kind, send.envelope))
        return found

    def envelopes(self, message: object = None) -> list[Envelope]:
        """As `sent`, with ids, tenants and headers."""
        self._focus.on("envelopes")
        return [send.envelope for send in self._sends(message)]

    def pending(self) -> list[Any]:
        """The messages still in the outbox, once for each consumer: timeouts, retries, scheduled and held ones."""
        sandbox, found = self._sandbox, []
        for each in self._act(sandbox.waiting):
            try:
                found.append(sandbox.runner(each.row.consumer).consumer.decode(each.row))
            except RelayerError:
                found.append(each.row.envelope)
        return found

    def state(self, state: type[T], key: object, *, tenant: str | None = None) -> T | Any:
        """The saga's state as last committed; None if there is no such saga.

        `Any` stands for that None, so that a type checker accepts both `h.state(...).saga_status` and `is None`.
        """
        return self._sandbox.call(partial(Sagas(self.app).get, state, key, tenant=tenant))

    def history(
        self, state: type, key: object, *, tenant: str | None = None, compensations: bool = False
    ) -> list[HistoryEntry]:
        """As `app.sagas.history`."""
        read = partial(Sagas(self.app).history, state, key, tenant=tenant, compensations=compensations)
        return self._sandbox.call(read)

    def dead_letters(self, **filters: Any) -> list[DeadLetter]:
        """As `app.dead_letters.find`."""
        return self._sandbox.call(partial(DeadLetters(self.app).find, **filters))

    @contextmanager
    def session(self) -> Iterator[Session]:
        """A blocking session on the throwaway database, for any kind of application. It commits on leaving."""
        with Session(self._sandbox.sync_engine, expire_on_commit=False) as session:
            yield session
            session.commit()

    @property
    def _sandbox(self) -> Sandbox:
        if self._open is None:
            raise HarnessError("This harness is not open. Use it inside 'with Harness(app) as h:'.")
        return self._open

    def _act(self, function: Callable[..., T], *args: Any) -> T:
        if self._sandbox.is_delivering:
            raise HarnessError("A stub or handler cannot drive the harness. Return the reply, or use ctx.send().")
        return self._sandbox.call(function, *args)

    def _sends(self, message: object) -> list[Send]:
        kinds = None if message is None else frozenset(message_types(message))
        sends = [send for send in self._sandbox.sends if kinds is None or send.kind in kinds]
        self._focus.on_sends(kinds, sends)
        if self._sandbox.is_delivering:
            self._focus.on("dependence")
        return sends

    def _run(self) -> int:
        delivered = Counter[str]()
        self._sandbox.tick()
        while self._deliver_one(delivered):
            pass
        return delivered.total()

    def _deliver_one(self, delivered: Counter[str]) -> bool:
        sandbox = self._sandbox
        if (row := sandbox.claim_next()) is None:
            return False
        if delivered.total() >= self._max_deliveries:
            with sandbox.slot.transaction() as connection:
                outbox.release(sandbox.database.tables, connection, [row])
            raise HarnessError(self._endless(delivered))
        attempt = sandbox.deliver(row)
        delivered[row.envelope.type] += attempt.outcome is not Outcome.POSTPONED or attempt.error is not None
        self._raise_error(attempt)
        return True

    def _work_for_waiter(self, seconds: float, *, stepwise: bool) -> bool:
        """In place of waiting: deliver what is due, or else move the clock to whatever is next."""

        def work() -> bool:
            self._sandbox.tick()
            if self._deliver_one(self._delivered) if stepwise else self._run():
                return True
            self._delivered.clear()
            self._focus.on("time")
            return self._skip_to_next(self._sandbox.now + timedelta(seconds=seconds))

        return self._act(work)

    def _endless(self, delivered: Counter[str]) -> str:
        most = ", ".join(f"{count:,} of {name}" for name, count in delivered.most_common(3))
        return (
            f"After {self._max_deliveries:,} deliveries at one instant ({most}) there was still more to do. Does "
            "something send to itself forever? If the work is real, raise the budget: Harness(max_deliveries=)."
        )

    def _advance(self, until: datetime) -> int:
        attempts = self._run()
        while self._skip_to_next(until):
            attempts += self._run()
        return attempts

    def _skip_to_next(self, until: datetime) -> bool:
        """Move the clock to the next thing that falls due. If there is none by then, to then, and return False."""
        sandbox = self._sandbox
        due = sandbox.next_due()
        sandbox.now = min(due or until, until)
        return sandbox.now == due

    def _raise_error(self, attempt: Attempt) -> None:
        """The failure policy has already run, so a test that catches this can go on."""
        error = attempt.error
        if not self.raise_errors or error is None or attempt.outcome in (Outcome.POSTPONED, Outcome.DUPLICATE):
            return
        if not isinstance(error, Interruption | GivenUpError | DecodeError) and not self._faults.made(error):
            error.add_note(f"Raised while {attempt.row.consumer!r} handled {attempt.row.envelope.type!r}.")
            raise error

    def _add_fault(self, message: object, name: str | None, error: Callable[[], BaseException], times: int) -> None:
        sandbox = self._sandbox
        registry = sandbox.wiring.registry
        if name is not None and name not in registry.consumers:
            raise HarnessError(f"There is no consumer named {name!r}. There are: {', '.join(registry.consumers)}.")
        targets: list[MessageType | FlowStep] = []
        for _, step, named in find_step(sandbox.wiring.catalog, message) if is_step(message) else ():
            targets += step.awaits if named.action == "step" and step.runs_on_receipt else [named]
        self._faults.add(targets or message_types(message), name, error, require_count(times, "times"))
        for consumer in (*registry.consumers.values(), sandbox.router.stubs.consumer):
            middleware = consumer.settings.middleware
            if self._faults not in middleware:
                consumer.settings = replace(consumer.settings, middleware=(self._faults, *middleware))


class ExploringHarness(Harness):
    """With what only the explorer may reach."""

    @property
    def sandbox(self) -> Sandbox:
        return self._sandbox

    @property
    def has_waiting_fault(self) -> bool:
        return self._faults.are_waiting

    def new_focus(self) -> Focus:
        self._focus = Focus()
        return self._focus


def require_count(value: int, name: str, *, least: int = 1) -> int:
    if type(value) is not int or value < least:
        raise HarnessError(f"{name}= must be a whole number from {least}, not {value!r}.")
    return value

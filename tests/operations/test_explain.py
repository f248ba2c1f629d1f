import json

import pytest
from click.testing import CliRunner
from sqlalchemy import create_engine, event, text
from sqlalchemy.orm import DeclarativeBase, Mapped, Session, mapped_column, reconstructor, sessionmaker

from relayer_sagas import EnvelopeHook, MessageError, Relayer, Saga, SagaState
from relayer_sagas.cli import loading, main
from relayer_sagas.operations import Operations
from tests.delivery.accounts import Act, Ledger


class Base(DeclarativeBase):
    pass


class Rebuilt(SagaState, Base):
    __tablename__ = "rebuilt"
    id: Mapped[int] = mapped_column(primary_key=True)

    @reconstructor
    def on_load(self):
        pass


class Rebuilding(Saga[Rebuilt, Act]):
    def transition(self, state, act, ctx):
        pass


class Searching(Ledger):
    def load(self, act, ctx):
        return None


class Auditing(Session):
    def flush(self, objects=None):
        super().flush(objects)


@pytest.fixture
def engine(postgres_url, monkeypatch):
    monkeypatch.delenv("RELAYER_FAST_PATHS", raising=False)
    engine = create_engine(postgres_url)
    yield engine
    engine.dispose()


def reasons(bind, saga=None, configure=lambda consumer: consumer):
    app = Relayer(bind)
    configure(app.consumer("ledger").saga(saga or Ledger()).batch(8)).build()
    app.create_tables()
    return " ".join(Operations(app).explain("ledger")["ledger"])


def test_a_plain_consumer_has_nothing_to_explain(engine):
    assert reasons(engine) == ""


def test_each_declaration_that_slows_a_consumer_is_named(engine, monkeypatch):
    assert "Rebuilt has a reconstructor" in reasons(engine, Rebuilding())
    assert "its own load()" in reasons(engine, Searching())
    assert "has hooks" in reasons(engine, configure=lambda consumer: consumer.hook(EnvelopeHook()))
    assert "Auditing overrides Session.flush" in reasons(sessionmaker(engine, class_=Auditing))
    with engine.begin() as connection:
        connection.execute(text("CREATE RULE noting AS ON UPDATE TO accounts DO ALSO NOTIFY changed"))
    assert "has rules" in reasons(engine) and "one at a time" in reasons(engine)
    event.listen(engine, "before_cursor_execute", lambda *arguments: None)
    assert "the engine has event listeners" in reasons(engine)
    monkeypatch.setenv("RELAYER_FAST_PATHS", "0")
    assert "RELAYER_FAST_PATHS is 0" in reasons(engine)


def test_the_command_lists_every_consumer_and_refuses_an_unknown_one(sqlite_url, monkeypatch):
    app = Relayer(sqlite_url)
    app.consumer("plain").saga(Ledger()).build()
    app.consumer("searching").saga(Searching()).build()
    app.create_tables()
    monkeypatch.setattr(loading, "load_app", lambda spec: app)

    def cli(*arguments):
        return CliRunner().invoke(main, ["--app", "a:b", "explain", *arguments]).output

    assert cli().startswith("plain: nothing that it declares slows it down.\nsearching:\n  The state is loaded")
    assert json.loads(cli("plain", "--json")) == {"plain": []}
    with pytest.raises(MessageError, match="has: plain, searching"):
        Operations(app).explain("typo")
    app.close()

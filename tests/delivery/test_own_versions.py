"""States whose model has a `version_id_col` of its own."""

from uuid import uuid4

import pytest
from sqlalchemy import String
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column

from relayer_sagas import RepairRefusedError, Saga, SagaState
from relayer_sagas.operations import Operations
from tests.delivery.shop import Step, deliver
from tests.support import servers
from tests.support.apps import Event, SyncApp, blocking, together


class Base(DeclarativeBase):
    pass


class Draft(SagaState, Base):
    """Its revision is raised by hand, now and then."""

    __tablename__ = "drafts"
    id: Mapped[int] = mapped_column(primary_key=True, autoincrement=False)
    count: Mapped[int] = mapped_column(default=0)
    revision: Mapped[int] = mapped_column(default=1)
    __mapper_args__ = {"version_id_col": revision, "version_id_generator": False}  # noqa: RUF012


class Tagged(SagaState, Base):
    __tablename__ = "tagged"
    id: Mapped[int] = mapped_column(primary_key=True, autoincrement=False)
    count: Mapped[int] = mapped_column(default=0)
    tag: Mapped[str] = mapped_column(String(32))
    __mapper_args__ = {"version_id_col": tag, "version_id_generator": lambda old: uuid4().hex}  # noqa: RUF012


def counting(app, state, meanwhile=lambda: None, *, by_query=False):
    class Counting(Saga[state, Step]):
        def create(self, message, ctx):
            return state(id=1, count=0)

        def transition(self, row, message, ctx):
            row.count += 1
            if not ctx.is_new:
                meanwhile()

    class ByQuery(Counting):
        def load(self, message, ctx):
            return ctx.session.get(state, 1)

    pipeline = app.consumer("counts").saga(ByQuery() if by_query else Counting()).retry([]).build()
    app.create(Base.metadata)
    return pipeline


@pytest.mark.parametrize("by_query", [False, True])
def test_a_version_that_need_not_change_loses_no_update(server_apps, by_query):
    app, has_read = server_apps(), Event()
    first = counting(app, Draft, lambda: (has_read.set(), blocking(servers.await_lock_waiter, app)), by_query=by_query)
    second = counting(server_apps(), Draft, by_query=by_query)
    deliver(second, Step(1, "start"))
    together(lambda: deliver(first, Step(1, "a")), lambda: has_read.wait() and deliver(second, Step(1, "b")))
    assert app.sagas.get(Draft, 1).count == 3


def test_a_repair_takes_a_version_that_is_no_number(url):
    app = SyncApp(url)
    deliver(counting(app, Tagged), Step(1, "start"))
    operations, shown = Operations(app.real), app.sagas.get(Tagged, 1).tag
    operations.edit("tagged", 1, {"count": "5"}, "why", version=shown)
    with pytest.raises(RepairRefusedError, match=f"not {shown}"):
        operations.complete("tagged", 1, "why", version=shown)
    app.close()

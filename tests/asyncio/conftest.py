import asyncio
import inspect

import pytest

from relayer_sagas import AsyncRelayer


@pytest.fixture(params=["aiosqlite", "psycopg", "asyncpg"])
def async_url(request):
    if request.param == "aiosqlite":
        return request.getfixturevalue("sqlite_url").replace("sqlite", "sqlite+aiosqlite", 1)
    return request.getfixturevalue("direct_postgres_url").replace("psycopg", request.param, 1)


@pytest.fixture
def app(async_url):
    return AsyncRelayer(async_url)


def pytest_itemcollected(item):
    if "async_url" in item.fixturenames:
        item.add_marker("database")


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    """Run an `async def` test on a loop of its own, and require that it leaves no task or connection behind."""
    test, fixtures = pyfuncitem.obj, pyfuncitem.funcargs
    if not inspect.iscoroutinefunction(test):
        return None

    async def run():
        app = fixtures.get("app")
        try:
            await test(**{name: fixtures[name] for name in inspect.signature(test).parameters})
            assert asyncio.all_tasks() == {asyncio.current_task()}
            assert app is None or app.engine.pool.checkedout() == 0
        finally:
            if app:
                await app.close()

    asyncio.run(run())
    return True

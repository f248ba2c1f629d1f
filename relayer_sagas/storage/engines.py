"""Creating an engine with the settings that every database shares."""

from collections.abc import Mapping
from typing import Any

from sqlalchemy import URL, Engine, create_engine

from relayer_sagas.base.errors import ConfigurationError
from relayer_sagas.storage import forks

_INSTALL = {
    "psycopg": "install this package with its 'postgres' extra, or run: pip install 'psycopg[binary]'",
    "aiosqlite": "install this package with its 'asyncio' extra, or run: pip install aiosqlite",
    "pymysql": "install this package with its 'mysql' extra, or run: pip install 'PyMySQL[rsa]'",
    "asyncmy": "install this package with its 'mysql' and 'asyncio' extras, or run: pip install asyncmy",
}


def create(url: URL, defaults: Mapping[str, Any], *, is_async: bool, **options: Any) -> Engine:
    """`defaults` are arguments for the driver, unless the URL gives them."""
    arguments = {name: value for name, value in defaults.items() if name not in url.query}
    # A worker's concurrency bounds its connections, so the pool need not, and a hung handler starves nobody.
    options |= {"pool_size": 8, "max_overflow": -1, "connect_args": arguments}
    try:
        if not is_async:
            return forks.guard(create_engine(url, **options))
        from sqlalchemy.ext.asyncio import create_async_engine

        return forks.guard(create_async_engine(url, **options).sync_engine)
    except ImportError as error:
        fix = _INSTALL.get(url.get_driver_name(), f"run: pip install {url.get_driver_name()}")
        raise ConfigurationError(f"The database driver is missing ({error}): {fix}") from error

import pytest

from relayer_sagas.operations import Operations
from tests.operations.shop import Shop
from tests.support.apps import api, app, apps, postgres_app, postgres_apps, server_app, server_apps  # noqa: F401


@pytest.fixture
def shop(url):
    shop = Shop(url)
    shop.app.create_tables()
    yield shop
    shop.app.close()


@pytest.fixture
def ops(shop):
    return Operations(shop.app)

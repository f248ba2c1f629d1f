import pytest

from relayer_sagas.operations import Operations
from tests.operations.shop import Shop


@pytest.fixture
def shop(url):
    shop = Shop(url)
    shop.app.create_tables()
    yield shop
    shop.app.close()


@pytest.fixture
def ops(shop):
    return Operations(shop.app)

import pytest

from tests.support.apps import Apps, api  # noqa: F401


@pytest.fixture
def apps(request, mysql_url, api):  # noqa: F811
    with Apps(mysql_url, api, request.node.name) as made:
        yield made


@pytest.fixture
def app(apps):
    return apps()

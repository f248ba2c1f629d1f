from tests.sagas.trips import clock  # noqa: F401
from tests.support.apps import api, app, apps, postgres_app, postgres_apps, server_app, server_apps  # noqa: F401

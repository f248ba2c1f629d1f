from tests.support.apps import api, app, apps, server_app, server_apps  # noqa: F401

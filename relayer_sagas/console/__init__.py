"""The web console. Mount `Console(app, authorize=...)` in a Starlette or FastAPI application."""

from relayer_sagas.base.errors import ConfigurationError

try:
    from relayer_sagas.console.application import Console
except ModuleNotFoundError as error:
    raise ConfigurationError(
        f"The console needs {error.name}: install this package with its 'console' extra, "
        "or run: pip install starlette jinja2 uvicorn"
    ) from error

__all__ = ["Console"]

"""An error as one line and an exit code."""

from enum import IntEnum

import click
from sqlalchemy.exc import DBAPIError

from relayer_sagas.base.errors import ConfigurationError, DatabaseUnavailableError, MessageError, RelayerError
from relayer_sagas.base.text import visible
from relayer_sagas.cli.text import without_passwords

_SEE_MORE = "Put --traceback before the command to see where."


class ExitCode(IntEnum):
    PROBLEM = 1
    USAGE = 2
    UNAVAILABLE = 3


class Failure(click.ClickException):
    def __init__(self, text: str, code: ExitCode = ExitCode.PROBLEM) -> None:
        super().__init__(visible(without_passwords(" ".join(text.split()))))
        self.exit_code = code  # type: ignore[misc]

    @classmethod
    def of(cls, error: Exception) -> "Failure":
        match error:
            case DatabaseUnavailableError():
                return cls(str(error), ExitCode.UNAVAILABLE)
            case ConfigurationError() | MessageError():
                return cls(str(error), ExitCode.USAGE)
            case RelayerError():
                return cls(str(error))
            case DBAPIError():
                cause = str(error.orig).partition("\n")[0]
                return cls(f"The database refused a statement: {cause}. {_SEE_MORE}")
        return cls(f"{describe(error)} {_SEE_MORE}")


def describe(error: BaseException) -> str:
    text = str(error) if isinstance(error, RelayerError) else f"{type(error).__name__}: {error}"
    return text.rstrip(".: ") + "."

"""An error as text that can be stored and logged, whatever it holds."""

import traceback

from relayer_sagas.base.errors import GivenUpError
from relayer_sagas.base.interruptions import Interruption
from relayer_sagas.storage.records import storable


def summary(error: BaseException) -> str:
    try:
        text = str(error)
    except BaseException:  # it is the application's code
        text = "(its text could not be read)"
    if not isinstance(error, GivenUpError | Interruption):
        text = f"{type(error).__name__}: {text}" if text else type(error).__name__
    return storable(text, 2000)


def report(error: BaseException) -> str:
    """The summary, then the traceback if there is one."""
    if error.__traceback__ is None and error.__cause__ is None:
        return summary(error)
    try:
        lines = traceback.format_exception(error)
    except BaseException:  # it reads the error's attributes
        lines = traceback.format_tb(error.__traceback__)
    return f"{summary(error)}\n\n{storable(''.join(lines))}"


def for_log(error: BaseException) -> str:
    """The text may come from outside, and must not forge a line or steer a terminal."""
    return ascii(summary(error))[1:-1]

"""How a broker can fail: as a whole, or for one message."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from relayer_sagas.base.errors import ConfigurationError, RelayerError


class BrokerUnavailableError(RelayerError):
    """The broker cannot be reached, or takes no messages for now. No message is to blame, so no attempt is spent."""


class BrokerFullError(BrokerUnavailableError):
    """A queue or stream has no room. The connection is sound."""

    def __init__(self, text: str, *, may_never_fit: bool = False) -> None:
        super().__init__(text)
        self.may_never_fit = may_never_fit


class MessageRefusedError(RelayerError):
    """The broker works but will not take this message. That spends one of the message's attempts."""


class MissingClientError(ConfigurationError, ImportError):
    """A transport was imported without its extra."""

    @classmethod
    def of(cls, extra: str, package: str) -> "MissingClientError":
        return cls(f"This transport needs the '{extra}' extra of relayer-sagas. Run: pip install {package}")


@asynccontextmanager
async def outage_on_failure(broker: object, seconds: float | None) -> AsyncIterator[None]:
    """Report whatever a client raises, or its silence, as an outage: blaming a message takes positive evidence."""
    try:
        async with asyncio.timeout(seconds):
            yield
    except RelayerError:
        raise
    except TimeoutError as error:
        raise BrokerUnavailableError(f"{broker} did not answer in time") from error
    except Exception as error:
        raise BrokerUnavailableError(f"{broker} is unavailable: {type(error).__name__}: {error}") from error
    except asyncio.CancelledError as error:
        task = asyncio.current_task()
        if task is None or task.cancelling():
            raise
        # Nobody cancelled this task: the client cancelled its own futures when the connection went.
        raise BrokerUnavailableError(f"{broker} closed the connection") from error

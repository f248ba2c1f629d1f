"""Every error that the library raises."""


class RelayerError(Exception):
    """The base of all this library's errors."""


class ConfigurationError(RelayerError):
    """The application is set up in a way that cannot work. The text names the fix."""


class MissingKeyError(ConfigurationError):
    """A stored body is encrypted with a key that is not among this application's `encryption_keys`."""


class MessageError(RelayerError, ValueError):
    """A message, envelope or key cannot be carried as it is."""


class DecodeError(MessageError):
    """Stored or received bytes do not fit their class. Retrying cannot help, so the message is dead-lettered."""


class ErasedError(DecodeError):
    """The body went with the saga that sent it."""


class UnknownMessageError(RelayerError):
    """This code knows no such type, or only older versions of it. Retried, since a deploy may bring its handler."""


class UnknownStepError(UnknownMessageError):
    """A flow stands at a step that this code lacks. No rule discards or rejects it, which would skip the step."""

    may_come = False  # whether newer code may have queued it, so that a retry could reach that code


class SagaStuckError(RelayerError):
    """A dead letter keeps the saga from going on, so that waiting for it is of no use."""

    dead_letter_id: int


class SagaNotFoundError(RelayerError):
    """No saga has this key, and the message cannot start one."""


class RepairRefusedError(RelayerError):
    """The saga is not as the repair needs it: it has changed since it was read, or has not ended. Nothing changed."""


class DeadLetterNotFoundError(RelayerError, LookupError):
    """No dead letter has this id."""


class DeliveryError(RelayerError):
    """Application code broke a rule of the delivery, such as by committing its session."""


class TimeLimitError(RelayerError):
    """An attempt outlasted its consumer's time limit."""


class DatabaseUnavailableError(RelayerError):
    """The database cannot be reached or cannot take writes. No attempt was spent; do not acknowledge the message."""


class GivenUpError(RelayerError):
    """Stands in for an exception where a message was given up without one, as by `ctx.dead_letter`."""

"""The documented import path of `app.dead_letters`'s class."""

from relayer_sagas.delivery.dead_letters import DeadLetter, DeadLetters

__all__ = ["DeadLetter", "DeadLetters"]

"""What `build()` returns."""

from dataclasses import dataclass

from relayer_sagas.base.errors import ConfigurationError
from relayer_sagas.base.outcomes import Outcome
from relayer_sagas.delivery.registry import HasRegistry
from relayer_sagas.delivery.runner import Runner
from relayer_sagas.messages.envelope import Envelope


@dataclass(frozen=True)
class NamedRunner:
    """A consumer's runner in whichever registry is current, which under the test kit is not the application's own."""

    name: str
    app: HasRegistry

    def receive(self, envelope: Envelope) -> Outcome:
        runner = self.app.__registry__().processors.get(self.name)
        if not isinstance(runner, Runner):
            raise ConfigurationError(f"The consumer {self.name!r} was built inside a harness, and ended with it.")
        return runner.receive(envelope)


class Pipeline:
    """A built consumer."""

    def __init__(self, runner: NamedRunner) -> None:
        self._runner = runner

    @property
    def name(self) -> str:
        return self._runner.name

    def deliver(self, envelope: Envelope) -> Outcome:
        """Handle a message from a broker loop of your own. When this returns the database has it, so acknowledge it.

        Raises `DatabaseUnavailableError` if the database cannot be reached, and `MessageError` past a size limit.
        """
        return self._runner.receive(envelope)

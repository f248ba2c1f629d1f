"""Whether an ending is right."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from relayer_sagas.storage.records import saga_id_parts
from relayer_sagas.testing.errors import HarnessError
from relayer_sagas.testing.exploration.situation import Situation
from relayer_sagas.testing.exploration.stage import Stage
from relayer_sagas.testing.exploration.wording import shown
from relayer_sagas.testing.sandbox import Sandbox


@dataclass(frozen=True)
class Problem:
    text: str
    error: BaseException | None = None


class Judge:
    def __init__(self, sandbox: Sandbox, stage: Stage, check: Callable[[], object] | None, allows_active: bool) -> None:
        self._sandbox, self._stage, self._check, self._allows_active = sandbox, stage, check, allows_active

    def problem(self, situation: Situation, active: Sequence[str]) -> Problem | None:
        """Call the check where nothing is left to do. `active` is what `left_active` says of the same tables."""
        self._sandbox.call(self._stage.enter, situation)
        stuck = f"{', '.join(active)} {'is' if len(active) == 1 else 'are'} still active, and nothing is left to wake"
        stuck += f" {'it' if len(active) == 1 else 'them'}. Set a timeout, or pass allow_active=True if that is meant."
        try:
            if self._check and self._check() is False:
                raise AssertionError("it returned False")
        except (KeyboardInterrupt, SystemExit, HarnessError):
            raise
        except BaseException as error:  # pytest.fail() raises no Exception
            text = "\n".join(shown(line) for line in f"{type(error).__name__}: {error}".removesuffix(": ").splitlines())
            return Problem(f"The check failed: {text}" + (f"\nAlso, {stuck}" if active else ""), error)
        finally:
            self._sandbox.call(self._stage.snapshots.take)
        return Problem(stuck) if active else None

    def left_active(self, situation: Situation) -> list[str]:
        if self._allows_active:
            return []
        self._sandbox.call(self._stage.enter, situation)
        found = []
        for saga_id in self._sandbox.call(self._sandbox.active_saga_ids):
            name, tenant, key = saga_id_parts(saga_id)
            store = self._sandbox.wiring.catalog.named(name)
            found.append(shown(f"{store.cls.__name__ if store else name} {key}" + (f" of {tenant}" if tenant else "")))
        return found

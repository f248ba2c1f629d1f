"""Which sagas other processes keep changing too, so that a delivery does better to lock first than to run twice."""

_CONFLICT_HEAT = 32  # each delivery takes one away
_HOT = 4 * _CONFLICT_HEAT
_MOST_SAGAS = 1024


class Contention:
    """Only a hint: threads share it without a lock, and a lost count costs at most a rerun."""

    def __init__(self) -> None:
        self._heat: dict[str | None, int] = {}

    def note_conflict(self, saga_id: str | None) -> None:
        if saga_id is not None:
            if len(self._heat) >= _MOST_SAGAS:
                self._heat.clear()
            self._heat[saga_id] = self._heat.get(saga_id, 0) + _CONFLICT_HEAT

    def is_hot(self, saga_id: str | None) -> bool:
        """Ask once for each delivery."""
        heat = self._heat.pop(saga_id, 0)
        if heat > 1:
            self._heat[saga_id] = heat - 1
        return heat > _HOT

"""What the application's code saw during one run, less what belongs to attempts that were rolled back."""

from collections import defaultdict

from sqlalchemy import ClauseElement, inspect

# The library's own columns, and the one that is edited in place, for which a plain session has no history.
UNWATCHED = {"saga_version", "saga_status", "saga_updated_at", "saga_last_delivery", "notes"}


def label(row):
    """Names an object without loading anything."""
    instance = inspect(row)
    name = row.__dict__.get("label") or (instance.identity[0] if instance.identity else row.__dict__.get("id"))
    return f"{type(row).__name__} {name}"


def show(value):
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(show, value))}]"
    if isinstance(value, ClauseElement):
        return f"SQL({value})"
    return label(value) if hasattr(value, "_sa_instance_state") else repr(value)


def changes(row):
    """Its attributes' history. A new state shows its defaults, so what its values replaced is left out."""
    instance, found = inspect(row), []
    for attribute in instance.attrs:
        if attribute.key not in UNWATCHED and (history := attribute.history).has_changes():
            old = show(history.deleted) if instance.has_identity else "new"
            found.append(f"{attribute.key}: {old} -> {show(history.added)}")
    return "; ".join(sorted(found))


class Journal:
    def __init__(self):
        self.clear()

    def clear(self):
        self._seen = {}
        self._current = []
        self._session_of = {}
        self._events = defaultdict(list)
        self._loads = defaultdict(list)
        self._commits = defaultdict(list)
        self._held = []

    def hold(self, found):
        """A session holds objects weakly, so whether it loads one again would depend on the garbage collector."""
        self._held.append(found)
        return found

    def begin(self, step):
        """A step's code starts to run. This replaces any earlier attempt at it."""
        self._current = self._seen[step.number] = []

    def place(self, step, state):
        self._session_of.pop(step.number, None)
        self._session_of[step.number] = (inspect(state).session, label(state))

    def saw(self, what, value):
        """From the code of the running step, or a validator or attribute listener that it set off."""
        self._current.append(f"{what} = {show(value)}")

    def event(self, session, row, name, detail=""):
        """Compared in order for each object, since one flush may cover several deliveries."""
        self._events[session].append((label(row), f"{name} {detail}".strip()))

    def load(self, session, row, name):
        """Compared only without batches, which may load a state ahead of its turn and again."""
        self._loads[session].append((label(row), name))

    def commit_event(self, session, name, rows=()):
        """Counts for each step of the transaction."""
        self._commits[session].append((name, {label(row) for row in rows}))

    def read(self, failed):
        applied = {number: place for number, place in self._session_of.items() if number not in failed}
        found = defaultdict(list, {"order of the applied steps": list(applied)})
        for number, (session, state) in applied.items():
            found[f"seen by step {number}"] = self._seen[number]
            found[f"commit events of step {number}"] = [
                f"{name}, which finds its state" if state in rows else name for name, rows in self._commits[session]
            ]
        for session in dict.fromkeys(session for session, _ in applied.values()):
            for row, event in self._events[session]:
                found[f"events of {row}"].append(event)
            for row, event in self._loads[session]:
                found[f"loads of {row}"].append(event)
        return dict(found)

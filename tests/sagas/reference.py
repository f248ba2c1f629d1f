"""What sagas should do, in plain Python, with no database and none of the library's code."""

from dataclasses import dataclass, field

RETRY_SECONDS = 1


@dataclass(frozen=True)
class Job:
    """Something to deliver. `verb` is what a message asks for, or else `alarm`, `undo` or `close`."""

    label: str
    key: int
    verb: str
    timer: str = ""
    seconds: int = 0


@dataclass
class Process:
    status: str = "active"
    log: list[str] = field(default_factory=list)
    to_undo: list[str] = field(default_factory=list)
    timers: dict[str, Job] = field(default_factory=dict)


class Reference:
    def __init__(self):
        self.now = 0
        self.sagas = {}
        self.known = set()
        self.queue = {}  # each job with when it is due; None for a held one, which may be rechecked at any time
        self.dead = set()

    def arrive(self, job, fault):
        if job in self.known:
            return "duplicate"
        self.known.add(job)
        return self.run(job, fault)

    def run(self, job, fault):
        """The outcome of one delivery. `fault` strikes in saga code: `error`, `fatal`, `conflict` or None."""
        self.queue.pop(job, None)
        saga = self.sagas.get(job.key)
        if job.verb == "alarm" and saga.timers.get(job.timer) != job:
            return "discarded"
        if saga is None and job.verb != "start":
            self.queue[job] = None
            return "postponed"
        if fault == "error":
            self.queue[job] = self.now + RETRY_SECONDS
            return "retrying"
        if fault == "fatal":
            if saga is None or saga.status != "active":
                self.dead.add(job)
                return "dead_lettered"
            saga.to_undo.append(f"failed {job.label}")
            self.reject(job.key)
            return "rejected"
        return self._apply(job, self.sagas.setdefault(job.key, Process()))

    def reject(self, key):
        saga = self.sagas[key]
        if saga.status != "active":
            return False
        self._end(saga, "compensating")
        self._queue_undo(key)
        return True

    def replay(self, job):
        self.dead.remove(job)
        self.queue[job] = self.now

    def _apply(self, job, saga):
        if saga.status != "active" and job.verb not in ("undo", "close"):
            saga.log.append(f"late {job.label}")
            return "late"
        saga.log.append(job.label)
        if saga.status == "active":
            saga.to_undo.append(job.label)
        match job.verb:
            case "set":
                self._cancel(saga, job.timer)
                alarm = saga.timers[job.timer] = Job(f"alarm of {job.label}", job.key, "alarm", job.timer)
                self.queue[alarm] = self.now + job.seconds
            case "cancel" | "alarm":
                self._cancel(saga, job.timer)
            case "complete":
                self._end(saga, "completed")
            case "reject":
                self.reject(job.key)
            case "undo":
                self._queue_undo(job.key)
            case "close":
                saga.status = "rejected"
        return "applied"

    def _cancel(self, saga, name):
        self.queue.pop(saga.timers.pop(name, None), None)

    def _end(self, saga, status):
        saga.status = status
        for name in list(saga.timers):
            self._cancel(saga, name)

    def _queue_undo(self, key):
        left = self.sagas[key].to_undo
        self.queue[Job(f"undo {left.pop()}", key, "undo") if left else Job(f"close {key}", key, "close")] = self.now

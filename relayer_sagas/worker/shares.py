"""One consumer's share of a worker: its claimed rows, the time that it has had, and what to claim for it next."""

from collections import Counter
from collections.abc import Callable
from time import monotonic

from relayer_sagas.delivery.registry import Processor
from relayer_sagas.storage.records import Claimed, QueuedMessage, Skip

# A claim is for about this much work, so that quick handlers share its cost and slow ones leave the rest to others.
_CLAIM_SECONDS = 0.25
LARGEST_CLAIM = 128
_BATCH_BYTES = 4 * 2**20
_RESCAN_SECONDS = 5.0  # a row that falls due among those that were skipped is found by then
_TURN_SECONDS = 0.05  # how far sagas that keep coming back may get ahead of the others
_MOST_RECENT = 2 * LARGEST_CLAIM
_LONG_SEARCH_SECONDS = 0.05  # through lanes that must all wait; after one, it rests
_REST_FOR_EACH_SECOND = 20


class Share:
    """The backlog's lock guards it."""

    def __init__(self, processor: Processor, concurrency: int, *, rotates: bool) -> None:
        """Unless it `rotates` among sagas, a single thread takes its rows strictly in order."""
        self.processor = processor
        self.waiting: dict[QueuedMessage, float] = {}  # in order, each with when it was claimed
        self.is_wanted = True  # the outbox may have more for it
        self.is_urgent = False  # the outbox may have some that go before those that are waiting here
        self.turns = processor.gate.turns() if processor.gate else None
        self._searched, self._rests_until = 0.0, 0.0
        self._claims_at_priority: int | None = None  # it claims again before it starts a row below this
        self.is_deep = False  # its last claim from the head of the queue was full
        self.running = 0  # threads
        self.spent = 0.0  # their seconds, on a scale that all consumers share
        self.seconds_each = _CLAIM_SECONDS
        self._concurrency = concurrency
        self._batches = True  # whether its last work could have shared a transaction
        self._passed_over: frozenset[str] = frozenset()  # the sagas that its last claim skipped
        self._skip: Skip | None = None  # how far such claims have looked
        self._skip_ends_at = 0.0
        self._rotates = rotates
        self._recent: dict[str, None] = {}  # the sagas that ran last, in order
        self._repeating: set[str] = set()  # those of them that ran more than once
        self._owed = 0.0  # the seconds by which these are ahead of all others

    @property
    def is_idle(self) -> bool:
        return not (self.waiting or self.is_wanted or self._passed_over)

    @property
    def quota(self) -> int:
        if gate := self.processor.gate:  # what is claimed ahead is ahead of every other tenant, or may be refused
            is_limited = any(limit.step is None for limit in gate.limits)
            free = max(1, self._concurrency - self.running)
            return min(free, gate.appetite) if is_limited else max(self._concurrency, self.processor.batch_size)
        if self.is_urgent and self.waiting:
            return max(self._concurrency, self.processor.batch_size)
        size = max(self._concurrency, min(int(self._concurrency * _CLAIM_SECONDS / self.seconds_each), LARGEST_CLAIM))
        return max(size, self.processor.batch_size) if self._batches else size

    @property
    def _has_priorities(self) -> bool:
        return bool(self.waiting) and bool(next(iter(self.waiting)).priority or next(reversed(self.waiting)).priority)

    @property
    def _has_room(self) -> bool:
        return len(self.waiting) < LARGEST_CLAIM * (self._concurrency + 1)

    def first(self, is_free: Callable[[QueuedMessage], bool]) -> QueuedMessage | None:
        """The row to start next. None also if it is other sagas' turn, and a claim may find one."""
        if self.is_urgent and self.is_wanted:
            return None
        if self._owed > _TURN_SECONDS and not (self.turns or self._has_priorities):
            if row := next((row for row in self.waiting if row.saga_id not in self._repeating and is_free(row)), None):
                return row
            if self.is_wanted and self._has_room:
                return None
            self._owed = 0.0
        return next(filter(is_free, self.waiting), None)

    def add(self, row: QueuedMessage) -> None:
        """Behind those of its priority or a higher one."""
        last = next(reversed(self.waiting), row)
        self.waiting[row] = monotonic()
        if (row.priority or 0) > (last.priority or 0):
            self.waiting = dict(sorted(self.waiting.items(), key=lambda pair: -(pair[0].priority or 0)))

    def want(self, *, is_urgent: bool = False) -> None:
        self.is_wanted = True
        self.is_urgent |= bool(self.waiting) and (is_urgent or (next(iter(self.waiting)).priority or 0) < 0)

    def note_claim(self, rows: list[QueuedMessage], seconds: float, *, has_more: bool) -> None:
        """After its rows were added."""
        if self.turns:
            self._searched = 0.0 if rows else self._searched + seconds
            if not has_more:
                if self.turns.meets_closed_lanes and self._searched > _LONG_SEARCH_SECONDS:
                    self._rests_until = monotonic() + self._searched * _REST_FOR_EACH_SECOND
                self._searched = 0.0
        # If the claim was full of urgent rows, the others that are waiting must not start before the next.
        if has_more and rows and (rows[-1].priority or 0) > (next(reversed(self.waiting)).priority or 0):
            self._claims_at_priority = rows[-1].priority or 0

    def may_claim(self) -> bool:
        """Ask when it has no `first`."""
        if not (self.is_wanted or self._passed_over):
            return False
        if self.processor.is_paused or (self.turns and monotonic() < self._rests_until):  # a wake or a poll ends that
            self.is_wanted, self.is_urgent, self._passed_over = False, False, frozenset()
            return False
        if self.is_urgent:
            return True
        return self._has_room and (self.is_wanted or not self._passed_over <= self.crowded())

    def crowded(self) -> frozenset[str]:
        """The sagas that have several rows waiting, or have had their turn. More of theirs would only wait."""
        if self.turns:
            return frozenset()
        counts = Counter(row.saga_id for row in self.waiting)
        crowded = frozenset(saga_id for saga_id, count in counts.items() if saga_id is not None and count > 1)
        return crowded | self._repeating if self._owed > _TURN_SECONDS else crowded

    def begin_claim(self, saga_ids: frozenset[str]) -> Skip | None:
        """For a claim that skips these sagas, going on from where the last one that skipped no others ended."""
        self.is_wanted, self.is_urgent, self._passed_over = False, False, saga_ids
        if gate := self.processor.gate:
            self.turns = gate.turns()
        if not saga_ids:
            self.is_deep = False
            return None
        if self._skip is None or not self._skip.saga_ids <= saga_ids or monotonic() > self._skip_ends_at:
            self._skip, self._skip_ends_at = Skip(saga_ids), monotonic() + _RESCAN_SECONDS
        return Skip(saga_ids, self._skip.after)

    def note_skip(self, skip: Skip, claimed: Claimed) -> None:
        if self._skip is not None and claimed.skipped_to != skip.after:
            self._skip = Skip(skip.saga_ids, claimed.skipped_to)

    def give_up(self, before: float) -> list[QueuedMessage]:
        """Take out the rows that were claimed by then."""
        rows = [row for row, claimed_at in self.waiting.items() if claimed_at <= before]
        for row in rows:
            del self.waiting[row]
            self._skip = None
        return rows

    def take(self, first: QueuedMessage, is_free: Callable[[QueuedMessage], bool]) -> list[QueuedMessage]:
        """Take out the first free row, and those after it that can share its transaction."""
        rows, room, processor = [first], _BATCH_BYTES - first.size, self.processor
        size = processor.batch_size
        if size > 1:
            self._batches = not processor.goes_alone(first)
        if size > 1 and self._batches:
            resting = self._repeating if self._owed > _TURN_SECONDS else ()
            for row in filter(is_free, self.waiting):
                if row is not first and row.saga_id not in resting:
                    room -= row.size
                    if len(rows) == size or room < 0 or processor.goes_alone(row):
                        break
                    rows.append(row)
        for row in rows:
            del self.waiting[row]
        head = next(iter(self.waiting), None)
        if self._claims_at_priority is not None and (head is None or (head.priority or 0) < self._claims_at_priority):
            self._claims_at_priority = None
            self.want(is_urgent=True)
        self.running += 1
        return rows

    def finish(self, count: int, saga_ids: set[str], seconds: float) -> None:
        self.running -= 1
        self.spent += seconds
        self.seconds_each += (max(seconds / count, 1e-6) - self.seconds_each) * 0.3
        if self._rotates and self.is_deep:
            self._note_turn(saga_ids, seconds)
        else:
            self._owed = 0.0

    def _note_turn(self, saga_ids: set[str], seconds: float) -> None:
        recent = self._recent
        if saga_ids and saga_ids <= recent.keys():
            self._repeating |= saga_ids
            self._owed += seconds
        else:
            self._owed = max(self._owed - seconds, 0.0)
        for saga_id in saga_ids:
            recent.pop(saga_id, None)
            recent[saga_id] = None
        while len(recent) > _MOST_RECENT:
            self._repeating.discard(oldest := next(iter(recent)))
            del recent[oldest]

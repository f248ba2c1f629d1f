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


class Share:
    """The backlog's lock guards it."""

    def __init__(self, processor: Processor, concurrency: int, *, rotates: bool) -> None:
        """Unless it `rotates` among sagas, a single thread takes its rows strictly in order."""
        self.processor = processor
        self.waiting: dict[QueuedMessage, float] = {}  # in order, each with when it was claimed
        self.is_wanted = True  # the outbox may have more for it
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
        size = max(self._concurrency, min(int(self._concurrency * _CLAIM_SECONDS / self.seconds_each), LARGEST_CLAIM))
        return max(size, self.processor.batch_size) if self._batches else size

    @property
    def _has_room(self) -> bool:
        return len(self.waiting) < LARGEST_CLAIM * (self._concurrency + 1)

    def first(self, is_free: Callable[[QueuedMessage], bool]) -> QueuedMessage | None:
        """The row to start next. None also if it is other sagas' turn, and a claim may find one."""
        if self._owed > _TURN_SECONDS:
            if row := next((row for row in self.waiting if row.saga_id not in self._repeating and is_free(row)), None):
                return row
            if self.is_wanted and self._has_room:
                return None
            self._owed = 0.0
        return next(filter(is_free, self.waiting), None)

    def may_claim(self) -> bool:
        """Ask when it has no `first`."""
        if not (self.is_wanted or self._passed_over):
            return False
        if self.processor.is_paused:  # it says when that ends
            self.is_wanted, self._passed_over = False, frozenset()
            return False
        return self._has_room and (self.is_wanted or not self._passed_over <= self.crowded())

    def crowded(self) -> frozenset[str]:
        """The sagas that have several rows waiting, or have had their turn. More of theirs would only wait."""
        counts = Counter(row.saga_id for row in self.waiting)
        crowded = frozenset(saga_id for saga_id, count in counts.items() if saga_id is not None and count > 1)
        return crowded | self._repeating if self._owed > _TURN_SECONDS else crowded

    def begin_claim(self, saga_ids: frozenset[str]) -> Skip | None:
        """For a claim that skips these sagas, going on from where the last one that skipped no others ended."""
        self.is_wanted, self._passed_over = False, saga_ids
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

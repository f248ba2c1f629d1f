"""Which pairs of deliveries are worth trying at the same time."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import permutations

from relayer_sagas.messages.steps import step_in
from relayer_sagas.storage.records import QueuedMessage
from relayer_sagas.testing.database.scratch import Waiting
from relayer_sagas.testing.exploration.choice import Choice, Meeting
from relayer_sagas.testing.exploration.move import Move
from relayer_sagas.testing.exploration.overlap import Footprint, Kind, before_waiting
from relayer_sagas.testing.exploration.situation import Situation
from relayer_sagas.testing.exploration.stage import Stage
from relayer_sagas.testing.sandbox import Sandbox


def calls_out(sandbox: Sandbox, each: Waiting) -> bool:
    return sandbox.runner(each.row.consumer).runs_beside(each.row)


def meetings(sandbox: Sandbox, stage: Stage, situation: Situation, moves: list[Move]) -> Iterator[Choice]:
    """Without recorded statements, only those with a flow's outside call."""
    if not (stage.records_statements or any(calls_out(sandbox, move.choice.taken) for move in moves)):
        return
    plain = [
        (move, Footprint.of(move.run.statements, situation.tables, move.run.after.tables))
        for move in moves
        if not (move.choice.way.dies or move.choice.way.repeated)
    ]
    for (first, mine), (second, theirs) in permutations(plain, 2):
        one, other = first.choice, second.choice
        if one.taken is other.taken or _take_turns(sandbox, one.taken.row, other.taken.row):
            continue
        if calls_out(sandbox, one.taken) and mine.shares_rows(theirs, mine.changed):
            yield replace(one, other=other, meeting=Meeting.DURING)
            if first.run.used_own_connection and not second.run.kept_to_itself:
                yield replace(one, other=other, meeting=Meeting.BEFORE_CALL)
        if stage.would_conflict(one, mine, other, theirs):
            continue
        reads = [each for each in before_waiting(mine, theirs) if each.kind is Kind.READ]
        if any(each.tables & theirs.changed and not each.loads_state for each in reads):
            yield replace(one, other=other, meeting=Meeting.OVERLAP)


def _take_turns(sandbox: Sandbox, one: QueuedMessage, other: QueuedMessage) -> bool:
    """Whether a limit lets only one of them run at a time."""
    steps = [own.name if (own := step_in(row.envelope.type)) and own.action == "step" else None for row in (one, other)]
    return one.consumer == other.consumer and any(
        (limit.count, limit.per) == (1, None)
        and all(map(limit.covers, steps))
        and limit.owner(one.envelope.tenant) == limit.owner(other.envelope.tenant)
        for limit in sandbox.runner(one.consumer).consumer.settings.limits
    )

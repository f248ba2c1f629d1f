"""A situation in a form that is equal for all that nothing could tell apart, and in parts that do not touch."""

from collections import Counter, defaultdict
from dataclasses import dataclass, replace
from hashlib import blake2b
from sys import intern

from relayer_sagas.storage.records import QueuedMessage, digest
from relayer_sagas.testing.database.scratch import Waiting
from relayer_sagas.testing.exploration.choice import Choice
from relayer_sagas.testing.exploration.delays import LONGEST
from relayer_sagas.testing.exploration.move import Move
from relayer_sagas.testing.exploration.situation import Situation, is_plain
from relayer_sagas.testing.exploration.tokens import Tokens
from relayer_sagas.testing.exploration.world import World
from relayer_sagas.testing.routing import STUB


@dataclass(frozen=True, slots=True)
class Fingerprint:
    """A message is loose if nothing else holds its ids. No delivery but its own can then see or change it."""

    core: bytes  # of all but the loose messages, and the sends unless those hold ids
    names: list[str]  # for each waiting message
    loose: tuple[str, ...]  # the names of those that are


class Fingerprinter:
    """For one search: the focus must not grow while it is in use."""

    def __init__(self, world: World) -> None:
        self._world, self.describer = world, world.describer()
        self.has_sends_in_core = "ids in sends" in world.focus.details
        tokens = self._tokens = Tokens()
        tokens.add_data(tokens.found_in(repr(row) for rows in world.start.tables.values() for row in rows))
        world.sandbox.router.made_id = tokens.add_generated

    def of_start(self) -> Fingerprint:
        return self._print(self._world.start, *self._describe(self._world.start))

    def after(self, move: Move) -> Fingerprint:
        tokens, after = self._tokens, move.run.after
        for choice in filter(None, (move.choice, move.choice.other)):
            row = choice.taken.row
            tokens.add_derived(digest(row.scope, row.envelope.id), row.envelope.id, row.scope)
            tokens.add_data([row.scope])
        for run in filter(None, (move.run, move.run.other)):
            for effect in run.effects:
                if type(effect) is QueuedMessage and effect.self_addressed:
                    tokens.add_generated(effect.envelope.id)
        parts, sends = self._describe(after), self._new_sends(move)
        if unknown := tokens.unknown_in(line for lines in (*parts, sends) for line in lines):
            # What differs in a second run was generated, and so was what differs with a clock that nothing minds.
            is_shifted = move.run.read_clock and "time" not in self._world.focus.details
            again = self._world.move(move.source, _much_later(move.choice) if is_shifted else move.choice)
            second = (*self._describe(again.run.after), self._new_sends(again))
            tokens.classify(unknown, tokens.found_in(line for lines in second for line in lines))
        if tokens.holds_generated(sends):
            self._world.focus.on("ids in sends")
        return self._print(after, *parts)

    def seen_when_late(self, situation: Situation) -> bytes:
        lines = self.describer.seen_when_late(situation)
        return _digest(lines, self._tokens.renamed(lines))

    def _new_sends(self, move: Move) -> list[str]:
        return [self.describer.send(send) for send in move.run.after.sends[len(move.source.sends) :]]

    def _describe(self, situation: Situation) -> tuple[list[str], list[str], list[str]]:
        describer = self.describer
        stored = [*describer.stored(situation), *(describer.sends(situation.sends) if self.has_sends_in_core else ())]
        return stored, list(describer.outbox(situation)), describer.inbox(situation)

    def _print(self, situation: Situation, stored: list[str], outbox: list[str], inbox: list[str]) -> Fingerprint:
        """An identity in the inbox counts only while something else holds its id, and then it goes with that."""
        tokens = self._tokens
        uses = Counter(base for line in (*stored, *outbox) for base in set(tokens.bases(line)))
        core, identities = [*stored, repr(situation.spent)], defaultdict(list)
        for line in inbox:
            bases = tokens.bases(line)
            if len(bases) == 1:
                identities[bases[0]].append(line)
            elif not bases or any(base in uses for base in bases):
                core.append(line)
                uses.update(bases)

        loose = {}
        for each, line in zip(situation.waiting, outbox, strict=True):
            bases = list(dict.fromkeys(tokens.bases(line)))
            if self._may_be_loose(each) and all(uses[base] == 1 and ":" not in base for base in bases):
                own = [line, *(identity for base in bases for identity in identities.pop(base, ()))]
                loose[line] = intern("\n".join(["loose", *tokens.renamed(own).values()]))
            else:
                core.append(line)
        core += [line for base, lines in identities.items() if base in uses for line in lines]
        renamed = tokens.renamed(core)
        return Fingerprint(
            _digest(core, renamed),
            [loose.get(line) or renamed[line] for line in outbox],
            tuple(loose.values()),
        )

    def _may_be_loose(self, each: Waiting) -> bool:
        """Stubs answer in the order of their commands, which only the core keeps."""
        row = each.row
        is_ordinary = is_plain(each) and not row.order_group and row.consumer != STUB
        return is_ordinary and self._tokens.holds_generated([row.envelope.id])


def _digest(lines: list[str], renamed: dict[str, str]) -> bytes:
    text = "\n".join(sorted(renamed[line] for line in lines))
    return blake2b(text.encode(errors="surrogatepass"), digest_size=16).digest()


def _much_later(choice: Choice) -> Choice:
    other = choice.other and _much_later(choice.other)
    return replace(choice, way=choice.way._replace(delay=LONGEST), other=other)

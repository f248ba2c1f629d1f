"""Judges a round by the business tables and the list of accepted transfers. It knows nothing of the library."""

from collections import Counter, defaultdict
from dataclasses import dataclass

from sqlalchemy import text

from tests.campaign.bank.transfers import ACCOUNTS, OPENING_BALANCE
from tests.campaign.violations import Violation

ENDINGS = ("completed", "rejected")


@dataclass(frozen=True)
class Books:
    balances: dict
    effects: dict  # For each transfer, its rows in the order they were written.

    @classmethod
    def read(cls, connection):
        effects = defaultdict(list)
        for effect in connection.execute(text("SELECT * FROM effects ORDER BY sequence")):
            effects[effect.transfer_id].append(effect)
        return cls(dict(connection.execute(text("SELECT id, balance FROM accounts")).all()), dict(effects))

    @property
    def messages(self):
        """How many deliveries committed an effect. An ending shares its delivery with another effect."""
        return sum(effect.action not in ENDINGS for effects in self.effects.values() for effect in effects)


def check(books, accepted, *, ordered=False):
    """Every violation in `books`, given the transfers whose requests were acknowledged."""
    violations = list(_check_money(books, accepted))
    for stranger in books.effects.keys() - {transfer.id for transfer in accepted}:
        violations.append(Violation("once", f"transfer {stranger} has effects but was never accepted"))
    rules = [_check_ending, _check_once, _check_turns, _check_compensation, _check_attempts]
    for transfer in accepted:
        effects = books.effects.get(transfer.id, [])
        for rule in [*rules, _check_order] if ordered else rules:
            for name, detail in rule(transfer, effects):
                violations.append(Violation(name, f"transfer {transfer.id} ({transfer.fate}) {detail}"))
    return violations


def _steps(effects, verb):
    """The (action, leg) pairs that the saga `saw` or `undid`, in order."""
    return [(e.action.removeprefix(f"{verb} "), e.leg) for e in effects if e.action.startswith(f"{verb} ")]


def _endings(effects):
    return [effect.action for effect in effects if effect.action in ENDINGS]


def _check_money(books, accepted):
    if drift := sum(books.balances.values()) - ACCOUNTS * OPENING_BALANCE:
        yield Violation("money", f"the bank's total is off by {drift}")
    expected = dict.fromkeys(range(ACCOUNTS), OPENING_BALANCE)
    for transfer in accepted:
        if "completed" in _endings(books.effects.get(transfer.id, [])):
            expected[transfer.payer] -= transfer.amount
            for leg in transfer.legs:
                expected[leg.account] += leg.amount
    if wrong := [account for account, balance in expected.items() if books.balances.get(account) != balance]:
        yield Violation("money", f"{len(wrong)} balances differ from the completed transfers, first account {wrong[0]}")


def _check_ending(transfer, effects):
    allowed = {"approved": [["completed"]], "raced": [["completed"], ["rejected"]]}.get(transfer.fate, [["rejected"]])
    if (endings := _endings(effects)) not in allowed:
        yield "ending", f"ended as {endings}" if endings else "never ended"


def _expected_effects(transfer, rejected, timed_out):
    """What must have happened. Each report reaches the saga once, in time or late: both count as `heard`."""
    booked = [("debit", None)] + [("refuse" if leg.refused else "credit", n) for n, leg in enumerate(transfer.legs)]
    heard = [("request", None), *booked]
    others = []
    if transfer.fate != "refused":
        others.append(("give up" if transfer.fate == "broken" else "review", None))
    if transfer.fate in ("approved", "raced"):
        heard.append(("approve", None))
    if transfer.fate in ("declined", "broken"):
        heard.append(("decline", None))
    if timed_out:
        heard.append(("overdue", None))
    if rejected:
        others += [("refund", None)] + [("reverse", leg) for action, leg in booked if action == "credit"]
    return Counter(booked + others + [(f"heard {action}", leg) for action, leg in heard])


def _check_once(transfer, effects):
    rejected = "rejected" in _endings(effects)
    expected = _expected_effects(transfer, rejected, rejected and transfer.fate in ("ignored", "raced"))
    happened = Counter(
        (effect.action.replace("saw ", "heard ").replace("late ", "heard "), effect.leg)
        for effect in effects
        if effect.action not in ENDINGS and not effect.action.startswith("undid ")
    )
    if repeated := [step for step, count in happened.items() if count > 1]:
        yield "once", f"repeated {repeated}"
    if _endings(effects) and happened.keys() != expected.keys():
        yield "effects", f"lacks {list(expected - happened)} and has extra {list(happened.keys() - expected.keys())}"


def _check_turns(transfer, effects):
    turns = [effect.turn for effect in effects if effect.turn is not None]
    if turns != list(range(1, len(turns) + 1)):
        yield "lost update", f"counted its transitions as {turns}"


def _check_compensation(transfer, effects):
    endings, undone = _endings(effects), _steps(effects, "undid")
    expected = _steps(effects, "saw")[::-1] if "rejected" in endings else []
    if endings and undone != expected:
        yield "compensation", f"undid {undone} instead of {expected}"
    story = [effect.action for effect in effects if effect.action.startswith("undid ") or effect.action == "rejected"]
    if "rejected" in story[:-1]:
        yield "compensation", "went on after it was rejected"


def _check_attempts(transfer, effects):
    for effect in effects:
        stumbled = transfer.stumbles and effect.leg == 0 and effect.action in ("credit", "undid credit")
        if effect.attempt not in (None, 1 + stumbled):
            yield "attempts", f"committed {effect.action!r} on attempt {effect.attempt}, not {1 + stumbled}"


def _check_order(transfer, effects):
    for actions in (("credit", "refuse"), ("saw credit", "saw refuse", "late credit")):
        legs = [effect.leg for effect in effects if effect.action in actions]
        if legs != sorted(legs):
            yield "order", f"had {actions[0]!r} for its legs in the order {legs}"

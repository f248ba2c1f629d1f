from typing import get_args

import pytest

from relayer_sagas import Context, Envelope, Outcome
from relayer_sagas.delivery import effects
from relayer_sagas.delivery.context import delivery_of
from tests.delivery.accounts import Act


def test_an_unknown_effect_fails_the_attempt_instead_of_being_dropped(app):
    def handle(act: Act, ctx: Context):
        delivery_of(ctx).add([object()])

    pipeline = app.consumer("acts").handler(handle).retry([]).build()
    app.create_tables()
    assert pipeline.deliver(Envelope.of(Act(account=1))) is Outcome.DEAD_LETTERED
    assert "object is not an effect" in app.dead_letters.find()[0].error


@pytest.mark.parametrize(
    "kind", [each for each in get_args(effects.Effect) if each not in (effects.AbortedStep, effects.Unsent)]
)
def test_every_member_of_the_union_is_known_to_the_writer(kind):
    effect = object.__new__(kind)
    for name in getattr(kind, "__dataclass_fields__", ()):
        setattr(effect, name, ["a consumer"] if kind is effects.Woken else None)
    is_stored = kind not in (effects.Outgoing, effects.AfterWrite, effects.Decision)
    assert (effects.write_set([effect]) != effects.write_set([])) is is_stored

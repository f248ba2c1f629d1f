import json

import pytest

from tests.compatibility.public_api import SNAPSHOT, current, describe, losses


def test_no_public_name_or_argument_is_lost():
    promised = json.loads(SNAPSHOT.read_text())
    assert "Relayer.send" in promised
    assert losses(promised, current()) == []


def test_every_public_name_and_argument_is_in_the_snapshot():
    assert current() == json.loads(SNAPSHOT.read_text()), "Run: python -m tests.compatibility.public_api"


def send(a, b=1, *, c=2): ...


async def awaited(a, b=1, *, c=2): ...


@pytest.mark.parametrize(
    "changed",
    [
        lambda a, b=1: None,
        lambda z, b=1, *, c=2: None,
        lambda a, c=2, b=1: None,
        lambda a, *, b=1, c=2: None,
        lambda a, /, b=1, *, c=2: None,
        lambda a, b, *, c=2: None,
        lambda a, b=1, *, c=2, d: None,
        awaited,
        "no longer a function",
    ],
)
def test_a_change_that_breaks_a_caller_is_a_loss(changed):
    assert losses(describe("send", send), describe("send", changed))


@pytest.mark.parametrize("changed", [lambda a=0, b=1, *, d=3, c=2: None, lambda a, b=1, c=2, **more: None])
def test_an_addition_is_no_loss(changed):
    assert losses(describe("send", send), describe("send", changed)) == []


def test_a_removed_method_is_a_loss_even_if_it_was_inherited():
    class Base:
        def stop(self): ...

    class Worker(Base): ...

    before = describe("Worker", Worker)
    del Base.stop
    assert losses(before, describe("Worker", Worker)) == ["Worker.stop is gone"]

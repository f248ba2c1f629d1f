"""Generated classes: a value arrives as it was sent, and is refused only if it would not.

The oracle shares nothing with the codec. `spelled` writes out all that a handler can see of a value, and the generator
knows where it planted something that JSON must lose.
"""

import dataclasses
import json
import math
import random
from collections import deque
from collections.abc import Callable, Sequence
from datetime import UTC, date, datetime, time, timedelta, timezone
from decimal import Decimal
from enum import Enum, IntEnum, StrEnum
from itertools import count
from typing import Annotated, Any, Literal, NamedTuple
from uuid import UUID

import pydantic
import pytest
from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    FutureDatetime,
    PlainSerializer,
    PrivateAttr,
    SecretStr,
    WrapValidator,
    computed_field,
    model_validator,
)
from pydantic.alias_generators import to_camel

from relayer_sagas import MessageError
from relayer_sagas.messages.codec import Codec

Colour = Enum("Colour", {"RED": "red", "BLUE": "blue"})
Size = IntEnum("Size", {"SMALL": 1, "LARGE": 3})
Step = StrEnum("Step", {"NEW": "new", "DONE": "done"})

INDIA = timezone(timedelta(hours=5, minutes=30))
TEXTS = ["", "a", 'é\0"\t :\n\U0001f600', "1"]
Clock = {"is_later": False}


def until_later(value):
    assert not Clock["is_later"]
    return value


# An annotation, values that it carries, and values that must change or be rejected on the way.
SIMPLE = [
    (int, [0, -7, 2**63 + 1, 10**120], ["7", True, 1.0, None]),
    (str, TEXTS, [7, "\ud800", b"a"]),
    (bool, [True, False], [1]),
    (float, [0.1 + 0.2, -0.0, 1e300, 5e-324, 1e22], ["1.5", 2**53 + 1]),
    (Decimal, [Decimal("0.10"), Decimal("-0"), Decimal("1E+30")], [0.1, "1", Decimal("NaN")]),
    (UUID, [UUID(int=7)], [str(UUID(int=7))]),
    (date, [date.min, date.max], [datetime(2030, 1, 1, tzinfo=UTC)]),
    (
        datetime,
        [datetime(1, 1, 1, tzinfo=INDIA), datetime.fromisoformat("9999-12-31T23:59:59.999999")],
        [date.max, datetime(2030, 1, 1, tzinfo=timezone(timedelta(microseconds=1)))],
    ),
    (time, [time(1, 2, 3, 4), time(23, tzinfo=INDIA)], ["01:02"]),
    (timedelta, [timedelta(0), timedelta(36000, 1, 1), timedelta(-400, 0, 1)], [5]),
    (Colour, list(Colour), ["red"]),
    (Size, list(Size), [2]),
    (Literal["a", 1], ["a", 1], ["b", True]),
    (Annotated[int, Field(gt=0)], [1], [0]),
    (Annotated[str, Field(min_length=1, pattern="^a")], ["ab"], ["", "b"]),
    (Annotated[str, pydantic.StringConstraints(to_lower=True)], ["a"], ["A"]),
    (Annotated[Decimal, Field(decimal_places=1)], [Decimal("0.1")], [Decimal("0.11")]),
    (Annotated[list[int], Field(min_length=1, max_length=2)], [[1]], [[], [1, 2, 3], (1,)]),
    (dict[str, int], [{}, {"é": 1}], [{1: 1}, {"\ud800": 1}]),
    (Any, [None, {"a": [1, 1.0, True, "1"]}], [(1,), {"a": [Step.NEW]}, {1: 2}, [math.nan], {"\ud800": 1}]),
]
INVOLVED = [
    (float, [math.nan, -math.inf], []),
    (bytes, [b"", b"text"], ["text"]),
    (SecretStr, [SecretStr("hunter2")], []),
    (Literal[Colour.RED, Size.LARGE, Step.NEW], [Colour.RED, Size.LARGE, Step.NEW], [Colour.BLUE]),
    (int | str, [1, "1"], [1.5]),
    (frozenset[Step], [frozenset(), frozenset(Step)], [[Step.NEW]]),
    (FutureDatetime, [datetime(2999, 1, 1, tzinfo=UTC)], [datetime(1999, 1, 1, tzinfo=UTC)]),
    (Annotated[str, AfterValidator(str.lower)], ["a"], ["A"]),
    (Annotated[str, BeforeValidator(lambda text: text.strip())], ["a"], [" a", None]),
    (Annotated[int, WrapValidator(lambda number, handler: abs(handler(number)))], [1], [-1]),
    (Annotated[int, AfterValidator(until_later)], [1], []),
    (Annotated[float, PlainSerializer(lambda number: round(number, 1))], [1.5], [1.25]),
    (
        Annotated[int, PlainSerializer(hex), BeforeValidator(lambda n: int(n, 16) if isinstance(n, str) else n)],
        [255],
        [],
    ),
]
# Defaults that validation would reject or change.
ODD_DEFAULTS = [
    (Annotated[str | None, AfterValidator(lambda text: text.lower())], None, "a"),
    (Annotated[str, AfterValidator(str.lower)], "Bob", "a"),
    (Annotated[str, Field(min_length=1)], "", "a"),
    (Sequence[str], (), ["a"]),
    (int, None, 1),
    (Decimal, "1.50", Decimal("1.50")),
]


class Shape(NamedTuple):
    annotation: Any
    make: Callable[[], Any]


class Generator:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.is_simple = seed % 2 == 0  # Half of the classes are of the sort that is not read back.
        self.numbers = count()
        self.may_spoil = False
        self.is_spoiled = False

    def spoils(self):
        spoils = self.may_spoil and not self.is_spoiled and self.random.random() < 0.25
        self.is_spoiled |= spoils
        return spoils

    def fine(self, shape):
        before, self.may_spoil = self.may_spoil, False
        value, self.may_spoil = shape.make(), before
        return value

    def shape(self, depth):
        choose = self.random.choice
        kinds = ["list", "tuple", "dict", "optional", "record", "record"]
        kind = choose(kinds if self.is_simple else [*kinds, "union", "deque", "pair", "numbered"])
        if depth == 0 or self.random.random() < 0.5:
            annotation, good, bad = choose(SIMPLE if self.is_simple else choose([SIMPLE, INVOLVED]))
            return Shape(annotation, lambda: choose(bad) if bad and self.spoils() else choose(good))
        if kind == "record":
            return self.record(depth - 1)
        if kind == "union":
            one, other = self.record(depth - 1, tag=Colour.RED), self.record(depth - 1, tag=choose(["b", Colour.BLUE]))
            union = one.annotation | other.annotation
            return Shape(
                choose([union, Annotated[union, Field(discriminator="tag")]]), lambda: choose([one, other])[1]()
            )
        inner, make = self.shape(depth - 1)

        def some():
            return [make() for _ in range(choose([0, 1, 3]))]

        def present():
            was_spoiled, value = self.is_spoiled, make()
            self.is_spoiled = was_spoiled if value is None else self.is_spoiled
            return value

        return {
            "list": Shape(list[inner], some),
            "tuple": Shape(tuple[inner, ...], lambda: tuple(some())),
            "deque": Shape(deque[inner], lambda: deque(some())),
            "pair": Shape(tuple[inner, int], lambda: (make(), 1)),
            "dict": Shape(dict[str, inner], lambda: dict(zip(TEXTS, some(), strict=False))),
            "numbered": Shape(dict[int, inner], lambda: dict(enumerate(some()))),
            "optional": Shape(inner | None, lambda: choose([present, lambda: None])()),
        }[kind]

    def field(self, depth, is_model):
        """A shape, and the arguments of its `Field` or `field`."""
        sort = self.random.choice(["required", "required", "factory", "value", "odd", "fresh"])
        if sort == "odd":
            annotation, default, value = self.random.choice(ODD_DEFAULTS[-2:] if self.is_simple else ODD_DEFAULTS)
            return Shape(annotation, lambda: value), {"default": default}
        if sort == "fresh":
            options = {"default_factory": lambda: UUID(int=1 + next(self.numbers))}
            is_outside = not (is_model or self.is_simple) and self.random.random() < 0.5
            return Shape(UUID, lambda: UUID(int=0)), options | ({"init": False} if is_outside else {})
        shape = self.shape(depth)
        if sort == "value" and (type(default := self.fine(shape)).__hash__ or is_model):
            return shape, {"default": default}
        return shape, {"default_factory": lambda: self.fine(shape)} if sort == "factory" else {}

    def record(self, depth, tag=None):
        is_model = self.random.random() < 0.65
        names = [f"field_{next(self.numbers)}" for _ in range(self.random.randint(1, 4))]
        fields = {name: self.field(depth, is_model) for name in names}
        if tag:
            fields["tag"] = Shape(Literal[tag], lambda: tag), {"default": tag}
        cls = (self.model if is_model else self.dataclass)(f"Class{next(self.numbers)}", fields)

        def make():
            given = [name for name, (_, options) in fields.items() if not options or self.random.random() < 0.5]
            values = {name: fields[name][0].make() for name in given if fields[name][1].get("init", True)}
            if not is_model:
                return cls(**values)
            value = cls.model_construct(**values)
            assert value.model_fields_set == set(values)
            return value

        return Shape(cls, make)

    def model(self, name, fields):
        choose = self.random.choice
        config = choose([{}, {}, {"extra": "forbid"}, {"frozen": True}, {"alias_generator": to_camel}])
        namespace = {"__annotations__": {}, "__module__": __name__, "model_config": ConfigDict(**config)}
        for key, (shape, options) in fields.items():
            aliases = ["alias"] if self.is_simple else ["alias", "validation_alias", "serialization_alias"]
            alias = {choose(aliases): key.upper()} if key != "tag" and self.random.random() < 0.2 else {}
            namespace["__annotations__"][key] = shape.annotation
            namespace[key] = Field(**options, **alias)
        if self.random.random() < 0.3:
            namespace |= {"_cache": PrivateAttr(default_factory=dict), "size": computed_field(property(size))}
        if not self.is_simple and self.random.random() < 0.3:
            namespace["check"] = model_validator(mode="after")(lambda value: until_later(value))
        return type(name, (BaseModel,), namespace)

    def dataclass(self, name, fields):
        def derive(value):
            object.__setattr__(value, "derived", len(fields))

        def renew(value):
            object.__setattr__(value, "token", next(self.numbers))

        members = [(key, shape.annotation, dataclasses.field(**options)) for key, (shape, options) in fields.items()]
        post_init = None if self.is_simple else self.random.choice([None, None, derive, until_later])
        if not self.is_simple and self.random.random() < 0.05:
            post_init = renew
        options = {"slots": post_init in (None, until_later) and self.random.random() < 0.3, "kw_only": True}
        namespace = {"__post_init__": post_init} if post_init else {}
        return dataclasses.make_dataclass(name, members, namespace=namespace, **options)


def size(model) -> int:
    return len(model.model_fields_set)


def spelled(value):
    if isinstance(value, BaseModel):
        return type(value), spelled(dict(sorted(vars(value).items()))), sorted(value.model_fields_set)
    if dataclasses.is_dataclass(value):
        names = {field.name for field in dataclasses.fields(value)} | set(getattr(value, "__dict__", ()))
        return type(value), [(name, spelled(getattr(value, name))) for name in sorted(names)]
    if isinstance(value, dict):
        return type(value), [(spelled(key), spelled(item)) for key, item in value.items()]
    if isinstance(value, list | tuple | deque | frozenset):
        return type(value), list(map(spelled, sorted(value) if isinstance(value, frozenset) else value))
    if isinstance(value, SecretStr):
        return SecretStr, value.get_secret_value()
    return type(value), value.isoformat() if isinstance(value, datetime | time) else repr(value)


def check(seed):
    generator = Generator(seed)
    Clock["is_later"] = False
    cls, make = generator.record(2)
    codec, receiver = Codec(cls), Codec(cls)
    for attempt in range(8):
        Clock["is_later"], generator.is_spoiled, generator.may_spoil = False, False, attempt % 2 == 1
        value = make()
        is_spoiled, generator.may_spoil, sent = generator.is_spoiled, False, spelled(value)
        try:
            body = codec.encode(value)
        except MessageError as error:
            assert is_spoiled or "'token'" in repr(sent), f"seed {seed}: {value!r}"
            assert any(name in str(error).lower() for name in (".field", ".token")), f"seed {seed}"
            continue
        json.loads(body, parse_constant=pytest.fail)
        assert b"****" not in body, f"seed {seed}"
        assert codec.encode(value) == body, f"seed {seed}: {value!r}"
        Clock["is_later"] = True
        assert spelled(receiver.decode(body)) == sent == spelled(value), f"seed {seed}"


@pytest.mark.parametrize("first", range(0, 400, 100))
def test_a_value_of_a_generated_class_arrives_as_sent_or_is_refused_because_it_would_not(first):
    for seed in range(first, first + 100):
        check(seed)

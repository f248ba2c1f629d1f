import dataclasses
import json
import math
import traceback
from datetime import UTC, date, datetime, time, timedelta, timezone
from decimal import Decimal
from enum import Enum, IntEnum, StrEnum
from functools import cached_property
from typing import Annotated, Any, Literal, NamedTuple
from uuid import UUID
from zoneinfo import ZoneInfo

import pytest
from pydantic import (
    AfterValidator,
    AliasChoices,
    AliasPath,
    Base64Bytes,
    BaseModel,
    ConfigDict,
    Field,
    Json,
    PlainSerializer,
    RootModel,
    Secret,
    SecretBytes,
    SecretStr,
    computed_field,
    create_model,
    field_validator,
)
from pydantic.alias_generators import to_camel
from typing_extensions import TypedDict

from relayer_sagas import ConfigurationError, DecodeError, MessageError
from relayer_sagas.messages.codec import Codec


class Colour(Enum):
    RED = "red"


class Size(IntEnum):
    LARGE = 3


class Step(StrEnum):
    NEW = "new"


class Card(BaseModel):
    number: str


class Voucher(BaseModel):
    number: str


class GoldCard(Card):
    limit: int = 5


class Cash(BaseModel):
    kind: Literal["cash"] = "cash"
    amount: Decimal


class Points(BaseModel):
    kind: Literal["points"] = "points"
    amount: float


class Login(BaseModel):
    password: SecretStr
    photo: bytes = b""


class Pair(NamedTuple):
    left: int
    right: float


class Totals(TypedDict):
    net: Decimal
    ratio: float


@dataclasses.dataclass(frozen=True, slots=True)
class Attachment:
    content: bytes
    made: datetime


def model_of(annotation, **config):
    return create_model("Box", __config__=ConfigDict(**config), item=(annotation, ...))


def dataclass_of(annotation):
    return dataclasses.make_dataclass("Box", [("item", annotation)])


def as_plain_json(body):
    return json.loads(body.decode(), parse_constant=lambda name: pytest.fail(f"{name} is not JSON"))


def carried(value):
    codec = Codec(type(value))
    body = codec.encode(value)
    as_plain_json(body)
    return codec.decode(body)


def refusal(value):
    with pytest.raises(MessageError) as caught:
        Codec(type(value)).encode(value)
    assert str(caught.value).isprintable()
    return str(caught.value)


@pytest.mark.parametrize("box", [model_of, dataclass_of])
@pytest.mark.parametrize(
    ("annotation", "item"),
    [
        (float, math.nan),
        (float, math.inf),
        (float | None, -math.inf),
        (float, -0.0),
        (float, 0.1 + 0.2),
        (list[float], [1.5, math.nan]),
        (dict[str, float], {"a": math.inf}),
        (Decimal, Decimal("0.10")),
        (Decimal, Decimal("123456789012345678901234567890.123456789")),
        (list[Decimal], [Decimal("1E+3"), Decimal("0.10")]),
        (int, 2**63 + 1),
        (int, -(10**100)),
        (Any, {"n": [2**63 + 1, 1.0, True, None, "7"]}),
        (str, "nul \0, \u2028 and \U0001f600"),
        (bytes, b"text\0"),
        (bytes, bytes(range(256))),
        (bytes | None, b"\xff"),
        (list[bytes], [b"\xff", b"text"]),
        (dict[str, bytes], {"a": b"\xff"}),
        (tuple[int, bytes], (1, b"\xff")),
        (dict[str, str], {"$base64": "/w=="}),
        (Attachment, Attachment(b"\x89PNG", datetime.fromisoformat("2030-01-01T00:00:00"))),
        (Colour, Colour.RED),
        (Size, Size.LARGE),
        (dict[int, str], {7: "a"}),
        (tuple[int, ...], (1, 2)),
        (frozenset[int], frozenset({1})),
        (Pair, Pair(1, math.inf)),
        (Totals, {"net": Decimal("1.50"), "ratio": math.nan}),
        (UUID, UUID(int=7)),
        (date, date(1, 1, 1)),
        (time, time(1, 2, 3, 4)),
        (timedelta, timedelta(days=-400, microseconds=1)),
        (int | str, "7"),
        (Card | Voucher, Card(number="1")),
        (Cash | Points, Points(amount=1.5)),
        (RootModel[list[float]], RootModel[list[float]]([math.inf])),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_what_is_sent_is_what_arrives(box, annotation, item):
    assert repr(carried(box(annotation)(item=item)).item) == repr(item)


@pytest.mark.parametrize(
    "moment",
    [
        datetime(2030, 1, 2, 3, 4, 5, 6, tzinfo=UTC),
        datetime(2030, 1, 2, tzinfo=timezone(timedelta(hours=5, minutes=45))),
        datetime(2025, 10, 26, 2, 30, fold=0, tzinfo=ZoneInfo("Europe/Berlin")),
        datetime(2025, 10, 26, 2, 30, fold=1, tzinfo=ZoneInfo("Europe/Berlin")),
    ],
)
def test_an_aware_datetime_keeps_its_instant_and_its_offset(moment):
    assert carried(model_of(datetime)(item=moment)).item.isoformat() == moment.isoformat()


@pytest.mark.parametrize(
    ("annotation", "item", "where"),
    [
        (Card | Voucher, Voucher(number="1"), "Box.item holds Voucher but would arrive as Card"),
        (Card, GoldCard(number="1"), "Box.item holds GoldCard"),
        (list[Card], [Card(number="1"), GoldCard(number="2")], "Box.item[1] holds GoldCard"),
        (Any, (1, 2), "Box.item holds tuple"),
        (Any, Colour.RED, "Box.item holds Colour"),
        (Any, Size.LARGE, "Box.item holds Size"),
        (Any, Decimal(1), "Box.item holds Decimal"),
        (Any, math.nan, "Box.item holds float"),
        (Any, b"\xff", "Box.item holds bytes"),
        (Any, {7: "a"}, "Box.item[7]"),
        (Any, {7: "a", "7": "b"}, "Box.item[7]"),
        (dict[str, Any], {"at": datetime(2030, 1, 1, tzinfo=UTC)}, "Box.item.at holds datetime"),
        (dict[str, Any], {"a": [1, object()]}, "Box.item.a[1]"),
        (float | str, math.inf, "Box.item"),
        (str, "\ud800", "Box.item"),
        (list[str], ["fine", "\udfff"], "Box.item[1]"),
        (dict[str, int], {"\ud800": 1}, "Box.item"),
        (Annotated[int, AfterValidator(lambda cents: cents * 100)], 1, "Box.item would arrive with another value"),
        (Annotated[float, PlainSerializer(lambda price: round(price, 1))], 1.25, "Box.item would arrive with another"),
        (Annotated[int, Field(gt=0)], 0, "Box.item: Input should be greater than 0"),
        (int, "7", "Box.item holds str"),
        (int, None, "Box.item"),
        (float, 2**53 + 1, "Box.item holds int"),
        (Decimal, 0.1, "Box.item holds float"),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_a_value_that_would_change_is_refused_by_its_path(annotation, item, where):
    assert where in refusal(dataclass_of(annotation)(item=item))
    assert where in refusal(model_of(annotation).model_construct(item=item))


def test_a_value_changed_after_validation_is_checked_again():
    box = model_of(list[int])(item=[1])
    box.item.append("two")
    assert "Box.item[1]" in refusal(box)


def test_a_value_that_contains_itself_is_refused():
    loop = []
    loop.append(loop)
    assert "Box.item" in refusal(model_of(Any)(item=loop))


def test_a_subclass_is_not_stored_as_its_base():
    with pytest.raises(MessageError, match="GoldCard cannot be stored as a Card"):
        Codec(Card).encode(GoldCard(number="1"))


def test_unvalidated_defaults_of_the_same_value_are_carried():
    class Basket(BaseModel, use_enum_values=True):
        weight: float = 0
        total: Decimal = 0
        step: Step = Step.NEW

    assert carried(Basket()) == Basket()


def test_a_drivers_own_uuid_class_is_carried_as_a_uuid():
    class DriverUUID(UUID):
        pass

    assert carried(dataclass_of(UUID)(DriverUUID(int=7))).item == UUID(int=7)


@pytest.mark.parametrize(
    ("annotation", "item"),
    [
        (SecretStr, "hunter2"),
        (SecretStr, ""),
        (SecretStr | None, "**********"),
        (SecretBytes, b"hunter2"),
        (SecretBytes, b"\xff\0"),
        (Secret[date], date(2000, 1, 1)),
        (dict[str, list[SecretStr]], {"a": ["x", "y"]}),
        (list[Login], [{"password": "hunter2", "photo": b"\xff"}]),
    ],
)
def test_secrets_arrive_whole(annotation, item):
    box = model_of(annotation)(item=item)
    assert carried(box) == box


def test_no_error_prints_a_secret():
    class Account(BaseModel):
        password: SecretStr
        age: int

        @field_validator("password")
        @classmethod
        def is_long(cls, password):
            if len(password.get_secret_value()) < 20:
                raise ValueError(f"{password.get_secret_value()} is short")
            return password

    secret = "hunter" + "2"
    codec = Codec(Account)
    with pytest.raises(MessageError, match=r"Account\.password") as refused:
        codec.encode(Account.model_construct(password=SecretStr(secret), age=1))
    with pytest.raises(DecodeError, match=r"Account\.age") as undecoded:
        codec.decode(json.dumps({"password": secret * 3}).encode())
    for caught in (refused, undecoded):
        assert secret not in "".join(traceback.format_exception(caught.value))
        assert caught.value.__context__ is None


@pytest.mark.parametrize(
    ("field", "wire"),
    [
        (Field(alias="orderId"), {"orderId": 7}),
        (Field(validation_alias="in"), {"in": 7}),
        (Field(0, serialization_alias="out"), {"order_id": 7}),
        (Field(validation_alias="in", serialization_alias="out"), {"in": 7}),
        (Field(validation_alias=AliasChoices("a", "b")), {"a": 7}),
        (Field(validation_alias=AliasChoices("a", "order_id")), {"order_id": 7}),
        (Field(validation_alias=AliasPath("order", "ids", 1)), {"order": {"ids": [None, 7]}}),
        (Field(validation_alias=AliasPath("ids", -1)), {"ids": [7]}),
    ],
)
def test_an_aliased_field_is_written_where_it_is_read(field, wire):
    inner = create_model("Inner", order_id=(int, field))
    value = inner.model_validate(wire)
    assert json.loads(Codec(inner).encode(value)) == wire
    assert carried(model_of(list[inner])(item=[value])).item[0].order_id == 7


def test_generated_aliases_are_kept_beside_secrets_and_infinities():
    @dataclasses.dataclass
    class Line:
        price: float

    class Order(BaseModel, alias_generator=to_camel, populate_by_name=True):
        api_key: SecretStr
        first_line: Line

    order = Order(api_key="k", first_line=Line(math.inf))
    assert json.loads(Codec(Order).encode(order)) == {"apiKey": "k", "firstLine": {"price": "Infinity"}}
    assert carried(order) == order


def test_an_excluded_field_is_never_written_and_never_silently_lost():
    class Note(BaseModel):
        draft: str = Field("", exclude=True)

    assert Codec(Note).encode(Note()) == b"{}"
    assert "Note.draft" in refusal(Note(draft="text"))


def test_computed_cached_and_private_attributes_are_no_part_of_a_body():
    class Square(BaseModel, extra="forbid"):
        side: int
        _lookups: int = 0

        @computed_field
        @cached_property
        def area(self) -> int:
            self._lookups += 1
            return self.side**2

    square = Square(side=3)
    assert square.area == 9
    assert Codec(Square).encode(square) == b'{"side":3}'


def test_a_strict_model_is_carried_and_stays_strict():
    class Strict(BaseModel, strict=True):
        at: datetime
        ids: tuple[UUID, ...]
        amount: Decimal
        password: SecretStr
        content: bytes
        count: int

    fields = {"at": datetime(2030, 1, 1, tzinfo=UTC), "ids": (UUID(int=1),), "amount": Decimal("0.10"), "count": 1}
    for content in (b"text", b"\xff"):
        value = Strict(password=SecretStr("x"), content=content, **fields)
        assert carried(value) == value
        with pytest.raises(DecodeError, match=r"Strict\.count"):
            Codec(Strict).decode(Codec(Strict).encode(value).replace(b'"count":1', b'"count":"1"'))


def test_a_custom_type_without_equality_is_compared_by_its_attributes():
    class Sku:
        def __init__(self, code):
            self.code = code

    box = model_of(Annotated[Any, AfterValidator(Sku), PlainSerializer(lambda sku: sku.code.lower())])
    assert carried(box(item="a")).item.code == "a"
    assert "Box.item would arrive with another value" in refusal(box(item="A"))


def test_a_models_own_encodings_are_kept():
    assert Codec(box := model_of(Base64Bytes)).encode(box(item=b"/w==")) == b'{"item":"/w=="}'
    box = model_of(bytes, ser_json_bytes="hex", val_json_bytes="hex")
    assert Codec(box).encode(box(item=b"\xff")) == b'{"item":"ff"}'
    assert carried(model_of(Json[list[int]])(item="[1]")).item == [1]


def test_allowed_extra_fields_are_carried_or_refused_like_any_other():
    box = model_of(SecretStr, extra="allow")
    assert carried(box(item="x", more=[1])).more == [1]
    assert "Box.more holds tuple" in refusal(box(item="x", more=(1,)))


def test_a_foreign_body_may_have_extra_fields_unless_the_model_forbids_them():
    body = b' {"other": {}, "item": 7}\n'
    assert Codec(model_of(int)).decode(body).item == Codec(dataclass_of(int)).decode(body).item == 7
    with pytest.raises(DecodeError, match=r"Box\.other"):
        Codec(model_of(int, extra="forbid")).decode(body)


@pytest.mark.parametrize("digits", ["0.10", "12345678901234567.89", "1E+400"])
@pytest.mark.parametrize(
    ("annotation", "shape", "find"),
    [
        (Decimal, "%s", lambda item: item),
        (Decimal | int | None, "%s", lambda item: item),
        (list[Decimal], '["1", %s]', lambda item: item[1]),
        (tuple[float, Decimal], "[1.5, %s]", lambda item: item[1]),
        (dict[str, Decimal], '{"a": %s}', lambda item: item["a"]),
        (tuple[Cash, Cash], '[{"amount": 1}, {"amount": %s}]', lambda item: item[1].amount),
        (
            Annotated[Cash | Points, Field(discriminator="kind")],
            '{"kind":"cash","amount":%s}',
            lambda item: item.amount,
        ),
    ],
)
def test_an_amount_that_a_foreign_program_writes_as_a_number_keeps_every_digit(annotation, shape, find, digits):
    body = f'{{"item": {shape % digits}}}'.encode()
    assert repr(find(Codec(model_of(annotation)).decode(body).item)) == repr(Decimal(digits))


def test_a_float_that_shares_its_name_with_a_decimal_stays_a_float():
    class Payment(BaseModel):
        amount: Decimal
        details: dict[str, Any]

    assert carried(Payment(amount=1, details={"amount": 1.5})).details == {"amount": 1.5}


@pytest.mark.parametrize("annotation", [int, Decimal, bytes])
@pytest.mark.parametrize(
    "body",
    [
        b"",
        b"\xff\xfe",
        b"null",
        b"[]",
        b"{}",
        b'{"item": 1',
        b'{"item": "\xff"}',
        b'{"item": "\\ud800"}',
        b'{"item": {"$base64": "not base64"}}',
        b'{"item": ' + b"[" * 100_000 + b"]" * 100_000 + b"}",
    ],
    ids=lambda body: ascii(body)[:30],
)
def test_bad_bytes_are_a_decode_error(annotation, body):
    with pytest.raises(DecodeError, match="Box") as caught:
        Codec(model_of(annotation)).decode(body)
    assert str(caught.value).isprintable()


@pytest.mark.parametrize("kind", [ValueError, KeyError, RecursionError, StopIteration])
def test_whatever_a_validator_raises_names_its_field(kind):
    class Order(BaseModel):
        id: int
        country: str

        @field_validator("country")
        @classmethod
        def is_known(cls, country):
            raise kind("\0")

    with pytest.raises(DecodeError, match=r"Order\.country") as caught:
        Codec(Order).decode(b'{"id": 1, "country": "x"}')
    assert str(caught.value).isprintable()
    assert "Order.country" in refusal(Order.model_construct(id=1, country="x"))


def test_fields_may_have_the_names_that_pydantic_uses_in_its_schemas():
    names = ["type", "default", "fields", "ref", "config", "function"]
    model = create_model("Odd", **dict.fromkeys(names, (Cash | None, None)), login=(Login, ...))
    value = model(login=Login(password="x"), **dict.fromkeys(names, Cash(amount=1)))
    assert carried(value) == value


def test_a_field_type_without_a_json_form_is_a_configuration_error():
    class Socket:
        pass

    with pytest.raises(ConfigurationError, match=r"Box.*Socket"):
        Codec(dataclass_of(Socket))

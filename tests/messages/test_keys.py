from datetime import UTC, date, datetime, timedelta, timezone
from decimal import Decimal
from enum import Enum, IntEnum
from ipaddress import IPv4Address
from uuid import UUID

import pytest
from pydantic import RootModel, SecretStr

from relayer_sagas import MessageError
from relayer_sagas.messages.keys import key_parts, key_text

ID = UUID("0193a0ff-aaaa-7bbb-8ccc-abcdefabcdef")


class Region(Enum):
    EUROPE = "eu"


class Tier(IntEnum):
    GOLD = 1


@pytest.mark.parametrize(
    ("part", "text"),
    [
        (7, "7"),
        (-7, "-7"),
        (10**255 - 1, "9" * 255),
        ("Mixed Case ", "Mixed Case "),
        (True, "true"),
        (ID, "0193a0ff-aaaa-7bbb-8ccc-abcdefabcdef"),
        (Region.EUROPE, "eu"),
        (Tier.GOLD, "1"),
        (date(2030, 1, 2), "2030-01-02"),
        (datetime(2030, 1, 2, 2, tzinfo=timezone(timedelta(hours=2))), "2030-01-02T00:00:00+00:00"),
        (Decimal("7.00"), "7"),
        (Decimal("1E+2"), "100"),
        (Decimal("-0.0"), "0"),
        (Decimal("1234567890123456789012345678901234.50"), "1234567890123456789012345678901234.5"),
        (7.0, "7"),
        (b"\0\xff", "00ff"),
        (IPv4Address("192.0.2.1"), "192.0.2.1"),
    ],
)
def test_a_part_has_one_spelling_that_reads_back(part, text):
    assert key_text([part]) == text
    assert key_parts(text, [type(part)]) == (part,)


def test_an_id_wrapped_in_a_root_model_is_its_value():
    assert key_text([RootModel[int](7)]) == "7"


@pytest.mark.parametrize(
    ("kind", "spellings"),
    [
        (int, [7, "7", "007", Decimal("7.0")]),
        (UUID, [ID, str(ID), str(ID).upper(), ID.hex]),
        (Decimal, [Decimal("1.50"), "1.500", 1.5]),
        (datetime, [datetime(2030, 1, 1, tzinfo=UTC), "2030-01-01T00:00:00Z", "2030-01-01T01:00:00+01:00"]),
    ],
)
def test_spellings_of_one_key_meet_in_the_columns_type(kind, spellings):
    assert len({key_text(key_parts(key_text([spelling]), [kind])) for spelling in spellings}) == 1


def test_the_parts_of_a_composite_key_cannot_run_into_each_other():
    assert key_text([7, "é"]) == key_text(["7", "é"]) == '["7","é"]'
    assert key_text(['a","b', "c"]) != key_text(["a", 'b","c'])
    assert key_parts('[7, "7"]', [int, None]) == (7, "7")


@pytest.mark.parametrize(
    "parts",
    [
        [],
        [None],
        [1, None],
        [1, "\0"],
        ["x" * 200, "y" * 200],
        [10**255],
        [-(10**254)],
        [10**5000],
        [Decimal("1E+999999999")],
        [Decimal("sNaN")],
        [float("inf")],
        [datetime.min.replace(tzinfo=timezone(timedelta(hours=1)))],
        [object()],
        [[1]],
        [SecretStr("x")],
    ],
)
def test_what_cannot_be_stored_as_a_key_is_refused(parts):
    with pytest.raises(MessageError, match="key"):
        key_text(parts)


@pytest.mark.parametrize(
    ("text", "kind"),
    [
        *((text, int) for text in ("", "seven", "7.5", "1_0", " 7", "7\n", "\u0667")),
        ("7", UUID),
        ("0_" + "0" * 30, UUID),
        ("NaN", Decimal),
        ("yes", bool),
        ("f", bytes),
        ("2030-13-01", date),
        ("us", Region),
    ],
)
def test_a_value_that_does_not_fit_its_column_is_named_with_the_type(text, kind):
    with pytest.raises(MessageError) as caught:
        key_parts(text, [kind])
    assert repr(text) in str(caught.value)
    assert kind.__name__ in str(caught.value)


@pytest.mark.parametrize(("text", "columns"), [("7", 2), ('["1","2","3"]', 2), ('["1","2"]', 1), ("[" * 255, 2)])
def test_the_wrong_number_of_parts_is_named(text, columns):
    with pytest.raises(MessageError, match="wrong number of parts"):
        key_parts(text, [int] * columns)

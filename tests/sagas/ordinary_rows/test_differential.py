"""Generated models and scripts store, fail and show the same through the library as through a plain `Session`.

RELAYER_TEST_ROW_SEEDS chooses other seeds: `500` for the first 500, or `120:130` for a range.
"""

import os

import pytest

from tests.sagas.ordinary_rows.cases import case_of_neighbours, case_on_mysql, features_of, is_postgres, seeded_case
from tests.sagas.ordinary_rows.comparison import create_tables, first_differences, observe
from tests.sagas.ordinary_rows.draft import FEATURES, Action
from tests.sagas.ordinary_rows.stack import Stack, Way

USUAL_SEEDS = 35
PLAIN_ON_SQLITE = 25
SEEDS = range(*map(int, os.environ.get("RELAYER_TEST_ROW_SEEDS", str(USUAL_SEEDS)).split(":")))


def usual_ways(case, seed):
    return [Way(), Way(case.batch), Way(case.batch if seed % 3 else 1, has_fast_paths=False)]


def require_no_difference(url, case, ways):
    with Stack(url, case.driver) as stack:
        create_tables(stack, case)
        expected = observe(stack, case)
        differences = [text for way in ways for text in first_differences(expected, observe(stack, case, way), way)]
    case.draft.Base.registry.dispose()
    if differences:
        pytest.fail("\n".join([*differences, str(case)]), pytrace=False)


@pytest.mark.parametrize("seed", [seed for seed in SEEDS if is_postgres(seed)])
def test_a_state_is_an_ordinary_row_on_postgresql(postgres_url, seed):
    case = seeded_case(seed)
    require_no_difference(postgres_url, case, usual_ways(case, seed))


@pytest.mark.parametrize("seed", [seed for seed in SEEDS if not is_postgres(seed)] or [PLAIN_ON_SQLITE])
def test_a_state_is_an_ordinary_row_on_sqlite(sqlite_url, seed):
    case = seeded_case(seed)
    require_no_difference(sqlite_url, case, usual_ways(case, seed))


@pytest.mark.parametrize("seed", SEEDS if os.environ.get("RELAYER_TEST_DATABASE") == "mysql" else SEEDS[:3])
def test_a_state_is_an_ordinary_row_on_mysql(mysql_url, seed):
    case = case_on_mysql(seed)
    require_no_difference(mysql_url, case, usual_ways(case, seed))


@pytest.mark.parametrize("driver", ["psycopg", "asyncpg"])
@pytest.mark.parametrize("seed", SEEDS[::USUAL_SEEDS])
def test_a_value_is_stored_alike_whatever_its_neighbour_in_a_batch(postgres_url, seed, driver):
    require_no_difference(postgres_url, case_of_neighbours(seed, driver), [Way(2, sends_one_batch_at_a_time=True)])


def test_the_usual_seeds_use_every_feature_on_postgresql():
    assert {name for seed in range(USUAL_SEEDS) if is_postgres(seed) for name in features_of(seed)} == set(FEATURES)


@pytest.mark.parametrize(
    ("topic", "meddle"),
    [
        ("failures", lambda state: 1 / 0),
        ("seen by step", lambda state: state.id),
        ("table states", lambda state: setattr(state, "total", -1)),
    ],
)
def test_the_comparison_notices_a_difference(sqlite_url, topic, meddle):
    case = seeded_case(PLAIN_ON_SQLITE)
    case.script[-1].actions = [Action("meddle", lambda state, ctx: None if ctx.is_plain else meddle(state))]
    with Stack(sqlite_url, "pysqlite") as stack:
        create_tables(stack, case)
        assert topic in first_differences(observe(stack, case), observe(stack, case, Way()), Way())[0]

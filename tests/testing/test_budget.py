"""Stopping in time, and saying how far it is. The clock here is a count of its readings."""

from datetime import timedelta
from itertools import count

import pytest

from relayer_sagas.testing import HarnessError, explore
from relayer_sagas.testing.exploration import budget
from tests.testing import trips
from tests.testing.shop import OrderPlaced, Ping, app_of

TRIP = {"start": [trips.Requested(1)], "check": trips.all_or_nothing, "replies": trips.REPLIES}


@pytest.fixture
def app(monkeypatch):
    readings = count()
    monkeypatch.setattr(budget, "monotonic", lambda: next(readings) / 10)
    return trips.travel_agency("car", "bed")


@pytest.mark.parametrize("time_budget", [20, timedelta(seconds=20)])
def test_out_of_time_it_tries_random_orders_and_is_not_exhaustive(app, time_budget):
    news = []
    report = explore(app, **TRIP, time_budget=time_budget, progress=news.append)
    assert (report.ok, report.exhaustive) == (True, False)
    assert f"stopped at time_budget=20 s, after {report.states} states; {news[-1].sampled} random orders" in report
    assert news[-1].sampled > 0 and 20 <= news[-1].seconds < 21


def test_with_no_time_at_all_the_check_is_still_reached(app):
    assert "NOT EXHAUSTIVE" in explore(app, **TRIP, time_budget=0.001)
    report = explore(app, **TRIP | {"check": lambda h: False}, time_budget=0.001)
    assert "it returned False" in report.problem and "not surely the shortest" in report


def test_progress_is_told_on_the_way_and_at_the_end(app, capsys):
    news = []
    report = explore(app, **TRIP, time_budget=10**6, progress=news.append)
    assert report.exhaustive and 0 < news[len(news) // 2].states < report.states
    assert (news[-1].states, news[-1].unvisited) == (report.states, 0) and f"{news[-1].final} of them final" in report
    explore(app, **TRIP, progress=True)
    assert f" s: {report.states} states, 0 to visit, {news[-1].final} final, " in capsys.readouterr().err


@pytest.mark.parametrize(
    ("option", "complaint"),
    [
        ({"time_budget": 0}, "more than zero, not 0"),
        ({"time_budget": "5s"}, "timedelta or seconds"),
        ({"time_budget": float("nan")}, "timedelta or seconds"),
        ({"progress": "yes"}, "a function such as print"),
        ({"crashes": True}, "crashes= must be a whole number from 0"),
        ({"duplicates": -1}, "duplicates= must be a whole number from 0"),
        ({"overlap": 2}, "True or False"),
    ],
)
def test_a_wrong_option_is_refused(app, option, complaint):
    with pytest.raises(HarnessError, match=complaint):
        explore(app, **TRIP, **option)


def test_a_long_story_is_followed_to_its_end_once_whatever_the_time(app):
    def transition(self, order, message, ctx):
        order.step += "."
        ctx.complete() if order.step.count(".") == 60 else ctx.send(Ping())

    assert "NOT EXHAUSTIVE" in explore(app_of(transition), [OrderPlaced()], time_budget=0.001)

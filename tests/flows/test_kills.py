"""What is undone, with the worker killed at the point that decides it."""

import signal
from contextlib import closing

import pytest

from tests.delivery.shop import expire_claims
from tests.flows.doomed import compose
from tests.flows.travel import Base, Requested, Trip, lines, queued, run, standing
from tests.support.apps import SyncApp

# What the steps do, where the worker dies, whether the flow is rejected while it is dead, and the calls from then on.
CASES = {
    "a step that succeeded is undone, also if its undo is cut short": (
        {"invoice": "reject"}, "after undo:hotel", False, ["undo hotel", "undo flight"],
    ),
    "a success after the rejection that was not committed is unknown": (
        {"hotel": "cancel"}, "after step:hotel", False, ["undo hotel?", "undo flight"],
    ),
    "a success after the rejection that was committed is undone": (
        {"hotel": "cancel"}, "before undo:hotel", False, ["undo hotel", "undo flight"],
    ),
    "a step that rejects is run again, and not undone": (
        {"hotel": "reject"}, "after step:hotel", False, ["hotel", "undo flight"],
    ),
    "a step that raises a named error is run again, and not undone": (
        {"hotel": "sold out"}, "hotel", False, ["hotel", "undo flight"],
    ),
    "a step in a transaction leaves nothing to undo": (
        {}, "after step:invoice", True, ["undo hotel", "undo flight"],
    ),
    "a step that was claimed and never started is not undone": ({}, "before step:hotel", True, ["undo flight"]),
    "an outside step that died is unknown": ({}, "hotel", True, ["undo hotel?", "undo flight"]),
    "an outside step that died and then fails is unknown": (
        {"hotel": "fail"}, "hotel", False, ["hotel", "undo hotel?", "undo flight"],
    ),
}  # fmt: skip


@pytest.mark.parametrize("case", CASES)
def test_a_killed_worker_changes_nothing_about_what_is_undone(url, processes, case):
    script, die_at, is_rejected_meanwhile, expected = CASES[case]
    file = processes.folder / "calls"
    with closing(compose(SyncApp(url), file, script)) as app:
        app.create(Base.metadata)
        app.post(Requested())
        env = {"URL": url, "DIE_AT": die_at, "SCRIPT": ",".join(map("=".join, script.items()))}
        assert processes.python("-m", "tests.flows.doomed", env=env).wait() == -signal.SIGKILL
        before = len(file.read_text().splitlines())
        assert standing(app)[0] != "rejected"
        if is_rejected_meanwhile:
            app.sagas.reject(Trip, 1, "cancelled")
        expire_claims(app)
        run(app)
        assert (standing(app)[0], queued(app), app.dead_letters.find()) == ("rejected", [], [])
        assert lines(app) == (["invoice"] if "invoice" in script else [])
    calls = [line.split("|") for line in file.read_text().splitlines()]
    assert [name for name, *_ in calls[before:]] == [*expected, "on_rejected"]
    hotel = {step_key for name, _, step_key, _ in calls if "hotel" in name}
    assert len(hotel) <= 1 and len({key for name, key, *_ in calls if name.startswith("undo hotel")}) <= 1
    assert all(room == ("None" if name.endswith("?") else "R1") for name, *_, room in calls if "undo hotel" in name)

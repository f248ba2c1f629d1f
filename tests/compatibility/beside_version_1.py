"""The first release's worker beside this one, on upgraded tables. It needs the git history: `nox -s released`."""

from contextlib import closing

from tests.campaign.upgrade import check_out_release
from tests.compatibility.version_1.travel import TENANT, Booked, Ended, Trip, create_app, send
from tests.support.processes import wait_until

TRIPS = range(60)
OLD = """
import sys
import relayer_sagas
from tests.compatibility.version_1.travel import Travel, create_app

assert "released" in relayer_sagas.__file__
for name in ("transition", "compensate"):
    def noting(*arguments, method=getattr(Travel, name), name=name):
        print(name)
        return method(*arguments)
    setattr(Travel, name, noting)
app = create_app(sys.argv[1], [])
app.create_tables()
with app.worker():
    print("serving")
    import threading; threading.Event().wait()
"""


def test_the_released_worker_goes_on_through_the_upgrade_and_shares_the_work(url, processes, tmp_path):
    check_out_release(tmp_path)
    old = processes.python("-c", OLD, url, cwd=tmp_path / "released")
    old.wait_for_output("serving")
    with closing(create_app(url, [])) as app:
        app.create_tables()

        def logs():
            return [getattr(app.sagas.get(Trip, key, tenant=TENANT), "log", "") for key in TRIPS]

        def step(make, ending):
            for key in TRIPS:
                send(app, make(key))
            wait_until(lambda: all(log.endswith(ending) for log in logs()), interval=0.2)

        for key in TRIPS:
            send(app, Booked(key, "hotel"))  # it comes early, and is held
        wait_until(lambda: not app.run_until_idle())
        step(lambda key: Booked(key, "flight"), "+hotel ")
        restarted = processes.python("-c", OLD, url, cwd=tmp_path / "released")
        restarted.wait_for_output("serving")
        with app.worker():
            step(lambda key: Booked(key, "car"), "+car ")
            step(lambda key: Ended(key, "cancelled"), "cancelled")
        assert set(logs()) == {"+flight +hotel +car -car -hotel -flight cancelled"}
        assert app.dead_letters.find() == []
    output = old.output + restarted.output
    assert 0 < output.count("transition") + output.count("compensate") < 8 * len(TRIPS)  # each did some of it

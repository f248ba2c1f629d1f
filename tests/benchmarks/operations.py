"""The commands and the console on a large database: python -m tests.benchmarks.operations URL_OF_AN_EMPTY_DATABASE"""

import argparse
import os
import statistics
import subprocess
import sys
import time
from datetime import UTC, datetime, timedelta
from functools import partial

from click.testing import CliRunner
from sqlalchemy import bindparam, text

from relayer_sagas.cli import main as cli
from relayer_sagas.operations import Operations
from relayer_sagas.storage.types import UtcDateTime
from tests.operations.shop import Shop

COMMAND = (sys.executable, "-m", "relayer_sagas.cli", "--app", "tests.benchmarks.operations:make_app")
STEPS = ("fill", "answers", "erase", "reencrypt", "memory")
KEY = "YSBrZXkgZm9yIGJlbmNobWFya3MsIGFuZCBubyBtb3I="
MEASURED = {"reencrypt": ["reencrypt"], "memory": ["check", "purge --dead-letters 30d", "purge --ended-sagas 30d"]}
FRAME = '  File "/srv/shop/payments.py", line 52, in charge_card\n    provider.charge(command.order_id)\n'

# An active saga has a timeout, a dead command and a child. The others have completed.
ACTIVE = "WHERE n % {every} = 0"
ENVELOPE = "consumer, message_id, type, body, version, source, correlation_id"
SUBJECT = "'orders\t\t' || n"
FILL = (
    """INSERT INTO orders (id, step, saga_status, saga_updated_at)
       SELECT n, 'wait', CASE WHEN n % {every} = 0 THEN 'active' ELSE 'completed' END, :old FROM {numbers}""",
    *(
        f"""INSERT INTO relayer_history ({ENVELOPE}, subject, role, outcome, status, sent, recorded_at)
        SELECT 'checkout', {{id}} || '{step}', 'order.event', {{body}}, 1, 'relayer', CAST(n AS text), {SUBJECT},
            'message', 'applied', 'active', '[["' || {{id}} || '{step}s", "order.charge"]]', :old FROM {{numbers}}"""
        for step in "ab"
    ),
    """INSERT INTO relayer_inbox (message_id, scope, consumer, received_at)
       SELECT {id}, 'scope', 'checkout', :old FROM {numbers}""",
    f"""INSERT INTO relayer_outbox (seq, {ENVELOPE}, key, subject, timeout, created_at, due_at)
        SELECT n, 'checkout', {{id}}, 'order.event', {{body}}, 1, 'relayer', CAST(n AS text), CAST(n AS text),
            {SUBJECT}, 'payment', :old, :later FROM {{numbers}} {ACTIVE}""",
    "INSERT INTO relayer_timeouts SELECT subject, timeout, message_id FROM relayer_outbox",
    f"""INSERT INTO relayer_dead_letters
            (seq, {ENVELOPE}, causation_id, key, created_at, failed_at, attempts, error_type, error, sender)
        SELECT n + {{sagas}}, 'payments', {{id}} || 'bs', 'order.charge', {{body}}, 1, 'relayer', CAST(n AS text),
            {{id}} || 'b', CAST(n AS text), :old, :old, 6, 'Error' || n % 70, 'Error: order ' || n || :traceback,
            {SUBJECT}
        FROM {{numbers}} {ACTIVE}""",
    f"""INSERT INTO relayer_documents
            (name, tenant, "key", body, body_version, saga_version, saga_status, saga_updated_at)
        SELECT 'cart', '', 'c' || n, {{body}}, 1, 1, 'active', :old FROM {{numbers}} {ACTIVE}""",
    f"""INSERT INTO relayer_children (id, parent, child, is_required, consumer, "key")
        SELECT {{id}}, {SUBJECT}, 'cart\t\tc' || n, true, 'checkout', CAST(n AS text) FROM {{numbers}} {ACTIVE}""",
    "INSERT INTO relayer_progress (subject, children) SELECT parent, 1 FROM relayer_children",
)


def make_app():
    return Shop(os.environ["BENCHMARK_URL"], encryption_keys=[KEY]).app


def fill(app, sagas, every):
    app.create_tables()
    json = """'{"id":' || n || '}'"""
    parts = {"id": "'01900000-0000-7000-8000-0' || (1000000000 + n)", "sagas": sagas, "every": every}
    if app.engine.dialect.name == "postgresql":
        parts |= {"numbers": f"generate_series(1, {sagas}) AS n", "body": f"convert_to({json}, 'UTF8')"}
    else:
        numbers = f"(WITH RECURSIVE c(n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM c LIMIT {sagas}) SELECT n FROM c)"
        parts |= {"numbers": numbers, "body": f"CAST({json} AS blob)"}
    times = {"old": datetime.now(UTC) - timedelta(days=100), "later": datetime.now(UTC) + timedelta(days=30)}
    for sql in FILL:
        given = [bindparam(name, value, UtcDateTime) for name, value in times.items() if f":{name}" in sql]
        with app.engine.begin() as connection:
            connection.execute(
                text(sql.format(**parts)).bindparams(*given), {"traceback": "\n\n" + FRAME * (every + 2)}
            )
    if app.engine.dialect.name == "postgresql":
        with app.engine.connect().execution_options(isolation_level="AUTOCOMMIT") as connection:
            connection.exec_driver_sql("VACUUM ANALYZE")


def answers(app, sagas, rounds):
    from starlette.testclient import TestClient

    from relayer_sagas.console import Console

    def command(line):
        result = CliRunner().invoke(cli, ["--app", "__main__:served", *line.split()])
        assert result.exit_code == 0, result.output

    def process(line):
        subprocess.run([*COMMAND, line], check=True, capture_output=True)

    def page(path):
        response = client.get(path)
        assert response.status_code == 200, response.text

    globals()["served"] = app
    key = sagas // 20 * 10
    client = TestClient(Console(app, authorize=lambda request: True))
    commands = ["status", "health", f"sagas show orders {key}", "dead-letters groups"]
    pages = ["/", f"/search?key={key}", "/search?key=0", "/sagas?name=orders", "/sagas?name=orders&status=rejected"]
    pages += [f"/saga?name=orders&key={key}", f"/reject?name=orders&key={key}", "/diagram?name=orders"]
    pages += ["/dead-letters", f"/dead-letters?containing=order+{key}", "/dead-letters?containing=payments.py"]
    pages += ["/dead-letters?consumer=payments&error_type=Error10", f"/dead-letter?id={key + sagas}", "/replay?all=1"]
    targets = {line: partial(command, line) for line in commands} | {path: partial(page, path) for path in pages}
    targets |= {f"{line}, as a new process": partial(process, line) for line in ("status", "--help")}
    times = {name: [] for name in targets}
    for _ in range(rounds):
        for name, target in targets.items():
            started = time.perf_counter()
            target()
            times[name].append((time.perf_counter() - started) * 1000)
    print(f"{'':55}{'median ms':>10}{'worst ms':>10}   load average {os.getloadavg()[0]:.1f}")
    for name, taken in times.items():
        print(f"{name:55}{statistics.median(taken):10.0f}{max(taken):10.0f}")


def erase(app, sagas, rounds):
    taken = []
    for key in range(sagas // 40 * 10, sagas, 10)[:rounds]:
        started = time.perf_counter()
        report = Operations(app).erase("orders", key, force=True)
        taken.append((time.perf_counter() - started) * 1000)
        assert (report.history, report.timeouts, report.dead_letters) == (2, 1, 1), report
    print(f"{'erase':55}{statistics.median(taken):10.0f}{max(taken):10.0f}", flush=True)


def memory(lines):
    """Each in a process of its own. `status` holds nothing, so it stands for the interpreter and the imports."""
    floor = None
    for line in ("status", *lines):
        started = time.perf_counter()
        arguments = [*COMMAND, *line.split(), "--json"]
        with subprocess.Popen(
            arguments, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
        ) as child:
            printed = b"".join(child.stdout.read().split()).decode()
            _, status, usage = os.wait4(child.pid, 0)
        assert status == 0, printed
        megabytes = usage.ru_maxrss / 1024
        floor = floor or megabytes
        took = f"{time.perf_counter() - started:6.0f} s ({usage.ru_utime + usage.ru_stime:.0f} s of its own CPU)"
        print(f"{line:26}{megabytes:5.0f} MiB  x{megabytes / floor:.2f}{took}  {printed[:140]}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("url")
    parser.add_argument("--sagas", type=int, default=1_000_000)
    parser.add_argument("--every", type=int, choices=(1, 10), default=10, help="One saga in so many is active.")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--steps", nargs="+", choices=STEPS, default=STEPS, help="The last one purges the database.")
    options = parser.parse_args()
    os.environ["BENCHMARK_URL"] = options.url
    app = make_app()
    if "fill" in options.steps:
        fill(app, options.sagas, options.every)
    measured = [line for step, lines in MEASURED.items() if step in options.steps for line in lines]
    # A child's peak counts what its parent held when it was started, so the console is loaded in a process apart.
    if "answers" in options.steps and measured:
        again = [options.url, f"--sagas={options.sagas}", f"--rounds={options.rounds}", "--steps=answers"]
        subprocess.run([sys.executable, "-m", __spec__.name, *again], check=True)
    elif "answers" in options.steps:
        answers(app, options.sagas, options.rounds)
    if "erase" in options.steps:
        erase(app, options.sagas, options.rounds)
    app.close()
    if measured:
        memory(measured)


if __name__ == "__main__":
    main()

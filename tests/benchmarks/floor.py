"""The limit for one transaction a step: the same writes on the bare driver, with no ORM."""

import json
import uuid
from concurrent.futures import ThreadPoolExecutor

import psycopg

from tests.benchmarks.trial import options, trial
from tests.benchmarks.workload import STEPS, libpq

SCHEMA = """
CREATE TABLE orders (id int PRIMARY KEY, steps int NOT NULL, version int NOT NULL);
CREATE TABLE inbox (message_id uuid PRIMARY KEY);
CREATE TABLE outbox (sequence bigserial PRIMARY KEY, message_id uuid NOT NULL, body text NOT NULL,
                     claimed bool NOT NULL DEFAULT false);
"""
CLAIM = """
UPDATE outbox SET claimed = true WHERE sequence = ANY (ARRAY(
    SELECT sequence FROM outbox WHERE NOT claimed ORDER BY sequence LIMIT 64 FOR UPDATE SKIP LOCKED))
RETURNING sequence, message_id, body
"""
ADMIT_AND_LOAD = """
WITH taken AS (DELETE FROM outbox WHERE sequence = %s), admitted AS (INSERT INTO inbox VALUES (%s))
SELECT steps, version FROM orders WHERE id = %s
"""
SAVE_AND_SEND = """
WITH sent AS (INSERT INTO outbox (message_id, body) SELECT %(message_id)s, %(body)s WHERE %(more)s)
INSERT INTO orders VALUES (%(id)s, %(steps)s, %(version)s + 1)
ON CONFLICT (id) DO UPDATE SET steps = excluded.steps, version = excluded.version
WHERE orders.version = %(version)s
"""


def drain(dsn: str) -> None:
    with psycopg.connect(dsn) as connection:
        while claimed := connection.execute(CLAIM).fetchall():
            connection.commit()
            for sequence, message_id, body in claimed:
                order_id = json.loads(body)["order_id"]
                loaded = connection.execute(ADMIT_AND_LOAD, (sequence, message_id, order_id)).fetchone()
                steps, version = loaded or (0, 0)
                state = {"id": order_id, "steps": steps + 1, "version": version}
                send = {"message_id": uuid.uuid4(), "body": body, "more": steps + 1 < STEPS}
                connection.execute(SAVE_AND_SEND, state | send)
                connection.commit()


def main() -> None:
    args = options(concurrency=4, workloads=["integers"]).parse_args()
    with trial(args) as run:
        with psycopg.connect(libpq(run.direct)) as connection:
            connection.execute(SCHEMA)
            starters = [(uuid.uuid4(), json.dumps({"order_id": n})) for n in range(args.sagas)]
            connection.cursor().executemany("INSERT INTO outbox (message_id, body) VALUES (%s, %s)", starters)
        run.start()
        with ThreadPoolExecutor(args.concurrency) as pool:
            list(pool.map(drain, [libpq(run.url)] * args.concurrency))
        run.stop()
        run.report("floor")


if __name__ == "__main__":
    main()

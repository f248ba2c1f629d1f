"""Waiting rows are not polled: a wake-up that was lost would leave its key stuck, and this test waiting."""

import random
from contextlib import ExitStack
from datetime import timedelta
from functools import partial

from relayer_sagas import Envelope
from tests.delivery.ordering.ledger import Post, posted, posts, serve
from tests.sagas.trips import rows_in
from tests.support.apps import together
from tests.support.processes import wait_until

KEYS, MESSAGES, WORKERS = 6, 40, 3
FATES = ["apply"] * 10 + ["retry", "retry", "replay", "dead", "discard", "postpone"]
TICK = timedelta(milliseconds=20)


def test_racing_workers_senders_and_operators_keep_order_and_lose_no_wake_up(server_apps):
    chance = random.Random(5)
    fates = {(str(key), number): chance.choice(FATES) for key in range(KEYS) for number in range(MESSAGES)}
    met = set()

    def meet_fate(post, ctx):
        name = (post.account, post.number)
        if name in met:
            return
        met.add(name)
        match fates[name]:
            case "retry":
                ctx.retry(after=timedelta(0))
            case "replay" | "dead":
                ctx.dead_letter(fates[name])
            case "discard":
                ctx.discard("fate")
            case "postpone":
                ctx.postpone()

    app, *workers = (server_apps() for _ in range(WORKERS + 1))
    ledger = serve(app, meet_fate)
    for worker, batch in zip(workers, (1, 1, 4), strict=True):
        serve(worker, meet_fate, lambda consumer, batch=batch: consumer.batch(batch))

    def send(key):
        chance, number = random.Random(key), 0
        while number < MESSAGES:
            count = min(chance.choice([1, 1, 2, 3]), MESSAGES - number)
            if count == 1 and chance.random() < 0.5:
                ledger.deliver(Envelope.of(Post(account=str(key), number=number)))
            else:
                app.post(*posts(str(key), *range(number, number + count)))
            number += count
        finished.append(key)

    def is_drained():
        is_sent = len(finished) == KEYS
        for letter in app.dead_letters.find():
            (app.dead_letters.replay if letter.error.startswith("replay") else app.dead_letters.discard)(letter.id)
        return is_sent and rows_in(app, "outbox") == 0 and rows_in(app, "dead_letters") == 0

    finished = []
    with ExitStack() as stack:
        for worker in workers:
            stack.enter_context(worker.worker(concurrency=3, poll_interval=TICK))
        operate = partial(wait_until, is_drained, timeout=100, what="every line to drain")
        together(operate, *(partial(send, key) for key in range(KEYS)))

    for key, numbers in posted(app).items():
        kept = [number for number in range(MESSAGES) if fates[key, number] not in ("dead", "discard")]
        assert sorted(numbers) == kept
        in_line = [number for number in numbers if fates[key, number] != "postpone"]
        assert in_line == sorted(in_line)
    assert len(posted(app)) == KEYS

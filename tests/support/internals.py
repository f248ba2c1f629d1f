"""The few parts of an application that tests reach behind its public API."""

from relayer_sagas.app.wiring import wiring_of
from relayer_sagas.storage.records import ClaimRequest
from relayer_sagas.worker.drain import drain
from relayer_sagas.worker.settings import Settings


def database_of(app):
    return wiring_of(app).database


def runner_of(app, name):
    return wiring_of(app).registry.processors[name]


def claim(slot, consumer, limit, lease):
    return slot.database.dialect.claim(slot, ClaimRequest({consumer: limit}, limit, lease)).rows


def drain_only(app, consumer):
    return drain(wiring_of(app).registry, Settings.of(consumers=[consumer]))

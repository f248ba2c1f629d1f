"""What a round needs to know of the application that it runs."""

import contextlib
from dataclasses import replace
from pathlib import Path

from tests.campaign.agency import app as agency_app
from tests.campaign.agency import checker as agency_checker
from tests.campaign.agency.operator import operating
from tests.campaign.agency.trips import orders
from tests.campaign.bank import app as bank_app
from tests.campaign.bank import checker as bank_checker
from tests.campaign.bank.transfers import transfers


class Bank:
    module = bank_app
    requests = staticmethod(transfers)
    ENDED = "SELECT count(*) FROM effects WHERE action IN ('completed', 'rejected')"
    MESSAGES = "SELECT count(*) FROM effects WHERE action NOT IN ('completed', 'rejected')"

    def __init__(self, settings):
        self._is_ordered = settings.path == "ordered"

    def attended(self, app, observer):
        return contextlib.nullcontext()

    def judge(self, connection, accepted, thaws, calm_since):
        """The number of messages, and the violations."""
        books = bank_checker.Books.read(connection)
        return books.messages, bank_checker.check(books, accepted, ordered=self._is_ordered)

    def shows(self, rules, connection, accepted, thaws):
        """Whether a sabotage has broken these rules, asked while the workers run and requests await their answer."""
        books, accepted = bank_checker.Books.read(connection), list(accepted)
        known = replace(books, effects={each.id: books.effects.get(each.id, []) for each in accepted})
        return rules <= {each.rule for each in bank_checker.check(known, accepted)}


class Agency:
    module = agency_app
    requests = staticmethod(orders)
    ENDED = "SELECT count(*) FROM trips WHERE saga_status IN ('completed', 'rejected')"
    MESSAGES = "SELECT count(*) FROM effects"

    def __init__(self, settings):
        self._log, self._edited = Path(settings.folder, "outside.log"), set()

    @contextlib.contextmanager
    def attended(self, app, observer):
        with operating(app, observer) as self._edited:
            yield

    def judge(self, connection, accepted, thaws, calm_since):
        edited, books = set(self._edited), agency_checker.Books.read(connection, self._log)
        return books.messages, agency_checker.check(books, accepted, edited=edited, thaws=thaws, calm_since=calm_since)

    def shows(self, rules, connection, accepted, thaws):
        return rules <= {each.rule for each in self.judge(connection, list(accepted), thaws, float("inf"))[1]}


BUSINESSES = {"bank": Bank, "agency": Agency}

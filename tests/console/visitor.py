"""A client that uses a mounted console as a browser would."""

import html
import re
from contextlib import asynccontextmanager

from starlette.applications import Starlette
from starlette.routing import Mount
from starlette.testclient import TestClient

from relayer_sagas import AsyncRelayer
from relayer_sagas.console import Console

ROOT = "/ops/relayer"


class Visitor(TestClient):
    def __init__(self, app, authorize=lambda request: "kim", **options):
        @asynccontextmanager
        async def lifespan(_):
            yield
            if isinstance(app, AsyncRelayer):
                await app.close()

        console = Console(app, authorize=authorize, **options)
        super().__init__(Starlette(routes=[Mount(ROOT, console)], lifespan=lifespan))

    def open(self, path, **query):
        return self.get(ROOT + path, params=query)

    def follow(self, page, words):
        """Follow the first link whose text starts so."""
        links = re.findall(r'<a [^>]*?href="([^"]*)"[^>]*>(.*?)</a>', page.text, re.DOTALL)
        return self.get(next(html.unescape(href) for href, inner in links if _plain(inner).startswith(words)))

    def submit(self, page, headers=None, **fields):
        """Submit the page's first form that changes something."""
        action = html.unescape(re.search(r'method="post" action="([^"]*)"', page.text)[1])
        token = re.search(r'name="csrf" value="([^"]*)"', page.text)[1]
        return self.post(action, data={"csrf": token, **fields}, headers=headers)


def text_of(page):
    return _plain(page.text.partition("<main")[2].partition(">")[2])


def _plain(markup):
    return " ".join(html.unescape(re.sub(r"<[^>]*>", " ", markup)).split())

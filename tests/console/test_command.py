"""`relayer-sagas console`, as a process."""

import re
import signal
import socket

import httpx
import pytest
from click.testing import CliRunner

from relayer_sagas import Relayer
from relayer_sagas.cli import main

app = None


def links(process):
    return re.findall(r"http://\S+", process.output)


@pytest.mark.parametrize(
    ("factory", "stop"),
    [("Desk({!r}).app", signal.SIGTERM), ("async_twin({!r})", signal.SIGINT)],
    ids=["sync", "async"],
)
def test_alone_it_admits_whoever_has_its_link_once_and_under_its_own_name(desk, processes, tmp_path, factory, stop):
    (tmp_path / "shop.py").write_text(f"from tests.console.desk import *\napp = {factory.format(desk.url)}")
    console = processes.cli("--app", "shop:app", "console", "--port", "0", "--read-only", "--allow-host", "Ops.test")
    console.wait_for_output("token=", timeout=60)
    (link,) = links(console)
    home = link.partition("?")[0]
    assert home.startswith("http://127.0.0.1:")
    with httpx.Client(follow_redirects=True, trust_env=False, timeout=30) as client:
        assert client.get(home).status_code == 403
        assert client.get(f"{home}?token=%C3%A9").status_code == 403
        assert client.get(link, headers={"host": "rebound.test"}).status_code == 400
        page = client.get(link)
        assert page.url == home
        assert "Read-only" in page.text
        assert "HttpOnly" in page.history[0].headers["set-cookie"]
        hosts = {"localhost:1": 200, "[::1]:9": 200, "ops.test": 200, "127.0.0.1.rebound.test": 400, "": 400}
        assert {host: client.get(home, headers={"host": host}).status_code for host in hosts} == hosts
        client.cookies.clear()
        assert client.get(link).status_code == 403
        assert client.get(links(console)[1]).status_code == 200
    console.signal(stop)
    assert console.wait() == 0
    assert all(line.startswith("This link works once: ") for line in console.output.splitlines())


def test_a_taken_port_or_missing_tables_are_one_line(sqlite_url, monkeypatch):
    monkeypatch.setitem(globals(), "app", Relayer(sqlite_url))
    with socket.create_server(("127.0.0.1", 0)) as taken:
        for port, words in [(taken.getsockname()[1], "--port 0 takes any free one"), (0, "create_tables")]:
            result = CliRunner().invoke(main, ["--app", f"{__name__}:app", "console", "--port", str(port)])
            (line,) = result.output.splitlines()
            assert words in line
            assert result.exit_code == 2

"""A private PgBouncer in transaction mode."""

import os
import shutil

from sqlalchemy import make_url

from tests.support.postgres import Unavailable, answers, with_parts
from tests.support.processes import Process, free_port, server_folder, unprivileged, wait_until

SETTINGS = """\
[databases]
* = host={host} port={server_port}

[pgbouncer]
listen_addr = 127.0.0.1
listen_port = {port}
unix_socket_dir =
auth_type = trust
auth_file = users.txt
pool_mode = transaction
default_pool_size = {pool_size}
max_client_conn = 500
autodb_idle_timeout = 10
; Taking server connections in turn exposes anything that relies on keeping one.
server_round_robin = 1
log_connections = 0
log_disconnections = 0
"""


class PgBouncer:
    """Pools every database of the server that `server_url` names."""

    def __init__(self, server_url, *, pool_size=40):
        self._program = shutil.which("pgbouncer", path=os.pathsep.join([*os.get_exec_path(), "/usr/sbin"]))
        if not self._program:
            raise Unavailable("No pgbouncer: install it (apt install pgbouncer, brew install pgbouncer).")
        self._server_url = server_url
        self._pool_size = pool_size
        self.port = free_port()

    def route(self, url):
        """The same database as `url`, reached through the pool."""
        return with_parts(url, host="127.0.0.1", port=self.port)

    def __enter__(self):
        server = make_url(self._server_url)
        self._folder = server_folder("relayer-pgbouncer-")
        (self._folder / "users.txt").write_text(f'"{server.username}" "{server.password or ""}"\n')
        (self._folder / "pgbouncer.ini").write_text(
            SETTINGS.format(
                host=server.host, server_port=server.port or 5432, port=self.port, pool_size=self._pool_size
            )
        )
        self._process = Process(
            [self._program, "pgbouncer.ini"], self._folder / "pgbouncer.log", cwd=self._folder, **unprivileged()
        )
        try:
            wait_until(
                lambda: answers(self.route(self._server_url)), what=lambda: f"PgBouncer:\n{self._process.output}"
            )
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self._process.kill()
        shutil.rmtree(self._folder)

"""Any number of calls, with the BEGIN before them and the COMMIT after, as one round trip on psycopg.

psycopg's own pipelines wait for the answer to BEGIN, so this speaks to libpq. It shares psycopg's conversions and its
cache of prepared statements.
"""

from collections.abc import Generator, Sequence
from typing import Any, NamedTuple

from psycopg import errors, generators, pq
from psycopg._preparing import Prepare
from psycopg._queries import PostgresQuery
from psycopg.adapt import Transformer

from relayer_sagas.storage import compat
from relayer_sagas.storage.connection import WatchedConnection
from relayer_sagas.storage.fast.channels import DriverChannel
from relayer_sagas.storage.fast.statements import Call, Compiled

_FAILED = pq.ExecStatus.FATAL_ERROR


class _Query(NamedTuple):
    """The first two are the key of psycopg's cache."""

    query: bytes
    types: tuple[int, ...]
    params: Any
    formats: Any


class PipelineChannel(DriverChannel):
    def _keep(self, connection: WatchedConnection) -> Any:
        transformer = Transformer(compat.driver_of(connection))
        return transformer, PostgresQuery(transformer)

    def _dump(self, compiled: Compiled, kept: Any, parameters: Any) -> _Query:
        query = kept[1]
        if query.query:
            query.dump(parameters)
        else:
            query.convert(compiled.sql, parameters)
        params, query.params = query.params, None
        return _Query(query.query, query.types, list(params), query.formats)

    def _send(self, connection: WatchedConnection, calls: Sequence[Call], commit: bool) -> None:
        driver = compat.driver_of(connection)
        answers: list[tuple[Call | bytes, Any]] = []
        failure: BaseException | None = None
        try:
            waiting = driver.wait(_exchange(driver, calls, commit, answers))
            if connection.dialect.is_async:
                compat.wait_for(waiting)
        except BaseException as error:
            failure = error
            if not driver.closed and driver.pgconn.pipeline_status:
                driver.pgconn.finish()  # it is in the middle of an exchange, and nothing else can use it
        # A server that hangs up says why first.
        for sent, result in answers if isinstance(failure, Exception | None) else ():
            if result.status == _FAILED:
                failure = errors.error_from_result(result, encoding=driver.info.encoding if not failure else "utf-8")
                if isinstance(sent, bytes):
                    self._fail(connection, failure, sent.decode(), None)
                self._fail(connection, failure, self._prepared(connection, sent.statement)[0].sql, sent.values)
        if failure:
            self._fail(connection, failure, "COMMIT" if commit else "", None)
        if commit:
            connection.note_commit()
        for sent, result in answers:
            if isinstance(sent, Call) and sent.wants_record and result.ntuples:
                compiled, (transformer, _) = self._prepared(connection, sent.statement)
                transformer.set_pgresult(result)
                sent.record = transformer.load_row(0, tuple)
                sent.readers = compiled.readers(tuple(map(result.ftype, range(result.nfields))))


def _exchange(
    driver: Any, calls: Sequence[Call], commit: bool, answers: list[tuple[Call | bytes, Any]]
) -> Generator[Any, Any, None]:
    """After a statement fails, the server skips the rest, the COMMIT too."""
    pgconn, cache = driver.pgconn, driver._prepared
    sent: list[tuple[Call | bytes, Any]] = []  # each with what the cache must be told of its result
    prepared: dict[object, bytes] = {}
    driver._check_connection_ok()
    is_idle = pgconn.transaction_status == pq.TransactionStatus.IDLE
    pgconn.enter_pipeline_mode()
    if is_idle:
        pgconn.send_query_params(begin := driver._get_tx_start_command(), None)
        sent.append((begin, None))
    for call in calls:
        query = call.bound
        if known := prepared.get(query[:2]):
            pgconn.send_query_prepared(known, query.params, query.formats)
            sent.append((call, None))
            continue
        how, name = cache.get(query)
        if how is Prepare.NO:
            pgconn.send_query_params(query.query, query.params, param_types=query.types, param_formats=query.formats)
        else:
            if how is Prepare.SHOULD:
                pgconn.send_prepare(name, query.query, param_types=query.types)
                sent.append((call, None))
            pgconn.send_query_prepared(name, query.params, query.formats)
            prepared[query[:2]] = name
        key = cache.maybe_add_to_cache(query, how, name)
        sent.append((call, key and (key, how, name)))
    if commit:
        pgconn.send_query_params(b"COMMIT", None)
        sent.append((b"COMMIT", None))
    pgconn.pipeline_sync()
    yield from generators.send(pgconn)
    for each, cached in sent:
        results = yield from generators.fetch_many(pgconn)
        answers.append((each, results[0]))
        if cached:
            cache.validate(*cached, results)
    yield from generators.fetch_many(pgconn)  # the end of the pipeline
    pgconn.exit_pipeline_mode()

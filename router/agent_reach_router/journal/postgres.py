"""The PostgreSQL driver. Routers commit side by side, and wait only for those they collide with.

A transaction locks all its subjects first and in one order, so two can hardly deadlock. One lock
for the whole journal would be simpler, but would make each router wait for every other's flush.
"""

import asyncio
import contextlib
import re
from collections.abc import AsyncIterator, Callable, Iterable
from functools import lru_cache
from itertools import count
from typing import TYPE_CHECKING, Any, TypeVar

import asyncpg

from agent_reach.net.bell import Bell
from agent_reach.net.http import describe
from agent_reach.protocol.errors import Unavailable
from agent_reach.protocol.names import new_id
from agent_reach_router.journal.script import InDoubt, Row, Script, Sql, SqlValues

if TYPE_CHECKING:
    Connection = asyncpg.Connection[Any] | asyncpg.pool.PoolConnectionProxy[Any]

T = TypeVar("T")

_CONNECTIONS = 8
_CONNECT_SEC = 3
_CHANNEL = "agent_reach"
_MAX_NEWS_CHARS = 7800  # a notification holds 8,000 bytes, and ids are ASCII
_NEWS_EVERY_SEC = 0.01
_FAULTS = OSError, asyncpg.PostgresError, asyncpg.InterfaceError, asyncpg.InternalClientError

_LOCK = """SELECT count(pg_advisory_xact_lock(lock)) FROM (
               SELECT DISTINCT hashtextextended(subject, 0) AS lock
               FROM unnest($1::text[]) AS subject ORDER BY lock) AS in_order"""
# Each group leaves its number behind, to tell whether a commit whose reply was lost took place.
_MARK = f"""WITH mark AS (INSERT INTO last_commits VALUES ($2, $3, now()) ON CONFLICT (writer)
            DO UPDATE SET number = excluded.number, at = excluded.at) {_LOCK}"""
# A write, because that waits for the commit if it is still on its way.
_READ_MARK = """INSERT INTO last_commits VALUES ($1, 0, now()) ON CONFLICT (writer)
                DO UPDATE SET at = excluded.at RETURNING number"""


class Postgres:
    poll_sec = 1.0

    def __init__(self, url: str, lease_sec: float) -> None:
        self._url = url
        self._writer_id = new_id()
        self._groups = 0
        self._pool: asyncpg.Pool[Any] | None = None
        self._unsent_news: set[str] = set()
        self._has_news = Bell()
        # A router that freezes in mid-transaction loses its locks by the time it loses its lease.
        idle_ms = round(max(lease_sec, 1) * 1000)
        self._patience_sec = 10 + lease_sec
        self._session = f"""
            SET idle_in_transaction_session_timeout = {idle_ms};
            SET tcp_keepalives_idle = 5; SET tcp_keepalives_interval = 1;
            SET enable_seqscan = off;  -- or plans made while the tables were empty would stay
            SET jit = off"""

    async def read(self, script: Script[T]) -> T:
        async with self._connection() as connection:
            await connection.execute("BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY")
            result = await _run(connection, script)
            await connection.execute("COMMIT")
            return result

    async def write(self, script: Script[T], subjects: Iterable[str]) -> T:
        async with self._connection() as connection:
            await connection.execute("BEGIN ISOLATION LEVEL READ COMMITTED")
            await connection.execute(_LOCK, _storable(list(subjects)))
            result = await _run(connection, script)
            await connection.execute("COMMIT")
            return result

    async def write_group(self, script: Script[T], subjects: Iterable[str]) -> T:
        self._groups += 1
        subjects = list(subjects)
        async with self._connection() as connection:
            await connection.execute("BEGIN ISOLATION LEVEL READ COMMITTED")
            await connection.execute(_MARK, _storable(subjects), self._writer_id, self._groups)
            result = await _run(connection, script)
            try:
                await connection.execute("COMMIT")
            except _FAULTS as error:
                raise InDoubt(_detail(error), result) from None
        self._unsent_news.update(each for each in subjects if each.startswith("task "))
        self._has_news.ring()
        return result

    async def was_committed(self) -> bool:
        async with self._connection() as connection:
            return bool(await connection.fetchval(_READ_MARK, self._writer_id) == self._groups)

    async def listen(self, on_news: Callable[[list[str]], None]) -> None:
        """News goes out after its commit: a NOTIFY inside would queue all commits behind one lock.

        Some may thus be lost, and then polling finds it.
        """

        def hear(_: object, sender_pid: int, channel: str, payload: object) -> None:
            writer_id, *subjects = str(payload).split(",")
            if writer_id != self._writer_id:
                on_news(subjects)

        while True:
            with contextlib.suppress(Unavailable):
                async with self._connection() as connection:
                    await connection.add_listener(_CHANNEL, hear)
                    while True:
                        await self._has_news.wait(self.poll_sec)
                        await connection.execute(
                            "SELECT pg_notify($1, news) FROM unnest($2::text[]) AS news",
                            _CHANNEL,
                            self._take_news(),
                        )
                        await asyncio.sleep(_NEWS_EVERY_SEC)
            self._unsent_news.clear()
            await asyncio.sleep(self.poll_sec)

    async def close(self) -> None:
        if self._pool is not None:
            self._pool.terminate()

    def _take_news(self) -> list[str]:
        payloads: list[str] = []
        while self._unsent_news:
            subject = self._unsent_news.pop()
            if not payloads or len(payloads[-1]) + len(subject) > _MAX_NEWS_CHARS:
                payloads.append(self._writer_id)
            payloads[-1] += f",{subject}"
        return payloads

    @contextlib.asynccontextmanager
    async def _connection(self) -> AsyncIterator["Connection"]:
        """After any trouble, a connection is dropped, which also rolls its transaction back."""
        try:
            pool = self._pool or await self._open()
            async with pool.acquire(timeout=_CONNECT_SEC) as connection:
                try:
                    yield connection
                except BaseException:
                    with contextlib.suppress(asyncpg.InterfaceError):  # it has closed already
                        connection.terminate()
                    raise
        except _FAULTS as error:
            raise Unavailable("journal_unavailable", _detail(error)) from error

    async def _open(self) -> "asyncpg.Pool[Any]":
        async def begin_session(connection: "Connection") -> None:
            await connection.execute(self._session)

        async def keep_session(connection: "Connection") -> None:
            """asyncpg's own reset would undo it, and cost a round trip."""

        try:
            self._pool = await asyncpg.create_pool(
                self._url,
                min_size=1,
                max_size=_CONNECTIONS,
                timeout=_CONNECT_SEC,
                command_timeout=self._patience_sec,
                statement_cache_size=256,
                init=begin_session,
                reset=keep_session,
            )
        except ValueError:  # its words may quote the URL, and with it the password
            raise Unavailable("journal_unavailable", "router.journal is not a usable URL") from None
        await self.write(_keep_marks(), ["migrations"])
        return self._pool


def _keep_marks() -> Script[None]:
    yield Sql(
        """CREATE TABLE IF NOT EXISTS last_commits
           (writer TEXT PRIMARY KEY, number BIGINT, at TIMESTAMPTZ)"""
    )
    yield Sql("DELETE FROM last_commits WHERE at < now() - interval '7 days'")


async def _run(connection: "Connection", script: Script[T]) -> T:
    rows: Any = None
    while True:
        try:
            statement = script.send(rows)
        except StopIteration as end:
            result: T = end.value
            return result
        if not isinstance(statement, SqlValues):
            rows = await connection.fetch(_dialect(statement.text), *_storable(statement.params))
        elif statement.rows:  # pipelined, so many rows take one round trip
            text = _dialect(statement.text, len(statement.rows[0]))
            await connection.executemany(text, map(_storable, statement.rows))


@lru_cache(maxsize=512)
def _dialect(text: str, columns: int = 0) -> str:
    text = text.replace("{values}", f"VALUES ({','.join('?' * columns)})")
    text = text.replace("NOT IN ?", "<> ALL (?)").replace("IN ?", "= ANY (?)")
    text = text.replace("unix_now()", "date_part('epoch', statement_timestamp())")
    text = text.replace(" BLOB ", " BYTEA ").replace(" WITHOUT ROWID", "")
    text = re.sub(r"\bTEXT\b", 'TEXT COLLATE "C"', text)
    numbers = count(1)
    return re.sub(r"\?", lambda _: f"${next(numbers)}", text)


def _storable(row: Row) -> list[Any]:
    """PostgreSQL's text cannot hold NUL. No id does, but a mistyped URL can."""
    return [each.replace("\0", "\ufffd") if type(each) is str else each for each in row]


def _detail(error: BaseException) -> str:
    return f"the journal in PostgreSQL cannot be used: {describe(error).splitlines()[0]}"

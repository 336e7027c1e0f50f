"""The run's record of money, answers and decisions, from which a resume replays it."""

import asyncio
import itertools
import sqlite3
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, suppress
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, NamedTuple, Protocol, TypeVar

import orjson

from evaltune.gateway.budget import Spend
from evaltune.gateway.clock import Clock, default_clock
from evaltune.models.calls import FREE, Bill, Failure, Reply, Usage
from evaltune.spec.identity import digest
from evaltune.spec.stored import damaged

T = TypeVar("T")

LEDGER = "ledger.sqlite"

# A charge is `open` from its reservation until its answer. It stays so, at its worst-case price,
# if the answer never arrives. A `tool_result` or a `step` itemizes another charge, and counts in no total.
State = Literal["open", "paid", "reused", "tool_result", "step"]
# A rollout's scores as JSON, and for each call behind them its key, service and role and the hash of its reply.
StoredScores = tuple[bytes, Sequence[Sequence[str]]]
# A kind of write, and its values.
Write = tuple[str, Sequence[Any]]

_SCHEMA = """
PRAGMA journal_mode = WAL;
PRAGMA synchronous = FULL;
PRAGMA cache_size = -65536;
CREATE TABLE IF NOT EXISTS charges (
    id INTEGER PRIMARY KEY, state TEXT NOT NULL, role TEXT, service TEXT, phase TEXT, tags TEXT,
    calls INTEGER, input INTEGER, cache_write INTEGER, cache_read INTEGER, output INTEGER,
    usd REAL, list_usd REAL
);
CREATE TABLE IF NOT EXISTS replies (key TEXT PRIMARY KEY, failed INTEGER NOT NULL, reply BLOB NOT NULL);
CREATE TABLE IF NOT EXISTS scores (key TEXT PRIMARY KEY, scores BLOB NOT NULL, calls BLOB NOT NULL);
CREATE TABLE IF NOT EXISTS decisions (name TEXT PRIMARY KEY, value BLOB NOT NULL);
"""
_AMOUNTS = ("calls", *Usage._fields, "usd", "list_usd")
_SUMS = ", ".join(f"TOTAL({column})" for column in _AMOUNTS)
# Each sets values outright, so that writes can be replayed onto a ledger that has some of them already.
_WRITES = {
    "charge": f"INSERT OR REPLACE INTO charges VALUES (?, ?, ?, ?, ?, ?{', ?' * len(_AMOUNTS)})",
    "settle": f"UPDATE charges SET state = 'paid', {', '.join(f'{column} = ?' for column in _AMOUNTS)} WHERE id = ?",
    "refund": "DELETE FROM charges WHERE id = ?",
    "reply": "INSERT OR REPLACE INTO replies VALUES (?, ?, ?)",
    "discard": "DELETE FROM replies WHERE key = ?",
    "discard_failures": "DELETE FROM replies WHERE failed",
    "scores": "INSERT OR REPLACE INTO scores VALUES (?, ?, ?)",
    "decide": "INSERT OR REPLACE INTO decisions VALUES (?, ?)",
    "forget": "DELETE FROM decisions WHERE name = ?",
}
_SPENT = "state IN ('paid', 'open')"
_MINUTES = "minutes"


class Purpose(NamedTuple):
    role: str
    service: str
    phase: str
    tags: tuple[str, ...] = ()


class Replica(Protocol):
    def ship(self, ledger: Path, writes: Sequence[Write], *, at_once: bool) -> "Future[None]":
        """Done once these writes, and all before them, would survive the loss of this machine."""


class Ledger:
    """Writes gather in memory, and go to disk in order, as one transaction for all who wait.

    The commit runs in a thread, so the loop goes on while the disk syncs.
    """

    def __init__(
        self,
        path: Path | None,
        earlier: Iterable[Path] = (),
        *,
        fresh: bool = False,
        clock: Clock | None = None,
        replica: Replica | None = None,
    ) -> None:
        """`earlier` are other runs' ledgers, whose answers it reuses unless it is `fresh`."""
        self.path, self.replica = path, replica
        self._db = db = sqlite3.connect(path or ":memory:", check_same_thread=False)
        try:
            db.executescript(_SCHEMA)
        except sqlite3.Error as error:
            db.close()
            if path and is_damage(error):
                raise damaged(path, str(error)) from None
            raise
        # In memory, because most questions are answered with no, and must not wait for a commit.
        self._keys = {key for (key,) in db.execute("SELECT key FROM replies UNION ALL SELECT key FROM scores")}
        self._decisions: dict[str, bytes] = dict(db.execute("SELECT name, value FROM decisions"))
        # Decisions that are not written yet. Some change with every call, and only the latest value is needed.
        self._unwritten: dict[str, bytes] = {}
        self._charges = itertools.count(1 + (db.execute("SELECT MAX(id) FROM charges").fetchone()[0] or 0))
        self._writes: list[Write] = []
        self._unshipped: list[Write] = []
        self._thread = ThreadPoolExecutor(1, "ledger")
        self._committing: Future[None] | None = None
        self._waiters: list[asyncio.Future[None]] = []
        self._saver: asyncio.Task[None] | None = None
        # SQLite drops the whole transaction with a write that fails, so none may follow it.
        self._failure: sqlite3.Error | None = None
        self._others: dict[Path, sqlite3.Connection | None] = {}
        self._earlier = self._opened_for_reading(earlier)
        self.fresh = self.decide("fresh", lambda: fresh)
        self._minutes_before: float = self.recall(_MINUTES) or 0.0
        self._clock = clock or default_clock()
        self._opened = self._clock.minutes()

    @classmethod
    def read_only(cls, path: Path) -> "Ledger":
        """For looking at a run that another process may be working on. Empty if there is nothing yet."""
        ledger = cls(None)
        if db := _open_for_reading(path, own=True):
            ledger._current().close()
            ledger._db, ledger._decisions = db, dict(db.execute("SELECT name, value FROM decisions"))
        return ledger

    def __contains__(self, key: str) -> bool:
        """Whether a reply or a rollout's scores are stored under it."""
        return key in self._keys

    def scores(self, key: str) -> StoredScores | None:
        return _scores(self._current(), key) if key in self._keys else None

    def earlier_scores(self, key: str, sources: Iterable[Path] | None) -> StoredScores | None:
        return next(filter(None, (_scores(db, key) for db in self._reusable(sources))), None)

    def store_scores(self, key: str, scores: bytes, calls: Sequence[Sequence[str]]) -> None:
        self._write("scores", key, scores, orjson.dumps(calls))
        self._keys.add(key)

    def reply(self, key: str) -> Reply | None:
        if key not in self._keys:
            return None
        return _decode(self._current().execute("SELECT reply FROM replies WHERE key = ?", (key,)).fetchone()[0])

    def earlier_reply(self, key: str, sources: Iterable[Path] | None = None) -> Reply | None:
        """From the ledgers at `sources`, or else from any earlier one."""
        for db in () if f"discarded/{key}" in self._decisions else self._reusable(sources):
            if row := db.execute("SELECT reply FROM replies WHERE key = ? AND NOT failed", (key,)).fetchone():
                return _decode(row[0])
        return None

    @cached_property
    def format_1(self) -> list[sqlite3.Connection]:
        """The earlier ledgers of that format, which has no table of scores."""
        query = "SELECT 1 FROM sqlite_master WHERE name = 'scores'"
        return [db for db in self._reusable(None) if not db.execute(query).fetchone()]

    def format_1_reply(self, key: str, old_keys: Iterable[str]) -> Reply | None:
        for old_key, db in () if f"discarded/{key}" in self._decisions else itertools.product(old_keys, self.format_1):
            if row := db.execute("SELECT reply FROM replies WHERE key = ? AND NOT failed", (old_key,)).fetchone():
                return _decode(row[0])
        return None

    def store(self, key: str, reply: Reply) -> None:
        fields = [reply.value, reply.failure and [*reply.failure], reply.seconds, amounts_of(reply.bill)]
        self._write("reply", key, bool(reply.failure), orjson.dumps(fields))
        self._keys.add(key)

    def discard(self, keys: Iterable[str]) -> None:
        """These replies were of no use. They are asked for again, and not taken from another run."""
        for key in keys:
            self._keys.discard(key)
            self._write("discard", key)
            self.remember(f"discarded/{key}", True)

    def forget_failures(self) -> None:
        self._keys -= {key for (key,) in self._current().execute("SELECT key FROM replies WHERE failed")}
        self._write("discard_failures")

    def charge(self, state: State, purpose: Purpose, bill: Bill) -> int:
        charge = next(self._charges)
        self._write("charge", charge, state, *purpose[:3], orjson.dumps(purpose.tags).decode(), *amounts_of(bill))
        return charge

    def settle(self, charge: int, bill: Bill) -> None:
        """Turns a reservation into what the call really cost, which is nothing if it was refused."""
        if bill != FREE:
            self._write("settle", *amounts_of(bill), charge)
        else:
            self._write("refund", charge)

    def total(self, *states: State) -> Bill:
        query = f"SELECT {_SUMS} FROM charges WHERE state IN ({', '.join('?' * len(states))})"
        return bill_of(self._current().execute(query, states).fetchone())

    def totals_by(self, column: Literal["role", "service", "phase", "tag", "tool_result", "step"]) -> dict[str, Bill]:
        """What this run paid. A case with two tags counts under both."""
        name = {"tag": "tag.value", "tool_result": "service", "step": "service"}.get(column, column)
        source = "charges, json_each(tags) tag" if column == "tag" else "charges"
        rows = f"state = '{column}'" if column in ("tool_result", "step") else _SPENT
        query = f"SELECT {name}, {_SUMS} FROM {source} WHERE {rows} GROUP BY 1 ORDER BY 1"
        return {row[0]: bill_of(row[1:]) for row in self._current().execute(query)}

    def nested_calls(self, *states: State) -> dict[str, int]:
        """By model: the billed calls that the user's program made. They are in no `Bill.calls`."""
        rows = f"state IN ({', '.join('?' * len(states))}) AND NOT calls AND {' + '.join(Usage._fields)} > 0"
        return dict(self._current().execute(f"SELECT service, COUNT(*) FROM charges WHERE {rows} GROUP BY 1", states))

    def totals_by_purpose(self, *states: State) -> dict[Purpose, Bill]:
        rows = f"state IN ({', '.join('?' * len(states))})"
        query = f"SELECT role, service, phase, {_SUMS} FROM charges WHERE {rows} GROUP BY 1, 2, 3"
        return {Purpose(*row[:3]): bill_of(row[3:]) for row in self._current().execute(query, states)}

    def spent(self) -> tuple[Spend, Spend]:
        """What earlier processes of this run paid, and what they reused."""
        paid = Spend.of(self.total("paid", "open"))._replace(minutes=self._minutes_before)
        return paid, Spend.of(self.total("reused"))

    def decide(self, name: str, choose: Callable[[], T]) -> T:
        """What was chosen the first time. For all that depends on the clock, the money left or a sampler."""
        if (chosen := self.recall(name)) is None:
            self.remember(name, choose())
            chosen = self.recall(name)
        return chosen  # type: ignore[no-any-return]

    def remember(self, name: str, value: Any) -> None:
        self._decisions[name] = self._unwritten[name] = orjson.dumps(value)

    def forget(self, name: str) -> None:
        if self._decisions.pop(name, None):
            self._unwritten.pop(name, None)
            self._write("forget", name)

    def recall(self, name: str) -> Any:
        return orjson.loads(self._decisions[name]) if name in self._decisions else None

    def recall_all(self, prefix: str) -> dict[str, Any]:
        """By the rest of their names."""
        return {name[len(prefix) :]: self.recall(name) for name in self._decisions if name.startswith(prefix)}

    def recall_earlier(self, name: str) -> list[Any]:
        rows = (row for db in self._earlier for row in db.execute("SELECT value FROM decisions WHERE name = ?", [name]))
        return [value for (blob,) in rows if (value := orjson.loads(blob)) is not None]

    async def committed(self) -> None:
        """Returns once all that was written before is on disk, and in the replica."""
        self._waiters.append(waiter := asyncio.get_running_loop().create_future())
        self.save_soon()
        await waiter

    def save_soon(self) -> None:
        self._saver = self._saver or asyncio.create_task(self._save())

    def commit(self) -> None:
        for step in self._start_commit(awaited=True):
            step.result()

    def close(self) -> None:
        if self._saver:
            self._saver.cancel()
        # On a full disk this fails too, and the error that is already on its way says so.
        with suppress(sqlite3.Error):
            self._start_commit(awaited=False)[0].result()
        self._thread.shutdown()
        for db in filter(None, (self._db, *self._others.values())):
            db.close()

    def _reusable(self, sources: Iterable[Path] | None) -> list[sqlite3.Connection]:
        return [] if self.fresh else self._earlier if sources is None else self._opened_for_reading(sources)

    def _opened_for_reading(self, paths: Iterable[Path]) -> list[sqlite3.Connection]:
        paths = list(paths)
        self._others |= {path: _open_for_reading(path) for path in paths if path not in self._others}
        return [db for path in paths if (db := self._others[path])]

    def _write(self, kind: str, *values: Any) -> None:
        self._writes.append((kind, values))

    def _current(self) -> sqlite3.Connection:
        """The database, with every write in it and no other thread at it."""
        if self._failure:
            raise self._failure
        try:
            if self._committing:
                self._committing.result()
                self._committing = None
            writes = self._writes + [("decide", decision) for decision in self._unwritten.items()]
            self._writes, self._unwritten = [], {}
            for kind, values in writes:
                self._db.execute(_WRITES[kind], values)
            if self.replica:
                self._unshipped += writes
        except sqlite3.Error as error:
            self._failure = error
            raise
        return self._db

    def _start_commit(self, *, awaited: bool) -> list[Future[None]]:
        """What nobody awaits goes to the replica later, with other writes."""
        self.remember(_MINUTES, self._minutes_before + self._clock.minutes() - self._opened)
        self._committing = self._thread.submit(self._current().commit)
        if not (self.replica and self.path):
            return [self._committing]
        writes, self._unshipped = self._unshipped, []
        shipped = self.replica.ship(self.path, writes, at_once=awaited)
        return [self._committing, shipped] if awaited else [self._committing]

    async def _save(self) -> None:
        waiters, self._waiters, failure = self._waiters, [], None
        try:
            for step in self._start_commit(awaited=bool(waiters)):
                await asyncio.shield(asyncio.wrap_future(step))
        except Exception as error:
            failure = error
        for waiter in (waiter for waiter in waiters if not waiter.done()):
            if failure:
                waiter.set_exception(failure)
            else:
                waiter.set_result(None)
        self._saver = asyncio.create_task(self._save()) if self._waiters else None


def restore(path: Path, writes: Sequence[Write]) -> None:
    """Adds what a replica and SQLite's own log hold beyond the ledger's file, which need not exist."""
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        with closing(sqlite3.connect(path)) as db:
            # A ledger of format 1 is known by its schema.
            db.executescript(_SCHEMA if writes else "PRAGMA wal_checkpoint")
            for kind, values in writes:
                db.execute(_WRITES[kind], values)
            db.commit()
    except sqlite3.Error as error:
        if is_damage(error):
            raise damaged(path, str(error)) from None
        raise


def reply_hash(reply: Reply) -> str:
    return digest(reply.value, reply.failure and [*reply.failure])[:16]


def is_damage(error: BaseException) -> bool:
    """SQLite's other failures, such as a full disk, have subclasses of their own."""
    return type(error) is sqlite3.DatabaseError


def _open_for_reading(path: Path, *, own: bool = False) -> sqlite3.Connection | None:
    try:
        db = sqlite3.connect(f"{path.resolve().as_uri()}?mode=ro", uri=True)
        db.execute("SELECT 1 FROM replies, decisions LIMIT 1")
    except sqlite3.Error as error:
        if own and is_damage(error):
            raise damaged(path, str(error)) from None
        # Another run's ledger that is damaged, or not written yet, has nothing to offer.
        return None
    return db


def _scores(db: sqlite3.Connection, key: str) -> StoredScores | None:
    # A ledger of format 1 has no such table.
    with suppress(sqlite3.OperationalError):
        if row := db.execute("SELECT scores, calls FROM scores WHERE key = ?", (key,)).fetchone():
            return row[0], orjson.loads(row[1])
    return None


def amounts_of(bill: Bill) -> tuple[float, ...]:
    return (bill.calls, *bill.usage, bill.usd, bill.list_usd)


def bill_of(amounts: Sequence[float]) -> Bill:
    return Bill(int(amounts[0]), Usage(*map(int, amounts[1:5])), amounts[5], amounts[6])


def _decode(blob: bytes) -> Reply:
    value, failure, seconds, amounts = orjson.loads(blob)
    return Reply(value, failure and Failure(*failure), bill_of(amounts), seconds)

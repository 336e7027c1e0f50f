"""The run's record of money, answers and decisions, from which a resume replays it."""

import asyncio
import sqlite3
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypeVar

import orjson

from optimizer.models.calls import Bill, Failure, Reply, Usage
from optimizer.rollouts.budget import Spend

T = TypeVar("T")

LEDGER = "ledger.sqlite"

# A charge is `open` from its reservation until its answer. It stays so, at its worst-case price,
# if the answer never arrives.
State = Literal["open", "paid", "reused"]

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
CREATE TABLE IF NOT EXISTS decisions (name TEXT PRIMARY KEY, value BLOB NOT NULL);
"""
_AMOUNTS = ("calls", *Usage._fields, "usd", "list_usd")
_SUMS = ", ".join(f"TOTAL({column})" for column in _AMOUNTS)
_MINUTES = "minutes"


class Purpose(NamedTuple):
    role: str
    service: str
    phase: str
    tags: tuple[str, ...] = ()


class Ledger:
    """Writes join one transaction, which `committed` closes for everyone who waits in that turn of the loop."""

    def __init__(self, path: Path | None, earlier: Iterable[Path] = (), *, fresh: bool = False) -> None:
        """`earlier` are other runs' ledgers, whose answers it reuses unless it is `fresh`."""
        self._db = sqlite3.connect(path or ":memory:")
        self._db.executescript(_SCHEMA)
        self._earlier = [db for db in map(_open_for_reading, earlier) if db]
        self._reusable = [] if self.decide("fresh", lambda: fresh) else self._earlier
        self._commit: asyncio.Future[None] | None = None
        self._minutes_before: float = self.recall(_MINUTES) or 0.0
        self._opened = time.monotonic()

    def reply(self, key: str) -> Reply | None:
        row = self._db.execute("SELECT reply FROM replies WHERE key = ?", (key,)).fetchone()
        return _decode(row[0]) if row else None

    def earlier_reply(self, key: str) -> Reply | None:
        for db in self._reusable:
            if row := db.execute("SELECT reply FROM replies WHERE key = ? AND NOT failed", (key,)).fetchone():
                return _decode(row[0])
        return None

    def store(self, key: str, reply: Reply) -> None:
        bill = reply.bill
        fields = [reply.value, reply.failure and [*reply.failure], reply.seconds, _amounts(bill)]
        self._db.execute(
            "INSERT OR REPLACE INTO replies VALUES (?, ?, ?)",
            (key, bool(reply.failure), orjson.dumps(fields)),
        )

    def forget_failures(self) -> None:
        self._db.execute("DELETE FROM replies WHERE failed")

    def charge(self, state: State, purpose: Purpose, bill: Bill) -> int:
        row = (state, *purpose[:3], orjson.dumps(purpose.tags).decode(), *_amounts(bill))
        return self._db.execute(f"INSERT INTO charges VALUES (NULL{', ?' * len(row)})", row).lastrowid or 0

    def settle(self, charge: int, bill: Bill) -> None:
        """Turns a reservation into what the call really cost, which is nothing if it was refused."""
        if bill.calls:
            assignments = ", ".join(f"{column} = ?" for column in _AMOUNTS)
            self._db.execute(
                f"UPDATE charges SET state = 'paid', {assignments} WHERE id = ?", (*_amounts(bill), charge)
            )
        else:
            self._db.execute("DELETE FROM charges WHERE id = ?", (charge,))

    def total(self, *states: State) -> Bill:
        query = f"SELECT {_SUMS} FROM charges WHERE state IN ({', '.join('?' * len(states))})"
        return _bill(self._db.execute(query, states).fetchone())

    def totals_by(self, column: Literal["role", "service", "phase", "tag"]) -> dict[str, Bill]:
        """What this run paid. A case with two tags counts under both."""
        name, source = (
            ("tag.value", "charges, json_each(tags) tag") if column == "tag" else (column, "charges")
        )
        query = f"SELECT {name}, {_SUMS} FROM {source} WHERE state != 'reused' GROUP BY 1 ORDER BY 1"
        return {row[0]: _bill(row[1:]) for row in self._db.execute(query)}

    def totals_by_purpose(self) -> dict[Purpose, Bill]:
        query = f"SELECT role, service, phase, {_SUMS} FROM charges WHERE state != 'reused' GROUP BY 1, 2, 3"
        return {Purpose(*row[:3]): _bill(row[3:]) for row in self._db.execute(query)}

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
        self._db.execute("INSERT OR REPLACE INTO decisions VALUES (?, ?)", (name, orjson.dumps(value)))

    def recall(self, name: str) -> Any:
        return _recall(self._db, name)

    def recall_earlier(self, name: str) -> list[Any]:
        return [value for db in self._earlier if (value := _recall(db, name)) is not None]

    async def committed(self) -> None:
        if self._commit is None:
            loop = asyncio.get_running_loop()
            self._commit = loop.create_future()
            loop.call_soon(self._finish_commit, self._commit)
        await asyncio.shield(self._commit)

    def commit(self) -> None:
        self.remember(_MINUTES, self._minutes_before + (time.monotonic() - self._opened) / 60)
        self._db.commit()

    def close(self) -> None:
        # On a full disk this fails too, and the error that is already on its way says so.
        with suppress(sqlite3.Error):
            self.commit()
        for db in (self._db, *self._earlier):
            db.close()

    def _finish_commit(self, done: asyncio.Future[None]) -> None:
        self._commit = None
        try:
            self.commit()
        except sqlite3.Error as error:
            done.set_exception(error)
        else:
            done.set_result(None)


def _open_for_reading(path: Path) -> sqlite3.Connection | None:
    try:
        db = sqlite3.connect(f"{path.resolve().as_uri()}?mode=ro", uri=True)
        db.execute("SELECT 1 FROM replies, decisions LIMIT 1")
    except sqlite3.Error:
        # Another run's ledger that is damaged, or not written yet, has nothing to offer.
        return None
    return db


def _recall(db: sqlite3.Connection, name: str) -> Any:
    row = db.execute("SELECT value FROM decisions WHERE name = ?", (name,)).fetchone()
    return orjson.loads(row[0]) if row else None


def _amounts(bill: Bill) -> tuple[float, ...]:
    return (bill.calls, *bill.usage, bill.usd, bill.list_usd)


def _bill(amounts: Sequence[float]) -> Bill:
    return Bill(int(amounts[0]), Usage(*map(int, amounts[1:5])), amounts[5], amounts[6])


def _decode(blob: bytes) -> Reply:
    value, failure, seconds, amounts = orjson.loads(blob)
    return Reply(value, failure and Failure(*failure), _bill(amounts), seconds)

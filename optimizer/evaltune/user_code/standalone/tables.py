"""Hashes the tables of a SQLite database, which may hold both the code's data and its log."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Callable
from contextlib import closing, suppress
from pathlib import Path

_LARGEST_DATABASE = 2**24


def table_hashes(path: str | Path, hide_keys: Callable[[str], str] = str) -> dict[str, str]:
    """By name. Empty if the database is missing, locked or too large to read at each start."""
    import sqlite3

    with suppress(sqlite3.Error, OSError):
        if os.path.getsize(path) > _LARGEST_DATABASE:
            return {}
        # A read-only connection would leave a new write-ahead log behind, and any other would merge an old one.
        mode = "ro" if os.path.exists(f"{path}-wal") else "rw"
        with closing(sqlite3.connect(f"{Path(path).as_uri()}?mode={mode}", timeout=1, uri=True)) as database:
            hashes = {}
            for (name,) in database.execute("SELECT name FROM sqlite_master WHERE type = 'table'").fetchall():
                # A virtual table may need an extension.
                with suppress(sqlite3.Error):
                    rows = database.execute('SELECT * FROM "{}"'.format(name.replace('"', '""'))).fetchall()
                    hashes[name] = hashlib.sha256(hide_keys(ascii(rows)).encode()).hexdigest()
            return hashes
    return {}

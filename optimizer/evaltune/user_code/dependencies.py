"""What the user's code was seen to use, kept beside the ledger that holds its answers.

Those answers, and the run that they belong to, hold for as long as all of it is unchanged.
"""

import json
import os
import re
import time
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path

import orjson

from evaltune.errors import InputError
from evaltune.gateway.ledger import LEDGER
from evaltune.models.calls import Service
from evaltune.spec.credentials import without_credentials
from evaltune.spec.stored import parse
from evaltune.user_code.fingerprints import ABSENT, TABLE, VALUE, Code, Item, same_object
from evaltune.user_code.standalone.audit import (
    ENVIRONMENT,
    FILE,
    FOLDER,
    INSTALLED,
    LIBRARY_VARIABLE,
    TABLES,
    TESTED,
    VARIABLE,
    WRITTEN,
)
from evaltune.user_code.standalone.tables import table_hashes

DEPENDENCIES = "dependencies.jsonl"
# In place of a hash, for a file that was edited while the code ran. Nothing matches it.
_EDITED = "edited"
_ROW = dict.fromkeys(("code", "kind", "name", "hash"), str)
_QUOTED_NAME = re.compile(r"""["']([A-Z][A-Z0-9_]+)["']""")

# The hashes that each item may have.
Uses = dict[Item, set[str]]


def read_uses(ledger: Path) -> dict[str, Uses]:
    """By the code's name."""
    path, found = _beside(ledger), defaultdict[str, Uses](lambda: defaultdict(set))
    for line in path.read_bytes().split(b"\n")[:-1] if path.is_file() else ():
        row = parse(line, _ROW, path)
        found[row["code"]][Item(row["kind"], row["name"])].add(row["hash"])
    return found


def changed_since(ledger: Path, codes: Iterable[Code]) -> list[Item]:
    recorded = read_uses(ledger)
    return sorted({item for code in codes for item in _changed(recorded.get(code.name, {}), code)})


class Dependencies:
    def __init__(
        self, ledger: Path, codes: Mapping[object, Code], earlier: Sequence[Path], *, reuse_unseen: bool = True
    ) -> None:
        """`codes` are by service. `reuse_unseen` allows earlier answers of what cannot be watched, such as a URL."""
        self.path, self._codes, self._reuse_unseen = _beside(ledger), codes, reuse_unseen
        self._recorded, self._rows = read_uses(ledger), list[bytes]()
        self._unchanged: dict[str, list[Path]] = defaultdict(list)
        # The tables of each database, as each process first found them. These hashes may cover keys, so none is saved.
        self._tables: dict[tuple[Code, str], list[dict[str, str]]] = defaultdict(list)
        if self.path.exists():
            # A kill can tear the last line.
            os.truncate(self.path, self.path.read_bytes().rfind(b"\n") + 1)
        for other in earlier if codes else ():
            with suppress(InputError):
                self._inherit(other)
        self._empty = {c.name: set(filter(c.values.is_empty, c.values.hashes)) for c in codes.values() if c.values}
        for code in codes.values():
            for name, found in code.values.hashes.items() if code.values else ():
                if Item(VALUE, name) not in self._recorded[code.name]:
                    self._add(code, Item(VALUE, name), found)
        self._save()

    @cached_property
    def unchanged(self) -> Sequence[Path] | None:
        """The earlier ledgers since which none of the user's code has changed. None stands for all."""
        found = [self._unchanged[code.name] for key, code in self._codes.items() if isinstance(key, Service)]
        return [path for path in found[0] if all(path in other for other in found)] if found else None

    def sources(self, service: Service) -> Sequence[Path] | None:
        """The earlier ledgers whose answers from this service still hold. None stands for all."""
        if not (service.user_code or self._reuse_unseen):
            return ()
        hook = service.deployment(None)
        watched = [each for each in (service, hook and hook.service) if each and each.user_code]
        found = [self._unchanged[self._codes[each].name] if each in self._codes else [] for each in watched]
        return [path for path in found[0] if path in found[-1]] if found else None

    def files_of(self, service: Service) -> list[Path]:
        """The files that it has used so far."""
        code = self._codes[service]
        return [code.path(item) for item in self._recorded[code.name] if item.kind in (FILE, INSTALLED)]

    def note(self, service: Service, seen: Iterable[tuple[str, str]], started: float) -> None:
        """On disk before the answer that it came with. `started` is when the code can first have run."""
        same = (c for s, c in self._codes.items() if isinstance(s, Service) and _is_same_code(s, service))
        if not (code := next(same, None)):
            return
        uses, new = self._recorded[code.name], []
        for kind, name in seen:
            item = Item(VARIABLE if kind == LIBRARY_VARIABLE else kind, name)
            if item in uses or (kind == LIBRARY_VARIABLE and name not in code.file.dotenv):
                continue
            new.append(item)
            if kind == WRITTEN:
                self._add_output(code, name)
            elif kind == TABLES:
                database, tables = json.loads(name)
                self._tables[code, database].append(tables)
            elif kind != FILE:
                self._add(code, item, code.fingerprint(item, _outputs(uses) if kind == FOLDER else ()))
            elif not (code.file.path and code.path(item) == code.file.path.resolve()):
                edited = started < _modified(code.path(item)) < time.time() + 1
                self._add(code, item, _EDITED if edited else code.fingerprint(item))
        if (copy := Item(ENVIRONMENT, "")) in uses:
            self._note_named_variables(code, list(uses) if copy in new else new)
        self._save()

    @contextmanager
    def ending(self) -> Iterator[None]:
        """Around the end of the user's processes, when some write their caches."""
        used = ((code, item) for code in self._codes.values() for item in self._recorded[code.name])
        files = [(code, item) for code, item in used if item.kind in (FILE, TESTED)]
        before = [_modified(code.path(item)) for code, item in files]
        try:
            yield
        finally:
            for (code, item), modified in zip(files, before, strict=True):
                if _modified(code.path(item)) != modified:
                    self._add_output(code, item.name)
            for code in self._codes.values():
                self._note_changed_values(code)
            self._note_tables()
            # A full disk has been reported already.
            with suppress(OSError):
                self._save()

    def _inherit(self, ledger: Path) -> None:
        """A run that reuses answers depends on what they did, though its own code may never run."""
        recorded = read_uses(ledger)
        for code in set(self._codes.values()):
            inherited = [
                (item, hashes)
                for uses in recorded.values()
                for item, hashes in uses.items()
                # A log that an earlier function filled may also be found as it was before that.
                if item.kind == VALUE and ABSENT not in hashes and hashes & code.fingerprints(item, ())
            ]
            if (uses := recorded.get(code.name)) and not any(_changed(uses, code)):
                self._unchanged[code.name].append(ledger)
                inherited += uses.items()
            for item, hashes in inherited:
                for found in hashes:
                    self._add(code, item, found)

    def _note_changed_values(self, code: Code) -> None:
        """What the function itself changed is its state. It may be found as it began or as it ended."""
        if not (code.values and (now := code.values_now())):
            return
        for name, began in code.values.hashes.items():
            if (ended := now.hashes.get(name, ABSENT)) == began:
                continue
            item, first = Item(VALUE, name), code.values.values[name]
            grows = name in self._empty[code.name] and name in now.values
            if grows and (isinstance(first, int | float) or not now.is_plain(name)):
                self._add(code, item, same_object(now.values[name]))
                if first is None:
                    # Made on first use. Its hash leaves out its attributes, so another object could match it.
                    continue
            self._add(code, item, ended)

    def _note_named_variables(self, code: Code, items: Sequence[Item]) -> None:
        """Reads from a copy of the environment cannot be seen, so each variable that the code names counts."""
        names = set(code.values.upper_case if code.values and Item(ENVIRONMENT, "") in items else ())
        for item in items:
            if item.kind in (FILE, INSTALLED) and item.name.endswith(".py"):
                with suppress(OSError):
                    names.update(_QUOTED_NAME.findall(code.path(item).read_text("latin-1")))
        for item in (Item(VARIABLE, name) for name in sorted(names) if without_credentials(name) == name):
            if item not in self._recorded[code.name]:
                self._add(code, item, code.fingerprint(item))

    def _note_tables(self) -> None:
        """In a database that the code writes to, the tables that it left alone are its data."""
        for (code, database), before in self._tables.items():
            if Item(WRITTEN, database) in self._recorded[code.name]:
                for table, found in table_hashes(code.path(Item(FILE, database))).items():
                    item = Item(TABLE, os.path.join(database, table))
                    if all(tables.get(table) == found for tables in before):
                        self._add(code, item, code.fingerprint(item))
                    else:
                        self._add(code, Item(WRITTEN, item.name), "")

    def _add_output(self, code: Code, name: str) -> None:
        uses = self._recorded[code.name]
        self._add(code, Item(WRITTEN, name), "")
        for parent in (*_parents(name), os.curdir):
            if (folder := Item(FOLDER, parent)) in uses:
                self._add(code, folder, code.fingerprint(folder, _outputs(uses)))

    def _add(self, code: Code, item: Item, found: str) -> None:
        if found not in (hashes := self._recorded[code.name][item]):
            hashes.add(found)
            row = {"code": code.name, "kind": item.kind, "name": item.name, "hash": found}
            self._rows.append(orjson.dumps(row, option=orjson.OPT_APPEND_NEWLINE))

    def _save(self) -> None:
        if self._rows:
            with self.path.open("ab") as file:
                file.writelines(self._rows)
                file.flush()
                os.fsync(file.fileno())
            self._rows.clear()


def _changed(uses: Uses, code: Code) -> Iterator[Item]:
    outputs = _outputs(uses)
    for item, hashes in uses.items():
        written = item.kind in (FILE, WRITTEN, TESTED, TABLE) and item.name in outputs
        if not written and hashes.isdisjoint(code.fingerprints(item, outputs)):
            yield item


def _outputs(uses: Uses) -> Collection[str]:
    """What the code writes, and the folders that hold it."""
    written = {item.name for item in uses if item.kind == WRITTEN}
    folders = {name.rpartition(os.sep)[0] for name in written}
    return written.union(folders, *map(_parents, folders))


def _parents(name: str) -> Iterator[str]:
    while name := name.rpartition(os.sep)[0]:
        yield name


def _is_same_code(one: Service, other: Service) -> bool:
    a, b = one.user_code, other.user_code
    return bool(a and b and a.root == b.root and a.function == b.function and one.identity == other.identity)


def _modified(path: Path) -> float:
    return os.path.getmtime(path) if os.path.exists(path) else 0.0


def _beside(ledger: Path) -> Path:
    return ledger.with_name(ledger.name.replace(LEDGER, DEPENDENCIES))

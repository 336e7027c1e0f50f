"""Finds the run or sweep that a user means: by its folder, its URL, its id or the start of that."""

import os
import re
from pathlib import Path
from typing import NamedTuple

from evaltune.errors import InputError
from evaltune.report.run_folder import RunFolder
from evaltune.spec.stored import DEFAULT_OUTPUT, MANIFEST
from evaltune.storage.file_store import FileStore, is_url
from evaltune.storage.output import Output, is_work_folder, open_output, work_folders
from evaltune.storage.status import SWEEP, sweep_runs

Place = str | os.PathLike[str]

_ID = re.compile(rf"({SWEEP})?[0-9a-f/-]+")
_MOST_NAMED = 5


class Located(NamedTuple):
    output: Output
    # `<id>`, or `<sweep>/<id>` for a run of a sweep.
    name: str

    @property
    def top(self) -> str:
        """The folder that a process holds while it works on this."""
        return self.name.partition("/")[0]

    @property
    def address(self) -> str:
        return self.output.store.address(self.name)

    def fetch(self) -> RunFolder:
        return self.output.fetch_folder(self.name)


def names_a_run(place: Place) -> bool:
    """As against an agent file."""
    return (
        is_url(place) or os.path.isdir(place) or (not os.path.exists(place) and bool(_ID.fullmatch(os.fspath(place))))
    )


def locate(run: Place, output_dir: Place | None = None) -> Located:
    text = os.fspath(run)
    if is_url(text):
        return _by_url(text)
    if os.path.isdir(text):
        path = Path(text) if Path(text).name not in ("", "..") else Path(text).resolve()
        if path.parent.resolve().name.startswith(SWEEP) and not path.parent.name.startswith(SWEEP):
            path = path.resolve()
        return _split(path.parent.as_posix(), path.name)
    parent, _, name = text.rstrip("/").rpartition("/")
    if _ID.fullmatch(name) and os.path.isdir(parent):
        # A run that waits for its first turn in a sweep has no folder yet.
        return _by_id(*_split(parent, name))
    return _by_id(open_output(output_dir or DEFAULT_OUTPUT), text.rstrip("/"))


def _by_url(url: str) -> Located:
    # All that lies there may be downloaded, so it must not be a whole bucket.
    store = FileStore(url)
    parent, _, name = url.rstrip("/").rpartition("/")
    inside = store.names()
    if not parent.endswith(":/") and inside and (is_work_folder(name) or MANIFEST in inside):
        return _split(parent, name)
    if not parent.endswith(":/") and not inside and _ID.fullmatch(name):
        return _by_id(*_split(parent, name))
    raise InputError(f"{store.location} is not a run or a sweep. `evaltune runs -o URL` lists them.")


def _split(parent: str, name: str) -> Located:
    above, slash, sweep = parent.rpartition("/")
    if is_work_folder(sweep) and sweep.startswith(SWEEP):
        return Located(open_output(above or slash or os.curdir), f"{sweep}/{name}")
    return Located(open_output(parent), name)


def _by_id(output: Output, start: str) -> Located:
    store = output.store
    names = work_folders(store)
    if start not in names:
        sweeps = [name for name in names if name.startswith(SWEEP)]
        for sweep, runs in zip(sweeps, store.each(lambda name: sweep_runs(store, name), sweeps), strict=True):
            names += [f"{sweep}/{run}" for run in runs]

    def ids(name: str) -> set[str]:
        own = name.rpartition("/")[2]
        return {own, own.removeprefix(SWEEP)} | ({name, name.removeprefix(SWEEP)} if "/" in start else set())

    found = [name for name in names if start in ids(name)]
    found = found or [name for name in names if start and any(each.startswith(start) for each in ids(name))]
    if not found:
        raise InputError(
            f"{start} is not a run folder, and no id in {store.location} starts with it. "
            "`evaltune runs` lists the runs. If they are elsewhere, add -o."
        )
    if len(found) > 1:
        listed = ", ".join(sorted(found)[:_MOST_NAMED]) + ", …" * (len(found) > _MOST_NAMED)
        raise InputError(f"{start} could mean {listed}. Give one of these.")
    return Located(output, found[0])

"""What a sweep's folder says of itself, from the moment that the sweep starts."""

from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from typing import Any

import orjson

from evaltune.report.escapes import escaped_json
from evaltune.report.run_folder import RunFolder
from evaltune.spec.stored import FORMAT

SWEEP_MANIFEST, SWEEP_SUMMARY = "matrix.json", "sweep.json"
SWEEP_SHAPE = {"complete": bool, "caps": dict, "runs": list, "picks": list, "calls": int, "unpriced": list}
_SHAPE = {"id": str, "sweep": str, "started_at": str, "caps": dict, "runs": list}


def read_sweep_manifest(folder: RunFolder) -> dict[str, Any] | None:
    """None for a folder that is no sweep's, or that an older release wrote."""
    return folder.read_json(SWEEP_MANIFEST, _SHAPE)


def write_sweep_manifest(
    folder: RunFolder, name: str, caps: Mapping[str, float], runs: Sequence[Mapping[str, Any]]
) -> dict[str, Any]:
    """A resume keeps the time of the first start."""
    earlier = read_sweep_manifest(folder)
    started_at = earlier["started_at"] if earlier else datetime.now(UTC).isoformat(timespec="seconds")
    manifest = {"id": folder.run_id, "sweep": name, "started_at": started_at, "caps": caps, "runs": runs}
    write_for_people(folder, SWEEP_MANIFEST, {"format": FORMAT, **manifest})
    return manifest


def write_for_people(folder: RunFolder, name: str, value: Mapping[str, Any]) -> None:
    """JSON that is safe to print, whatever the matrix's values hold."""
    content = orjson.dumps(value, option=orjson.OPT_INDENT_2 | orjson.OPT_APPEND_NEWLINE).decode()
    folder.write(name, escaped_json(content).encode())

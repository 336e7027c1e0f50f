"""What a sweep's folder says of itself, from the moment that the sweep starts."""

from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from typing import Any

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
    folder.write_json(SWEEP_MANIFEST, {"format": FORMAT, **manifest})
    return manifest

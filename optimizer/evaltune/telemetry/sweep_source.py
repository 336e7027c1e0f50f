"""What a sweep tells telemetry of itself. Importing this does not load the OpenTelemetry SDK."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from evaltune.gateway.budget import Spend


@dataclass(frozen=True)
class SweepSource:
    # By run id: its matrix values, as far as they may be shown.
    variants: Mapping[str, str]
    # What counts against the sweep's caps at this moment. It is called from another thread.
    used: Callable[[], Spend]

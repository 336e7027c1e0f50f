"""What a function or a command is given, so that its model calls reach the proxy."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from evaltune.gateway.stopwatch import Stopwatch

# Its key in a payload.
ROUTE = "route"


@dataclass
class Route:
    # With the token of this call.
    url: str
    # Each variable that leads there: its value on this worker, and the one that takes its place.
    variables: Mapping[str, tuple[str | None, str]]
    stopwatch: Stopwatch
    # Filled in for a Python function: the paths of paid calls that went elsewhere, and whether any request did.
    unseen: set[str] = field(default_factory=set)
    made_requests: bool = False

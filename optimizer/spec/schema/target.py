"""The `target` block: the user's own agent."""

from typing import Any

from optimizer.spec.schema.base import Block


class TargetSpec(Block):
    python: Any = None

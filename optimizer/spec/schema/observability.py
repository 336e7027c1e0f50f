"""The `observability` block."""

from optimizer.spec.schema.base import Block


class ObservabilitySpec(Block):
    enabled: bool = False

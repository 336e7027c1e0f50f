"""Tool blocks of the built-in agent."""

from pydantic import Field

from optimizer.spec.schema.base import Block


class ToolSpec(Block):
    name: str = Field(pattern=r"^[0-9A-Za-z_]+$")
    description: str
    type: str

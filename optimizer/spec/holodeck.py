"""What a HoloDeck project keeps outside its agent file."""

from pathlib import Path
from typing import Any


def with_project_config(agent: dict[str, Any], root: Path) -> dict[str, Any]:
    return agent

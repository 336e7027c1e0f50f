"""How to add an optional dependency, for the way that evaltune was installed."""

import json
import shlex
import sys
from importlib.metadata import distributions
from pathlib import Path


def install_advice(extra: str) -> str:
    """The sentence that follows a missing extra. evaltune is not on PyPI, so the command names its source."""
    installed = next(iter(distributions(name="evaltune")), None)
    origin = json.loads((installed and installed.read_text("direct_url.json")) or "{}")
    source, vcs = origin.get("url"), origin.get("vcs_info")
    if not source or origin.get("dir_info", {}).get("editable"):
        return f'In evaltune\'s folder, run `uv sync --extra {extra}` or `pip install ".[{extra}]"`.'
    if vcs:
        source = f"{vcs['vcs']}+{source}@{vcs['commit_id']}"
    requirement = shlex.quote(f"evaltune[{extra}] @ {source}")
    if Path(sys.prefix, "uv-receipt.toml").exists():
        # uv replaces the tool's whole environment.
        return f"Run `uv tool install {requirement}`, with any other extras that you use in the brackets too."
    return f"Run `pip install {requirement}`."

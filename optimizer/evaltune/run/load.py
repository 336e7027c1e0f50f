"""`load`: an agent file's settings, for production code."""

import os
from dataclasses import replace
from pathlib import Path

from evaltune.agents.targets.settings import settings_of
from evaltune.spec.agent_file import AgentFile
from evaltune.user_code.standalone.config import Config

_SETTINGS = ("instructions", "prompt", "demos", "params", "model", "response_format")


def load(path: str | os.PathLike[str]) -> Config:
    """The `config` that a target gets from this file. It needs no cases, keys, code or Ray."""
    file = AgentFile.read(Path(path))
    # The rest of the file can name variables and files that production does not have.
    written = {key: file.written[key] for key in _SETTINGS if key in file.written}
    spec = replace(file, written=written | {"name": "loaded", "target": {"python": load}}).spec
    return Config.of(settings_of(spec))

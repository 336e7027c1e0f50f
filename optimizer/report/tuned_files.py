"""The user's own agent file with a patch written into it."""

import json
from collections.abc import Mapping
from pathlib import PurePosixPath
from typing import Any

from optimizer.spec.agent_file import INSTRUCTIONS, AgentFile
from optimizer.spec.paths import Location, value_at
from optimizer.spec.stored import REPORTS
from optimizer.spec.variables import SHORTEST_SECRET, VARIABLE, secret_fields
from optimizer.spec.yaml_edit import set_values

# A shorter value without a digit is a placeholder, such as sk-no-key-required, and stays as written.
_SHORTEST_KEY = 20


def patched_sources(
    file: AgentFile, patch: Mapping[str, Any], matrix: Mapping[Location, Any] | None = None
) -> tuple[bytes, bytes | None]:
    """The agent file and its instructions file, if it has one, as they should stand in the project."""
    changes, instructions = _split(file, patch, matrix)
    return _edited(file, changes), instructions


def tuned_files(
    file: AgentFile, patch: Mapping[str, Any], stem: str, matrix: Mapping[Location, Any] | None = None
) -> dict[str, bytes]:
    """`<stem>.yaml` and its instructions file, by their names in the run folder."""
    changes, instructions = _split(file, patch, matrix)
    files = {}
    if instructions is not None:
        written = PurePosixPath(file.instructions_name or "")
        name = written if stem == "best" else written.with_name(f"{stem}.{written.name}")
        if name.is_absolute() or ".." in name.parts or name.as_posix() in REPORTS:
            name = PurePosixPath(f"{stem}.{written.name}")
        if INSTRUCTIONS in map(file.locate, patch) or name == written:
            files[name.as_posix()] = instructions
            if name != written:
                changes["instructions", "file"] = name.as_posix()
    return files | {f"{stem}.yaml": _edited(file, changes | _without_keys(file, changes))}


def _split(
    file: AgentFile, patch: Mapping[str, Any], matrix: Mapping[Location, Any] | None
) -> tuple[dict[Location, Any], bytes | None]:
    changes = {**(matrix or {}), **{file.locate(path): value for path, value in patch.items()}}
    if file.instructions_file is None:
        return changes, None
    original = file.instructions_file.read_bytes()
    text = changes.pop(INSTRUCTIONS, None)
    return changes, original if text is None else text.replace("\n", "\r\n" if b"\r\n" in original else "\n").encode()


def _without_keys(file: AgentFile, replaced: Mapping[Location, Any]) -> dict[Location, Any]:
    """A key that is written out in the user's file becomes a variable in ours."""
    changes: dict[Location, Any] = {}
    for location, text in secret_fields(file.own_keys):
        if value_at(file.written, location) != text and any(location[: len(at)] == at for at in replaced):
            continue
        password_in_url = location[-1] in ("storage", "connection_string") and "@" in text
        shortest = SHORTEST_SECRET if any(map(str.isdigit, text)) else _SHORTEST_KEY
        is_key = location[-1] not in ("storage", "connection_string") and len(text) >= shortest
        if (is_key or password_in_url) and not VARIABLE.search(text) and location[0] != "deployment":
            provider = value_at(file.written, (*location[:-1], "provider")) if location[-1] == "api_key" else None
            name = "_".join(filter(None, [provider, str(location[-1])])).upper().replace("-", "_")
            changes[location] = f"${{{name}}}"
    return changes


def _edited(file: AgentFile, changes: Mapping[Location, Any]) -> bytes:
    if not changes:
        return file.content
    encoding = json.detect_encoding(file.content)
    return set_values(file.content.decode(encoding), changes).encode(encoding)

"""The user's own agent file with a patch written into it."""

import json
import re
from collections.abc import Mapping
from pathlib import PurePosixPath
from typing import Any

from evaltune.spec.agent_file import INSTRUCTIONS, AgentFile
from evaltune.spec.credentials import is_credential
from evaltune.spec.paths import Location
from evaltune.spec.redactor import Redactor
from evaltune.spec.stored import REPORTS
from evaltune.spec.variables import VARIABLE, as_variables, escape, map_texts
from evaltune.spec.yaml_edit import set_values
from evaltune.spec.yaml_tree import compose

_COMMENT = re.compile(r"(?<!\S)#[^\r\n]*")


def patched_sources(
    file: AgentFile, patch: Mapping[str, Any], matrix: Mapping[Location, Any] | None = None
) -> tuple[bytes, bytes | None]:
    """The agent file and its instructions file, if it has one, as they should stand in the project."""
    changes, instructions = _split(file, patch, matrix)
    restored = {at: map_texts(value, lambda _, text: _with_keys(file, text)) for at, value in changes.items()}
    return _edited(file, restored), instructions


def tuned_files(
    file: AgentFile, patch: Mapping[str, Any], stem: str, matrix: Mapping[Location, Any] | None = None
) -> dict[str, bytes]:
    """`<stem>.yaml` and its instructions file, by their names in the run folder."""
    changes, instructions = _split(file, patch, matrix)
    changes |= _program_texts(file, changes)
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
    return files | {f"{stem}.yaml": _with_clean_comments(file, _edited(file, changes | _without_keys(file, changes)))}


def _split(
    file: AgentFile, patch: Mapping[str, Any], matrix: Mapping[Location, Any] | None
) -> tuple[dict[Location, Any], bytes | None]:
    changes = {**(matrix or {}), **{file.locate(path): value for path, value in patch.items()}}
    if (original := file.instructions_content) is None:
        return changes, None
    text = changes.pop(INSTRUCTIONS, None)
    return changes, original if text is None else text.replace("\n", "\r\n" if b"\r\n" in original else "\n").encode()


def written_texts(file: AgentFile, step: str) -> list[str]:
    """The step's `program_texts`, as the file writes them."""
    match = file.own_keys["steps"][step].get("match") or []
    return [*([match] if isinstance(match, str) else match), file.own_keys["steps"][step]["instructions"]]


def as_match(texts: list[str]) -> str | list[str]:
    return texts[0] if len(set(texts)) == 1 else list(dict.fromkeys(texts))


def _program_texts(file: AgentFile, changes: Mapping[Location, Any]) -> dict[Location, Any]:
    """The program still sends its own texts, and a step is found by them."""
    steps = (str(at[1]) for at in changes if at[::2] == ("steps", "instructions"))
    texts = {step: written_texts(file, step) for step in steps}
    return {
        ("steps", step, "match"): as_match(own)
        for step, own in texts.items()
        if changes["steps", step, "instructions"] != own[-1]
    }


def _without_keys(file: AgentFile, replaced: Mapping[Location, Any]) -> dict[Location, Any]:
    """A key that is written out in the user's file becomes a variable in ours."""
    texts, _ = as_variables(file.own_keys)
    return {at: text for at, text in texts.items() if not any(at[: len(other)] == other for other in replaced)}


def _with_keys(file: AgentFile, text: str) -> str:
    """The user's own file keeps its keys as it wrote them."""
    return VARIABLE.sub(lambda match: escape(file.literals[match[1]]) if match[1] in file.literals else match[0], text)


def _with_clean_comments(file: AgentFile, content: bytes) -> bytes:
    """An old key is often left in a comment."""
    redact = Redactor({name: v for name, v in file.environment.items() if is_credential(name, v)}, file.secrets)
    encoding = json.detect_encoding(content)
    text = content.decode(encoding)
    found = [match for match in _COMMENT.finditer(text) if redact(match[0]) != match[0]]
    root = compose(text.removeprefix("\ufeff"), file.source) if found else None
    if root is None:
        return content
    scalars = [range(node.start, node.end) for node in root.walk() if node.kind == "scalar" and "#" in node.text]
    for match in reversed(found):
        if not any(match.start() in scalar for scalar in scalars):
            text = text[: match.start()] + redact(match[0]) + text[match.end() :]
    return text.encode(encoding)


def _edited(file: AgentFile, changes: Mapping[Location, Any]) -> bytes:
    if not changes:
        return file.content
    encoding = json.detect_encoding(file.content)
    return set_values(file.content.decode(encoding), changes).encode(encoding)

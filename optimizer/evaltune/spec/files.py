"""Reads a user's file, or says why it cannot be read."""

import glob
import json
from pathlib import Path

from evaltune.errors import InputError, suggest

MB = 1024 * 1024
MAX_FILE_BYTES = 256 * MB


def read_bytes(path: Path, *, limit: int = MAX_FILE_BYTES) -> bytes:
    try:
        with path.open("rb") as file:
            # A pipe or a device has no size to ask for, so the read is bounded too.
            if path.stat().st_size <= limit and len(data := file.read(limit + 1)) <= limit:
                return data
    except FileNotFoundError:
        raise InputError(f"{path}: there is no such file. {_nearest_file(path)}") from None
    except IsADirectoryError:
        raise InputError(f"{path}: this is a folder. Name a file in it.") from None
    except OSError as error:
        raise InputError(
            f"{path}: cannot be read ({error.strerror}). Check its path and permissions, "
            "and close any program that has it open."
        ) from None
    raise InputError(f"{path}: the file is over the limit of {limit // MB} MB. Use a smaller one.")


def read_text(path: Path, *, limit: int = MAX_FILE_BYTES) -> str:
    """The text of a UTF-8, UTF-16 or UTF-32 file, without byte-order mark and with \\n line ends."""
    return decoded(read_bytes(path, limit=limit), path)


def decoded(data: bytes, path: Path) -> str:
    try:
        return normalize_newlines(data.decode(json.detect_encoding(data)))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise InputError(
            f"{path}, line {line}: the text is not UTF-8. Save the file with the encoding UTF-8 "
            "(in Excel: Save As, 'CSV UTF-8')."
        ) from None


def normalize_newlines(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _nearest_file(path: Path) -> str:
    if below := sorted(path.parent.glob(f"*/{glob.escape(path.name)}")):
        return f"Did you mean {' or '.join(map(str, below[:3]))}?"
    hint = suggest(path.name, (sibling.name for sibling in path.parent.glob("*")))
    return hint if hint.startswith("Did you mean") else "Check the path."

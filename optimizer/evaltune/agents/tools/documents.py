"""Reads a retrieval tool's `source`: whole documents, or the records of a table."""

import csv
import io
import logging
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import orjson

from evaltune.errors import InputError, suggest
from evaltune.spec.files import MB, read_bytes, read_text
from evaltune.spec.paths import value_at
from evaltune.spec.project_files import project_files
from evaltune.spec.schema.tools import VectorStoreSpec

MAX_SOURCE_BYTES = 64 * MB
_TABLES = (".csv", ".tsv", ".json", ".jsonl")
_DOCUMENTS = (".txt", ".md", ".pdf", *_TABLES)


class Passage(NamedTuple):
    # Where it comes from: a file, a heading in one, or a record's id.
    origin: str
    text: str
    # Shown with the text, and not searched.
    notes: str = ""


def source_files(source: Path, *, records: bool) -> list[Path]:
    suffixes = _TABLES if records else _DOCUMENTS
    if not source.exists():
        raise InputError(f"there is no {source}. Paths start at the agent file's folder.")
    found = project_files(source) if source.is_dir() else [source]
    if not (files := [path for path in found if path.suffix.lower() in suffixes]):
        raise InputError(f"{source} holds nothing to search. Use files that end in {', '.join(suffixes)}.")
    if sum(path.stat().st_size for path in files) > MAX_SOURCE_BYTES:
        raise InputError(
            f"{source} is over the limit of {MAX_SOURCE_BYTES // MB} MB. "
            "Use a part of it, or call your own search from a function tool."
        )
    return files


def read_documents(source: Path, files: Sequence[Path]) -> list[Passage]:
    folder = source if source.is_dir() else source.parent
    texts = {path: _pdf_text(path) if path.suffix.lower() == ".pdf" else read_text(path) for path in files}
    return [Passage(path.relative_to(folder).as_posix(), text) for path, text in texts.items() if text.strip()]


def read_records(spec: VectorStoreSpec, files: Sequence[Path]) -> list[Passage]:
    searched = [spec.vector_field] if isinstance(spec.vector_field, str) else spec.vector_field or []
    shown = spec.meta_fields or []
    rows = [(path, row) for path in files for row in _rows(path, spec)]
    for name in filter(None, [*searched, *shown, spec.id_field]):
        if rows and all(_field(row, name) is None for _, row in rows):
            raise InputError(f"no record has a field '{name}'. {suggest(name, filter(None, rows[0][1]))}")
    passages = []
    for path, row in rows:
        text = spec.field_separator.join(filter(None, (_field(row, name) for name in searched)))
        notes = "\n".join(f"{name}: {value}" for name in shown if (value := _field(row, name)))
        if text.strip():
            passages.append(Passage((spec.id_field and _field(row, spec.id_field)) or path.name, text, notes))
    return passages


def _pdf_text(path: Path) -> str:
    import pypdf

    # It warns of every flaw that it works around.
    logging.getLogger("pypdf").setLevel(logging.ERROR)
    data = io.BytesIO(read_bytes(path))
    try:
        text = "\n\n".join(page.extract_text() for page in pypdf.PdfReader(data).pages)
    except Exception as error:
        raise InputError(f"{path}: this PDF cannot be read ({error}). Save its text as .txt or .md.") from None
    if not text.strip():
        raise InputError(f"{path}: this PDF holds no text, as in a scan. Save its text as .txt or .md.")
    # A broken font map can yield half of a surrogate pair, which could be neither hashed nor sent.
    return text.encode(errors="replace").decode()


def _rows(path: Path, spec: VectorStoreSpec) -> Iterator[dict[str, Any]]:
    text, suffix = read_text(path), path.suffix.lower()
    try:
        if suffix == ".jsonl":
            rows = [orjson.loads(line) for line in text.split("\n") if line.strip()]
        elif suffix == ".json":
            rows = value_at(orjson.loads(text), tuple(filter(None, (spec.record_path or "").split("."))))
        else:
            delimiter = spec.delimiter or max(",;\t|", key=text.partition("\n")[0].count)
            rows = list(csv.DictReader(io.StringIO(text), delimiter=delimiter, strict=True))
    except (orjson.JSONDecodeError, csv.Error) as error:
        raise InputError(f"{path}: this is not valid {suffix[1:].upper()} ({error}). Correct it.") from None
    if not isinstance(rows, list) or not all(isinstance(row, dict) for row in rows):
        raise InputError(f"{path}: a list of records is needed. Set `record_path` to the key that holds it.")
    yield from rows


def _field(row: dict[str, Any], name: str) -> str | None:
    value = row.get(name, value_at(row, tuple(name.split("."))))
    return value if value is None or isinstance(value, str) else orjson.dumps(value).decode()

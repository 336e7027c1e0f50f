"""Reads cases from a Parquet file."""

import json
from collections.abc import Iterator
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from evaltune.errors import InputError
from evaltune.extras import install_advice
from evaltune.spec.case_files.columns import Columns
from evaltune.spec.case_files.rows import check_count
from evaltune.spec.files import MB, read_bytes

_MAX_UNPACKED_BYTES = 512 * MB
# Few enough that one batch of the longest cases fits in memory.
_BATCH_ROWS = 128


def parquet_rows(path: Path, columns: Columns) -> Iterator[tuple[str, Any]]:
    if not find_spec("pyarrow"):
        raise InputError(f"{path}: Parquet needs the 'parquet' extra. {install_advice('parquet')}")
    import pyarrow
    import pyarrow.parquet

    try:
        file = pyarrow.parquet.ParquetFile(pyarrow.BufferReader(read_bytes(path)))
        check_count(file.metadata.num_rows, str(path))
        names, labels = file.schema_arrow.names, _class_names(file.schema_arrow.metadata or {})
        used = [name for name in names if columns.fields_of(name)]
        groups = map(file.metadata.row_group, range(file.metadata.num_row_groups))
        chunks = (group.column(index) for group in groups for index in range(group.num_columns))
        _check_size(sum(c.total_uncompressed_size for c in chunks if c.path_in_schema.split(".")[0] in used), path)
        batches, size = [], 0
        for batch in file.iter_batches(_BATCH_ROWS, columns=used, use_threads=False):
            # A long value that recurs is stored once, so the file's own figures can be far too low.
            _check_size(size := size + batch.nbytes, path)
            batches.append(batch)
        number = 0
        for batch in batches:
            for row in batch.to_pylist(maps_as_pydicts="strict") if used else [{}]:
                for name in labels.keys() & row.keys():
                    row[name] = labels[name].get(row[name])
                yield f"row {(number := number + 1)}", dict.fromkeys(names) | row
    except (pyarrow.ArrowException, OSError, KeyError, UnicodeDecodeError) as error:
        raise InputError(f"{path}: this is not a readable Parquet file ({error}). Export it again.") from None


def _check_size(size: int, path: Path) -> None:
    if size > _MAX_UNPACKED_BYTES:
        raise InputError(
            f"{path}: unpacked, the columns in use are over the limit of {_MAX_UNPACKED_BYTES // MB} MB. Use a sample."
        )


def _class_names(metadata: dict[bytes, bytes]) -> dict[str, dict[int, str]]:
    """Hugging Face's data sets store a label as its number, and the names beside the schema."""
    with suppress(ValueError, LookupError, TypeError, AttributeError):
        features = json.loads(metadata[b"huggingface"])["info"]["features"]
        classes = {name: each for name, each in features.items() if isinstance(each, dict)}
        return {name: dict(enumerate(c["names"])) for name, c in classes.items() if c.get("_type") == "ClassLabel"}
    return {}

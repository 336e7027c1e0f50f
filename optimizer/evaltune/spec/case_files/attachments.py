"""A case's `files`: texts that go before its input, and images and PDFs that go with it."""

import base64
import binascii
import io
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from evaltune.spec.case_files.values import check_keys, listed
from evaltune.spec.files import MB, read_text
from evaltune.spec.media import Media, MediaReader

_KEYS = ("path", "url", "bytes", "type", "description", "pages", "sheet", "range", "cache")
_TEXT_TYPES, _MEDIA_TYPES = ("text", "csv"), ("image", "pdf")
_TEXT_ENDINGS = (".txt", ".md", ".csv")


class Attachments:
    def __init__(self, folders: Sequence[Path]) -> None:
        """A path starts at the first of `folders` that has the file."""
        self._folders, self._reader = folders, MediaReader()

    def read(self, files: Any) -> tuple[list[str], list[Media]]:
        texts, media = [], []
        # An empty cell of a data frame is NaN.
        for entry in (each for each in listed(files) if each and not isinstance(each, float)):
            block = entry if isinstance(entry, Mapping) else {"path": entry}
            check_keys(block, _KEYS, "a file")
            for key in ("pages", "sheet", "range"):
                if block.get(key):
                    raise ValueError(f"`{key}` is not supported under `files`. Save that part as a file of its own.")
            source, about = block.get("bytes") or block.get("url") or block.get("path"), block.get("description")
            if _is_text(source, block.get("type")):
                path = self._path(source)
                title = f"File: {path.name}" + (f" ({about})" if about else "")
                texts.append(title + "\n" + read_text(path, limit=16 * MB).rstrip("\n"))
            else:
                media.append(self.media(source))
                texts += [f"Attached: {about}"] * bool(about)
        return texts, media

    def media(self, source: Any) -> Media:
        """From a path, a `data:` URL, bytes or a Pillow image."""
        if hasattr(source, "getpixel"):
            source.save(saved := io.BytesIO(), "PNG")
            source = saved.getvalue()
        if isinstance(source, str) and source.startswith("data:"):
            try:
                source = base64.b64decode(source.partition(",")[2])
            except binascii.Error:
                raise ValueError("an image's or a PDF's base64 is damaged or cut off. Export it again.") from None
        if isinstance(source, bytes):
            return self._reader.from_bytes(source)
        return self._reader.from_file(self._path(source))

    def _path(self, name: Any) -> Path:
        if not isinstance(name, str | Path):
            raise ValueError("a file has no `path`. Add one.")
        if isinstance(name, str) and (name.startswith("//") or "://" in name[:12]):
            raise ValueError("a `url` is not supported, because its content can change. Download it and give its path.")
        # A file that was saved on Windows has its own separator.
        paths = [folder / each for each in (str(name), str(name).replace("\\", "/")) for folder in self._folders]
        return next(filter(Path.exists, paths), paths[0])


def _is_text(source: Any, kind: Any) -> bool:
    if kind in (*_TEXT_TYPES, *_MEDIA_TYPES):
        return kind in _TEXT_TYPES
    if kind:
        raise ValueError(f"files of type '{kind}' are not supported. Use text, csv, image or pdf.")
    return isinstance(source, str | Path) and str(source).lower().endswith(_TEXT_ENDINGS)

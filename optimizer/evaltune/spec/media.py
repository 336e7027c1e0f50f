"""An image or a PDF in a case. Calls and rollouts carry its hash, and only the driver knows where its bytes are."""

import hashlib
import io
import logging
import re
import warnings
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from evaltune.errors import InputError
from evaltune.spec.files import MB, read_bytes

PDF = "application/pdf"
ENDINGS = {"image/png": ".png", "image/jpeg": ".jpg", "image/gif": ".gif", "image/webp": ".webp", PDF: ".pdf"}
MAX_IMAGE_BYTES, MAX_IMAGE_SIDE = 20 * MB, 8000
MAX_PDF_BYTES, MAX_PDF_PAGES = 32 * MB, 100

# Also those that are refused, so that the message can say why.
_MEDIA_PATH = re.compile(r"\.(png|jpe?g|gif|webp|pdf|tiff?|bmp|hei[cf]|avif|svg)$", re.IGNORECASE)
_TEXT_OBJECT = re.compile(rb"\bBT\b.*?(?:\bET\b|\Z)", re.DOTALL)
_TOO_LARGE = f"the image is over the limit of {MAX_IMAGE_SIDE:,} pixels a side. Scale it down."


@dataclass(frozen=True)
class Media:
    sha: str
    type: str
    size: int
    width: int = 0
    height: int = 0
    pages: int = 0
    # Of a PDF: at least as many as its text has.
    text_bytes: int = 0
    # The underscore keeps it out of hashes and JSON. A file's name can give the answer away, so no model sees it.
    _source: Path | bytes | None = field(default=None, compare=False, repr=False)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_source": None}

    def __str__(self) -> str:
        return f"[{'PDF' if self.type == PDF else 'image'} {self.sha[:12]}]"

    @property
    def file_name(self) -> str:
        return self.sha + ENDINGS[self.type]

    @property
    def title(self) -> str:
        """For a person."""
        return self._source.name if isinstance(self._source, Path) else str(self)

    def read(self) -> bytes:
        assert self._source is not None
        data = read_bytes(self._source) if isinstance(self._source, Path) else self._source
        if _sha(data) != self.sha:
            raise InputError(f"{self.title}: the file has changed since the cases were read. Start again.")
        return data


class MediaReader:
    """Reads each file once, and keeps one copy of each content."""

    def __init__(self) -> None:
        self._known: dict[str | Path, Media] = {}

    def from_file(self, path: Path) -> Media:
        if path not in self._known:
            try:
                self._known[path] = self.from_bytes(read_bytes(path, limit=MAX_PDF_BYTES), path.absolute())
            except ValueError as error:
                raise ValueError(f"{path}: {error}") from None
        return self._known[path]

    def from_bytes(self, data: bytes, path: Path | None = None) -> Media:
        if (sha := _sha(data)) not in self._known:
            kind = _pdf(data) if b"%PDF-" in data[:1024] else _image(data)
            self._known[sha] = Media(sha, size=len(data), **kind, _source=path or data)
        return self._known[sha]


def names_media(text: str) -> bool:
    return text.startswith(("data:image/", f"data:{PDF}")) or bool(_MEDIA_PATH.search(text[-6:]))


def _sha(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:32]


def _image(data: bytes) -> dict[str, Any]:
    from PIL import Image

    if len(data) > MAX_IMAGE_BYTES:
        raise ValueError(f"the image is over the limit of {MAX_IMAGE_BYTES // MB} MB. Scale it down.")
    try:
        with warnings.catch_warnings(action="ignore"):
            image = Image.open(io.BytesIO(data), formats=("PNG", "JPEG", "GIF", "WEBP"))
        if max(image.size) > MAX_IMAGE_SIDE:
            raise ValueError(_TOO_LARGE)
        image.verify()
    except Image.DecompressionBombError:
        raise ValueError(_TOO_LARGE) from None
    except (OSError, SyntaxError):
        raise ValueError("this is not a readable PNG, JPEG, GIF, WebP or PDF file. Save it as one of those.") from None
    # Phones save a JPEG with a second picture inside.
    kind = "jpeg" if image.format == "MPO" else str(image.format).lower()
    return {"type": f"image/{kind}", "width": image.width, "height": image.height}


def _pdf(data: bytes) -> dict[str, Any]:
    from pypdf import PdfReader

    if len(data) > MAX_PDF_BYTES:
        raise ValueError(f"the PDF is over the limit of {MAX_PDF_BYTES // MB} MB. Split it.")
    logging.getLogger("pypdf").setLevel(logging.ERROR)
    try:
        pages = PdfReader(io.BytesIO(data)).pages
        count = len(pages)
        # Extracting the text would take a hundred times as long as measuring the operators that draw it.
        streams = (page.get_contents() for page in pages) if count <= MAX_PDF_PAGES else ()
        size = sum(len(text) for each in streams if each is not None for text in _TEXT_OBJECT.findall(each.get_data()))
    except Exception:
        raise ValueError("the PDF is damaged or has a password. Save it again without one.") from None
    if not 0 < count <= MAX_PDF_PAGES:
        raise ValueError(f"the PDF has {count:,} pages, and the limit is 1 to {MAX_PDF_PAGES}. Split it.")
    return {"type": PDF, "pages": count, "text_bytes": size}

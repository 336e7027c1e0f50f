"""Names derived from content, so that they survive reordering, renaming and restarts."""

import hashlib
from typing import Any

import orjson


def digest(*parts: Any) -> str:
    """A 128-bit hash of JSON-like values and dataclasses. Key order does not matter."""
    return hashlib.sha256(orjson.dumps(parts, option=orjson.OPT_SORT_KEYS)).hexdigest()[:32]


def derive_seed(*parts: Any) -> int:
    return int(digest(*parts)[:8], 16)

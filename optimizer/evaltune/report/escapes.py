"""Keeps text that cases and models wrote from steering a terminal, or hiding what stands around it."""

import json
import re

# Controls other than the tab and the line feed, what changes the direction of text, and invisible tags.
# Joiners stay, because Persian, Indic scripts and emoji need them.
_UNSAFE = re.compile(
    "[\x00-\x08\x0b-\x1f\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufff9-\ufffb"
    "\U000e0000-\U000e007f]"
)


def escaped(text: str) -> str:
    """With each such character written out, as in \\x1b, so that a reviewer sees that it is there."""
    return _UNSAFE.sub(lambda found: ascii(found[0])[1:-1], text.replace("\r\n", "\n"))


def escaped_json(text: str) -> str:
    """The same JSON value, with no such character in its source."""
    return _UNSAFE.sub(lambda found: json.dumps(found[0])[1:-1], text)

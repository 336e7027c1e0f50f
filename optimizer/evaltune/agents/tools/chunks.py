"""Cuts documents into the passages that a search returns."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from evaltune.agents.tools.documents import Passage

# Every model has its own tokenizer, so sizes use the usual rule of thumb.
_CHARS_PER_TOKEN = 4
# A code block is matched too, so that a comment in it is not taken for a heading.
_HEADING = re.compile(r"^```(?s:.*?)^```|^(#{1,6})[ \t]+(\S.*)$", re.MULTILINE)


@dataclass(frozen=True)
class Chunking:
    tokens: int
    overlap: int
    # Whether each Markdown heading starts a new passage.
    by_heading: bool = False

    def cut(self, document: Passage) -> Iterator[tuple[int, Passage]]:
        """Each passage with its position in the document."""
        from semantic_text_splitter import TextSplitter

        size = self.tokens * _CHARS_PER_TOKEN
        splitter = TextSplitter(size, overlap=min(self.overlap * _CHARS_PER_TOKEN, size // 2))
        for start, section in _sections(document) if self.by_heading else [(0, document)]:
            for offset, text in splitter.chunk_indices(section.text):
                yield start + offset, Passage(section.origin, text)


def _sections(document: Passage) -> Iterator[tuple[int, Passage]]:
    """The text under each heading. A heading with none of its own stays with the next."""
    chain: dict[int, str] = {}
    text, start, body = document.text, 0, 0
    for heading in (match for match in _HEADING.finditer(text) if match[1]):
        if text[body : heading.start()].strip():
            yield (start, Passage(" > ".join([document.origin, *chain.values()]), text[start : heading.start()]))
            start = heading.start()
        level, body = len(heading[1]), heading.end()
        chain = {above: title for above, title in chain.items() if above < level} | {level: heading[2].strip()}
    yield start, Passage(" > ".join([document.origin, *chain.values()]), text[start:])

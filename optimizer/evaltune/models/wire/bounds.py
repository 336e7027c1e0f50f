"""The most that a provider can count as a request's input."""

import re
from typing import NamedTuple

# Providers add a preamble of their own for tools and output schemas.
_PREAMBLE_TOKENS = 1024
_PREAMBLE = re.compile(r'"(tools|functions|output_config|response_format|format|response_?(json_?)?schema)":', re.I)
# The most that any model is known to charge for one image.
_IMAGE_TOKENS = 50_000
_IMAGE = re.compile(r'"type": "(image|image_url|input_image)"|"mime_?type": "image/', re.I)
_BASE64 = re.compile(r'"(data:[^",]{0,100},)?[\w+/=-]{2000,}"')
# For what the provider itself brings into the context: files, stored conversations and its own tools' results.
_BROUGHT_IN_TOKENS = 200_000
_BROUGHT_IN = re.compile(
    r'"(file_id|file_?uri|file_url|cached_?content|conversation|container)": "|"mime_?type": "(application|video)/'
    r'|"type": "(document|file|input_file|item_reference|web_\w+|file_search|code_\w+|mcp|mcp_toolset)"'
    r'|"(google_?search\w*|url_?context|code_?execution|web_search_options)": \{|"prompt": \{"id":',
    re.I,
)
_SEARCH = re.compile(r'"type": "web_search\w*"|"(google_?search\w*|web_search_options)": \{', re.I)
_MOST_SEARCHES = 20


class InputBound(NamedTuple):
    tokens: int
    # As `Tariff.worst_case` takes them.
    counts: dict[str, int]


def most_input(body: str) -> InputBound:
    """`body` is as `json.dumps` writes it. A quote inside a text is escaped there, so no text passes for a key."""
    images, brought_in = len(_IMAGE.findall(body)), bool(_BROUGHT_IN.search(body))
    if images or brought_in:
        body = _BASE64.sub("", body)
    # No token is shorter than a byte.
    tokens = len(body.encode(errors="replace")) + _PREAMBLE_TOKENS * bool(_PREAMBLE.search(body))
    tokens += images * _IMAGE_TOKENS + brought_in * _BROUGHT_IN_TOKENS
    counts = {"web_searches": _MOST_SEARCHES * bool(_SEARCH.search(body))}
    counts["cache_write_1h_tokens"] = tokens * ('"ttl": "1h"' in body)
    return InputBound(tokens, {name: count for name, count in counts.items() if count})

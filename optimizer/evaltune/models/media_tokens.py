"""Who can read an image or a PDF, and the most input tokens that it can be billed as."""

import math
from collections.abc import Callable

from evaltune.spec.media import Media

# A PDF's page is read as a picture of about this size, and as its text.
_PAGE = (1700, 2200)
# For text that the provider finds in a scan, or in an embedded form.
_LEAST_PAGE_TEXT_TOKENS = 3000
_FRAME_TOKENS = 64


def unreadable(media: Media, provider: str) -> str | None:
    """Why the provider cannot be sent it, with the fix."""
    if provider == "local":
        return "`provider: local` reads no images or PDFs. Use a provider with a vision model."
    return "Ollama reads no PDFs. Save the pages as images." if provider == "ollama" and media.pages else None


def most_media_tokens(media: Media, model: str) -> int:
    name = model.lower()
    # For any other model, the dearest rule.
    rules = [rule for word, rule in _RULES.items() if word in name][:1] or [_claude, _openai, _gemini, _open_model]
    width, height = _PAGE if media.pages else (media.width, media.height)
    picture = _FRAME_TOKENS + math.ceil(max(rule(width, height) for rule in rules))
    return max(1, media.pages) * picture + max(media.text_bytes, media.pages * _LEAST_PAGE_TEXT_TOKENS)


def _squares(width: float, height: float, side: float) -> int:
    return math.ceil(width / side) * math.ceil(height / side)


def _tiles(width: int, height: int) -> int:
    """OpenAI fits an image into 2,048 pixels, and its shorter side into 768."""
    scale = min(1, 2048 / max(width, height), 768 / min(width, height))
    return _squares(width * scale, height * scale, 512)


def _claude(width: int, height: int) -> float:
    return min(max(width * height / 750, _squares(width, height, 28)), 5000)


def _openai(width: int, height: int) -> float:
    patches = _squares(width, height, 32)
    return max(85 + 170 * _tiles(width, height), 2.46 * min(patches, 1536), 1.2 * min(patches, 10_000))


def _gpt_4o_mini(width: int, height: int) -> float:
    return 2833 + 5667 * _tiles(width, height)


def _gemini(width: int, height: int) -> float:
    return max(2240, 258 * (1 + _squares(width, height, min(max(min(width, height) / 1.5, 256), 768))))


def _open_model(width: int, height: int) -> float:
    return max(min(_squares(width, height, 16), 4096), min(_squares(width, height, 28), 16_384))


_RULES: dict[str, Callable[[int, int], float]] = {
    "claude": _claude,
    "gpt-4o-mini": _gpt_4o_mini,
    "gpt-": _openai,
    "gemini": _gemini,
}

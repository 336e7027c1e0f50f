"""The grounding gate: one round can invent an unsupported claim, but several seldom invent the same one."""

import re
import unicodedata
from collections.abc import Sequence
from functools import lru_cache

import snowballstemmer

_SMALLEST_OVERLAP = 0.7
# Chinese and Japanese have no spaces, so there each character counts as a word.
_WORD = re.compile(r"\d+(?:[.,]\d+)*|[\u3040-\u9fff]|[^\s\d\u3000-\u9fff!-/:-@\[-`{-~\u2010-\u205e]+")
# Words that any two claims, or any two complaints about one, may share.
_FILLER = frozenset(
    re.findall(
        r"\w+",
        "a about all also an and any are as at be been by can could did do does for from had has have "
        "he her his i if in into is it its may of on or our s she so than that the their there they this to "
        "was we were which who will with within would you your "
        "answer response reply claim claims claimed says said states stated statement asserts unsupported",
    )
)


def recurring_claim(rounds: Sequence[Sequence[str]]) -> str | None:
    """A claim that is flagged in at least two thirds of the rounds, if there is one."""
    for claim in (claim for claims in rounds for claim in claims):
        flagged = sum(any(same_claim(claim, other) for other in claims) for claims in rounds)
        if 3 * flagged >= 2 * len(rounds):
            return claim
    return None


def same_claim(one: str, other: str) -> bool:
    a, b = sorted((_stems(one), _stems(other)), key=len)
    if len(a) < 2:
        return bool(a) and a == b
    figures = [{stem for stem in stems if stem[0].isdigit()} for stems in (a, b)]
    if figures[0] - figures[1] and figures[1] - figures[0]:
        return False
    return len(a & b) >= _SMALLEST_OVERLAP * len(a)


@lru_cache(maxsize=4096)
def _stems(claim: str) -> frozenset[str]:
    words = _WORD.findall(unicodedata.normalize("NFKC", claim).casefold())
    content = [word.replace(",", "") for word in words if word not in _FILLER]
    return frozenset(snowballstemmer.stemmer("english").stemWords(content))

"""Whether a rewrite is in another language or script than the text that it replaces.

Only prose counts. Quotations, code and lists of labels are often in another language on purpose.
"""

import unicodedata
from collections import Counter
from functools import cache, lru_cache
from typing import Any

import regex

_NOT_PROSE = regex.compile(
    r"""```.*?```|`[^`\n]*`|"[^"\n]*"|(?<!\w)'[^'\n]*'(?!\w)|[«„“「][^»“”」\n]*[»“”」]"""
    r"|\{[^{}\n]*\}|<[^<>\n]*>|https?://\S+|[$%]\(?\w+|\b[A-Za-z0-9]+_\w+",
    regex.DOTALL,
)
_SENTENCE = regex.compile(r"[^\n:\uff1a\p{Sentence_Terminal}]+([:\uff1a\p{Sentence_Terminal}])?")
_COMMA = regex.compile(r"[,;|/、،]")
# Where a script has no spaces, a few characters stand for a word.
_WORD = regex.compile(
    r"[\p{Han}\p{Hiragana}\p{Katakana}]{1,2}|\p{Line_Break=Complex_Context}{1,4}|(?:(?!\p{Han})[\p{L}\p{M}])+"
)
_JAPANESE = {"HIRAGANA": "CJK", "KATAKANA": "CJK"}
# In words: the least that tells a sentence from a label, with a full stop and without one.
_SHORTEST_SENTENCE, _SHORTEST_UNFINISHED = 4, 9
_FEWEST_ITEMS, _LONGEST_ITEM = 4, 5
# A sentence may be in any language that is at least this likely, relative to the likeliest.
_PLAUSIBLE = 0.15
# Most prompts are in English, and a word or two of it can pass for anything.
_TERSE, _ENGLISH_PRIOR = 2, 10
# A text is also in a language that has this share of its words.
_SHARE = 0.3
_SAME_WORDS = 0.6

# A language's code and a script's name.
_Writing = tuple[str, str]


def changes_language(new: str, old: str) -> bool:
    """In doubt it says no: each text must be plainly not in the other's main language."""
    before, after = _prose(old), _prose(new, old)
    known, words = set(_WORD.findall(old)), _WORD.findall(" ".join(after))
    # Most edits end here, and the model is never loaded.
    if not before or sum(word in known for word in words) >= _SAME_WORDS * len(words):
        return False
    return _share(after, _main(before)) < _SHARE and _share(before, _main(after)) < _SHARE


def _prose(text: str, other: str = "") -> list[str]:
    """The full sentences and what `other` has too. Failing that, the short sentences, and then any words."""
    found = [part for part in _SENTENCE.finditer(_NOT_PROSE.sub(" ", text)) if _WORD.search(part[0])]
    parts = [(part[0], len(_WORD.findall(part[0])), bool(part[1])) for part in found if not _is_list(part[0])]
    full = [
        part
        for part, words, finished in parts
        if words >= _SHORTEST_UNFINISHED or (finished and (words >= _SHORTEST_SENTENCE or part.strip() in other))
    ]
    short = [part for part, _, finished in parts if finished] or [part for part, _, _ in parts]
    return full or [" ".join(short)] * bool(short)


def _is_list(part: str) -> bool:
    items = len(_COMMA.split(part))
    return items >= _FEWEST_ITEMS and len(_WORD.findall(part)) <= _LONGEST_ITEM * items


def _main(sentences: list[str]) -> _Writing:
    return _writings(" ".join(sentences))[0]


def _share(sentences: list[str], writing: _Writing) -> float:
    sizes = [(len(_WORD.findall(sentence)), writing in _writings(sentence)) for sentence in sentences]
    return sum(size for size, fits in sizes if fits) / sum(size for size, _ in sizes)


@lru_cache(maxsize=1024)
def _writings(text: str) -> list[_Writing]:
    """All that the text may be in, the likeliest first."""
    names = (unicodedata.name(word[0], "").partition(" ")[0] for word in _WORD.findall(text))
    [(script, _)] = Counter(_JAPANESE.get(name, name) for name in names).most_common(1)
    chances = Counter(dict(_identifier().rank(text)))
    chances["en"] *= _ENGLISH_PRIOR if len(_WORD.findall(text)) <= _TERSE else 1
    ranked = chances.most_common()
    return [(language, script) for language, chance in ranked if chance >= _PLAUSIBLE * ranked[0][1]]


@cache
def _identifier() -> Any:
    from py3langid.langid import MODEL_FILE, LanguageIdentifier

    return LanguageIdentifier.from_model_file(MODEL_FILE, norm_probs=True)

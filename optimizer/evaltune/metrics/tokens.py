"""Where a word or a number starts and ends, in any script, and which punctuation is part of it."""

from collections.abc import Iterator
from decimal import Decimal

import regex

from evaltune.models.json_text import EXACT

# Scripts that put no spaces between words. Line-break class SA is Thai, Lao, Khmer, Burmese and their kin.
_UNSPACED = r"[\p{lb=SA}\p{Han}\p{Hiragana}\p{Katakana}\p{Bopomofo}\p{Yi}\p{Javanese}\p{Balinese}\u30fc\uff70]"
_LETTER = rf"[[\p{{L}}\p{{M}}]--{_UNSPACED}]"
# Korean has spaces, but joins its particles to the word before them.
_WORD_PART = rf"[[{_LETTER}\p{{N}}]--\p{{Hangul}}]"
_PERCENT = r"[%‰‱٪\uff05]"
# A dash that is a minus sign, as in -8, -$5 and 1e-5, and not as in COVID-19 or 10-20.
_MINUS = rf"(?:(?<!{_WORD_PART}|\p{{Pd}})|(?<=\d[eE]))\p{{Pd}}"
_POINT = rf"(?<!{_LETTER}|\.)\."
# As in C++, C# and the blood group O-.
_SUFFIX = rf"(?<=\p{{L}})(?:[+#]++|(?<!\p{{L}}{{3}})-)(?!{_WORD_PART}|-)"
_GROUPED = r"(?!0)(?:\d{1,3}(?P<by>[SEPARATORS])\d{3}(?:(?P=by)\d{3})*|\d\d?(?:,\d\d)+,\d{3})"
_IN_A_NUMBER = r"[.,:/^'’\u066b\u066c·\u2044\uff0e\uff1a\uff0f]"
_SPACE_IN_A_NUMBER = r"[ \u00a0\u2009\u202f]"
_HAN_DIGIT = "[\u3007零一二三四五六七八九十百千万萬亿億]"


def _compile(pattern: str) -> regex.Pattern:
    return regex.compile(pattern, regex.VERSION1 | regex.VERBOSE)


_MINUS_SIGNS = str.maketrans("\u2212\ufe63\uff0d", "---")
_NUMBER = _compile(r"[\-+]?(?:\d++(?:\.\d*+)?|\.\d++)(?:[eE][\-+]?\d{1,4})?")
_GROUPED_NUMBER = _compile(r"[\-+]?" + _GROUPED.replace("SEPARATORS", r",_\ \u00a0\u2009\u202f") + r"(?:\.\d*)?")
_THOUSANDS = _compile(r"(?<!\d|\.|\d[,_])" + _GROUPED.replace("SEPARATORS", ",_") + r"(?![,_]?\d)")
_PUNCTUATION = _compile(
    rf"""(?P<kept>
        (?<=\p{{N}}) \p{{P}}++ (?=\p{{N}})                                  # 2.5, 1/2, 3:30, 10-20
      | (?<=\p{{N}}\)?\ ?) [\p{{Pd}}/*:] (?=\ ?[\-(]?\p{{N}})               # 3 - 4
      | {_MINUS} (?=[.(]?[\p{{N}}\p{{S}}] | \p{{L}}(?!\p{{L}}))             # -8, -.5, -x
      | ^- (?=\ \p{{N}})
      | {_POINT} (?=\d)
      | {_PERCENT} | [\u2032\u2033] | !(?==) | {_SUFFIX}
    ) | \p{{P}}"""
)
_DASH = _compile(r"\p{Pd}")
_TOKEN = _compile(
    rf"""{_UNSPACED}\p{{M}}*
      | (?:{_MINUS}\p{{Sc}}?)? (?:{_POINT})? \p{{N}}++ (?:(?:{_IN_A_NUMBER}|[eE][\-+]?)\p{{N}}++)*
        (?:{_PERCENT}|[{_LETTER}\p{{N}}]*)
      | [{_LETTER}\p{{N}}] [{_LETTER}\p{{N}}\u200c\u200d]* (?:{_SUFFIX})?
      | [\p{{Sc}}\p{{Sm}}\p{{So}}]"""
)
_STANDS_ALONE = _compile(rf"{_UNSPACED}\p{{M}}*|(?<!\d)[\p{{P}}--\p{{ASCII}}]|[\p{{P}}--\p{{ASCII}}](?!\d)")
# These three match at a position, and consume nothing.
_INSIDE = rf"""
    (?<={_WORD_PART}_*)(?=_*{_WORD_PART}) | (?<=[\p{{L}}\p{{M}}])(?=\p{{M}}) | (?<={_HAN_DIGIT})(?={_HAN_DIGIT})
  | (?<=\d{_IN_A_NUMBER})(?=\d) | (?<=\d)(?={_IN_A_NUMBER}\d)"""
_BAD_START = _compile(
    rf"""(?<!\b[وفبلك]{{1,2}}|\b[وفبك]?ال|\bو?لل|\b[והבכלמש]{{1,3}}) (?:{_INSIDE})  # Arabic and Hebrew join prefixes
      | (?<={_MINUS}\p{{Sc}}?|\d[eE]\+)(?=\p{{Sc}}?\.?\p{{N}}) | (?<={_POINT})(?=\d)
      | (?<={_WORD_PART})(?=[\-.]\d)
      | (?<=(?<!\d)\d{{1,3}}{_SPACE_IN_A_NUMBER})(?=\d{{3}}(?!\d)|\d/\d)
      | (?<=\b(?i:non-|un-|not\ |\w+n['’]t\ )|不)(?=\w)"""
)
_BAD_END = _compile(
    rf"""(?!(?<=\d)(?!bn|mn|st|nd|rd|th)[a-z]{{2,4}}\b) (?:{_INSIDE})              # 42kg holds 42
      | (?<=(?<!\d)\d{{1,3}})(?={_SPACE_IN_A_NUMBER}(?:\d{{3}}(?!\d)|\d/\d))
      | (?={_SUFFIX}) | (?<=\p{{L}}\+)(?=\+)"""
)
_IDLE_ZEROS = _compile(r"(?<=\d\.\d+)0+(?!\d)|(?<=\d)(?<!\.\d+)\.00?(?!\d)")


def with_plain_minus(text: str) -> str:
    return text if text.isascii() else text.translate(_MINUS_SIGNS)


def read_number(text: str, *, percent: bool = False, separators: bool = False) -> Decimal | None:
    """The number that the whole text is, exactly."""
    text, exponent = with_plain_minus(text.strip()), 0
    if percent and text.endswith("%"):
        text, exponent = text[:-1].rstrip(), -2
    if separators and _GROUPED_NUMBER.fullmatch(text):
        text = regex.sub(r"[,_\s]", "", text)
    return EXACT.scaleb(Decimal(text), exponent) if _NUMBER.fullmatch(text) else None


def without_thousands_separators(text: str) -> str:
    """Only where they group digits as thousands do: 1,5 is not 15."""
    return str(_THOUSANDS.sub(lambda found: found[0].replace(",", "").replace("_", ""), text))


def without_punctuation(text: str) -> str:
    """What is part of a number or of a name stays, since -8 is not 8 and C# is not C."""
    return str(_PUNCTUATION.sub(lambda found: _DASH.sub("-", found["kept"] or ""), without_thousands_separators(text)))


def words(text: str) -> list[str]:
    """Words, numbers and symbols. In a script without spaces, each character with its marks counts as a word."""
    return list(_TOKEN.findall(text.casefold()))


def spaced(text: str) -> str:
    """For a tokenizer that knows only spaces and ASCII punctuation."""
    return str(_STANDS_ALONE.sub(r" \g<0> ", text.replace("\u200b", " ")))


def can_start(text: str, position: int) -> bool:
    return not _BAD_START.match(text, position)


def can_end(text: str, position: int) -> bool:
    # 18.00 holds 18, and 2.50 holds 2.5.
    zeros = _IDLE_ZEROS.match(text, position)
    return not _BAD_END.match(text, zeros.end() if zeros else position)


def occurrences(part: str, text: str) -> Iterator[int]:
    """Where `part` starts in the text, other than inside a longer word or number."""
    start = -1
    while (start := text.find(part, start + 1)) >= 0:
        if can_start(text, start) and can_end(text, start + len(part)):
            yield start

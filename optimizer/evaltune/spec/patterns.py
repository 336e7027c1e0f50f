"""Users' regular expressions. One that backtracks can run for years, deaf to signals, so each has a time limit."""

import regex

from evaltune.errors import InputError

_MAX_SECONDS = 2


def syntax_error(pattern: str) -> str | None:
    try:
        regex.compile(pattern)
    except (regex.error, ValueError, OverflowError, RecursionError) as error:
        return str(error)
    return None


def matches(pattern: str, text: str, *, whole: bool = False, ignore_case: bool = False) -> bool:
    compiled = regex.compile(pattern, regex.IGNORECASE if ignore_case else 0)
    try:
        return bool((compiled.fullmatch if whole else compiled.search)(text, timeout=_MAX_SECONDS))
    except TimeoutError:
        raise InputError(
            f"The regular expression `{pattern}` passed its time limit of {_MAX_SECONDS} s on a text of "
            f"{len(text):,} characters. Rewrite it so that it can match a text in only one way: "
            "a repeat inside a repeat, as in (a+)+, is the usual cause."
        ) from None

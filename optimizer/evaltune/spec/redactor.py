"""Removes secrets from what comes from outside, such as an error that quotes the key."""

import base64
import html
import json
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import cached_property, partial
from typing import Any
from urllib.parse import quote, quote_plus, unquote

import orjson

from evaltune.spec.credentials import (
    VARIABLE,
    Span,
    credentials_in,
    is_credential,
    is_ordinary,
    is_phrase,
    is_placeholder,
    may_be_credential,
    random_parts,
    replaced,
)
from evaltune.spec.identity import digest

MASK = "[secret]"
# How much of a secret's start or end is recognized once it has been cut. Replies are scored, so they need more.
_PIECE_OF_MESSAGE, _PIECE_OF_REPLY = 8, 20
_SHORTEST_IN_MESSAGE, _SHORTEST_IN_REPLY = 4, 6
# The fields of a reply that are messages: an error, a grader's reason, and what a grader returned in place of a score.
_UNSCORED = ("error", "reason", "invalid")

_ESCAPES: tuple[Callable[[str], str], ...] = (
    str,
    quote_plus,
    *(partial(quote, safe=safe) for safe in ("", "/", "!*'()", "!$&'()*+,/:;=?@", "!#$%&'()*+,/:;=?@[]")),
    lambda text: re.sub(r"%\w\w", lambda escape: escape[0].lower(), quote(text, safe="")),
    lambda text: json.dumps(text)[1:-1],
    lambda text: json.dumps(text, ensure_ascii=False)[1:-1],
    # As PHP and Go write JSON.
    lambda text: json.dumps(text)[1:-1].replace("/", "\\/"),
    lambda text: re.sub("[&<>]", lambda char: f"\\u{ord(char[0]):04x}", json.dumps(text, ensure_ascii=False)[1:-1]),
    # Whether repr escapes a quote depends on the text around the secret.
    lambda text: repr(text)[1:-1],
    lambda text: repr(text + '"')[1:-2],
    lambda text: repr(text.encode())[2:-1],
    lambda text: repr(text.encode() + b'"')[2:-2],
    html.escape,
    partial(html.escape, quote=False),
    lambda text: html.escape(text).replace("&#x27;", "&#39;"),
    lambda text: html.escape(text).replace("&#x27;", "&#39;").replace("&quot;", "&#34;"),
)

# By piece: each spelling of a secret that holds it, and where.
Pieces = dict[str, list[tuple[str, int]]]


class Redactor:
    """Calling it cleans a message. `reply` cleans what may be scored, and so removes only what is surely a secret."""

    def __init__(
        self, environment: Mapping[str, str], declared: Iterable[str] = (), harmless: Collection[str] = ()
    ) -> None:
        """`declared` are an agent file's secrets, as text or `${VAR}`. `harmless` comes from `held_by`."""
        self._harmless = harmless
        self._secrets: dict[str, bool] = {}
        for found, certain in _secrets(environment, declared):
            secret = found.strip().encode(errors="replace").decode()
            if len(secret) >= _SHORTEST_IN_MESSAGE and not is_placeholder(secret) and _mark(secret) not in harmless:
                certain = certain and len(secret) >= _SHORTEST_IN_REPLY and not is_ordinary(secret)
                self._secrets[secret] = certain or self._secrets.get(secret, False)

    def __call__(self, data: Any) -> Any:
        return _mapped(data, self._message)

    def reply(self, value: Mapping[str, Any]) -> Mapping[str, Any]:
        if self.found_in(value):
            value = _mapped(value, lambda text: replaced(text, _matches(text, self._of_replies), MASK))
        return {**value, **{key: self(value[key]) for key in _UNSCORED if value.get(key)}}

    def found_in(self, data: Any) -> bool:
        """Much quicker than removing them."""
        text = orjson.dumps(data).decode()
        return any(map(text.__contains__, self._as_json))

    def held_by(self, data: Iterable[Any]) -> frozenset[str]:
        """Hashes of the secrets, and the pieces of them, that this data holds itself. Hiding those changes scores."""
        wanted = {piece: _in_json(piece).lower() for piece in (*self._secrets, *self._of_replies)}
        held: set[str] = set()
        for part in data if wanted else ():
            text = orjson.dumps(part, default=str).decode().lower()
            held.update(piece for piece, spelling in wanted.items() if spelling in text)
        return frozenset(map(_mark, held))

    def _message(self, text: str) -> str:
        shaped = [span for span in credentials_in(text) if not VARIABLE.search(text, span.start, span.end)]
        return replaced(text, [*_matches(text, self._of_messages), *shaped], MASK)

    @cached_property
    def _of_messages(self) -> Pieces:
        pieces: Pieces = {}
        for form in {form for secret in self._secrets for form in _spellings(secret)}:
            for at in {*range(0, len(form) - _PIECE_OF_MESSAGE, 4), max(len(form) - _PIECE_OF_MESSAGE, 0)}:
                pieces.setdefault(form[at : at + _PIECE_OF_MESSAGE], []).append((form, at))
        return pieces

    @cached_property
    def _of_replies(self) -> Pieces:
        pieces: Pieces = {}
        for form in {form for secret, certain in self._secrets.items() if certain for form in _spellings(secret)}:
            ends = {(form[at : at + _PIECE_OF_REPLY], at) for at in (0, max(len(form) - _PIECE_OF_REPLY, 0))}
            usable = [(piece, at) for piece, at in ends if _mark(piece) not in self._harmless]
            for piece, at in usable or [(form, 0)] * (_mark(form) not in self._harmless):
                pieces.setdefault(piece, []).append((form, at))
        return pieces

    @cached_property
    def _as_json(self) -> list[str]:
        return list(map(_in_json, self._of_replies))


def _secrets(environment: Mapping[str, str], declared: Iterable[str]) -> Iterator[tuple[str, bool]]:
    """Each with whether it is one for certain."""
    for name, value in environment.items():
        if may_be_credential(name, value) or is_credential(name, value):
            yield from _with_parts(value, certain=is_credential(name, value))
        yield from _parts(value)
        yield from ((part, False) for part in random_parts(name, value))
        # A service account's file, say.
        with suppress(ValueError):
            fields = json.loads(value) if value.startswith("{") else {}
            yield from _secrets({key: text for key, text in fields.items() if isinstance(text, str)}, ())
    for text in declared:
        for value in [environment.get(name, "") for name in VARIABLE.findall(text)] or [text]:
            # A variable can hold a whole address, of which only the password is secret.
            yield from _parts(value) if re.match(r"[\w+]+://", value) else _with_parts(value, certain=True)


def _with_parts(secret: str, *, certain: bool) -> Iterator[tuple[str, bool]]:
    yield secret, certain
    yield from _parts(secret)
    if "%" in secret:
        yield unquote(secret), certain
    # A server may quote the token without its scheme, the password without its user, or one key of several.
    for part in re.split(r"[\s:,;]+|(?<=\w)=(?=\w)", secret) if not secret.startswith("{") else ():
        if len(part) >= _PIECE_OF_MESSAGE and not is_phrase(part):
            yield part, certain
    if scheme := re.fullmatch(r"(?:Bearer|Basic|Token) (\S+)", secret):
        yield scheme[1], certain
        with suppress(ValueError):
            yield base64.b64decode(scheme[1], validate=True).decode().partition(":")[2], certain


def _parts(text: str) -> Iterator[tuple[str, bool]]:
    for start, end, _ in credentials_in(text):
        yield from ((form, True) for form in (text[start:end], unquote(text[start:end])))
        # With what stands before it, even a password that is an ordinary word is recognized.
        if is_ordinary(text[start:end]) and (before := re.search(r"[\w.-]*[:=]$", text[max(start - 64, 0) : start])):
            yield before[0] + text[start:end], True


def _spellings(secret: str) -> set[str]:
    """Escaped up to twice, as by JSON inside JSON, and in hex and base64."""
    forms = _escaped(_escaped({secret}))
    if len(raw := secret.encode()) < _SHORTEST_IN_REPLY:
        return forms
    encoded = set()
    for shift in range(3):
        # Only the characters that do not depend on the bytes before and after the secret.
        text = base64.b64encode(bytes(shift) + raw).decode()[(shift * 8 + 5) // 6 : (shift + len(raw)) * 8 // 6]
        encoded |= {text, text.replace("+", "-").replace("/", "_"), quote(text, safe=""), text.replace("/", "\\/")}
    return forms | encoded | {raw.hex(), raw.hex().upper()}


def _escaped(texts: set[str]) -> set[str]:
    return {escape(text) for text in texts for escape in _ESCAPES}


def _matches(text: str, pieces: Pieces) -> Iterator[Span]:
    """Each piece, with as much around it as continues its secret."""
    for piece, places in pieces.items():
        for match in re.finditer(re.escape(piece), text) if piece in text else ():
            for form, at in places:
                here = match.start()
                start = here - _shared_start(text[max(here - at, 0) : here][::-1], form[:at][::-1])
                end = here + _shared_start(text[here : here + len(form) - at], form[at:])
                if _is_secret(text, start, end, form):
                    yield Span(start, end)


def _shared_start(a: str, b: str) -> int:
    if b.startswith(a):
        return len(a)
    return next(index for index, char in enumerate(a) if char != b[index])


def _is_secret(text: str, start: int, end: int, form: str) -> bool:
    """Not the word `production` of the key `production-4f7a`, nor the password `test` in `latest`."""
    if end - start < len(form):
        return end - start >= 14 or not is_phrase(piece := text[start:end]) or any(map(str.isdigit, piece))
    inside_word = text[max(start - 1, 0) : start].isalpha() or text[end : end + 1].isalpha()
    return len(form) >= _SHORTEST_IN_REPLY or not inside_word


def _mapped(data: Any, clean: Callable[[str], str]) -> Any:
    if isinstance(data, Mapping):
        return {_mapped(key, clean): _mapped(value, clean) for key, value in data.items()}
    if isinstance(data, list | tuple):
        return [_mapped(item, clean) for item in data]
    return clean(data) if isinstance(data, str) else data


def _in_json(text: str) -> str:
    return orjson.dumps(text).decode()[1:-1]


def _mark(text: str) -> str:
    return digest(text.lower())

"""Tells a credential from a setting, by its name and by its shape. Every search here takes linear time."""

import re
from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import NamedTuple

# `$${` is a literal `${`, and so starts no variable.
VARIABLE = re.compile(r"(?<!\$)\$\{([A-Za-z0-9_]+)\}")

_SUFFIX = r"(_(\d+|v\d|prod|production|staging|dev|test|old|new|base|b64|base64|json))*$"
_PASSWORD_NAME = re.compile(rf"(password|passwd|passphrase|_pwd){_SUFFIX}")
_CERTAIN_NAME = re.compile(
    r"(password|passwd|passphrase|secret|credentials?|authorization|(^|_)(pass|pwd|pw|pat)|"
    rf"(api|access|secret|private|auth|account|subscription|master|signing|bearer|refresh|bot)_?(key|token)){_SUFFIX}"
)
# These also name settings, such as a routing key or a stop token.
_POSSIBLE_NAME = re.compile(r"(^|_)(keys?|\w*token|secrets?|password|auth|creds|dsn|cookie|signature|sig|jwt)(_|$)")
# As in MODEL_KEY=gpt-4o-mini. No key is made of such short parts.
_CHOICE_NAME = re.compile(r"(^|_)(model|deployment|prompt|variant)_key$")
_CHOICE = re.compile(r"(?!sk-)[A-Za-z]{1,10}\d?([-._/:][A-Za-z0-9]{1,10}){1,8}")
_ABOUT_A_SECRET = re.compile(
    r"_(file|path|dir|url|uri|endpoint|host|name|user|username|type|model|prefix|pattern|limit|count|error)$"
)


_PLACEHOLDERS = frozenset(
    {"password", "postgres", "secret", "changeme", "admin", "root", "test", "none", "null", "true", "false", "empty"}
    | {"dummy", "ollama", "lm-studio", "not-needed", "no-key", "sk-no-key-required", "required", "optional"}
)
_TEMPLATE = re.compile(r"\$?\{.{0,80}\}|\$[A-Z_]+|%(\(\w+\))?s|<.{0,80}>|\[secret\]|\*+")
_PATH = re.compile(r"(?![A-Za-z0-9+/]{32,}=*$)(~|\.{1,2}|[A-Z]:)?[/\\][\w./\\ -]*|[\w./-]+\.(json|pem|txt|ya?ml)")
_URL = re.compile(r"[\w+.:-]{1,40}://")
_WORD = re.compile(r"[A-Z]{1,14}|[A-Z]?[a-z]{1,14}([A-Z][a-z]{2,14}){0,3}|[^\W\d_A-Za-z]+")
_UNPRONOUNCEABLE = re.compile(r"[b-df-hj-np-tv-xz]{5}", re.IGNORECASE)
_NUMBER = re.compile(r"-?\d{1,7}([.,]\d+)?")
# The words and dates in a name such as `Mixtral8x7BInstruct`.
_READABLE = re.compile(r"[A-Z]?[a-z]{4,}|20[0-3]\d{5}")
_UUID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}", re.IGNORECASE)

_TOKEN = re.compile(
    r"(?<![\w-])(?:(?:sk|glpat|xox[a-z]|xapp|nvapi|tvly)-[\w-]{12,}+|github_pat_\w{20,}+"
    r"|(?:xai|pplx|pypi)-[A-Za-z0-9]{16}[\w-]*+"
    r"|(?:gh[pousr]|hf|gsk|r8|npm|whsec|shp(?:at|ss)|dop_v1|[sr]k_live|[sr]k_test)_[A-Za-z0-9]{16,}+"
    r"|AIza[\w-]{20,}+|A[KS]IA[A-Z0-9]{16}\b|ya29\.[\w-]{20,}+|SG\.[\w-]{16,}+\.[\w-]{16,}+"
    r"|eyJ[\w-]{8,}+\.eyJ[\w-]++\.[\w-]*+)"
    r"|(?<=hooks\.slack\.com/services/)[\w/]{20,}+|(?<=/bot)\d{6,12}:[\w-]{30,}+"
    r"|(?<=PRIVATE KEY-----)(?:[A-Za-z0-9+/=\s]|\\n){40,}+(?=-----END)",
    re.ASCII,
)
_USER_INFO = re.compile(
    r"://[^\s/:@]{0,128}+:(?!\d{2,5}[/?#',])([^\s/\"`]{1,256})@"
    # Database drivers take a password with a slash in it.
    r"|(?<!http)(?<!https)://[^\s/:@]{0,128}+:(?!\d{2,5}/)([^\s@\"`]{1,256}+)@"
    r"|://([A-Za-z0-9_-]{20,256}+)@|(?<=\w):([^\s:@]{1,128}+)@tcp\("
)
_QUERY = re.compile(r"[?&](?P<name>[\w.-]{1,64}+)=(?P<value>[^\s&#\"'`]{1,4096}+)")
_CONNECTION = re.compile(r";\s?(?P<name>Password|Pwd|PWD|AccountKey|SharedAccessKey)=(?P<value>[^\s;\"'`]{1,512}+)")
# These would match code too, so they are for settings and messages only.
_PAIR = re.compile(
    r"(?<![\w.-])(?=(?P<name>[\w.-]{1,64}+)\\?[\"']?(?P<sign>=|: ?| )(?:(?:Bearer|Basic|Token) )?\\?(?P<quote>[\"'])?"
    r"(?P<value>(?(quote)[^\"'\n]{1,512}|[^\s&;,\"']{1,512})(?<!\\)))"
)
_LOGIN = re.compile(r"(?:^|\s)(?:-u|--user)[ =][\"']?[^\s:]{1,128}+:([^\s\"']++)")
_SCHEME = re.compile(r"\b(?:Bearer|Basic) ([\w.~+/=${}-]{8,}+)")


class Span(NamedTuple):
    start: int
    end: int
    # What the text calls it, if anything.
    name: str = ""


def is_credential(name: str, value: str) -> bool:
    """Whether the whole value of this environment variable is a secret."""
    if _TOKEN.fullmatch(value) and _is_token(value):
        return True
    if not may_be_credential(name, value) or is_ordinary(value):
        return False
    if _CHOICE_NAME.search(_words(name)) and _CHOICE.fullmatch(value):
        return False
    if _CERTAIN_NAME.search(_words(name)):
        return len(value) >= 5
    return len(value) >= 8 and (
        not is_phrase(value) or bool(re.search("secret[-_]|-secret|token-|key-", value.lower()))
    )


def may_be_credential(name: str, value: str) -> bool:
    """Also true of a password that is an ordinary word, and of a long setting under a name such as ROUTING_KEY."""
    if not is_secret_name(name) or is_placeholder(value) or _is_path(name, value) or _URL.match(value):
        return False
    if _CERTAIN_NAME.search(_words(name)):
        return len(value) >= 4
    return len(value) >= (12 if is_phrase(value) else 8)


def is_secret_name(name: str) -> bool:
    words = _words(name)
    return bool(_CERTAIN_NAME.search(words) or (_POSSIBLE_NAME.search(words) and not _ABOUT_A_SECRET.search(words)))


def is_secret_value(name: str, value: str) -> bool:
    """Whether a setting, flag or query parameter of this name holds a secret, or a `${VAR}` that stands for one."""
    if VARIABLE.fullmatch(value):
        return bool(_CERTAIN_NAME.search(_words(name)))
    if VARIABLE.search(value) or (" " in value and is_phrase(value)):
        return False
    return is_credential(name, value) or (bool(_PASSWORD_NAME.search(_words(name))) and may_be_credential(name, value))


def is_placeholder(value: str) -> bool:
    return value.lower() in _PLACEHOLDERS or bool(_TEMPLATE.fullmatch(value))


def is_ordinary(value: str) -> bool:
    """A word or a number, which an honest answer could hold."""
    return bool(_NUMBER.fullmatch(value) or (_WORD.fullmatch(value) and not _UNPRONOUNCEABLE.search(value)))


def is_phrase(value: str) -> bool:
    """Only words and small numbers, as in `tier2_support` or `<|endoftext|>`."""
    return all(map(_is_word, re.findall(r"[^\W_]+", value)))


def random_parts(name: str, value: str) -> list[str]:
    """What could be a key under any name: a random-looking value, or such a segment of a URL after its host."""
    if _URL.match(value):
        parts = re.split(r"[/?&=#]", value.partition("://")[2])[1:]
    elif re.search(r"(^|_)(model|deployment|version)(_name|_id)?$", _words(name)):
        parts = []
    else:
        parts = [part for part in re.split(r"[\s:,;=\"']", value) if not _is_path("", part)]
    return list(filter(_is_random, parts))


def without_credentials(text: str) -> str:
    """Without what is a credential by its shape alone: a provider's key, or the password in a URL."""
    return replaced(text, shaped_credentials(text), "")


def shaped_credentials(text: str) -> Iterator[Span]:
    """What is a credential wherever it stands, even in source code."""
    yield from (Span(*match.span()) for match in _TOKEN.finditer(text) if _is_token(match[0]))
    for match in _USER_INFO.finditer(text) if "@" in text else ():
        if not _TEMPLATE.fullmatch(match[group := match.lastindex or 0]) and not (group == 3 and is_phrase(match[3])):
            yield Span(*match.span(group), "password")
    for match in (*_QUERY.finditer(text), *_CONNECTION.finditer(text)) if "=" in text else ():
        name, value = match["name"], match["value"]
        # Azure Functions call their key `code`.
        name = "key" if name in ("code", "appid") and len(value) >= 24 else name.replace("PWD", "password")
        if not re.search(r"[{(]", value) and is_secret_value(name.replace("Pwd", "password"), value):
            yield Span(*match.span("value"), name)


def credentials_in(text: str) -> list[Span]:
    """In a setting or a message. Beside the shapes: `--token X`, `password=X`, `"api_key": "X"` and `Bearer X`."""
    spans = list(shaped_credentials(text))
    for match in _PAIR.finditer(text):
        name, sign, value = match["name"], match["sign"], match["value"]
        is_prose = (sign == " " and name[0] != "-") or (sign[0] == ":" and not match["quote"] and is_phrase(value))
        if not is_prose and value[0] != "-" and is_secret_value(name, value):
            spans.append(Span(*match.span("value"), name))
    spans += [Span(*match.span(1), "password") for match in _LOGIN.finditer(text) if not is_ordinary(match[1])]
    spans += [Span(*m.span(1), "token") for m in _SCHEME.finditer(text) if "${" in m[1] or not is_phrase(m[1])]
    return merged(spans)


def merged(spans: Iterable[Span]) -> list[Span]:
    """In order, with those that touch joined."""
    joined: list[Span] = []
    for span in sorted(spans):
        if joined and span.start <= joined[-1].end:
            joined[-1] = Span(joined[-1].start, max(joined[-1].end, span.end), joined[-1].name or span.name)
        else:
            joined.append(span)
    return joined


def replaced(text: str, spans: Iterable[Span], mask: str) -> str:
    kept, position = [], 0
    for span in merged(spans):
        kept.append(text[position : span.start])
        position = span.end
    return mask.join([*kept, text[position:]])


def _is_path(name: str, value: str) -> bool:
    """A password or a key can start with a slash too."""
    words = _words(name)
    # `_pass` also names settings, such as the prompt of a first pass.
    if _PASSWORD_NAME.search(words) or (re.search(rf"_(pass|pw){_SUFFIX}", words) and not is_phrase(value)):
        return False
    return bool(_PATH.fullmatch(value)) and not (value[1:].isalnum() and _is_random(value))


def _is_random(text: str) -> bool:
    """Whether it has a UUID, or many letters and digits that words, dates and sizes such as `70B` do not explain."""
    runs = " ".join(run for run in re.findall(r"[A-Za-z0-9]{6,}", text) if not run.isdigit() and not is_ordinary(run))
    rest = _READABLE.sub(lambda word: "" if _is_readable(word[0]) else word[0], runs)
    return bool(_UUID.search(text)) or len(rest.replace(" ", "")) >= 10


def _is_readable(word: str) -> bool:
    vowels = sum(char in "aeiouy" for char in word.lower())
    return word.isdigit() or (4 * vowels >= len(word) and not _UNPRONOUNCEABLE.search(word))


def _is_token(text: str) -> bool:
    """`sk-no-key-required` and `sk-SK-ViktoriaNeural` are none."""
    return not is_phrase(text) or sum(map(str.isdigit, text)) > 2


def _is_word(text: str) -> bool:
    """Or a year, a small number, or a word with a version, such as `tier2` and `v2`."""
    letters = text.rstrip("0123456789")
    if letters in ("", text):
        return is_ordinary(text) if letters else bool(re.fullmatch(r"\d{1,3}|20[0-3]\d", text))
    return len(text) - len(letters) <= 2 and is_ordinary(letters) and bool(re.search(r"(?i)[aeiouy]|^.$", letters))


@lru_cache(maxsize=4096)
def _words(name: str) -> str:
    """`x-apiKey` as `x_api_key`."""
    return "_".join(re.findall(r"[a-z0-9]+", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower()))

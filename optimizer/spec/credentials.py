"""Tells a credential from a setting, so that a change of key starts no new run."""

import re

from optimizer.spec.variables import SECRET_NAME, SHORTEST_SECRET

_KNOWN_KEY = re.compile(r"\b(sk-|ghp_|github_pat_|xox[a-z]-|AIza|AKIA|hf_)[\w-]{12,}")
_URL_PASSWORD = re.compile(r"(://[^/:@\s]*:)[^@\s]+(?=@)")


def is_credential(name: str, value: str) -> bool:
    """Whether the whole value of this environment variable is a secret."""
    return bool(SECRET_NAME.search(name)) and len(value) >= SHORTEST_SECRET


def without_credentials(text: str) -> str:
    """Without what is a credential by its shape alone: a provider's key, or the password in a URL."""
    return _KNOWN_KEY.sub("", _URL_PASSWORD.sub(r"\1", text))

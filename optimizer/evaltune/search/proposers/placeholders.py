"""What the user's code fills into a text, in the common template syntaxes."""

import string
from collections.abc import Callable

import regex

_NAME = r"[\p{L}_]\w*"
# A field of str.format. Its format has no leading space, which tells {x:>5} from {total: 5}.
_FIELD = (
    r"\{(?:\w[\w-]*(?:\.\w+|\[[^\[\]{}\n]+\])*)?(?:![rsa])?"
    r"(?::(?:(?:.?[<>=^])?[-+]?#?(?:\d+|\{\w*\})?[,_]?(?:\.(?:\d+|\{\w*\}))?[a-zA-Z%]?|%[^{}\n]+))?\}"
)
_SYNTAXES = (
    # Jinja, Handlebars, Mustache, Liquid and Go. {{"key": 1}} is JSON in a format string.
    r"""\{\{\{?(?!\s*(?:"[^"]*"|'[^']*')\s*:|\s*\w+:\s|[\s.…]*\})(?:[^{}]|\{[^{}]*\})+\}\}\}?""",
    r"\{%(?:(?!\{%).)*?%\}",
    # ERB and EJS.
    r"<%(?:(?!<%).)*?%>",
    # The agent file's own variables, shells, JavaScript and Ruby. $${x} is not ${x}.
    r"(?:\$\$?|[#%])\{[^{}\n]+\}",
    # Neither $5, US$, JSON Schema's "$ref" nor the $x + 1$ of a formula is one.
    r"""(?<![A-Za-z0-9$])\$(?!(?:schema|ref|defs)\b|(?:USD|EUR|CAD|AUD|X+(?:\.X+)?)\b)"""
    r"(?>[A-Za-z_][A-Za-z0-9_]*|\p{L}\w*)(?![^$\n]{0,40}(?<=\S)\$(?![\w{]))",
    # ICU messages.
    rf"\{{\s*{_NAME}\s*,\s*(?:plural|select|selectordinal|number|date|time)\s*[,}}]",
    # Neither LaTeX's \boxed{x}, a pattern's \d{4} nor an empty object inside JSON is one.
    rf"""(?=\{{)(?<!\^|\\(?![nt]\{{)[a-zA-Z]+(?:\{{[^{{}}]*\}})?)"""
    rf"""(?!(?<=\w\])\{{\d|(?<=["']:\s*|[{{\[])\{{\}}){_FIELD}""",
    # printf. Neither 20%off, a%2Fb nor a date format is one.
    rf"%\({_NAME}\)[-+#0]*\d*(?:\.\d+)?[a-zA-Z]",
    r"(?<![\d%]|%[mbB][-/. ])%(?:\d+\$)?[-+]?\d*(?:\.\d+)?[sdifr](?![A-Za-z0-9]|[-/.]%[mbB])",
    # Marks for a plain replace.
    rf"%[A-Z_][A-Z0-9_]{{2,}}%|\[\[{_NAME}\]\]|<<{_NAME}>>",
)
_PLACEHOLDER = regex.compile("|".join(_SYNTAXES), regex.DOTALL)
_POSITIONAL = regex.compile(r"\{(?:[!:].*)?\}|%[-+.\d]*[a-z]")
_BLOCK = regex.compile(r"\{%|\{\{[~\s]*[#/^]|\{\{[-\s]*end\b|<%(?![=-])")
_DOUBLED_JSON = regex.compile(r"""\{\{\s*["']""")


def placeholders(text: str) -> list[str]:
    return list(_PLACEHOLDER.findall(text))


def placeholder_change(new: str, old: str, find: Callable[[str], list[str]] = placeholders) -> str | None:
    """Such as "drops {{name}}". One with a name may move or be repeated."""
    before, after = find(old), find(new)
    if not before:
        # In a text that is no template, this is an empty object.
        after = [each for each in after if each != "{}"]
    for verb, these, others in (("drops", before, after), ("adds", after, before)):
        if changed := sorted(set(these) - set(others)):
            return f"{verb} {', '.join(changed)}"
    was, now = (list(filter(_POSITIONAL.fullmatch, found)) for found in (before, after))
    if was != now:
        return f"has {' '.join(now)} where the text has {' '.join(was)}, and these are filled in by position"
    was, now = (sorted(filter(_BLOCK.match, found)) for found in (before, after))
    return "drops or adds a tag that opens or closes a block" if was != now else None


def escaping_rule(text: str) -> str | None:
    """What an editor must know if the text looks like a format string."""
    found = placeholders(text)
    if (_DOUBLED_JSON.search(text) or any(regex.fullmatch(_FIELD, each) for each in found)) and _can_format(text):
        return "It is a format string, so write every literal brace doubled, as in a JSON example: {{ and }}."
    if any(regex.match(r"%[^{A-Z]", each) for each in found):
        return "It is a printf template, so write every literal percent sign doubled: %%."
    return None


def _can_format(text: str) -> bool:
    """A text that has JSON in single braces is filled in some other way."""
    try:
        return all(regex.fullmatch(r"[\w.\[\]-]*", field or "") for _, field, _, _ in string.Formatter().parse(text))
    except ValueError:
        return False

"""What a program may make of a literal before it sends it: remove its indentation, strip it, and fill it in."""

import inspect
import itertools
import re
import textwrap
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import regex

from evaltune.spec.files import normalize_newlines
from evaltune.spec.step_templates import between
from evaltune.workflows.source.literal import MARK


class Template(NamedTuple):
    """Fixed `parts`, with what the program fills in between them, each as the literal writes it."""

    parts: tuple[str, ...]
    fields: tuple[str, ...]

    @property
    def size(self) -> int:
        return sum(len("".join(part.split())) for part in self.parts)

    def values_in(self, text: str) -> list[str] | None:
        """What each field holds in `text`, or None if that is no filling of this template."""
        return between(self.parts, text)

    def within_others(self) -> "Template":
        """With an unnamed field for whatever stands before it, and one for whatever follows."""
        before, after = ("",) * bool(self.parts[0]), ("",) * bool(self.parts[-1])
        return Template((*before, *self.parts, *after), (*before, *self.fields, *after))


@dataclass(frozen=True)
class Syntax:
    # Finds a `field`, an `escaped` character, or what would be an `error`.
    pattern: Any
    escape: Callable[[str], str] = str
    # Whether these fields can stand in place of those.
    allows: Callable[[Sequence[str], Sequence[str]], bool] = lambda _new, _old: True

    def read(self, text: str) -> Template | None:
        parts, fields, done = [""], list[str](), 0
        for found in self.pattern.finditer(text):
            parts[-1] += text[done : found.start()]
            done, groups = found.end(), found.groupdict()
            if groups.get("error"):
                return None
            if escaped := groups.get("escaped"):
                parts[-1] += escaped
            elif fields and re.fullmatch(r"[ \t]*|[^\w\s]", parts[-1]):
                # Nothing tells where the first of two such fields ends, so they are one.
                fields[-1] += self.escape(parts[-1]) + found[0]
                parts[-1] = ""
            else:
                fields.append(found[0])
                parts.append("")
        parts[-1] += text[done:]
        return Template(tuple(parts), tuple(fields))

    def write(self, template: Template) -> str:
        pairs = itertools.zip_longest(map(self.escape, template.parts), template.fields, fillvalue="")
        return "".join(itertools.chain.from_iterable(pairs))


def _syntax(pattern: str, *rest: Any) -> Syntax:
    return Syntax(regex.compile(f"{MARK}|{pattern}", regex.DOTALL), *rest)


def _doubling(characters: str) -> Callable[[str], str]:
    return lambda text: re.sub(f"[{characters}]", r"\g<0>\g<0>", text)


def _keeping_order(pattern: str) -> Callable[[Sequence[str], Sequence[str]], bool]:
    return lambda new, old: [*filter(re.compile(pattern).search, new)] == [*filter(re.compile(pattern).search, old)]


_TAG = r"\{%[-+]?\s*"
_JINJA_BLOCK = rf"(?P<block>{_TAG}(?:for|if)\b(?:(?&block)|(?!{_TAG}(?:for|if|endfor|endif)\b).)*+{_TAG}end.*?%\}})"
SYNTAXES = {
    "plain": _syntax("(?!)"),
    "format": _syntax(
        r"(?P<escaped>[{}])(?P=escaped)|\{[\w.\[\]]*(?:![rsa])?(?::(?:[^{}\n]|\{\w*\})*)?\}|(?P<error>[{}])",
        _doubling("{}"),
        _keeping_order(r"\{[!:}]"),
    ),
    "percent": _syntax(
        r"%(?P<escaped>%)|%(?:\(\w+\))?[-#0+]*\d*(?:\.\d+)?[sdirfg]|(?P<error>%)",
        _doubling("%"),
        _keeping_order(r"%[^(%]"),
    ),
    "dollar": _syntax(r"\$(?P<escaped>\$)|\$[A-Za-z_]\w*|\$\{\w+\}|(?P<error>\$)", _doubling("$")),
    "jinja": _syntax(
        r"\{\{ '(?P<escaped>\{)' \}\}|\s*\{\{-.*?\}\}|\{\{(?:(?!\}\}).)*-\}\}\s*|\{\{.*?\}\}|"
        rf"(?:\s*(?=\{{%-))?(?:{_JINJA_BLOCK}|\{{%.*?%\}}|\{{#.*?#\}})(?:(?<=-%\}})\s*|\n?)|(?P<error>\{{[{{%#]|\r)",
        lambda text: re.sub(r"\{(?=[{%#]|\Z)", "{{ '{' }}", text),
    ),
    "mustache": _syntax(r"\{\{\{?\s*[\w.]+\s*\}\}\}?|(?P<error>\\?\{\{)"),
    # Marks for `replace`, which may take only the first of each. They have no escape.
    "marks": _syntax(
        r"\{\{\s*[\w.]+\s*\}\}|\$?\{[A-Za-z_]\w*\}|\$[A-Za-z_]\w*|<<\w+>>|\[\[\w+\]\]|%[A-Z_]+%|__[A-Z_]+__",
        str,
        lambda new, old: sorted(new) == sorted(old),
    ),
}
_NEWLINES: dict[str, Callable[[str], str]] = {"newlines": normalize_newlines}
_BOM: dict[str, Callable[[str], str]] = {"bom": lambda text: text.removeprefix("\ufeff")}
_MARGINS: dict[str, Callable[[str], str]] = {
    "dedent": textwrap.dedent,
    # Once an f-string has put in a value of several lines, `dedent` finds no margin and only empties blank lines.
    "dedent of none": lambda text: (
        re.sub(r"(?m)^[ \t]+$", "", text) if re.search(MARK, text) else textwrap.dedent(text)
    ),
    "cleandoc": inspect.cleandoc,
}
_ENDS: dict[str, Callable[[str], str]] = {
    "strip": str.strip,
    "lstrip": str.lstrip,
    "rstrip": str.rstrip,
    # Jinja drops a template's last line end.
    "chomp": lambda text: text.removesuffix("\n"),
}
_LAYOUTS = _BOM | _NEWLINES | _MARGINS | _ENDS

# How code shows that it may do each of these.
SIGNS = {
    "format": r"\.format(_map)?\(|PromptTemplate|from_?[Tt]emplate|from_?[Mm]essages",
    "percent": r"""[\w)\]] % (\{|dict|locals|vars|kw|args|params|values|fields|context|data)|\bsprintf\(""",
    "dollar": r"substitute\(",
    "jinja": r"(?i:jinja|nunjucks|liquid)|render_template",
    "chomp": r"(?i:jinja)",
    "mustache": r"(?i:mustache|handlebars|chevron)",
    "marks": r"""(\.replace(All)?|\bre\.sub)\(\s*([rf]*["'`/]\\?[{$<\[%_]|[A-Za-z_]\w*+(?!["']))"""
    r"|crewai|google\.adk|agno|omegaconf|hydra|expandvars",
    "dedent": r"dedent|outdent|stripIndent",
    "cleandoc": r"cleandoc|getdoc|__doc__",
    "strip": r"\.(strip|trim)\(|dedent`|outdent|stripIndent|pydantic_ai",
    "lstrip": r"\.(lstrip|trimStart)\(",
    "rstrip": r"\.(rstrip|trimEnd)\(",
}
# A method after which no way to write a text is sure to give that text, such as one that joins its lines.
CHANGE = (
    r"\.(r?split|splitlines|readlines?|lower|upper|title|capitalize|expandtabs|translate|to\w+Case)\("
    r"""|\.replace(All)?\(\s*[/"'`][\s(\[]*\\[snt]"""
)


class Reading(NamedTuple):
    layout: tuple[str, ...]
    syntax: str

    @property
    def operations(self) -> frozenset[str]:
        return frozenset({*(name.split()[0] for name in self.layout), self.syntax} - {"plain"})


READINGS = [
    Reading(tuple(filter(None, layout)), syntax)
    for *layout, syntax in itertools.product(*(["", *each] for each in (_BOM, _NEWLINES, _MARGINS, _ENDS)), SYNTAXES)
]


def read(value: str, readings: Collection[Reading] = READINGS) -> dict[Template | None, list[Reading]]:
    """The templates that the value may be, and the readings that give each."""
    found: dict[Template | None, list[Reading]] = {}
    texts: dict[tuple[str, ...], str] = {(): value}
    templates: dict[tuple[str, str], Template | None] = {}
    for reading in readings:
        for count, name in enumerate(reading.layout, 1):
            if reading.layout[:count] not in texts:
                texts[reading.layout[:count]] = _LAYOUTS[name](texts[reading.layout[: count - 1]])
        if (key := (texts[reading.layout], reading.syntax)) not in templates:
            templates[key] = SYNTAXES[reading.syntax].read(key[0])
        found.setdefault(templates[key], []).append(reading)
    return found


def values_for(new: Template, value: str, readings: Collection[Reading]) -> Iterator[str]:
    """Values that every one of `readings` turns into `new`, laid out like `value` where that can be."""
    if {reading.syntax for reading in readings} == {"dollar"}:
        # Before a letter, `$name` needs its braces.
        pairs = zip(new.fields, new.parts[1:], strict=True)
        fields = (re.sub(r"\$(\w+)$", r"${\1}", field) if re.match(r"\w", part) else field for field, part in pairs)
        new = Template(new.parts, tuple(fields))
    bom, value = "\ufeff" * value.startswith("\ufeff"), value.removeprefix("\ufeff")
    first, last = value[: len(value) - len(value.lstrip())], value[len(value.rstrip()) :]
    margin = min(re.findall(r"\n([ \t]*)\S", value), key=len, default="")
    for syntax in dict.fromkeys(reading.syntax for reading in readings):
        text = SYNTAXES[syntax].write(new)
        indented = re.sub(r"\n(?=[^\n])", "\n" + margin, text)
        for form in (first + indented.strip() + last, margin + indented, first + text + last, text, text + "\n"):
            line_ends = [re.sub(r"\r?\n", "\r\n", form), form] if "\r\n" in value else [form]
            for each in map("".join, itertools.product([bom, ""], line_ends)):
                if list(read(each, readings)) == [new]:
                    yield each

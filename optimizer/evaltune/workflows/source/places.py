"""Finds the literals that a prompt comes from, and writes another prompt into one."""

import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from evaltune.spec.step_templates import filled, variables
from evaltune.workflows.source.files import SourceFile, Sources
from evaltune.workflows.source.literal import Literal
from evaltune.workflows.source.readings import SYNTAXES, Reading, Template, read, values_for

# Private-use characters that stand for a step's variables, so that no fixed text can be taken for one.
_FIRST_VARIABLE, _VARIABLE = 0x10F800, re.compile("[\U0010f800-\U0010fffd]")
_WORD = re.compile(r"\w+")
# A shorter literal could be found inside a prompt by chance.
_SHORTEST_PART = 20


class NotWritableError(Exception):
    """Says why, as the end of a sentence."""


@dataclass(frozen=True)
class Place:
    file: SourceFile
    literal: Literal
    template: Template
    # All that turn the literal into this template.
    readings: list[Reading]
    # Whether the literal gives the whole prompt, and not only a part.
    is_whole: bool

    def __str__(self) -> str:
        return self.file.place(self.literal.start)

    @property
    def framed(self) -> Template:
        """The template of the whole prompt."""
        return self.template if self.is_whole else self.template.within_others()

    def expression(self, field: str) -> str:
        return "".join(self.literal.code.get(character, character) for character in field)


class _Option(NamedTuple):
    file: SourceFile
    literal: Literal
    # The most fixed text first.
    templates: list[tuple[Template, list[Reading]]]


class Finder:
    """Looks for any of the `prompts` that it was made for, and for parts of them."""

    def __init__(self, sources: Sources, prompts: Collection[str]) -> None:
        known = {word for prompt in prompts for word in _WORD.findall(prompt)}
        self._options = []
        for file in sources.near(prompts):
            for literal in file.literals:
                if isinstance(literal.value, str) and _is_near(literal.value, known):
                    found = [(key, value) for key, value in read(literal.value).items() if key and key.size]
                    found.sort(key=lambda each: (-each[0].size, -len("".join(each[0].parts))))
                    self._options.append(_Option(file, literal, found))

    def places(self, prompts: Sequence[str]) -> list[Place]:
        """The literals that every one of `prompts` can come from, the one with the most fixed text first."""
        found = [place for option in self._options if (place := next(_places(option, prompts), None))]
        return sorted(found, key=lambda place: -place.template.size)


def _is_near(value: str, known: set[str]) -> bool:
    # The other words may be the names of fields.
    words = _WORD.findall(re.sub(r"\{%.*?%\}|\{[^{}\n]*\}|[$%]\(?\w+", " ", value))
    return 2 * sum(word in known for word in words) >= len(words)


def _places(option: _Option, prompts: Sequence[str]) -> Iterator[Place]:
    for template, readings in option.templates:
        whole = all(template.values_in(prompt) is not None for prompt in prompts)
        if whole and template.size == option.templates[0][0].size:
            yield Place(option.file, option.literal, template, readings, is_whole=True)
    for template, readings in option.templates:
        for place in (Place(option.file, option.literal, template, readings, whole) for whole in (True, False)):
            is_telling = place.is_whole or template.size >= _SHORTEST_PART
            if is_telling and all(place.framed.values_in(prompt) is not None for prompt in prompts):
                yield place


def marked(text: str, program_text: str) -> str:
    """A step's text with one character for each variable of the program's own."""
    return filled(text, {name: chr(_FIRST_VARIABLE + n) for n, name in enumerate(variables(program_text))})


def fixed_size(text: str) -> int:
    """Of a marked text, as `Template.size` counts."""
    return len("".join(_VARIABLE.sub("", text).split()))


def rewritten(sources: Sources, place: Place, old: str, new: str) -> SourceFile:
    """The file with which the program sends `new` where it sent `old`. Both are marked."""
    template, order = _template_for(place, old, new)
    readings = sources.likely(place.file, place.literal, place.readings, is_whole=place.is_whole)
    if not readings:
        raise NotWritableError(f"the text stands at {place}, but the code changes it on the way or does not use it")
    if not all(SYNTAXES[reading.syntax].allows(*order) for reading in readings):
        raise NotWritableError(f"the program fills in {place} in a fixed order or number, which the new text changes")
    for value in values_for(template, str(place.literal.value), readings):
        if edited := place.file.with_value(place.literal, value):
            return edited
    raise NotWritableError(
        f"the program may strip or fill in the text at {place}, "
        "and no way to write the new one there is sure to be sent as it is"
    )


def _template_for(place: Place, old: str, new: str) -> tuple[Template, tuple[list[str], list[str]]]:
    """What the literal must become. Then its new and old fields, each with what it holds."""
    framed = place.framed
    held = list(zip(framed.fields, framed.values_in(old) or (), strict=True))
    before = held.pop(0)[1] if held and not held[0][0] else ""
    after = held.pop()[1] if held and not held[-1][0] else ""
    elsewhere = NotWritableError(f"the program puts the text together from pieces, and more than {place} must change")
    if not (new.startswith(before) and new[len(before) :].endswith(after)):
        raise elsewhere
    fields = {value: field for field, value in held}
    if "" in fields or any(fields[value] != field for field, value in held):
        raise elsewhere
    pattern = "|".join(map(re.escape, sorted(fields, key=len, reverse=True))) or "(?!)"
    pieces = re.split(f"({pattern})", new[len(before) : len(new) - len(after)])
    parts, values, old_values = pieces[::2], pieces[1::2], [value for _, value in held]
    # A field that holds fixed text, such as a shared preamble, must go on holding just that.
    if any(fixed_size(value) and values.count(value) != old_values.count(value) for value in fields):
        raise elsewhere
    if any(map(_VARIABLE.search, parts)):
        raise elsewhere
    order = [fields[value] + value for value in values], [field + value for field, value in held]
    return Template(tuple(parts), tuple(fields[value] for value in values)), order

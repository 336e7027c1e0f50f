"""Decides which literal sets a step's model or temperature, and whether it may be changed for that step."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from evaltune.workflows.source.files import SourceFile, Sources
from evaltune.workflows.source.literal import Literal
from evaltune.workflows.source.places import NotWritableError, Place

_NAMES = {"model": re.compile("model|llm|deployment", re.I), "temperature": re.compile(r"temp(erature|\b|_)", re.I)}

# What takes a model's name to call it, and what takes one for another reason.
_CLIENT = re.compile("model|llm|chat|agent|openai|anthropic|google|gemini", re.I)
_NO_CLIENT = re.compile(r"encod|token|pric|cost|print|\blog", re.I)


class Setting(NamedTuple):
    """Of one step. A value is None where it is not known."""

    old: Any
    new: Any
    # Where the step's text stands.
    texts: Sequence[Place]


class _Found(NamedTuple):
    file: SourceFile
    literal: Literal
    # The steps whose text is given in the same call, or stands in the same block of keys.
    steps: frozenset[str]

    def __str__(self) -> str:
        return self.file.place(self.literal.start)


def is_set(sources: Sources, key: str, step: str, steps: Mapping[str, Setting], *, by_us: bool) -> bool:
    """Whether the program has the step's new value already."""
    found = _literals(sources, key, steps[step].new)
    return any(by_us or _steps_beside(file, literal, steps) == {step} for file, literal in found)


def write_setting(sources: Sources, key: str, step: str, steps: Mapping[str, Setting]) -> tuple[SourceFile, set[str]]:
    """The changed file, and the steps that it is changed for. Raises `NotWritableError`."""
    old, new, _ = steps[step]
    if old is None:
        raise NotWritableError(f"the agent file does not say which {key} the program sets")
    found = [_Found(file, each, _steps_beside(file, each, steps)) for file, each in _literals(sources, key, old)]

    def possible(name: str) -> list[_Found]:
        own = [each for each in found if name in each.steps]
        return own or [each for each in found if not each.steps] or found

    if not found:
        raise NotWritableError(f"no literal in the project sets the {key} to {old}")
    if len(places := possible(step)) > 1 or step not in (places[0].steps or [step]):
        raise NotWritableError(f"it is not clear which of these sets it: {', '.join(map(str, places[:5]))}")
    (place,) = places
    users = {name for name, other in steps.items() if other.old in (old, None) and place in possible(name)}
    if others := sorted(name for name in users if steps[name].new != new):
        raise NotWritableError(f"the value at {place} may also serve {', '.join(others)}. Give this step its own")
    if place.literal.is_default:
        raise NotWritableError(f"the value at {place} is a default or one of several, so another may be in effect")
    if not (place.steps or _is_for_a_call(sources, place)):
        raise NotWritableError(f"the value stands at {place}, but the code does not show that a model call gets it")
    if not sources.was_read(place.file.path):
        raise NotWritableError(f"the value stands at {place}, but the program was not seen to read that file")
    value = str(place.literal.value).removesuffix(old) + new if key == "model" else new
    if not (edited := place.file.with_value(place.literal, value)):
        raise NotWritableError(f"the new value cannot be written at {place}")
    return edited, users


def _is_for_a_call(sources: Sources, place: _Found) -> bool:
    file, literal, _ = place
    start, end = literal.scopes[0] if literal.scopes else (0, 0)
    if not file.text.endswith(")", start, end):
        return bool(sources.uses(file, literal))
    callee = file.text[start : literal.start].partition("(")[0]
    return bool(literal.key or _CLIENT.search(callee)) and not _NO_CLIENT.search(callee)


def _literals(sources: Sources, key: str, value: Any) -> Iterator[tuple[SourceFile, Literal]]:
    # Frameworks put the provider before a model's name.
    model = re.compile(rf"([\w-]+[:/])?{re.escape(str(value))}")
    for file in sources.files.values():
        if file.language != "text" and (value in file.text if key == "model" else _NAMES[key].search(file.text)):
            for literal in file.literals:
                is_named = _NAMES[key].search(literal.key or literal.variable)
                if key == "model" and model.fullmatch(str(literal.value)):
                    is_argument = literal.scopes and file.text[literal.scopes[0][1] - 1] == ")" and not literal.key
                    if is_named or is_argument:
                        yield file, literal
                elif is_named and literal.value == value:
                    yield file, literal


def _steps_beside(file: SourceFile, literal: Literal, steps: Mapping[str, Setting]) -> frozenset[str]:
    for start, end in literal.scopes:
        names = set(re.findall(r"\w+(?![\w]|\s*[=:])", file.text[start:end]))
        beside = frozenset(
            step
            for step, setting in steps.items()
            for text in setting.texts
            if (text.file.path == file.path and start <= text.literal.start < end) or text.literal.variable in names
        )
        if beside:
            return beside
    return frozenset()

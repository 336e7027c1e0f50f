"""Decides which literal holds a step's text, and whether it may be changed for that step."""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import groupby

from evaltune.workflows.source.files import SourceFile, Sources
from evaltune.workflows.source.literal import has_reserved
from evaltune.workflows.source.places import Finder, NotWritableError, Place, fixed_size, marked, rewritten


class StepTexts:
    """Where the steps' texts stand in the files as they are now."""

    def __init__(self, sources: Sources, texts: Mapping[str, Sequence[str]]) -> None:
        """`texts` has, by step, those that the program may be sending."""
        self._sources, self._texts = sources, texts
        self._finder = Finder(sources, [text for own in texts.values() for text in own])

    def holding(self, text: str) -> list[Place]:
        """The literals that have all of its fixed text."""
        text = marked(text, text)
        return [place for place in self._finder.places([text]) if place.template.size == fixed_size(text)]

    def of_step(self, step: str) -> list[Place]:
        """The literals that have most of its text."""
        return [place for text in self._texts[step] for place in self.holding(text) or self._pieces(text)[:1]]

    def write(self, step: str, old: str, new: str) -> SourceFile:
        """Raises `NotWritableError`."""
        if has_reserved(old + new):
            raise NotWritableError("the text has a private-use character that evaltune needs for itself")
        problems = []
        for _, group in groupby(self.holding(old) or self._pieces(old), lambda place: place.template.size):
            place, *others = group
            if others:
                raise NotWritableError(f"the text stands in more than one place: {_listed([place, *others])}")
            try:
                self._require_own(place, step)
                return rewritten(self._sources, place, marked(old, old), marked(new, old))
            except NotWritableError as problem:
                problems.append(problem)
        raise problems[0] if problems else NotWritableError(self._nowhere(old))

    def _pieces(self, text: str) -> list[Place]:
        """For a text that is put together: literals that make it up, have half of it, or join others by name."""
        text = marked(text, text)
        found = self._finder.places([text])
        if 0.9 * fixed_size(text) <= sum(place.template.size for place in found) <= fixed_size(text):
            return found
        names = {place.literal.variable for place in found} - {""}

        def joins_them(place: Place) -> bool:
            held = zip(place.template.fields, place.template.values_in(text) or (), strict=True)
            return all(_names(place.expression(field)) & names for field, value in held if fixed_size(value))

        return [p for p in found if 2 * p.template.size >= fixed_size(text) or (p.is_whole and joins_them(p))]

    def _require_own(self, place: Place, step: str) -> None:
        if sharer := next(self._sharers(place, step), None):
            raise NotWritableError(f"the text at {place} is also part of {sharer}, for which nothing was proved")
        if not self._sources.was_read(place.file.path):
            raise NotWritableError(f"the text stands at {place}, but the program was not seen to read that file")

    def _sharers(self, place: Place, step: str) -> Iterator[str]:
        name = place.literal.variable
        for other, texts in self._texts.items():
            for text in texts if other != step else ():
                # A step that has a copy of its own does not use this one.
                found = self.holding(text) or self._finder.places([marked(text, text)])
                if any(each.literal is place.literal or _is_put_into(name, each) for each in found):
                    yield f"the step {other}"
        # A constant may also go into a prompt that no case has reached.
        files = [file for file in self._sources.files.values() if name.isupper() and name in file.text]
        users = [
            file.place(literal.start)
            for file in files
            for literal in file.literals
            if any(name in _names(source) for source in literal.code.values())
        ]
        if len(users) > (0 if place.is_whole else 1):
            yield f"the text at {users[-1]}"

    def _nowhere(self, text: str) -> str:
        line = max(re.split(r"\n|\{\{\w+\}\}", text), key=len).strip()[:60]
        found = [file.place(file.text.index(line)) for file in self._sources.files.values() if line in file.text]
        if not found:
            return "the text stands in no string literal or file of the project"
        return f"the text is no single string literal or file. Part of it stands at {_listed(found)}"


def _names(expression: str) -> set[str]:
    return set(re.findall(r"\w+", expression))


def _is_put_into(name: str, place: Place) -> bool:
    return any(name in _names(source) for source in place.literal.code.values()) and (
        name != place.literal.variable or name.isupper()
    )


def _listed(places: Collection[object]) -> str:
    return ", ".join(map(str, [*places][:5])) + ", …" * (len(places) > 5)

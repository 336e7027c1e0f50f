"""The template that some prompts share, from those prompts alone."""

import re
from collections.abc import Iterator, Sequence
from datetime import datetime, timedelta
from difflib import SequenceMatcher
from typing import NamedTuple

from evaltune.spec.redactor import MASK
from evaltune.workflows.source.readings import Template

# Stands in a prompt for a part that is known to vary.
_GAP = "\U0010ffff"
_TOKEN = re.compile(rf"{_GAP}|\w+|[^\S\n]+|.", re.DOTALL)
_WORD = re.compile(r"\w+")
# Runs of this many tokens are compared, since single words and spaces recur all over a long text.
_RUN = 4
# Between two varying parts, fewer words than this may agree by chance.
_SURE_WORDS = 6
# The most words by which varying parts are taken to begin or end alike by chance.
_CHANCE_WORDS = 4
_LABEL = re.compile(r"(?:\n|[.!?] )\s*(?:[^\W\d][\w ]{0,40}:\s|#+ \w|</?\w+>)|</\w+>")
_BOUNDARY = re.compile(r"""\n|[:.!?] |[>"`]""")
_MONTH = "(?:Jan|Feb|Mar|Apr|May|Jun|Jul|Aug|Sep|Oct|Nov|Dec)[a-z]*"
_WEEKDAY = r"(?:Mon|Tue|Wed|Thu|Fri|Sat|Sun)[a-z]*"
_TIME = r"\d{1,2}:(?P<minute>\d\d)(?::\d\d(?:\.\d+)?)?(?:\s?[AaPp][Mm])?(?:Z|\s?[-+]\d\d:?\d\d)?"
_DATE = re.compile(
    rf"\b(?:{_WEEKDAY},? )?(?:\d{{1,4}}[-/.年]\d{{1,2}}[-/.月]\d{{1,4}}日?"
    rf"|{_MONTH}\.? +\d{{1,2}}(?:st|nd|rd|th)?(?:,? \d{{4}})?"
    rf"|\d{{1,2}}(?:st|nd|rd|th|\.)? {_MONTH}(?:,? \d{{4}})?|{_MONTH} \d{{4}})(?:(?:T|,? (?:at )?){_TIME})?(?!\d)"
)
_UNIQUE = re.compile(rf"\b[0-9a-f]{{8}}(?:-[0-9a-f]{{4}}){{3}}-[0-9a-f]{{12}}\b|{re.escape(MASK)}")


class Sample(NamedTuple):
    text: str
    # The number of the case that it was sent for.
    case: int
    # What may stand in it that belongs to that case: its inputs, and the replies that came before.
    own: tuple[str, ...] = ()


def words(text: str) -> int:
    """A script that has no spaces counts a word for two characters."""
    return sum(max(1, sum(c >= "\u2e80" for c in word) // 2) for word in _WORD.findall(text))


def fixed_words(template: Template) -> int:
    return sum(map(words, template.parts))


def is_time(text: str) -> bool:
    return _without_now(text) == _GAP


def shared_template(samples: Sequence[Sample]) -> Template:
    """Every sample matches it. Its fields have no names."""
    first, *others = dict.fromkeys(_with_gaps(sample, samples) for sample in samples)
    common = _TOKEN.findall(first)
    for other in others:
        common = list(_common(common, _TOKEN.findall(other)))
    parts = re.split(f"{_GAP}+", "".join(common))
    if len(parts) > 1:
        known = {part for text in (first, *others) for part in text.split(_GAP)[1:-1]}

        def sure(parts: list[str]) -> list[str]:
            inner = (part for part in parts[1:-1] if (part in known and words(part)) or _is_sure(part, samples))
            return [parts[0], *inner, parts[-1]]

        parts = sure(_trimmed(sure(parts), samples))
    return Template(tuple(parts), ("",) * (len(parts) - 1))


def _with_gaps(sample: Sample, samples: Sequence[Sample]) -> str:
    text = sample.text
    # An input that stands in a prompt which other cases get too is one of its examples.
    if not any(other.text == text and other.case != sample.case for other in samples):
        for own in sorted(filter(None, map(str.strip, sample.own)), key=len, reverse=True):
            found = re.compile(rf"(?<![A-Za-z0-9]){re.escape(own)}(?![A-Za-z0-9])")
            # A word or two may also be part of the fixed text.
            if words(own) > 2 or not any(own in other.text for other in samples if other.case != sample.case):
                text = found.sub(_GAP, text)
    return _UNIQUE.sub(_GAP, _without_now(text))


def _without_now(text: str) -> str:
    """Today's date is the same in every sample, and another tomorrow."""
    now = datetime.now()
    days = [now + timedelta(days=shift) for shift in (-1, 0, 1)]

    def is_today(date: str) -> bool:
        date = re.sub(_TIME, "", date)
        numbers = sorted(map(int, re.findall(r"\d+", date)))
        for day in days:
            month = [] if f"{day:%b}" in date else [day.month]
            forms = [day.day, day.year], [day.day, day.year % 100], [day.day], [day.year]
            if any(numbers == sorted(form + month) for form in forms):
                return True
        return False

    def is_now(minute: str) -> bool:
        # In any time zone, and for a program that has run a few minutes.
        return (now.minute - int(minute)) % 30 <= 5 and minute not in ("00", "30")

    text = _DATE.sub(lambda found: _GAP if is_today(found[0]) else found[0], text)
    text = re.sub(rf"(?i:(?<=today is )|(?<=today: )|(?<=it is )){_WEEKDAY}\b", _GAP, text)
    clock = rf"(?i:\b(now|time|it is)\b\D{{0,12}})?\b{_TIME}"

    def without_time(found: re.Match[str]) -> str:
        digits = next(at for at, character in enumerate(found[0]) if character.isdigit())
        return found[0][:digits] + _GAP if found[1] or is_now(found["minute"]) else found[0]

    return re.sub(clock, without_time, text)


def _common(a: list[str], b: list[str]) -> Iterator[str]:
    """The tokens that both have in order, with a gap wherever they differ."""
    shortest = min(len(a), len(b))
    head = next((n for n in range(shortest) if a[n] != b[n]), shortest)
    tail = next((n for n in range(shortest - head) if a[-1 - n] != b[-1 - n]), shortest - head)
    yield from a[:head]
    if a != b:
        own, other = a[head : len(a) - tail], b[head : len(b) - tail]
        runs, other_runs = ([*zip(*(each[n:] for n in range(_RUN)), strict=False)] for each in (own, other))
        done = other_done = 0
        for start, other_start, size in SequenceMatcher(None, runs, other_runs).get_matching_blocks()[:-1]:
            # Neighbouring runs share tokens.
            overlap = max(0, done - start, other_done - other_start)
            done, other_done = start + size + _RUN - 1, other_start + size + _RUN - 1
            yield _GAP
            yield from own[start + overlap : done]
        yield _GAP
    yield from a[len(a) - tail :]


def _is_sure(part: str, samples: Sequence[Sample]) -> bool:
    """What recurs inside one prompt is the frame of a list, whose length may vary."""
    is_single = all(sample.text.count(part.strip()) == 1 for sample in samples)
    return is_single and (words(part) >= _SURE_WORDS or bool(_LABEL.search(part)))


def _trimmed(parts: list[str], samples: Sequence[Sample]) -> list[str]:
    """Passages often begin with the same word and end with the same full stop. That is theirs, and not fixed."""
    template = Template(tuple(parts), ("",) * (len(parts) - 1))
    columns = zip(*(template.values_in(sample.text) or () for sample in samples), strict=False)
    for number, values in enumerate(columns):
        is_own = all(value.strip() in map(str.strip, sample.own) for value, sample in zip(values, samples, strict=True))
        if is_own or max(map(words, values)) <= _CHANCE_WORDS or all(map(is_time, values)):
            continue
        before, after = parts[number], parts[number + 1]
        ends = [found.end() for found in _BOUNDARY.finditer(before)]
        line = before.rfind("\n") + 1
        for end in [line] * (line > 0 and not _LABEL.match(before, line - 1)) + ends[-1:]:
            if words(before[end:]) <= _CHANCE_WORDS and words(before[:end]):
                parts[number] = before[:end]
                break
        start = after.find("\n") if "\n" in after else len(after) if number + 2 == len(parts) else 0
        if words(after[:start]) <= _CHANCE_WORDS and not re.search(r"[.!?] \w|</", after[:start]):
            parts[number + 1] = after[start:]
    return parts

"""Turns the model calls that were seen into named steps with templates."""

import keyword
import math
import re
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from itertools import count, groupby
from typing import NamedTuple

from evaltune.spec.step_templates import fixed_parts, values_in, variables
from evaltune.spec.variables import MEANINGFUL_KEYS
from evaltune.spec.yaml_file import FREE_FORM_KEYS
from evaltune.spec.yaml_tree import TEXT_KEYS
from evaltune.workflows.discovery.grouping import grouped
from evaltune.workflows.discovery.samples import Sample, fixed_words, is_time, shared_template, words
from evaltune.workflows.source.files import Sources
from evaltune.workflows.source.places import Finder, Place
from evaltune.workflows.source.readings import Template

# A literal with fewer fixed words, such as f"{a}: {b}", fits any prompt.
_FEWEST_WORDS = 2
_VAGUE = re.compile(
    "sys(tem)?|prompts?|instructions?|template|tmpl|text|content|messages?|msg|agent|developer|user"
    "|main|answer|run|build|make|get|the|self|str|json|dumps|join|strip|init|call|chat|chain|llm|res(p|ponse|ult)?"
    "|completion|stream|chunks|out(put)?"
)
_FILLER = re.compile("your?|are|an?|the|is|to|of|in|this|that|and|for|with|will|please|helpful|assistant|ai")
# A message with less fixed text is only a frame for its input.
_LONG_CHARS = 100
_LONGEST_NAME, _SAMPLES_OF_A_CASE = 30, 12
# What stands under a key of these names is read in a way of its own.
_RESERVED = MEANINGFUL_KEYS | FREE_FORM_KEYS | TEXT_KEYS | {"endpoint", "url"}


class SeenCall(NamedTuple):
    # Each system text. With none, the first message.
    prompts: Sequence[Sample]
    model: str
    temperature: float | None
    # The first message, beside a system prompt.
    message: Sample | None = None


@dataclass(frozen=True)
class FoundStep:
    name: str
    instructions: str
    calls: Sequence[SeenCall]
    # Where its text stands, if that was found.
    place: str | None

    @property
    def cases(self) -> int:
        return len({call.prompts[0].case for call in self.calls})


class _Draft(NamedTuple):
    template: Template
    samples: Sequence[Sample]
    place: Place | None


def find_steps(calls: Sequence[SeenCall], sources: Sources) -> list[FoundStep]:
    """In the order of their first calls. A call whose prompt has no fixed text belongs to none."""
    calls = _with_message_templates(calls, sources)
    prompts = dict.fromkeys(sample for call in calls for sample in call.prompts)
    left = [sample for sample in prompts if sample.text.strip() not in ("", *map(str.strip, sample.own))]
    finder, samples, texts = Finder(sources, {sample.text for sample in left}), list[Sample](), dict[str, _Draft]()
    # A loop can make hundreds of calls, and comparing them all would take long. A few mostly explain the rest.
    while left:
        for _, group in groupby(left, lambda sample: sample.case):
            own = list(group)
            samples += own[:: math.ceil(len(own) / _SAMPLES_OF_A_CASE)]
        samples.sort(key=list(prompts).index)
        texts = _templates(samples, finder)
        left = [s for s in left if s not in samples and all(values_in(s.text, text) is None for text in texts)]
    steps: list[FoundStep] = []
    for text, its_calls in _calls_by_step(calls, texts).items():
        place = texts[text].place
        name = next(_step_names(texts[text]))
        name = _free(f"{name}_step" if name in _RESERVED else name, [step.name for step in steps])
        steps.append(FoundStep(name, text, its_calls, str(place) if place else None))
    return steps


def _with_message_templates(calls: Sequence[SeenCall], sources: Sources) -> list[SeenCall]:
    """Many programs have a line such as "You are a helpful assistant.", and their real prompt in the message."""
    messages = {call.message.text for call in calls if call.message}
    finder = Finder(sources, messages)
    origins = {text: place for text in messages if (place := _origin(finder, [text]))}

    def origin(call: SeenCall) -> Place | None:
        return origins.get(call.message.text) if call.message else None

    def outweighs(place: Place, call: SeenCall) -> bool:
        system = " ".join(prompt.text for prompt in call.prompts).lower()
        says_nothing = all(map(_FILLER.fullmatch, re.findall(r"\w+", system)))
        return len("".join(place.template.parts)) > (len(system) if says_nothing else max(_LONG_CHARS, 2 * len(system)))

    minor = {place.literal for call in calls if (place := origin(call)) and not outweighs(place, call)}
    return [
        call._replace(prompts=[call.message])
        if call.message and (place := origin(call)) and place.literal not in minor
        else call
        for call in calls
    ]


def _templates(samples: Sequence[Sample], finder: Finder) -> dict[str, _Draft]:
    origins = {text: place.literal for text in {s.text for s in samples} if (place := _origin(finder, [text]))}
    groups = grouped(samples, origins)
    drafts = [
        _draft(group, finder, [s.text for other in groups if other is not group for s in other]) for group in groups
    ]
    # Two steps that one function builds differ in what it is given.
    counts = Counter(draft.template.parts for draft in drafts)
    drafts = [
        d if counts[d.template.parts] == 1 else _Draft(shared_template(d.samples), d.samples, None) for d in drafts
    ]
    return {text: draft for draft in drafts if words("".join(fixed_parts(text := _written(draft))))}


def _origin(finder: Finder, texts: Sequence[str]) -> Place | None:
    found = (place for place in finder.places(texts) if place.is_whole)
    return next((p for p in found if fixed_words(p.template) >= _FEWEST_WORDS or not p.template.fields), None)


def _draft(samples: Sequence[Sample], finder: Finder, others: Sequence[str], depth: int = 0) -> _Draft:
    """`others` are the prompts of the other steps."""
    texts, is_single = [sample.text for sample in samples], len({sample.case for sample in samples}) == 1
    if not (place := _origin(finder, texts)):
        template, place = shared_template(samples), next(iter(finder.places(texts)), None)
        # One case cannot show what varies. A literal shows at least what does not.
        return _Draft(_named(place) if place and is_single else template, samples, place)
    template = _named(place)
    rows = [template.values_in(text) or () for text in texts]
    for number, values in enumerate(zip(*rows, strict=True) if depth < 3 else ()):
        held = [sample._replace(text=value) for sample, value in zip(samples, values, strict=True)]
        inner = _draft(held, finder, others, depth + 1)
        # The main text may be put into a frame, as in f"{SYSTEM}\n\nContext: {passages}".
        is_named = inner.place and inner.place.literal.variable.lower() == template.fields[number]
        is_shared = any(max(inner.template.parts, key=len) in other for other in others)
        if inner.template.size > template.size and not is_shared and (is_named or not is_single):
            return _Draft(_spliced(template, number, inner.template), samples, inner.place or place)
    return _Draft(template, samples, place)


def _named(place: Place) -> Template:
    def name(field: str) -> str:
        if block := re.search(r"\{%[-+]?\s*(?:for\s.*?\sin|if(?:\s+not)?)\s+([A-Za-z_]\w*)", field):
            return block[1].lower()
        code = re.sub(r"![rsa]|:[^:]*$|^%[^(]*$|(?<=\))[a-z]$", "", place.expression(field))
        found = re.findall(r"[A-Za-z_]\w*", re.sub(r"\.\w+\(", "(", code))
        found = [word for word in found if not _VAGUE.fullmatch(word) and not keyword.iskeyword(word)] or found
        return str(found[-1]).lower() if found else ""

    return Template(place.framed.parts, tuple(map(name, place.framed.fields)))


def _spliced(outer: Template, number: int, inner: Template) -> Template:
    middle = list(inner.parts)
    middle[0] = outer.parts[number] + middle[0]
    middle[-1] += outer.parts[number + 1]
    fields = *outer.fields[:number], *inner.fields, *outer.fields[number + 1 :]
    return Template((*outer.parts[:number], *middle, *outer.parts[number + 2 :]), fields)


def _written(draft: _Draft) -> str:
    """With `{{name}}` for each field. Every sample matches it."""
    parts, rows = draft.template.parts, [draft.template.values_in(sample.text) or () for sample in draft.samples]
    # The program's own `{{name}}`, if it sends one, reads as a variable too.
    taken = [name for part in parts for name in variables(part)]
    names: dict[tuple[str, tuple[str, ...]], str] = {}
    text = parts[0]
    for (number, field), part in zip(enumerate(draft.template.fields), parts[1:], strict=True):
        values = tuple(row[number] for row in rows if row)
        # Two fields share a name only if the source shows that they are one.
        key = field or str(number), values
        if key not in names:
            guess = field or _guessed_name(parts[number], values, draft.samples)
            names[key] = _free(guess, [*taken, *names.values()])
        text += f"{{{{{names[key]}}}}}{part}"
    if all(values_in(sample.text, text) is not None for sample in draft.samples):
        return text
    # Variables that share a name must hold the same, which a doubtful boundary between them can prevent.
    first, *rest = fixed_parts(text)
    pairs = enumerate(zip(variables(text), rest, strict=True), 1)
    return first + "".join(f"{{{{{name}_{number}}}}}{part}" for number, (name, part) in pairs)


def _guessed_name(before: str, values: Sequence[str], samples: Sequence[Sample]) -> str:
    if all(map(is_time, values)):
        return "now"
    if all(sample.own[:1] == (value,) for value, sample in zip(values, samples, strict=False)):
        return "input"
    label = re.search(r"([A-Za-z]{3,20})(?: is)?(?::|>|\n)\s*$", before[-40:])
    return label[1].lower() if label else "value"


def _calls_by_step(calls: Sequence[SeenCall], texts: Collection[str]) -> dict[str, list[SeenCall]]:
    """A call has one step. Of its several system texts, that is the longest which other steps do not send too."""

    def size(text: str) -> int:
        return len("".join(fixed_parts(text)))

    def best(prompts: Sequence[Sample], among: Collection[str]) -> str | None:
        found = (text for text in among if any(values_in(prompt.text, text) is not None for prompt in prompts))
        return max(found, key=size, default=None)

    kinds = {frozenset(filter(None, (best([prompt], texts) for prompt in call.prompts))) for call in calls}
    shared = Counter(text for kind in kinds for text in kind)
    chosen = {min(sorted(kind), key=lambda text: (shared[text], -size(text))) for kind in kinds if kind}
    found: dict[str, list[SeenCall]] = {}
    for call in calls:
        if text := best(call.prompts, sorted(chosen)):
            found.setdefault(text, []).append(call)
    return found


def _step_names(draft: _Draft) -> Iterator[str]:
    """From the source if it has a telling name, and else from the text's first words."""
    names = []
    if place := draft.place:
        literal = place.literal
        names = [literal.variable, *reversed(literal.key.split(".")), *literal.context]
    for name in names:
        pieces = re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|\d+", name)
        telling = "_".join(word.lower() for word in pieces if not _VAGUE.fullmatch(word.lower()))
        if len(telling) > 1 and telling[0].isalpha():
            yield telling[:_LONGEST_NAME]
    pieces = re.findall(r"\b[a-z]+\b", " ".join(draft.template.parts).lower())
    yield "_".join([word for word in pieces if not _FILLER.fullmatch(word)][:2])[:_LONGEST_NAME] or "step"


def _free(name: str, taken: Collection[str]) -> str:
    forms = (f"{name}_{number}" if number > 1 else name for number in count(1))
    return next(form for form in forms if form not in taken)

"""An agent's texts and the model calls of its cases, as the Critic sees them. No long passage is shown twice."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from evaltune.agents.answer import Step
from evaltune.metrics.scored import Scored, steps_of
from evaltune.spec.step_templates import values_in

_STEP_TEXT = re.compile(r"steps\.([^.]+)\.instructions")
_SENTENCE = re.compile(r".*?(?:[.!?。]\s+|\n+|\Z)", re.DOTALL)
# A reference to a shorter passage would save nothing.
_SHORTEST_REPEAT = 24
# Of a long tool loop, the start and the end are shown.
_FIRST_STEPS, _LAST_STEPS = 3, 5


def sentences(text: str) -> list[str]:
    """Each with the space that follows it. A line break ends one too."""
    return list(filter(None, _SENTENCE.findall(text)))


def step_of(path: str) -> str | None:
    """The name of the step whose prompt this is, if it is one."""
    return found[1] if (found := _STEP_TEXT.fullmatch(path)) else None


def text_path(step: str) -> str:
    return f"steps.{step}.instructions"


def calls_with(path: str, text: str, scored: Scored) -> list[Step]:
    """The recorded calls that were sent this text."""
    if name := step_of(path):
        return [step for step in steps_of(scored) if step.name == name]
    return [step for step in steps_of(scored) if text.strip() and text.strip() in step.prompt + step.input]


def describe_step_costs(scores: Sequence[Scored]) -> list[str]:
    by_name: dict[str, list[Step]] = defaultdict(list)
    for step in (step for scored in scores for step in steps_of(scored)):
        by_name[step.name or "(unnamed)"].append(step)
    count = len(scores)
    return [
        f"Step {name}: {len(steps) / count:.1f} calls, {sum(step.tokens for step in steps) / count:.0f} tokens, "
        f"${sum(step.usd for step in steps) / count:.6f} and "
        f"{1000 * sum(step.seconds for step in steps) / count:.0f} ms a case."
        for name, steps in by_name.items()
    ]


class Traces:
    """Describes the steps of the cases of one prompt, in the order in which they are shown."""

    def __init__(self, texts: Mapping[str, str]) -> None:
        """`texts` are those that the prompt shows above the cases, by path."""
        self._texts = texts
        self._shown = {sentence.strip() for text in texts.values() for sentence in sentences(text)}

    def fields(self, steps: Sequence[Step], case_input: str) -> Iterator[tuple[str, str]]:
        earlier = {case_input: "[the case's input]"}
        left_out = range(_FIRST_STEPS, len(steps) - _LAST_STEPS)
        for index, step in enumerate(steps):
            if index in left_out:
                if index == left_out.start:
                    yield f"steps {index + 1} to {left_out.stop}", "left out"
                continue
            label = f"step {index + 1}"
            yield label, f"{step.name or 'unnamed'}, on {step.model}"
            for part, text in self._parts(step):
                if text:
                    yield f"{label} {part}", _with_references(text, earlier)
                    earlier.setdefault(text, f"[{label} {part}]")

    def _parts(self, step: Step) -> Iterator[tuple[str, str]]:
        template = self._texts.get(text_path(step.name)) if step.name else None
        if template and (values := values_in(step.prompt, template)) is not None:
            yield from ((f"{{{{{name}}}}}", value) for name, value in values.items())
        else:
            yield "prompt", self._new_sentences(step.prompt)
        yield "input", step.input
        yield "called", ", ".join(step.tool_calls)
        yield "reply", step.reply
        yield "error", step.error or ""

    def _new_sentences(self, prompt: str) -> str:
        prompt = _with_references(prompt, {text: f"[the text `{path}`]" for path, text in self._texts.items()})
        parts: list[str] = []
        for sentence in sentences(prompt):
            follows_repeat = parts[-1:] == ["[as above] "]
            if sentence.strip() not in self._shown or (len(sentence) < _SHORTEST_REPEAT and not follows_repeat):
                parts.append(sentence)
            elif not follows_repeat:
                parts.append("[as above] ")
            self._shown.add(sentence.strip())
        return "".join(parts).strip()


def _with_references(text: str, references: Mapping[str, str]) -> str:
    for passage in sorted(references, key=len, reverse=True):
        if len(passage) >= _SHORTEST_REPEAT:
            text = text.replace(passage, references[passage])
    return text

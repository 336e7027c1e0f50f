"""Finds the step that a request belongs to, and puts a candidate's settings for that step in."""

from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from evaltune.models.wire.wire_format import SYSTEM_ROLES, Body, Text, WireFormat
from evaltune.spec.paths import with_value
from evaltune.spec.step_templates import filled, fixed_parts, values_in

# By name: the texts that it `matches`, and its `instructions`, `model` and `temperature`, or None for these two.
Steps = Mapping[str, Mapping[str, Any]]

_SHINGLE_CHARS = 6
_CHARS_COMPARED = 50_000


class StepRequest(NamedTuple):
    step: str | None
    path: str
    body: Body
    # The text that defines the step, as it is sent.
    prompt: Text | None


def with_settings(wire: WireFormat, path: str, body: Body, steps: Steps, continued: str | None = None) -> StepRequest:
    """`continued` is the step of the conversation that the request goes on with, whose prompt the provider holds."""
    prompts = wire.prompts(body)
    matches = [
        (len("".join(fixed_parts(template))), name, prompt, values)
        for name, step in steps.items()
        for template in step["matches"]
        for prompt in prompts
        if (values := values_in(prompt.text, template)) is not None
    ]
    prompt: Text | None
    if matches:
        _, name, prompt, values = max(matches, key=lambda match: match[0])
        prompt = prompt._replace(text=filled(steps[name]["instructions"], values))
        body = with_value(body, prompt.at or (), prompt.text)
    elif continued and not any(text.role in SYSTEM_ROLES for text in prompts):
        name, prompt = continued, None
    else:
        return StepRequest(None, path, body, prompts[0] if prompts else None)
    step = steps[name]
    if step["temperature"] is not None:
        body = with_value(body, wire.temperature_at(body), step["temperature"])
    if step["model"] not in (None, wire.model(path, body)):
        path, body = wire.with_model(path, body, step["model"])
    return StepRequest(name, path, body, prompt)


def nearest_step(prompts: Sequence[Text], steps: Steps) -> tuple[str, float] | None:
    """For a request that matches none: the step of whose fixed text a prompt holds the most, and that share."""
    shares = []
    for name, step in steps.items():
        parts = fixed_parts(step["matches"][0])
        fixed = frozenset[str]().union(*map(_shingles, parts))
        for own in (_shingles(prompt.text) for prompt in prompts):
            # A short prompt with no varying part is not like a long one that happens to hold its words.
            size = len(fixed) if len(parts) > 1 else max(len(fixed), len(own) // 2)
            shares.append((name, len(fixed & own) / max(1, size)))
    return max(shares, key=lambda item: item[1], default=None)


@lru_cache(maxsize=64)
def _shingles(text: str) -> frozenset[str]:
    return frozenset(
        text[at : at + _SHINGLE_CHARS] for at in range(min(len(text), _CHARS_COMPARED) - _SHINGLE_CHARS + 1)
    )

"""Stops a run when the program no longer sends a prompt that the agent file has under `steps`."""

from collections.abc import Mapping
from itertools import takewhile
from typing import Any

from evaltune.agents.targets.pricing import recorded_calls
from evaltune.errors import InputError
from evaltune.spec.agent_file import AgentFile
from evaltune.spec.step_templates import fixed_parts

# The share of a step's fixed text that another prompt must hold to be that step's, edited. The second holds while
# the step itself has never been seen.
_ALIKE, _ALIKE_IF_NEVER_SEEN = 0.8, 0.5
# After so many answers with a prompt that matches no step, a step that was never seen has been replaced.
_ANSWERS_IF_NONE_SEEN, _ANSWERS = 3, 24
_CHARS_SHOWN = 70


class StepCheck:
    """Of one agent file's target, on the driver."""

    def __init__(self, file: AgentFile) -> None:
        self._file, self._steps = file, file.spec.steps
        self._never_seen = set(self._steps)
        self._answers_with_others: set[str] = set()

    def answered(self, value: Mapping[str, Any]) -> None:
        calls = recorded_calls(value) if self._steps else ()
        self._never_seen -= {call["name"] for call in calls}
        for call in (call for call in calls if call.get("nearest")):
            name, share = call["nearest"]
            if share >= (_ALIKE_IF_NEVER_SEEN if name in self._never_seen else _ALIKE):
                raise self._mismatch(name, call["prompt"])
            if self._never_seen:
                self._answers_with_others.add(calls[0].get("key", ""))
                enough = _ANSWERS_IF_NONE_SEEN if len(self._never_seen) == len(self._steps) else _ANSWERS
                if len(self._answers_with_others) >= min(enough, len(self._file.cases_read) or enough):
                    raise self._mismatch(name if name in self._never_seen else min(self._never_seen), call["prompt"])

    def replaced_models(self, value: Mapping[str, Any]) -> dict[str, str]:
        """By step, a warning where the file's model replaced the program's, which may have changed since."""
        warnings = {}
        for call in (call for call in recorded_calls(value) if "own_model" in call):
            if call["model"] == self._steps[call["name"]].model:
                key = f"steps.{call['name']}.model"
                warnings[key] = (
                    f"Your program asks for {call['own_model'][:_CHARS_SHOWN]}, and {key} sent those calls to "
                    f"{call['model']}. To measure the program's own model, write it there or delete that line."
                )
        return warnings

    def _mismatch(self, name: str, prompt: str) -> InputError:
        expected, sent = _first_difference(self._steps[name].program_texts[0], prompt)
        return InputError(
            f"{self._file.source}: steps.{name}: the program's prompt no longer matches this step.\n"
            f"  The agent file has: {expected!r}\n"
            f"  The program sends:  {sent!r}\n"
            "If the prompt was edited, copy it into the step, or run `evaltune init --discover` for a new folder. If "
            "this part varies, write {{a_name}} in its place. If it is another step, add it under `steps`."
        )


def _first_difference(template: str, prompt: str) -> tuple[str, str]:
    """Both texts around the place where they part."""
    start, parts = 0, fixed_parts(template)
    for number, part in enumerate(parts):
        found = prompt.find(part, start) if number else 0 if prompt.startswith(part) else -1
        if found < 0 or number == len(parts) - 1:
            break
        start = found + len(part)
    if number:
        start = max(start, prompt.find(part[:20], start))
    same = sum(1 for _ in takewhile(bool, map(str.__eq__, part, prompt[start:])))
    skipped = max(0, same - _CHARS_SHOWN // 3)
    return part[skipped:][:_CHARS_SHOWN], prompt[start + skipped :][:_CHARS_SHOWN]

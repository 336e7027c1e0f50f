"""Finds a ground truth that no answer in the agent's `response_format` can match, before anything is spent."""

from collections.abc import Iterator, Mapping
from typing import Any

from evaltune.agents.response_format import first_error, validator
from evaltune.metrics.exact import ExactMetric
from evaltune.metrics.response_path import may_be_absent, steps_of
from evaltune.models.json_text import NOT_JSON, as_answer, read_json
from evaltune.models.schemas import is_object

# Validation is slow, and a million different ground truths must still load quickly.
_MOST_VALIDATED = 20_000
_SHOWN_CHARS = 200


class Reachability:
    def __init__(self, metric: ExactMetric, schema: Mapping[str, Any]) -> None:
        self._metric, self._spec, self._schema = metric, metric.spec, schema
        self._field, self._optional = self._narrowed()
        self._choices = self._choices_of(self._field)
        self._checked: set[str] = set()
        # An answer may differ from the truth in whatever the metric ignores.
        keywords: dict[str, Any] = {"enum": self._enum, "const": lambda v, one, *rest: self._enum(v, [one], *rest)}
        if self._spec.case_insensitive or self._spec.strip_punctuation or self._spec.metric == "numeric":
            keywords |= dict.fromkeys(("pattern", "minLength", "maxLength"), lambda *_: ())
        self._validator = validator(schema, keywords).evolve(schema=self._field)

    def problem(self, expected: str) -> str | None:
        if expected in self._checked or len(self._checked) >= _MOST_VALIDATED:
            return None
        self._checked.add(expected)
        if not (reason := self._reason(expected)):
            return None
        what = "is scored by the pattern" if self._spec.pattern else "has ground_truth"
        return f"{what} {expected[:60]!r}, which no answer in response_format can match: {reason}"

    def _reason(self, expected: str) -> str | None:
        path = self._spec.response_path
        if self._field is False:
            return f"it has no {path}. Correct response_path"
        if path and may_be_absent(expected) and (self._optional or self._validator.is_valid(None)):
            return None
        if self._choices is not None:
            if any(self._metric.accepts(choice, expected) for choice in self._choices):
                return None
            near = self._spec.metric != "numeric" and expected.strip().casefold() in map(str.casefold, self._choices)
            fix = "Correct one of them" + (", or set `case_insensitive: true`" if near else "")
            return f"it allows only {', '.join(self._choices)[:_SHOWN_CHARS]}. {fix}"
        # A field that holds a string arrives bare, so 42 may be either.
        values = [value for text in self._metric.right_answers(expected) for value in (read_json(text), text)]
        problems = [first_error(self._validator, value) for value in values if value is not NOT_JSON]
        if not problems or not all(problems):
            return None
        whole = not path and is_object(self._schema)
        return f"{problems[0]}. Correct one of them" + (", or score one field with `response_path`" if whole else "")

    def _enum(self, _: Any, choices: list[Any], value: Any, __: Any) -> Iterator[Exception]:
        from jsonschema import ValidationError

        if not any(self._metric.accepts(as_answer(choice), as_answer(value)) for choice in choices):
            yield ValidationError(f"{value!r} is not one of {choices!r}")

    def _narrowed(self) -> tuple[Any, bool]:
        """The schema at `response_path`, and whether an answer may lack it. True allows anything, False nothing."""
        part: Any = self._schema
        optional = False
        for step in steps_of(self._spec.response_path or ""):
            part = self._resolved(part)
            if not isinstance(part, Mapping) or part.keys() & {"patternProperties", "prefixItems"}:
                return True, True
            if isinstance(step, int):
                optional |= part.get("minItems", 0) <= step
                part = part.get("items", True)
            else:
                optional |= step not in part.get("required", ())
                part = part.get("properties", {}).get(step, part.get("additionalProperties", True))
        return (True if isinstance(part, list) else part), optional

    def _resolved(self, part: Any) -> Any:
        if not isinstance(part, Mapping) or "$ref" not in part:
            return part
        section, _, name = part["$ref"].removeprefix("#/").partition("/")
        return self._schema.get(section, {}).get(name, True) if section in ("$defs", "definitions") else True

    def _choices_of(self, part: Any) -> list[str] | None:
        if not isinstance(part := self._resolved(part), Mapping):
            return None
        choices = [part["const"]] if "const" in part else [True, False] if part.get("type") == "boolean" else None
        return list(map(as_answer, choices)) if (choices := part.get("enum", choices)) else None

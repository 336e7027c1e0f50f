"""The user's own Python grader."""

import re

from evaltune.errors import InputError
from evaltune.metrics.judges.sources import Sources
from evaltune.metrics.metric import Attempt, Grade, Metric
from evaltune.models.calls import Call, Caller, Failure
from evaltune.models.catalog import Catalog
from evaltune.spec.schema.metrics import CodeSpec
from evaltune.user_code import python_function

_NO_ATTRIBUTE = re.compile(r"AttributeError: (?:module '[\w.]+'|'(?:str|list|dict)' object) has no attribute '(\w+)'")
# All that parsing an answer can give.
_PARSED_TYPES = (str, list, dict, int, float)


class CodeMetric(Metric):
    def __init__(self, spec: CodeSpec, catalog: Catalog) -> None:
        self._service = python_function(spec.grader, catalog, kind="grader")
        self._sources = Sources.of(catalog.file.spec)
        self._where = f"{catalog.file.source}: grader {self._service.name}"

    async def grade(self, attempt: Attempt, caller: Caller) -> Grade:
        turn, answer = attempt.turn, attempt.answer
        tools = [
            {
                "name": tool.name,
                "args": tool.args,
                "result": tool.result,
                "bytes": len(tool.result.encode()),
                "duration_ms": round(1000 * tool.seconds),
                "error": tool.error,
            }
            for tool in answer.tools
        ]
        context = {
            "turn_input": turn.input,
            "agent_response": answer.text,
            "ground_truth": turn.ground_truth,
            "tool_invocations": tools,
            "retrieval_context": self._sources.passages(attempt),
            "turn_index": attempt.turn_index,
            "test_case_name": attempt.case.name,
            "turn_config": turn.turn_config or {},
        }
        reply = await caller.call(Call(self._service, context, "grader"))
        value = reply.value
        if "invalid" in value:
            raise InputError(
                f"{self._where} returned {value['invalid']} for case '{attempt.case.name}'. "
                "Return a bool, a number from 0 to 1, or a GraderResult or dict with such a `score`."
            )
        if value.get("bug") or _is_typo(value.get("error") or ""):
            raise InputError(f"{self._where} has a mistake that no answer can cause: {value['error']}")
        if problem := reply.failure.message if reply.failure else value.get("error"):
            failure = Failure("grader", f"the grader failed on this answer: {problem}")
            return Grade(0.0, failure.message, failure=failure)
        return Grade(value["score"], value["reason"])


def _is_typo(error: str) -> bool:
    """Such as `.strp()`. With `.get()` on a string, the answer may just have had another form."""
    missing = _NO_ATTRIBUTE.match(error)
    return missing is not None and not any(hasattr(kind, missing[1]) for kind in _PARSED_TYPES)

"""The user's own Python grader or metric class."""

import json
import re
from dataclasses import replace
from typing import Any

from evaltune.errors import InputError
from evaltune.metrics.judges.choice import choose_judge
from evaltune.metrics.judges.sources import Sources
from evaltune.metrics.metric import Attempt, BaseMetric, Grade
from evaltune.models.calls import NOT_SENT, Call, Caller, Failure, Reply
from evaltune.models.catalog import Catalog
from evaltune.models.chat import Message, Prompt
from evaltune.spec.identity import digest
from evaltune.spec.schema.metrics import CodeSpec
from evaltune.user_code.service import find_function

_NO_ATTRIBUTE = re.compile(r"AttributeError: (?:module '[\w.]+'|'(?:str|list|dict)' object) has no attribute '(\w+)'")
# All that parsing an answer can give.
_PARSED_TYPES = (str, list, dict, int, float)
_REPLY_TOKENS = 1000


class CodeMetric(BaseMetric):
    def __init__(self, spec: CodeSpec, catalog: Catalog) -> None:
        self._service = find_function(spec.grader, catalog, "grader")
        if spec.params:
            masked = digest(catalog.file.without_secrets(spec.params))
            self._service = replace(self._service, params=json.dumps(spec.params), params_hash=masked)
        catalog.services.add(self._service)
        self.judge = choose_judge(spec, catalog) if spec.judge_calls else None
        self.calls_per_grade = spec.judge_calls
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
        context: dict[str, Any] = {
            "turn_input": turn.input,
            "agent_response": answer.text,
            "ground_truth": turn.ground_truth,
            "tool_invocations": tools,
            "retrieval_context": self._sources.passages(attempt),
            "turn_index": attempt.turn_index,
            "test_case_name": attempt.case.name,
            "turn_config": turn.turn_config or {},
        }
        history = [{"role": each.role, "content": each.text} for each in turn.history]
        context |= {k: v for k, v in (("inputs", turn.inputs), ("history", history), ("any_of", turn.any_of)) if v}
        reply = await self._run(context, attempt, caller)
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

    async def _run(self, context: dict[str, Any], attempt: Attempt, caller: Caller) -> Reply:
        """Runs the grader once more for each prompt that it has for the judge, with the replies so far."""
        reply = await caller.call(Call(self._service, context, "grader"))
        replies: list[str] = []
        # A dry run runs no grader, so the question and the answer stand in for its prompt.
        text = attempt.turn.input + attempt.answer.text if reply.failure == NOT_SENT else reply.value.get("prompt")
        while text is not None:
            if not self.judge or len(replies) == self.calls_per_grade:
                raise InputError(
                    f"{self._where} calls ctx.ask more often than `judge_calls` allows, which is {len(replies)}. "
                    "Set it to the most calls that one answer needs."
                )
            prompt = Prompt("", [Message("user", text, media=attempt.media)])
            variant = (attempt.turn.transcript, len(replies))
            completion = await self.judge.complete(caller, prompt, _REPLY_TOKENS, 1, variant)
            if failure := completion.failure:
                return Reply({"error": f"no reply from {self.judge.name}: {failure.message}"})
            replies = [*replies, completion.text]
            reply = await caller.call(Call(self._service, context | {"replies": replies}, "grader"))
            text = reply.value.get("prompt")
        return reply


def _is_typo(error: str) -> bool:
    """Such as `.strp()`. With `.get()` on a string, the answer may just have had another form."""
    missing = _NO_ATTRIBUTE.match(error)
    return missing is not None and not any(hasattr(kind, missing[1]) for kind in _PARSED_TYPES)

"""Answers a case with the user's own agent, a call for each turn."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from evaltune.agents.answer import Answer, Step, ToolUse
from evaltune.agents.response_format import ResponseFormat
from evaltune.agents.targets.build import build_target
from evaltune.agents.targets.non_answers import own_fields, parsed_truth
from evaltune.agents.targets.pricing import recorded_calls
from evaltune.agents.targets.replies import read_reply
from evaltune.agents.targets.settings import settings_of, steps_of
from evaltune.models.calls import Call, Caller, Failure
from evaltune.models.catalog import Catalog
from evaltune.spec.cases import Case, Turn
from evaltune.spec.identity import digest
from evaltune.spec.schema.agent import AgentSpec


class TargetAgent:
    def __init__(self, spec: AgentSpec, catalog: Catalog) -> None:
        self.service = build_target(spec, catalog)
        self._settings = settings_of(spec)
        if spec.steps:
            self._settings["steps"] = steps_of(spec, catalog.file.spec)
        self._settings_id = digest(self._settings)
        schema = spec.response_format
        self._format = ResponseFormat(schema, catalog.file.source) if isinstance(schema, dict) else None
        self._own_fields = own_fields(spec, schema)

    async def answer(self, case: Case, caller: Caller) -> tuple[Answer, ...]:
        history: list[dict[str, str]] = []
        answers: list[Answer] = []
        for turn in case.turns:
            last = answers[-1] if answers else Answer()
            if last.failure:
                answers.append(Answer(failure=last.failure))
                continue
            history = history + [{"role": each.role, "content": each.text} for each in turn.history]
            payload = {
                "input": turn.inputs or turn.input,
                **self._settings,
                "history": history,
                "turns": len(case.turns),
            }
            if media := turn.all_media:
                payload["files"] = [{"sha": each.sha, "type": each.type} for each in media]
            reply = await caller.call(Call(self.service, payload, "agent", settings=self._settings_id))
            answer = Answer(failure=reply.failure) if reply.failure else self._read(reply.value, turn, last)
            if calls := recorded_calls(reply.value):
                cut_off = any("cut_off" in call.get("metering", ()) for call in calls)
                answer = replace(answer, steps=tuple(map(self._step, calls)), cut_off=cut_off)
            answers.append(answer)
            said = [{"role": "user", "content": turn.input}, {"role": "assistant", "content": answer.text}]
            history = history + said
        return tuple(answers)

    def _step(self, call: Mapping[str, Any]) -> Step:
        bill = self.service.pricing.bill_of(call)
        kept = {key: call[key] for key in call.keys() & {*Step.__slots__} - {"tool_calls"}}
        return Step(**kept, tool_calls=tuple(call.get("tool_calls", ())), usd=bill.list_usd, tokens=bill.tokens)

    def _read(self, stored: Mapping[str, Any], turn: Turn, last: Answer) -> Answer:
        try:
            if problem := stored.get("unreadable"):
                raise ValueError(problem)
            value = read_reply(stored["reply"], self._own_fields, parsed_truth(turn))
        except ValueError as error:
            return Answer(failure=Failure("unparseable", f"its reply cannot be read: {error}"), read=stored["read"])
        text, failure = value["text"], None
        if not text.strip():
            failure = Failure("empty", "no answer: the target returned nothing")
        elif self._format:
            text, failure = self._format.read(text)
        tools = tuple(ToolUse(**tool) for tool in value["tools"])
        retrieved = (*last.retrieved, *value["retrieved"])
        return Answer(text, tools, retrieved, failure, stored["read"], reported_steps=tuple(value["steps"]))

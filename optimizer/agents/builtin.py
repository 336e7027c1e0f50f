"""The built-in agent: a model with instructions, demos and tools."""

from optimizer.agents.answer import Answer
from optimizer.agents.response_format import ResponseFormat
from optimizer.models.calls import Caller, Failure
from optimizer.models.catalog import Catalog
from optimizer.models.chat import Completion, Message, Prompt
from optimizer.spec.cases import Case
from optimizer.spec.schema.agent import AgentSpec


class BuiltInAgent:
    def __init__(self, spec: AgentSpec, catalog: Catalog) -> None:
        assert spec.model
        self._model = catalog.model(spec.model)
        self._system = spec.system_prompt
        self._demos = [
            message
            for demo in spec.demos
            for message in (Message("user", demo.input), Message("assistant", demo.output))
        ]
        schema = spec.response_format
        self._format = ResponseFormat(schema, catalog.file.source) if isinstance(schema, dict) else None

    async def answer(self, case: Case, caller: Caller) -> tuple[Answer, ...]:
        messages = list(self._demos)
        answers: list[Answer] = []
        for turn in case.turns:
            if answers and answers[-1].failure:
                answers.append(Answer(failure=answers[-1].failure))
                continue
            messages.append(Message("user", turn.input))
            schema = self._format.schema if self._format else None
            prompt = Prompt(self._system, messages, len(self._demos), schema)
            completion = await self._model.complete(caller, prompt, "agent")
            messages.append(completion.message)
            answers.append(self._finish(completion))
        return tuple(answers)

    def _finish(self, completion: Completion) -> Answer:
        text, failure = completion.text, completion.failure
        if not failure and not text.strip():
            cause = "it ran out of max_tokens" if completion.cut_off else "the model wrote nothing"
            failure = Failure("empty", f"no answer: {cause}")
        if not failure and self._format:
            text, failure = self._format.read(text)
        return Answer(text, failure=failure)

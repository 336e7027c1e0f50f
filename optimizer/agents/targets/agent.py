"""Answers a case with the user's own agent, a call for each turn."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import orjson

from optimizer.agents.answer import Answer, ToolUse
from optimizer.agents.response_format import ResponseFormat
from optimizer.agents.targets.command import Command
from optimizer.agents.targets.endpoint import Endpoint
from optimizer.agents.targets.non_answers import AnswerCheck, own_fields, parsed_truth
from optimizer.agents.targets.replies import read_reply
from optimizer.agents.targets.service import Pricing, Target
from optimizer.agents.targets.settings import settings_of
from optimizer.agents.user_code.service import Kind, find_function
from optimizer.errors import InputError
from optimizer.models.calls import Call, Caller, Failure, Service
from optimizer.models.catalog import Catalog
from optimizer.models.prices import Tariff
from optimizer.spec.agent_file import AgentFile
from optimizer.spec.cases import Case, Turn
from optimizer.spec.identity import digest
from optimizer.spec.paths import Location
from optimizer.spec.schema.agent import AgentSpec
from optimizer.spec.schema.target import Entry
from optimizer.spec.stored import read_manifest


@dataclass
class _Shared:
    """Between the agents of one project's candidates."""

    # Hashed once, so that an edit cannot split a run in two.
    commands: dict[tuple[Any, ...], Command] = field(default_factory=dict)
    original: bytes = b""
    answered_without_price: bool = False
    check: AnswerCheck | None = None


_SHARED: WeakKeyDictionary[Catalog, _Shared] = WeakKeyDictionary()


class TargetAgent:
    def __init__(self, spec: AgentSpec, catalog: Catalog) -> None:
        self._catalog, self._source = catalog, catalog.file.source
        if spec.tools:
            raise InputError(
                f"{self._source}: tools: a `target` runs its own tools, so these would never be used. "
                "Remove them, and put what you want tuned under `params`."
            )
        self._shared = _SHARED.setdefault(catalog, _Shared())
        self._settings = settings_of(spec)
        schema = spec.response_format
        self._format = ResponseFormat(schema, self._source) if isinstance(schema, dict) else None
        self._check = self._shared.check = self._shared.check or AnswerCheck(catalog.file)
        self._own_fields = own_fields(spec)
        self._settings_id = digest(self._settings)
        self.service = service = self._target(spec)
        if service not in catalog.services and service.pricing.usd_max is None:
            # Until its replies show a price.
            catalog.unpriced.add(service.name)
        catalog.services.update(filter(None, [service, service.hook]))

    async def answer(self, case: Case, caller: Caller) -> tuple[Answer, ...]:
        history: list[dict[str, str]] = []
        answers: list[Answer] = []
        for turn in case.turns:
            last = answers[-1] if answers else Answer()
            if last.failure:
                answers.append(Answer(failure=last.failure))
                continue
            payload = {"input": turn.input, **self._settings, "history": history, "turns": len(case.turns)}
            check = partial(self._check, turn, self._settings, self._own_fields)
            reply = await caller.call(Call(self.service, payload, "agent", settings=self._settings_id, check=check))
            answer = Answer(failure=reply.failure) if reply.failure else self._read(reply.value, turn, last)
            answers.append(answer)
            said = [{"role": "user", "content": turn.input}, {"role": "assistant", "content": answer.text}]
            history = history + said
        return tuple(answers)

    def _read(self, stored: Mapping[str, Any], turn: Turn, last: Answer) -> Answer:
        self._note_price(stored)
        try:
            if problem := stored.get("unreadable"):
                raise ValueError(problem)
            value = read_reply(stored["reply"], self._own_fields, parsed_truth(turn))
        except ValueError as error:
            return Answer(failure=Failure("unparseable", f"its reply cannot be read: {error}"))
        self._check.answered(stored["reply"])
        text, failure = value["text"], None
        if not text.strip():
            failure = Failure("empty", "no answer: the target returned nothing")
        elif self._format:
            text, failure = self._format.read(text)
        tools = tuple(ToolUse(**tool) for tool in value["tools"])
        return Answer(text, tools, (*last.retrieved, *value["retrieved"]), failure)

    def _note_price(self, value: Mapping[str, Any]) -> None:
        catalog, pricing = self._catalog, self.service.pricing
        if pricing.usd_max is not None:
            return
        if pricing.priced(value) is not None:
            if not self._shared.answered_without_price:
                catalog.unpriced.discard(self.service.name)
            return
        if catalog.needs_prices:
            raise InputError(
                f"{self._source}: target: costs are to be compared, and its reply has no price. Return "
                "`usage: {usd: ...}`, or token counts together with a `model` block that has a price."
            )
        self._shared.answered_without_price = True
        catalog.unpriced.add(self.service.name)

    def _target(self, spec: AgentSpec) -> Target:
        assert spec.target
        target = spec.target
        way = self._way(target, "target", None if target.thread_safe else target.processes)
        hook = self._way(target.deploy, "deploy", None) if target.deploy else None
        if hook and not self._shared.original:
            self._shared.original = orjson.dumps(settings_of(_in_production(self._catalog.file).spec))
        settings = {name: settings_of(self._catalog.file.spec)[name] for name in ("params", "model")}
        keys = tuple(_masked_texts(settings, self._catalog.file.without_secrets(settings)))
        return Target(way.timeout, way, self._pricing(spec), target.version, hook, self._shared.original, keys)

    def _way(self, entry: Entry, kind: Kind, processes: int | None) -> Service:
        catalog = self._catalog
        timeout = entry.timeout or catalog.timeout
        where = f"{self._source}: {'target.deploy' if kind == 'deploy' else 'target'}"
        if entry.http:
            return Endpoint.of(entry.http, timeout, f"{where}.http", catalog.file)
        if not entry.command:
            return find_function(entry.python, catalog, kind, timeout, processes)
        key, commands = (timeout, *entry.command), self._shared.commands
        if key not in commands:
            commands[key] = Command.of(entry.command, timeout, catalog.file, f"{where}.command")
        return commands[key]

    def _pricing(self, spec: AgentSpec) -> Pricing:
        assert spec.target
        target, budget = spec.target, self._catalog.file.spec.evaluations.optimizer.budget
        usd_max = budget.cost_max if target.cost_max is None else target.cost_max
        for cap, ceiling, key, example in (
            ("max_usd", usd_max, "cost_max", 0.02),
            ("max_tokens", target.tokens_max, "tokens_max", 8000),
        ):
            if cap in budget.caps and ceiling is None:
                raise InputError(
                    f"{self._source}: target.{key}: {cap} can hold only if the most that one case can use "
                    f"is known. State it under `target`, as `{key}: {example}`, or cap max_calls instead."
                )
        model = spec.model and Tariff(spec.model.provider, spec.model.name, budget.prices.get(spec.model.name))
        listed = tuple(Tariff("", name, price) for name, price in budget.prices.items())
        return Pricing(usd_max, target.tokens_max, model if model and model.known else None, listed)


def _masked_texts(plain: Any, masked: Any, location: Location = ()) -> Iterator[tuple[Location, str, str]]:
    if isinstance(masked, dict | list):
        for step, part in masked.items() if isinstance(masked, dict) else enumerate(masked):
            yield from _masked_texts(plain[step], part, (*location, step))
    elif isinstance(masked, str) and masked != plain:
        yield location, plain, masked


def _in_production(file: AgentFile) -> AgentFile:
    """The user's own file: not a run's tuned copy of it, and without the values that a sweep laid over it."""
    if file.path is None:
        return file
    if file.path.resolve().parent == file.root:
        return AgentFile.read(file.path)
    name = (read_manifest(file.path.resolve().parent) or {}).get("file")
    return AgentFile.read(file.root / name) if name else file

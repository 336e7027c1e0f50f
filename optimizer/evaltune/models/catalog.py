"""Turns `model` blocks into models that can be called."""

import re
from collections import defaultdict
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import orjson

from evaltune.errors import InputError
from evaltune.models import local
from evaltune.models.calls import Call, Caller, Service
from evaltune.models.chat import Completion, Prompt
from evaltune.models.chat_api import ChatApi
from evaltune.models.local_api import LocalApi
from evaltune.models.ollama_api import OllamaApi
from evaltune.models.prices import Tariff
from evaltune.models.providers import base_url, check_extra
from evaltune.spec.agent_file import AgentFile
from evaltune.spec.schema.model import ModelSpec

T = TypeVar("T")
Api = TypeVar("Api", bound=ChatApi)

_APIS: dict[str, type[ChatApi]] = {"ollama": OllamaApi, "local": LocalApi}
# What a model that was cut off while it thought gets on top of its limit, try by try.
_THINKING_ROOM = (4000, 12_000, 30_000)
# OpenAI says so with a 400, and Azure likewise for its content filter.
_CUT_OFF = re.compile(r"Could not finish the (message|tool call) because max_tokens")
_FILTERED = re.compile(r"""["']code["']: ?["'](content_filter|content_policy_violation)["']|flagged_input""")
# Fields of `extra_body` that raise the price of a token.
_PREMIUMS = {"service_tier", "serviceTier", "speed", "performanceConfig", "inference_geo"}
_NO_PREMIUM = ("auto", "default", "standard", "standard_only", "flex", "global")


@dataclass(frozen=True)
class Model:
    spec: ModelSpec
    api: ChatApi
    # Lower values of `max_tokens` that will do when money is short, highest first.
    leaner: tuple[int, ...] = ()
    # The settings that the search moves.
    tuned: frozenset[str] = frozenset()
    # Whether `max_tokens` is evaltune's own choice, which it may raise.
    grows: bool = False
    # The room for thinking that each of an agent file's models was seen to need.
    rooms: dict[ChatApi, int] = field(default_factory=dict, compare=False)

    def sized(self, max_tokens: int, leaner: tuple[int, ...] = ()) -> "Model":
        """For a judge or a proposer. A `max_tokens` that the user wrote stays."""
        if "max_tokens" in self.spec.model_fields_set:
            return self
        limit, *lower = (tokens + self.spec.thinking_budget for tokens in (max_tokens, *leaner))
        return replace(self, spec=self.spec.overruled(max_tokens=limit), leaner=tuple(lower), grows=True)

    async def complete(self, caller: Caller, prompt: Prompt, role: str, variant: Any = None) -> Completion:
        payload = self.api.encode(self.spec, prompt, self.tuned)
        completion = await self._ask(caller, payload, 0, role, variant)
        for room in _THINKING_ROOM if self.grows else ():
            if not (completion.cut_off and (completion.thought or not completion.text.strip())):
                break
            self.rooms[self.api] = max(room, self.rooms.get(self.api, 0))
            again = await self._ask(caller, payload, room, role, variant)
            completion = replace(again, bill=completion.bill.plus(again.bill))
        return completion

    async def _ask(self, caller: Caller, payload: dict[str, Any], room: int, role: str, variant: Any) -> Completion:
        limits = [self.spec.max_tokens + room, *([self.spec.max_tokens] if room else ()), *self.leaner]
        if self.grows and (needed := self.rooms.get(self.api, 0)) > room:
            # It would only be cut off again. The key stays that of the limit that was asked for.
            payload = payload | {"asked_tokens": limits[0]}
            limits.insert(0, self.spec.max_tokens + needed)
        first, *leaner = (payload | {"max_tokens": limit} for limit in limits)
        reply = await caller.call(Call(self.api, first, role, variant, leaner=tuple(leaner)))
        if not (failure := reply.failure):
            return replace(self.api.decode(reply.value), bill=reply.bill, seconds=reply.seconds)
        if _CUT_OFF.search(failure.message):
            return Completion(cut_off=True, thought=True, bill=reply.bill)
        filtered = _FILTERED.search(failure.message)
        return Completion(failure=failure._replace(kind="refusal") if filtered else failure, bill=reply.bill)


class Catalog:
    """Builds one agent file's models, and collects the services that workers must be able to open."""

    def __init__(self, file: AgentFile) -> None:
        self.file = file
        self.timeout = file.spec.execution.llm_timeout
        self.services: set[Service] = set()
        # Names of models without a price, whose calls are missing from every dollar figure.
        self.unpriced: set[str] = set()
        # A hash of each source that retrieval searches.
        self.documents: set[str] = set()
        # The function objects that were given, by kind and name.
        self.functions: dict[tuple[str, str], list[Any]] = defaultdict(list)
        self._rooms: dict[ChatApi, int] = {}
        self._made: dict[Hashable, Any] = {}

    def once(self, key: Hashable, make: Callable[[], T]) -> T:
        """Agents are built for each candidate. Files are read once, so an edit cannot split a run in two."""
        if key not in self._made:
            self._made[key] = make()
        return self._made[key]  # type: ignore[no-any-return]

    def model(self, spec: ModelSpec, tuned: frozenset[str] = frozenset()) -> Model:
        check_extra(spec.provider)
        if spec.provider == "local":
            spec = self.located(spec)
        api = self.api(_APIS.get(spec.provider, ChatApi), spec)
        if api.secret_body:
            spec = spec.model_copy(update={"extra_body": self.file.without_secrets(spec.extra_body)})
        return Model(spec, api, tuned=tuned, rooms=self._rooms)

    def api(self, kind: type[Api], spec: ModelSpec) -> Api:
        holds_secret = spec.extra_body and self.file.without_secrets(spec.extra_body) != spec.extra_body
        url = base_url(spec, self.file.environment)
        api = kind(
            timeout=self.timeout,
            tariff=self.tariff(spec),
            base_url=url,
            api_key=spec.api_key,
            root=self.file.root,
            headers=tuple(spec.headers.items()),
            secret_body=orjson.dumps(spec.extra_body) if holds_secret else b"",
            api=spec.api,
            patient="llm_timeout" not in self.file.spec.execution.model_fields_set,
            chat_first=spec.provider == "openai" and bool(spec.endpoint),
        )
        self.services.add(api)
        return api

    def located(self, spec: ModelSpec) -> ModelSpec:
        """A local model. The path of its file starts at the agent's folder, like every other."""
        local.check_installed()
        weights = self.file.root / spec.name
        return spec.model_copy(update={"name": str(weights)}) if weights.is_file() else spec

    def tariff(self, spec: ModelSpec) -> Tariff:
        budget = self.file.spec.evaluations.optimizer.budget
        tariff = Tariff(spec.provider, spec.name, budget.prices.get(spec.name))
        if tariff.is_free or not tariff.known:
            tariff = tariff.as_listed(base_url(spec, self.file.environment))
        premiums = [key for key in _PREMIUMS & spec.extra_body.keys() if spec.extra_body[key] not in _NO_PREMIUM]
        unlisted = sorted(key for key in premiums if not tariff.charges_for(key, str(spec.extra_body[key])))
        if unlisted or not tariff.known:
            if self.needs_prices:
                what = f"'{spec.name}' with extra_body.{unlisted[0]}" if tariff.known else f"'{spec.name}'"
                raise InputError(
                    f"{self.file.source}: no price is known for {what}, so dollars cannot be counted. "
                    f"Give one under evaluations.optimizer.budget.prices, in dollars for a million tokens:\n"
                    f"  prices: {{{spec.name}: {{input: 1.0, output: 5.0}}}}"
                )
            self.unpriced.update(() if tariff.known else [spec.name])
        return tariff

    @property
    def needs_prices(self) -> bool:
        search = self.file.spec.evaluations.optimizer
        budget = search.budget
        return bool(budget.max_usd or budget.cost_max or budget.cost_per_correct_max or search.goal == "cost")

"""Turns `model` blocks into models that can be called."""

import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from evaltune.errors import InputError
from evaltune.models import local
from evaltune.models.anthropic_api import AnthropicApi
from evaltune.models.api import ModelApi
from evaltune.models.calls import Call, Caller, Service
from evaltune.models.chat import Completion, Prompt
from evaltune.models.local_api import LocalApi
from evaltune.models.openai_api import OpenAiApi
from evaltune.models.prices import Tariff
from evaltune.spec.agent_file import AgentFile
from evaltune.spec.schema.model import ModelSpec

T = TypeVar("T")
Api = TypeVar("Api", bound=ModelApi)

_APIS: dict[str, type[ModelApi]] = {"anthropic": AnthropicApi, "local": LocalApi}
_URL_VARIABLES = {"anthropic": "ANTHROPIC_BASE_URL", "openai": "OPENAI_BASE_URL"}
# Azure's portal shows a deployment's whole address. The v1 API takes the deployment as the model's name.
_AZURE_PATH = re.compile(r"/openai(/.*)?$")
_OLLAMA_URL = "http://localhost:11434"


@dataclass(frozen=True)
class Model:
    spec: ModelSpec
    api: ModelApi
    # Lower values of `max_tokens` that will do when money is short, highest first.
    leaner: tuple[int, ...] = ()

    async def complete(self, caller: Caller, prompt: Prompt, role: str, variant: Any = None) -> Completion:
        leaner = tuple(self.api.encode(self.spec.model_copy(update={"max_tokens": n}), prompt) for n in self.leaner)
        reply = await caller.call(Call(self.api, self.api.encode(self.spec, prompt), role, variant, leaner=leaner))
        if reply.failure:
            return Completion(failure=reply.failure, bill=reply.bill)
        return replace(self.api.decode(reply.value), bill=reply.bill, seconds=reply.seconds)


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
        self._made: dict[Hashable, Any] = {}

    def once(self, key: Hashable, make: Callable[[], T]) -> T:
        """Agents are built for each candidate. Files are read once, so an edit cannot split a run in two."""
        if key not in self._made:
            self._made[key] = make()
        return self._made[key]  # type: ignore[no-any-return]

    def model(self, spec: ModelSpec) -> Model:
        if spec.provider == "local":
            spec = self.located(spec)
        return Model(spec, self.api(_APIS.get(spec.provider, OpenAiApi), spec))

    def api(self, kind: type[Api], spec: ModelSpec) -> Api:
        api = kind(self.timeout, self.tariff(spec), base_url(spec, self.file.environment), spec.api_key, self.file.root)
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
        if not tariff.known:
            if self.needs_prices:
                raise InputError(
                    f"{self.file.source}: no price is known for '{spec.name}', so dollars cannot be counted. "
                    f"Give one under evaluations.optimizer.budget.prices, in dollars for a million tokens:\n"
                    f"  prices: {{{spec.name}: {{input: 1.0, output: 5.0}}}}"
                )
            self.unpriced.add(spec.name)
        return tariff

    @property
    def needs_prices(self) -> bool:
        search = self.file.spec.evaluations.optimizer
        budget = search.budget
        return bool(budget.max_usd or budget.cost_max or budget.cost_per_correct_max or search.goal == "cost")


def base_url(spec: ModelSpec, environment: Mapping[str, str]) -> str | None:
    """None stands for the provider's own."""
    url = (spec.endpoint or environment.get(_URL_VARIABLES.get(spec.provider, ""), "")).rstrip("/")
    match spec.provider:
        case "azure_openai":
            return _AZURE_PATH.sub("", url) + "/openai/v1"
        case "ollama":
            return (url or _OLLAMA_URL).removesuffix("/v1") + "/v1"
        case "anthropic":
            return url.removesuffix("/v1") or None
    return url or None

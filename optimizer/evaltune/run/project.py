"""An agent with its cases and metrics, checked as far as it can be without a call."""

from collections.abc import Mapping
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING, Any

from pydantic import BaseModel

from evaltune.agents.answer import Agent
from evaltune.agents.build import build_agent
from evaltune.agents.inputs import check_inputs
from evaltune.errors import InputError
from evaltune.gateway.gateway import Gateway
from evaltune.metrics.scorecard import Scorecard
from evaltune.models.catalog import Catalog
from evaltune.models.providers import PROVIDERS
from evaltune.rollouts.runner import Runner
from evaltune.run.options import BUDGET
from evaltune.spec.agent_file import AgentFile, function_name
from evaltune.spec.candidate import ORIGINAL, Candidate
from evaltune.spec.identity import digest
from evaltune.spec.schema.agent import AgentSpec
from evaltune.spec.schema.search import CAP_KEYS
from evaltune.spec.splits import suite_hash
from evaltune.spec.suite import Suite
from evaltune.version import __version__

if TYPE_CHECKING:
    from evaltune_cluster.studies import StudyStorage

SERVERS, PROPOSER = "server addresses", "proposer"
# None of these can change an answer.
_NOT_IN_AGENT = {
    *("description", "author", "execution", "observability", "deployment", "canary"),
    *("test_cases_file", "columns", "sheet", "evaluations"),
}


class Project:
    def __init__(self, file: AgentFile) -> None:
        self.file, self.spec = file, file.spec
        self.search = file.spec.evaluations.optimizer
        self.catalog = Catalog(file)
        self.agent_for = lru_cache(maxsize=32)(self._build_agent)
        self.agent_for(ORIGINAL)

    @cached_property
    def suite(self) -> Suite:
        return Suite.of(self.file)

    @cached_property
    def scorecard(self) -> Scorecard:
        check_inputs(self.file, self.suite.cases)
        return Scorecard(self.catalog, self.suite.cases)

    def under(self, caps: Mapping[str, float]) -> "Project":
        """The same project under other caps, which may call for prices."""
        if caps == self.search.budget.caps:
            return self
        project = Project(self.file.with_settings({(*BUDGET, key): caps.get(key) for key in CAP_KEYS}))
        if "suite" in vars(self):
            project.suite = self.suite
        if "scorecard" in vars(self):
            _ = project.scorecard
        return project

    def runner(self, gateway: Gateway, study: "StudyStorage | None" = None) -> Runner:
        return Runner(self.agent_for, self.scorecard, gateway, self.search.acceptance.repeats, self.scoring, study)

    @cached_property
    def scoring(self) -> str:
        """A hash of the settings that a rollout's scores depend on."""
        parts = self.parts()
        prices = self.search.budget.model_dump(include={"prices", "cost_max"})
        return digest(
            __version__, [parts[name] for name in ("agent", SERVERS, "documents", "metrics", "cases")], prices
        )

    def parts(self) -> dict[str, str]:
        """A hash of each setting that a result depends on, by what to call it when it has changed."""
        _ = self.scorecard
        evaluations = self._settings(self.spec.evaluations)
        evaluations["metrics"] = [metric for metric in evaluations.get("metrics", ()) if metric.get("enabled", True)]
        search = evaluations.pop("optimizer", {})
        seed, proposer = search.pop("seed", None), search.pop("proposer", None)
        search["budget"] = {key: value for key, value in search.get("budget", {}).items() if key not in CAP_KEYS}
        files = {name: suite_hash(cases) for name, cases in (self.suite.files or {}).items()}
        return self.agent_parts() | {
            "metrics": digest(evaluations),
            "cases": digest(suite_hash(self.suite.cases), files),
            "search settings": digest(search),
            PROPOSER: digest(proposer),
            "seed": digest(seed),
        }

    def agent_parts(self) -> dict[str, str]:
        servers = {digest(service.identity) for service in self.catalog.services if not service.user_code}
        # One server may serve several roles, so the set alone does not say which of them the agent uses.
        roles = [model and model.endpoint for model in (self.spec.model, self.spec.evaluations.model)]
        return {
            "agent": digest(self._settings(self.spec, _NOT_IN_AGENT)),
            SERVERS: digest(sorted(servers), self.file.without_secrets(roles)),
            "documents": digest(sorted(self.catalog.documents)),
        }

    def _settings(self, block: BaseModel, exclude: set[str] | None = None) -> dict[str, Any]:
        """Without defaults, so that a setting which a later version adds starts no new run."""
        dumped = block.model_dump(mode="json", exclude=exclude, exclude_defaults=True, fallback=function_name)
        return dict(_without_addresses(self.file.without_secrets(dumped)))

    def _build_agent(self, candidate: Candidate) -> Agent:
        spec = self.file.resolve(candidate.patch)
        agent = build_agent(spec, self.catalog)
        if spec.execution.batch:
            self._check_batches(spec)
        return agent

    def _check_batches(self, spec: AgentSpec) -> None:
        # The user's own agent makes its own calls, which leaves only the judge's.
        model = spec.evaluations.model if spec.target else spec.model
        if model is None or not PROVIDERS[model.provider].batches:
            cause = f"provider '{model.provider}' has none here" if model else "a `target` has none"
            raise InputError(
                f"{self.file.source}: execution.batch: this uses Anthropic's or OpenAI's batches, "
                f"and {cause}. Remove it."
            )
        if self.search.goal == "latency" or self.search.budget.latency_max_ms:
            raise InputError(
                f"{self.file.source}: execution.batch: a call in a batch has no latency to measure. "
                "Remove it, or remove `goal: latency` and `latency_max_ms`."
            )


def _without_addresses(data: Any) -> Any:
    """They are a part of their own."""
    if not isinstance(data, Mapping):
        return [_without_addresses(item) for item in data] if isinstance(data, list) else data
    free_form = ("params", "response_format", "body", "config", "parameters", "patch", "demos")
    kept = (key for key in data if key not in ("endpoint", "url"))
    return {key: data[key] if key in free_form else _without_addresses(data[key]) for key in kept}

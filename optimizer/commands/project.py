"""An agent with its cases and metrics, checked as far as it can be without a call."""

from functools import cached_property, lru_cache

from optimizer.agents import build_agent
from optimizer.agents.answer import Agent
from optimizer.errors import InputError
from optimizer.metrics.scorecard import Scorecard
from optimizer.models.catalog import Catalog
from optimizer.spec.agent_file import AgentFile, function_name
from optimizer.spec.candidate import ORIGINAL, Candidate
from optimizer.spec.identity import digest
from optimizer.spec.schema.agent import AgentSpec
from optimizer.spec.schema.search import CAP_KEYS
from optimizer.spec.splits import suite_hash
from optimizer.spec.suite import Suite
from optimizer.spec.variables import without_secrets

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
        return Scorecard(self.catalog, self.suite.cases)

    def parts(self) -> dict[str, str]:
        """A hash of each thing that a result depends on, by what to call it when it has changed."""
        _ = self.scorecard
        evaluations = without_secrets(self.spec.evaluations.model_dump(mode="json", fallback=function_name))
        search = evaluations.pop("optimizer")
        seed = search.pop("seed")
        search["budget"] = {key: value for key, value in search["budget"].items() if key not in CAP_KEYS}
        files = {name: suite_hash(cases) for name, cases in (self.suite.files or {}).items()}
        return self.agent_parts() | {
            "metrics": digest(evaluations),
            "cases": digest(suite_hash(self.suite.cases), files),
            "search settings": digest(search),
            "seed": digest(seed),
        }

    def agent_parts(self) -> dict[str, str]:
        agent = self.spec.model_dump(mode="json", exclude=_NOT_IN_AGENT, fallback=function_name)
        servers, code = (
            sorted({digest(service.identity) for service in self.catalog.services if service.portable is portable})
            for portable in (True, False)
        )
        return {
            "agent": digest(without_secrets(agent)),
            "model servers": digest(servers),
            "code": digest(code),
            "documents": digest(sorted(self.catalog.documents)),
        }

    def _build_agent(self, candidate: Candidate) -> Agent:
        spec = self.file.resolve(candidate.patch)
        agent = build_agent(spec, self.catalog)
        if spec.execution.batch:
            self._check_batches(spec)
        return agent

    def _check_batches(self, spec: AgentSpec) -> None:
        # The user's own agent makes its own calls, which leaves only the judge's.
        model = spec.evaluations.model if spec.target else spec.model
        if model is None or model.provider != "anthropic":
            cause = f"provider '{model.provider}' has none here" if model else "a `target` has none"
            raise InputError(
                f"{self.file.source}: execution.batch: this uses Anthropic's Message Batches, and {cause}. Remove it."
            )
        if self.search.goal == "latency" or self.search.budget.latency_max_ms:
            raise InputError(
                f"{self.file.source}: execution.batch: a call in a batch has no latency to measure. "
                "Remove it, or remove `goal: latency` and `latency_max_ms`."
            )

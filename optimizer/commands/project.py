"""An agent with its cases and metrics, checked as far as it can be without a call."""

from functools import cached_property, lru_cache
from typing import Any

from optimizer.agents import build_agent
from optimizer.agents.answer import Agent
from optimizer.metrics.scorecard import Scorecard
from optimizer.models.catalog import Catalog
from optimizer.spec.agent_file import AgentFile, function_name
from optimizer.spec.candidate import ORIGINAL, Candidate
from optimizer.spec.identity import digest
from optimizer.spec.schema.search import CAP_KEYS
from optimizer.spec.splits import suite_hash
from optimizer.spec.suite import Suite
from optimizer.spec.variables import SECRET_KEYS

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
        evaluations = _without_secrets(self.spec.evaluations.model_dump(mode="json", fallback=function_name))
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
            sorted(
                {
                    digest(service.identity)
                    for service in self.catalog.services
                    if service.portable is portable
                }
            )
            for portable in (True, False)
        )
        return {
            "agent": digest(_without_secrets(agent), agent["params"], agent["response_format"]),
            "model servers": digest(servers),
            "code": digest(code),
            "documents": digest(sorted(self.catalog.documents)),
        }

    def _build_agent(self, candidate: Candidate) -> Agent:
        return build_agent(self.file.resolve(candidate.patch), self.catalog)


def _without_secrets(data: Any) -> Any:
    if isinstance(data, dict):
        return {key: _without_secrets(value) for key, value in data.items() if key not in SECRET_KEYS}
    return list(map(_without_secrets, data)) if isinstance(data, list) else data

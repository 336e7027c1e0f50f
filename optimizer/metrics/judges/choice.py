"""Finds the judge that a metric names, and sees to it that it is not the agent itself."""

import re

from optimizer.errors import InputError
from optimizer.metrics.judges.judge import Judge, ModelJudge
from optimizer.models.catalog import Catalog
from optimizer.spec.schema.agent import AgentSpec
from optimizer.spec.schema.judges import JudgedSpec

_SNAPSHOT = re.compile(r"(-\d{8}|-\d{4}-\d\d-\d\d|[-:]latest|@\d+)$")


def choose_judge(spec: JudgedSpec, catalog: Catalog) -> Judge:
    agent, where = catalog.file.spec, f"{catalog.file.source}: metric '{spec.key}'"
    evaluations = agent.evaluations
    if (spec.judge and spec.model) or (evaluations.judge and evaluations.model):
        raise InputError(f"{where} has both a `judge` function and a judge `model`. Remove one.")
    if function := spec.judge or (None if spec.model else evaluations.judge):
        from optimizer.metrics.judges.function import FunctionJudge

        return FunctionJudge.of(function, catalog)
    model = spec.model or evaluations.model
    if model is None:
        raise InputError(
            f"{where} needs a judge, and none is named. Add a model other than the agent's:\n"
            "  evaluations:\n    model: {provider: anthropic, name: claude-opus-5-6}"
        )
    allowed = spec.allow_self_judge or evaluations.allow_self_judge or evaluations.optimizer.allow_self_judge
    if not allowed and _family(model.name) in map(_family, _agent_models(agent)):
        raise InputError(
            f"{where}: the judge, {model.name}, is the agent's own model, and would favour its answers. "
            "Name another under evaluations.model, or accept that with:\n"
            "  evaluations:\n    allow_self_judge: true"
        )
    return ModelJudge(catalog.model(model))


def _agent_models(agent: AgentSpec) -> list[str]:
    """The original's, and those that the search may move to."""
    search = agent.evaluations.optimizer
    names = [agent.model.name] if agent.model else []
    names += [name for axis in search.axes.numeric if axis.path == "model.name" for name in axis.range]
    for patch in (candidate.patch for candidate in search.candidates):
        block = patch.get("model")
        names += [patch.get("model.name", ""), block.get("name", "") if isinstance(block, dict) else ""]
    return list(map(str, names))


def _family(name: str) -> str:
    return _SNAPSHOT.sub("", name.lower())

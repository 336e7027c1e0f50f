"""Finds the judge that a metric names, and sees to it that it is not the agent itself."""

import re
from collections.abc import Mapping

from evaltune.errors import InputError
from evaltune.metrics.judges.function import FunctionJudge
from evaltune.metrics.judges.judge import Judge, ModelJudge
from evaltune.metrics.metric import BaseMetric
from evaltune.models.catalog import Catalog
from evaltune.spec.agent_file import AgentFile
from evaltune.spec.schema.agent import AgentSpec
from evaltune.spec.schema.judges import JudgedSpec

_SNAPSHOT = re.compile(r"(-\d{8}|-\d{4}-\d\d-\d\d|[-:]latest|@\d+)$")


def choose_judge(spec: JudgedSpec, catalog: Catalog) -> Judge:
    agent, where = catalog.file.spec, f"{catalog.file.source}: metric '{spec.key}'"
    evaluations = agent.evaluations
    if (spec.judge and spec.model) or (evaluations.judge and evaluations.model):
        raise InputError(f"{where} has both a `judge` function and a judge `model`. Remove one.")
    if function := spec.judge or (None if spec.model else evaluations.judge):
        return FunctionJudge.of(function, catalog)
    model = spec.model or evaluations.model
    if model is None:
        raise InputError(
            f"{where} needs a judge, and none is named. Add a model other than the agent's:\n"
            "  evaluations:\n    model: {provider: anthropic, name: claude-opus-5-6}"
        )
    judge = ModelJudge(catalog.model(model), spec.allow_self_judge or _allows_self_judge(agent))
    _refuse_self_judge(judge, _agent_models(agent), where)
    return judge


def require_independent(metrics: Mapping[str, BaseMetric], other: AgentFile) -> None:
    """For an agent that is graded by another file's metrics."""
    if other.spec.model and not _allows_self_judge(other.spec):
        for key, metric in metrics.items():
            if isinstance(judge := getattr(metric, "judge", None), ModelJudge):
                _refuse_self_judge(judge, [other.spec.model.name], f"{other.source}: metric '{key}'")


def _allows_self_judge(agent: AgentSpec) -> bool:
    return agent.evaluations.allow_self_judge or agent.evaluations.optimizer.allow_self_judge


def _refuse_self_judge(judge: ModelJudge, agent_models: list[str], where: str) -> None:
    if not judge.may_judge_itself and _family(judge.name) in map(_family, agent_models):
        raise InputError(
            f"{where}: the judge, {judge.name}, is the agent's own model, and would favour its answers. "
            "Name another under evaluations.model. To accept that, add this line right under `evaluations:`\n"
            "  allow_self_judge: true"
        )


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
    # Gateways put the maker's name in front, and a local model's name is a path.
    return _SNAPSHOT.sub("", name.lower().rpartition("/")[2])

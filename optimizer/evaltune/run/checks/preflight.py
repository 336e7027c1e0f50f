"""What a run's budget and suite allow, said before any money is spent."""

from collections.abc import Iterator, Sequence

from evaltune.errors import counted
from evaltune.gateway.budget import Budget, Spend
from evaltune.models.chat import Prompt
from evaltune.report.wording import clipped, printable
from evaltune.run.checks.estimate import CasePrice, least_budget, require_budget
from evaltune.run.judges.monitor import calibration_calls
from evaltune.run.project import Project
from evaltune.run.proposers import proposer_model, sized_for
from evaltune.search.planner import held_out_samples, least_answers
from evaltune.spec.cases import Case
from evaltune.spec.splits import Splits, count_clusters, distinct, near_copy_cases
from evaltune.stats.power import TYPICAL_VARIANCE, clusters_to_prove, smallest_provable_gain

# A suite that cannot prove a gain of this size is small.
_MODEST_GAIN = 0.15


async def least_run_budget(project: Project, splits: Splits) -> Spend:
    answers = least_answers(splits, project.search)
    return await least_budget(project, splits.train, answers, _beside_answers(project, splits))


async def require_run_budget(project: Project, splits: Splits) -> None:
    answers, job = least_answers(splits, project.search), "a baseline, one trial and its verdict"
    await require_budget(project, splits.train, answers, job, _beside_answers(project, splits))


async def likely_gate_cases(project: Project, splits: Splits) -> int:
    spec, price = project.search, await CasePrice.guess(project, splits.train)
    room = Budget(spec.budget.caps).caps.holds(price.agent.plus(price.judges).times(spec.acceptance.repeats))
    return held_out_samples(room, splits, spec).gate


def run_warnings(
    project: Project, splits: Splits, gate_cases: int, variance: float = TYPICAL_VARIANCE
) -> Iterator[str]:
    spec = project.search
    if spec.acceptance.rule == "raw":
        return
    if merged := near_copy_cases(project.suite.cases):
        yield (
            f"Near-copies count as one case and stay in one split: {counted(len(merged), 'case')} form "
            f"{counted(count_clusters(merged), 'cluster')}, such as {_two_examples(merged)}. "
            "To keep such cases apart, give each a `group` of its own."
        )
    if dropped := len(project.suite.cases) - sum(map(len, vars(splits).values())):
        shared = "an input, a near-copy or a group" if merged else "an input or group"
        yield f"Left out for sharing {shared} with a more held-out file: {counted(dropped, 'case')}."
    alpha, clusters = spec.acceptance.alpha, count_clusters(distinct(splits.validation)[:gate_cases])
    smallest = smallest_provable_gain(clusters, alpha, variance)
    if smallest is not None and smallest <= (spec.tolerance or _MODEST_GAIN):
        return
    if spec.tolerance:
        limit = f"a tolerance of about {smallest:.2g} at the smallest" if smallest else "no tolerance"
        limit += f", and {spec.tolerance:g} takes about {clusters_to_prove(spec.tolerance, alpha, variance):,}"
    else:
        limit = f"only gains of about {100 * smallest:.0f} points or more" if smallest else "no gain"
    cause = "suite" if clusters == count_clusters(splits.validation) else "budget"
    yield (
        f"This {cause} is small: {counted(clusters, 'independent validation case')} can prove {limit}. "
        "A lead that stays unproven goes to candidate.yaml."
    )


def _two_examples(merged: Sequence[Case]) -> str:
    first = merged[0]
    other = next(case for case in merged if case.group == first.group and case.id != first.id)
    # A name that evaltune made up cannot be looked up in the case file, but an input can.
    return " and ".join(f'{case.name} ("{clipped(printable(case.turns[0].input), 60)}")' for case in (first, other))


def _beside_answers(project: Project, splits: Splits) -> Spend:
    """The calls that measure the judges, a Critic's and an Applier's, and the least to reserve for an Applier's."""
    calls = calibration_calls(project, splits)
    if not (model := proposer_model(project)):
        return Spend(calls=calls)
    model = sized_for(model, max(axis.max_chars for axis in project.search.axes.textual))
    leanest = model.spec.model_copy(update={"max_tokens": min((model.spec.max_tokens, *model.leaner))})
    return Spend.of(model.api.worst_case(model.api.encode(leanest, Prompt("", []))))._replace(calls=calls + 2)

"""Metrics that a judge scores."""

from optimizer.metrics.judges.choice import choose_judge
from optimizer.metrics.judges.rubric_metric import RubricMetric
from optimizer.metrics.judges.rubrics import RUBRICS, geval_rubric
from optimizer.metrics.metric import Metric
from optimizer.models.catalog import Catalog
from optimizer.spec.schema.judges import GEvalSpec, JudgedSpec, PanelSpec


def build_judged_metric(spec: JudgedSpec, catalog: Catalog) -> Metric:
    judge, agent = choose_judge(spec, catalog), catalog.file.spec
    if isinstance(spec, PanelSpec):
        from optimizer.metrics.judges.panel import Panel

        return Panel(judge, spec, agent)
    rubric = geval_rubric(spec) if isinstance(spec, GEvalSpec) else RUBRICS[spec.default_name]
    return RubricMetric(judge, rubric, agent)

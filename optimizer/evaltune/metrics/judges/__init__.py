"""Metrics that a judge scores."""

from evaltune.metrics.judges.choice import choose_judge
from evaltune.metrics.judges.rubric_metric import RubricMetric
from evaltune.metrics.judges.rubrics import RUBRICS, geval_rubric
from evaltune.metrics.metric import BaseMetric
from evaltune.models.catalog import Catalog
from evaltune.spec.schema.judges import GEvalSpec, JudgedSpec, PanelSpec


def build_judged_metric(spec: JudgedSpec, catalog: Catalog) -> BaseMetric:
    judge, agent = choose_judge(spec, catalog), catalog.file.spec
    if isinstance(spec, PanelSpec):
        from evaltune.metrics.judges.panel import Panel

        return Panel(judge, spec, agent)
    rubric = geval_rubric(spec) if isinstance(spec, GEvalSpec) else RUBRICS[spec.default_name]
    return RubricMetric(judge, rubric, agent)

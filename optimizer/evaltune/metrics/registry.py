"""Builds the metric that a block describes."""

from evaltune.metrics import exact
from evaltune.metrics.code import CodeMetric
from evaltune.metrics.contains import Contains
from evaltune.metrics.json_fields import JsonFields
from evaltune.metrics.judges.choice import choose_judge
from evaltune.metrics.judges.rubric_metric import RubricMetric
from evaltune.metrics.judges.rubrics import RUBRICS, geval_rubric
from evaltune.metrics.metric import BaseMetric
from evaltune.metrics.reachable import Reachability
from evaltune.metrics.text import TextMetric
from evaltune.metrics.tool_calls import ExpectedTools
from evaltune.models.catalog import Catalog
from evaltune.spec.schema.judges import GEvalSpec, JudgedSpec, PanelSpec
from evaltune.spec.schema.metric_base import MetricBase
from evaltune.spec.schema.metrics import CodeSpec, StandardSpec
from evaltune.spec.schema.tools import FunctionSpec

_EXACT: dict[str, type[exact.ExactMetric]] = {
    "equality": exact.Equality,
    "macro_f1": exact.MacroF1,
    "contains": Contains,
    "regex": exact.Regex,
    "numeric": exact.Numeric,
    "json_fields": JsonFields,
}


def build_metric(spec: MetricBase, catalog: Catalog) -> BaseMetric:
    """Makes no call and runs no user code. Raises `InputError` for a metric that cannot work."""
    agent = catalog.file.spec
    if isinstance(spec, CodeSpec):
        return CodeMetric(spec, catalog)
    if isinstance(spec, PanelSpec):
        # Its stemmer is slow to import.
        from evaltune.metrics.judges.panel import Panel

        return Panel(choose_judge(spec, catalog), spec, agent)
    if isinstance(spec, JudgedSpec):
        rubric = geval_rubric(spec) if isinstance(spec, GEvalSpec) else RUBRICS[spec.default_name]
        return RubricMetric(choose_judge(spec, catalog), rubric, agent)
    assert isinstance(spec, StandardSpec)
    if spec.metric == "expected_tools":
        return ExpectedTools({tool.name for tool in agent.tools if isinstance(tool, FunctionSpec)})
    if spec.metric in ("bleu", "rouge"):
        return TextMetric(spec, catalog)
    metric = _EXACT[spec.metric](spec)
    metric.takes_lists |= bool(spec.response_path)
    if isinstance(schema := agent.response_format, dict):
        metric.takes_lists |= schema.get("type") != "string"
        metric.unreachable = Reachability(metric, schema).problem
    return metric

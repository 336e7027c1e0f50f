"""Builds the metric that a block describes."""

from evaltune.metrics import exact
from evaltune.metrics.contains import Contains
from evaltune.metrics.metric import BaseMetric
from evaltune.metrics.reachable import Reachability
from evaltune.models.catalog import Catalog
from evaltune.spec.schema.judges import JudgedSpec
from evaltune.spec.schema.metric_base import MetricBase
from evaltune.spec.schema.metrics import CodeSpec, StandardSpec
from evaltune.spec.schema.tools import FunctionSpec

_EXACT: dict[str, type[exact.ExactMetric]] = {
    "equality": exact.Equality,
    "macro_f1": exact.MacroF1,
    "contains": Contains,
    "regex": exact.Regex,
    "numeric": exact.Numeric,
}


def build_metric(spec: MetricBase, catalog: Catalog) -> BaseMetric:
    """Makes no call and runs no user code. Raises `InputError` for a metric that cannot work."""
    if isinstance(spec, CodeSpec):
        from evaltune.metrics.code import CodeMetric

        return CodeMetric(spec, catalog)
    if isinstance(spec, JudgedSpec):
        from evaltune.metrics.judges import build_judged_metric

        return build_judged_metric(spec, catalog)
    assert isinstance(spec, StandardSpec)
    if spec.metric == "expected_tools":
        from evaltune.metrics.tool_calls import ExpectedTools

        return ExpectedTools({tool.name for tool in catalog.file.spec.tools if isinstance(tool, FunctionSpec)})
    if spec.metric in ("bleu", "rouge"):
        from evaltune.metrics.text import TextMetric

        return TextMetric(spec, catalog)
    metric = _EXACT[spec.metric](spec)
    if isinstance(schema := catalog.file.spec.response_format, dict):
        metric.unreachable = Reachability(metric, schema).problem
    return metric

"""Builds the metric that a block describes."""

from optimizer.metrics import exact
from optimizer.metrics.metric import Metric
from optimizer.models.catalog import Catalog
from optimizer.spec.schema.judges import JudgedSpec
from optimizer.spec.schema.metric_base import MetricBase
from optimizer.spec.schema.metrics import CodeSpec, StandardSpec

_EXACT = {
    "equality": exact.Equality,
    "macro_f1": exact.MacroF1,
    "contains": exact.Contains,
    "regex": exact.Regex,
    "numeric": exact.Numeric,
}


def build_metric(spec: MetricBase, catalog: Catalog) -> Metric:
    """Makes no call and runs no user code. Raises `InputError` for a metric that cannot work."""
    if isinstance(spec, JudgedSpec):
        from optimizer.metrics.judges import build_judged_metric

        return build_judged_metric(spec, catalog)
    if isinstance(spec, CodeSpec):
        from optimizer.metrics.code import CodeMetric

        return CodeMetric(spec, catalog)
    assert isinstance(spec, StandardSpec)
    if spec.metric == "expected_tools":
        from optimizer.metrics.tool_calls import ExpectedTools

        return ExpectedTools()
    if spec.metric in ("bleu", "rouge"):
        from optimizer.metrics.text import TextMetric

        return TextMetric(spec, catalog)
    return _EXACT[spec.metric](spec)

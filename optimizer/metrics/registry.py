"""Builds the metric that a block describes."""

from optimizer.metrics import exact
from optimizer.metrics.metric import Metric
from optimizer.models.catalog import Catalog
from optimizer.spec.schema.metric_base import MetricBase
from optimizer.spec.schema.metrics import StandardSpec

_EXACT = {
    "equality": exact.Equality,
    "macro_f1": exact.MacroF1,
    "contains": exact.Contains,
    "regex": exact.Regex,
    "numeric": exact.Numeric,
}


def build_metric(spec: MetricBase, catalog: Catalog) -> Metric:
    """Makes no call and runs no user code. Raises `InputError` for a metric that cannot work."""
    assert isinstance(spec, StandardSpec)
    return _EXACT[spec.metric](spec)

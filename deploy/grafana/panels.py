"""The few kinds of panel that the dashboards are made of."""

from typing import Any

from grafana_foundation_sdk.builders import bargauge, common, dashboard, prometheus, stat, table, tempo, timeseries
from grafana_foundation_sdk.models import common as style
from grafana_foundation_sdk.models import dashboard as model
from grafana_foundation_sdk.models.tempo import SearchTableType

METRICS = style.DataSourceRef(type_val="prometheus", uid="${metrics}")
TRACES = style.DataSourceRef(type_val="tempo", uid="${traces}")
# How often a run sends its metrics. Data sources often assume a minute.
_STEP = "5s"


def board(name: str, title: str, *variables: Any) -> dashboard.Dashboard:
    """In the classic schema, which older Grafanas import too."""
    others = dashboard.DashboardLink("evaltune").type(model.DashboardLinkType.DASHBOARDS).tags(["evaltune"])
    return (
        dashboard.Dashboard(f"evaltune: {title}")
        .uid(f"evaltune-{name}")
        .tags(["evaltune"])
        .timezone("browser")
        .time("now-1h", "now")
        .refresh("10s")
        .tooltip(model.DashboardCursorSync.CROSSHAIR)
        .link(others.keep_time(True))
        .variables([source("metrics", "prometheus"), *variables])
    )


def source(name: str, kind: str) -> dashboard.DatasourceVariable:
    return dashboard.DatasourceVariable(name).label(name.title()).type(kind)


def choice(name: str, label: str, among: str = "", *, many: bool = False) -> dashboard.QueryVariable:
    variable = (
        dashboard.QueryVariable(name)
        .label(name.title())
        .datasource(METRICS)
        .query(f"label_values(evaltune_active{{{among}}}, {label})")
        .refresh(model.VariableRefresh.ON_TIME_RANGE_CHANGED)
        .sort(model.VariableSort.ALPHABETICAL_ASC)
    )
    everything = model.VariableOption(text="All", value="$__all")
    return variable.multi(True).include_all(True).all_value(".+").current(everything) if many else variable


def figure(title: str, query: str, unit: str = "locale", decimals: int = 0) -> stat.Panel:
    panel = stat.Panel().graph_mode(style.BigValueGraphMode.NONE).color_mode(style.BigValueColorMode.NONE)
    panel.reduce_options(_last()).unit(unit).decimals(decimals)
    return _filled(panel, title, {"": query}, instant=True).span(4).height(4)


def graph(title: str, queries: dict[str, str], unit: str = "short", *, span: int = 12) -> timeseries.Panel:
    """`queries` are by their legends."""
    legend = common.VizLegendOptions().show_legend(True).placement(style.LegendPlacement.BOTTOM)
    panel = timeseries.Panel().legend(legend.display_mode(style.LegendDisplayMode.LIST)).unit(unit)
    panel.line_width(2).show_points(style.VisibilityMode.NEVER).axis_soft_min(0)
    return _filled(panel, title, queries, instant=False).span(span).height(8)


def bars(title: str, legend: str, query: str, unit: str = "locale", *, span: int = 8) -> bargauge.Panel:
    panel = bargauge.Panel().orientation(style.VizOrientation.HORIZONTAL).reduce_options(_last()).unit(unit)
    blue = dashboard.FieldColor().mode(model.FieldColorModeId.FIXED).fixed_color("blue")
    panel.display_mode(style.BarGaugeDisplayMode.BASIC).color_scheme(blue).min(0)
    # A lone bar would lose its name.
    panel.display_name(_display_name(legend))
    return _filled(panel, title, {legend: query}, instant=True).span(span).height(8)


def names(title: str, legend: str, query: str) -> stat.Panel:
    """Lists the series by their legends, without their values."""
    panel = stat.Panel().graph_mode(style.BigValueGraphMode.NONE).color_mode(style.BigValueColorMode.NONE)
    panel.text_mode(style.BigValueTextMode.NAME).orientation(style.VizOrientation.HORIZONTAL).no_value("None yet")
    panel.reduce_options(_last()).display_name(_display_name(legend)).text(
        common.VizTextDisplayOptions().value_size(15)
    )
    return _filled(panel, title, {legend: query}, instant=True).span(8).height(8)


def spans(title: str, traceql: str) -> table.Panel:
    query = tempo.Dataquery().ref_id("A").query_type("traceql").query(traceql).table_type(SearchTableType.SPANS)
    panel = table.Panel().title(title).datasource(TRACES).with_target(query.limit(20).spss(100))
    return panel.span(24).height(10)


def as_dots(panel: timeseries.Panel, ref_id: str) -> timeseries.Panel:
    dots = {
        "custom.drawStyle": "points",
        "custom.showPoints": "always",
        "custom.pointSize": 7,
        "custom.hideFrom": {"legend": True, "tooltip": False, "viz": False},
        "color": {"mode": "fixed", "fixedColor": "gray"},
    }
    return panel.override_by_query(ref_id, [model.DynamicConfigValue(*setting) for setting in dots.items()])


def linked_to_run(panel: Any) -> Any:
    url = "/d/evaltune-run?var-run=${__field.labels.run_id}&${metrics:queryparam}&${__url_time_range}"
    return panel.data_links([dashboard.DashboardLink("Open the run").url(url)])


def _display_name(legend: str) -> str:
    return legend.replace("{{", "${__field.labels.").replace("}}", "}")


def _last() -> common.ReduceDataOptions:
    return common.ReduceDataOptions().calcs(["lastNotNull"])


def _filled(panel: Any, title: str, queries: dict[str, str], *, instant: bool) -> Any:
    for ref_id, (legend, expression) in zip("ABCDEF", queries.items(), strict=False):
        query = prometheus.Dataquery().ref_id(ref_id).expr(expression).legend_format(legend).interval(_STEP)
        panel.with_target(query.instant() if instant else query.range())
    return panel.title(title).datasource(METRICS).interval(_STEP)

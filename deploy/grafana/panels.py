"""The dashboard's three kinds of panel. Graphs are given their queries as {legend: PromQL}."""

from string import ascii_uppercase
from typing import NamedTuple

from grafana_foundation_sdk.builders import common, prometheus, statetimeline, timeseries
from grafana_foundation_sdk.builders import table as tables
from grafana_foundation_sdk.builders.dashboard import FieldColor
from grafana_foundation_sdk.models import common as style
from grafana_foundation_sdk.models import dashboard as model
from grafana_foundation_sdk.models.prometheus import PromQueryFormat

DATA_SOURCE = style.DataSourceRef(type_val="prometheus", uid="${datasource}")


class Column(NamedTuple):
    """A figure for each row of a table, and the values from which it is orange and red."""

    query: str
    unit: str = "short"
    alarming: tuple[float, float] | None = None


def table(title, description, columns):
    """A row for each set of labels, sorted by the first column."""
    panel = _described(tables.Panel().height(8).span(24), title, description, "none", {})
    for name, (heading, column) in zip(ascii_uppercase, columns.items(), strict=False):
        query = prometheus.Dataquery().ref_id(name).expr(column.query).legend_format(heading)
        panel.with_target(query.instant().format(PromQueryFormat.TABLE))
        looks = {"displayName": heading, "unit": column.unit}
        if column.alarming:
            steps = zip((None, *column.alarming), ("transparent", "orange", "red"), strict=True)
            looks["thresholds"] = model.ThresholdsConfig(steps=[model.Threshold(*s) for s in steps])
            looks["custom.cellOptions"] = style.TableColoredBackgroundCellOptions()
        properties = [model.DynamicConfigValue(*each) for each in looks.items()]
        panel.override_by_name(f"Value #{name}", properties)
    steps = {"merge": {}, "organize": {"excludeByName": {"Time": True}}}
    for name, options in steps.items():
        panel.with_transformation(model.DataTransformerConfig(name, options=options))
    first = common.TableSortByFieldState().display_name(next(iter(columns))).desc(True)
    panel.build().options.footer = None  # the SDK's default, which Grafana's schema refuses
    return panel.sort_by([first]).no_value("-").cell_options(style.TableAutoCellOptions())


def graph(title, description, unit, queries, *, stacked=False, width=8, empty="No data"):
    stacking = style.StackingMode.NORMAL if stacked else style.StackingMode.NONE
    tooltip = common.VizTooltipOptions().mode(style.TooltipDisplayMode.MULTI)
    return (
        _described(timeseries.Panel().height(8).span(width), title, description, unit, queries)
        .min(0)
        .no_value(empty)
        .fill_opacity(40 if stacked else 5)
        .show_points(style.VisibilityMode.NEVER)
        .stacking(common.StackingConfig().mode(stacking))
        .legend(common.VizLegendOptions().show_legend(True))
        .tooltip(tooltip.sort(style.SortOrder.DESCENDING))
    )


def timeline(title, description, queries, states):
    """A band for each series. `states` lists the (name, colour) of the values 0, 1, 2 and so on."""
    names = {str(value): model.ValueMappingResult(*state) for value, state in enumerate(states)}
    panel = statetimeline.Panel().height(8).span(8)
    return (
        _described(panel, title, description, "none", queries)
        .mappings([model.ValueMap(names)])
        # With the default scheme, thresholds, Grafana would band the values instead of naming them.
        .color_scheme(FieldColor().mode(model.FieldColorModeId.FIXED))
        .merge_values(True)
        .legend(common.VizLegendOptions().show_legend(True))
    )


def _described(panel, title, description, unit, queries):
    panel.title(title).description(description).unit(unit).datasource(DATA_SOURCE)
    for name, (legend, expression) in zip(ascii_uppercase, queries.items(), strict=False):
        query = prometheus.Dataquery().ref_id(name).expr(expression).legend_format(legend)
        panel.with_target(query.range())
    return panel

// Grafana's types for a dashboard, narrowed to say which options each kind of panel takes.
import type { AnnotationQuery, Dashboard, FieldConfig, Panel, RowPanel } from "@grafana/schema";
import type * as table from "@grafana/schema/dist/esm/raw/composable/table/panelcfg/x/TablePanelCfg_types.gen";
import type * as timeline from "@grafana/schema/dist/esm/raw/composable/statetimeline/panelcfg/x/StateTimelinePanelCfg_types.gen";
import type * as graph from "@grafana/schema/dist/esm/raw/composable/timeseries/panelcfg/x/TimeSeriesPanelCfg_types.gen";

// JSON holds an enum's value, which TypeScript does not accept in place of its member.
type AsJson<T> = T extends string ? `${T}` : T extends object ? { [K in keyof T]: AsJson<T[K]> } : T;

type PanelOf<Type, Options, Custom> = Omit<Panel, "type" | "options" | "fieldConfig"> & {
  type: Type;
  options: Options;
  fieldConfig: {
    defaults: Omit<FieldConfig, "custom"> & { custom?: Custom };
    overrides: NonNullable<Panel["fieldConfig"]>["overrides"];
  };
};

// What the Prometheus data source adds to an annotation.
type Marks = AnnotationQuery & { expr: string; step: string; titleFormat: string; textFormat: string };

export type Checked = AsJson<
  Omit<Dashboard, "panels" | "annotations"> & {
    annotations: { list: Marks[] };
    panels: Array<
      | RowPanel
      | PanelOf<"table", table.Options, table.FieldConfig>
      | PanelOf<"timeseries", graph.Options, graph.FieldConfig>
      | PanelOf<"state-timeline", timeline.Options, timeline.FieldConfig>
    >;
  }
>;

// One plot area of a figure: its Vega view, axis titles and legend.

const PADDING = { top: 8, right: 12, bottom: 22, timeBottom: 38, left: 52 };
const TICK_SPACING_PX = 60;
const CHARACTER_WIDTH_PX = 7;

function convertColumnsToRows(columns) {
  const entries = Object.entries(columns);
  return (entries[0]?.[1] ?? []).map((_, index) => {
    const row = {};
    for (const [field, values] of entries) row[field] = values[index];
    return row;
  });
}

class Panel {
  constructor(figure, { spec, layers }) {
    this.figure = figure;
    this.spec = spec;
    this.layers = layers.map(({ channels, columns }, index) => ({ channels, columns, mark: spec.layer[index].mark }));
    this.cursor = createElement("div", "cursor");
    this.brush = createElement("div", "brush");
    this.cursor.hidden = this.brush.hidden = true;
    this.container = createElement("div");
    this.container.style.minHeight = `${spec.height + PADDING.top + this.getBottomPadding()}px`;
    this.plot = createElement("div", "plot", this.container, this.cursor, this.brush);
    this.header = createElement("div", "chart-header", createElement("span", "axis-title", this.getChannel("y")?.title ?? ""));
    this.legend = createElement("div", "legend");
  }

  /** Return the channel `name` of the first layer that has it, preferring one with a title. */
  getChannel(name) {
    const channels = this.layers.map((layer) => layer.channels[name]).filter((channel) => channel?.field);
    return channels.find(({ title }) => title) ?? channels[0];
  }

  getBottomPadding() {
    return "zone" in (this.getChannel("x") ?? {}) ? PADDING.timeBottom : PADDING.bottom;
  }

  /** Return the width in pixels that the labels of the y axis need. */
  measureLabelWidth() {
    let length = 0;
    for (const { channels: { y }, columns } of this.layers) {
      if (!y?.field || y.axis?.labels === false) continue;
      for (const value of columns[y.field]) {
        // A number has a separator for every three digits.
        const text = String(y.type === "quantitative" ? Math.round(value) : value);
        length = Math.max(length, y.type === "quantitative" ? text.length * 1.3 : text.length);
      }
    }
    return Math.max(PADDING.left, Math.ceil(length * CHARACTER_WIDTH_PX) + 12);
  }

  createView({ vega, vegaLite, interpreter }) {
    for (const layer of this.layers) layer.rows = convertColumnsToRows(layer.columns);
    const { spec } = vegaLite.compile({ ...this.spec, width: 600, autosize: { type: "none" } });
    // The interpreter evaluates expressions without `eval`, which the Content-Security-Policy forbids.
    const options = { expr: interpreter.expressionInterpreter, renderer: "svg", container: this.container, hover: false };
    this.view = new vega.View(vega.parse(spec, null, { ast: true }), options);
    this.layers.forEach(({ rows }, index) => this.view.data(`data${index}`, rows));
    const series = this.layers.filter(({ mark, channels }) => ["line", "area"].includes(mark.type) && channels.x?.type === "quantitative");
    this.inspector = series.length ? new SeriesInspector(this, series) : new MarkInspector(this);
  }

  /** Render at `width` pixels in total, with `domain` as the x range, or the whole range if it is null. */
  async renderView(width, leftPadding, domain) {
    const plotWidth = Math.max(40, width - leftPadding - PADDING.right);
    const padding = { top: PADDING.top, right: PADDING.right, bottom: this.getBottomPadding(), left: leftPadding };
    const { view } = this;
    view.padding(padding).width(plotWidth).signal("label_limit", leftPadding - 10).signal("zoom_domain", domain);
    const x = this.getChannel("x");
    if (x && "zone" in x && domain) {
      const ticks = buildTimeTicks(domain, x.zone, plotWidth / TICK_SPACING_PX);
      view.signal("tick_values", ticks.values).signal("tick_labels", ticks.labels);
    }
    await view.runAsync();
    this.container.style.minHeight = "";
    if (!this.legend.firstChild) this.renderLegend();
  }

  renderLegend() {
    const channel = this.getChannel("color");
    if (!channel || channel.legend === null) return;
    const scale = this.view.scale("color");
    if (channel.type === "quantitative") {
      const [low, high] = [scale.domain()[0], scale.domain().at(-1)];
      const swatch = createSwatch(`linear-gradient(to right, ${scale(low)}, ${scale(high)})`);
      swatch.classList.add("gradient");
      this.legend.append(createElement("span", "", numberFormat.format(low), swatch, `${numberFormat.format(high)} ${channel.title ?? ""}`));
    } else {
      const getDash = this.getChannel("strokeDash")?.field === channel.field ? this.view.scale("strokeDash") : () => [];
      for (const name of scale.domain()) {
        const swatch = createSwatch(scale(name));
        swatch.classList.toggle("dashed", getDash(name)?.[1] > 0);
        this.legend.append(createElement("span", "", swatch, String(name)));
      }
    }
  }

  /** Return the position of a pointer `event` in the pixels of the plot area. */
  locatePointer(event) {
    const [box, padding] = [this.plot.getBoundingClientRect(), this.view.padding()];
    return [clampValue(event.clientX - box.left - padding.left, 0, this.view.width()), event.clientY - box.top - padding.top];
  }

  /** Show `overlay` over `bounds`, which are in the pixels of the plot area. */
  showOverlay(overlay, { x1, x2, y1, y2 }) {
    const { left, top } = this.view.padding();
    [x1, x2] = [x1, x2].map((x) => clampValue(x, 0, this.view.width()));
    Object.assign(overlay.style, { left: `${left + x1}px`, top: `${top + y1}px`, width: `${x2 - x1}px`, height: `${y2 - y1}px` });
    overlay.hidden = false;
  }

  /** Mark `target` and show its values, at the pointer of `event` if there is one. */
  showTarget(target, event) {
    hideTooltip();
    if (!target) return;
    this.showOverlay(this.cursor, target.bounds);
    const box = this.cursor.getBoundingClientRect();
    showTooltip(this.inspector.describeTarget(target), event?.clientX ?? box.right, event?.clientY ?? box.top);
  }
}

// The page's one tooltip, and the values that it shows for lines and for discrete marks.
//
// An inspector lists the visible targets of a panel, finds the one nearest to a pixel, and describes one.
// A target has `bounds` in the pixels of the plot area.

const THEME_COLORS = new Map(Object.entries({ "#1c2430": "var(--text)", "#c3cad4": "var(--neutral)" }));
const SNAP_DISTANCE_PX = 3;
const tooltip = document.getElementById("tooltip");

function createSwatch(color) {
  const swatch = createElement("span", "swatch");
  swatch.style.background = THEME_COLORS.get(color) ?? color;
  return swatch;
}

/** Show `lines` of {label, value, color} beside the viewport position (`x`, `y`). */
function showTooltip(lines, x, y) {
  tooltip.replaceChildren(
    ...lines.map(({ label, value = "", color }) =>
      createElement("div", "", createElement("span", "", color ? createSwatch(color) : "", label, " "), createElement("b", "", value)),
    ),
  );
  tooltip.hidden = false;
  const { width, height } = tooltip.getBoundingClientRect();
  const maxLeft = document.documentElement.clientWidth - width - 8;
  const left = x + 14 <= maxLeft ? x + 14 : x - width - 14;
  tooltip.style.left = `${clampValue(left, 8, maxLeft)}px`;
  tooltip.style.top = `${clampValue(left < 8 ? y - height - 24 : y + 14, 8, innerHeight - height - 8)}px`;
}

function hideTooltip() {
  tooltip.hidden = true;
  for (const cursor of document.querySelectorAll(".cursor:not([hidden])")) cursor.hidden = true;
}

function findMinimum(items, getCost) {
  let [best, bestCost] = [undefined, Infinity];
  for (const item of items) {
    const cost = getCost(item);
    if (cost < bestCost) [best, bestCost] = [item, cost];
  }
  return best;
}

function describeTooltipChannels(row, channels) {
  return [channels.tooltip ?? []].flat().map((channel) => ({ label: channel.title ?? channel.field, value: formatChannel(row, channel) }));
}

/** Inspects lines and areas: a target is an x value, described by the value of every series there. */
class SeriesInspector {
  constructor(panel, layers) {
    this.panel = panel;
    this.series = layers.flatMap(({ rows, channels, mark }) =>
      [...Map.groupBy(rows, (row) => row[channels.color?.field])].map(([name, group]) => ({
        name,
        channels,
        mark,
        rows: group.toSorted((a, b) => a[channels.x.field] - b[channels.x.field]),
      })),
    );
  }

  /** Return the points with a value. Their `y` is unstacked, and only ranks points that are equally near in x. */
  listPoints() {
    return (this.points ??= this.series.flatMap(({ rows, channels: { x, y } }) =>
      rows.filter((row) => row[y.field] !== null).map((row) => ({ x: row[x.field], y: row[y.field] })),
    ));
  }

  createTarget(x) {
    const pixel = this.panel.view.scale("x")(x);
    return { x, bounds: { x1: pixel, x2: pixel, y1: 0, y2: this.panel.view.height() } };
  }

  listTargets() {
    const [low, high] = this.panel.view.scale("x").domain();
    const values = new Set(this.listPoints().map(({ x }) => x).filter((x) => low <= x && x <= high));
    return [...values].sort((a, b) => a - b).map((x) => this.createTarget(x));
  }

  findTarget(pixelX, pixelY) {
    const [scaleX, scaleY] = ["x", "y"].map((name) => this.panel.view.scale(name));
    const point = findMinimum(this.listPoints(), ({ x, y }) => {
      const distance = Math.abs(scaleX(x) - pixelX);
      return distance <= SNAP_DISTANCE_PX ? distance + Math.abs(scaleY(y) - pixelY) : 1e6 + distance;
    });
    if (!point) return undefined;
    // A step has its value up to the next point. And when zoomed in, the nearest point may be outside the plot.
    const hasSteps = this.series.every(({ mark }) => mark.interpolate === "step-after");
    const pixel = scaleX(point.x);
    const isSnapped = hasSteps ? Math.abs(pixel - pixelX) <= SNAP_DISTANCE_PX : pixel >= -1 && pixel <= this.panel.view.width() + 1;
    return this.createTarget(isSnapped ? point.x : scaleX.invert(pixelX));
  }

  describeTarget({ x }) {
    const axis = this.panel.figure.xChannel;
    const lines = [{ label: `${formatChannel({ [axis.field]: x }, axis)} ${getUnit(axis)}` }];
    for (const { name, channels, mark, rows } of this.series) {
      const getX = (row) => row[channels.x.field];
      if (x < getX(rows[0]) || x > getX(rows.at(-1))) continue;
      const row = mark.interpolate === "step-after" ? rows.findLast((item) => getX(item) <= x) : findMinimum(rows, (item) => Math.abs(getX(item) - x));
      if (row[channels.y.field] === null) continue;
      // An area whose y2 is the series below it is a band of a stack, whose value is its height.
      const isStacked = channels.y2 && name !== undefined;
      const value = isStacked ? numberFormat.format(Math.abs(row[channels.y.field] - row[channels.y2.field])) : formatChannel(row, channels.y, channels.y2);
      const color = name === undefined ? mark.color : this.panel.view.scale("color")(name);
      lines.push({ label: String(name ?? mark.description ?? channels.y.field), value: `${value} ${getUnit(channels.y)}`, color });
      lines.push(...describeTooltipChannels(row, channels));
    }
    for (const { rows, channels, mark } of this.panel.layers) {
      if (mark.type === "rule" && !channels.x && rows.length === 1) {
        lines.push({ label: mark.description ?? "dashed line", value: `${formatChannel(rows[0], channels.y)} ${getUnit(channels.y)}` });
      }
    }
    return lines;
  }
}

/** Inspects bars, cells, points and intervals: a target is one mark. */
class MarkInspector {
  constructor(panel) {
    this.panel = panel;
  }

  listTargets() {
    const { view, layers } = this.panel;
    const targets = view.scenegraph().root.items[0].items.flatMap((mark) => {
      const layer = layers[/^layer(\d+)_marks$/.exec(mark.name)?.[1]];
      return layer ? mark.items.map(({ bounds, datum }) => ({ bounds, row: datum, channels: layer.channels })) : [];
    });
    const getRowPosition = ({ bounds }) => Math.round((bounds.y1 + bounds.y2) / 2);
    return targets
      .filter(({ bounds }) => bounds.x1 <= bounds.x2 && bounds.x2 >= 0 && bounds.x1 <= view.width())
      .sort((a, b) => getRowPosition(a) - getRowPosition(b) || a.bounds.x1 - b.bounds.x1);
  }

  findTarget(x, y) {
    return findMinimum(this.listTargets(), ({ bounds: { x1, x2, y1, y2 } }) => {
      const distance = Math.hypot(x - clampValue(x, x1, x2), y - clampValue(y, y1, y2));
      return distance + 1e-4 * (x2 - x1); // of overlapping marks, the narrower one
    });
  }

  describeTarget({ row, channels }) {
    const lines = new Map();
    for (const name of ["y", "color", "x"]) {
      const channel = channels[name];
      if (!channel?.field) continue;
      const text = formatChannel(row, channel, channels[`${name}2`]);
      const color = name === "color" ? this.panel.view.scale("color")(row[channel.field]) : undefined;
      const isNumber = channel.type === "quantitative";
      lines.set(channel.field, { label: isNumber ? `${text} ${getUnit(channel)}` : text, color });
    }
    return [...lines.values(), ...describeTooltipChannels(row, channels)];
  }
}

// A chart of one or more panels with a common x axis: drawing, zoom, and pointer and keyboard input.

const MIN_DRAG_PX = 8;
const MIN_ZOOM_FRACTION = 1e-5;
const MAX_LABEL_FRACTION = 0.4;
const PAGE_STEP_COUNT = 20;

class Figure {
  /** `figures` is the list of all figures of the page, among which zoom is linked. */
  constructor(element, { section, panels }, figures) {
    Object.assign(this, { element, figures, domain: null, targetIndex: -1, rendering: Promise.resolve() });
    this.panels = panels.map((panel) => new Panel(this, panel));
    const x = (this.xChannel = this.panels.at(-1).getChannel("x") ?? {});
    const isTime = "zone" in x;
    const title = isTime ? `${x.title || "time"}${x.zone ? ` (${formatZone(x.zone)})` : ""}` : (x.title ?? "");
    const hasCategoryBars = this.panels.every(({ layers }) => layers.every(({ channels, mark }) => channels.y?.type === "nominal" && mark.type !== "rect"));
    this.extent = x.type === "quantitative" && !hasCategoryBars ? this.computeExtent() : null;
    this.linkKey = isTime ? `time ${Boolean(x.zone)}` : `${section} ${title}`;
    element.replaceChildren(
      ...this.panels.flatMap(({ header, plot }) => [header, plot]),
      createElement("div", "axis-title x-title", title),
      ...this.panels.map(({ legend }) => legend),
    );
    if (this.extent) this.addZoomControls();
    for (const panel of this.panels) this.addPointerListeners(panel);
    element.addEventListener("keydown", (event) => this.handleKey(event));
    element.addEventListener("blur", hideTooltip);
  }

  /** Return the unzoomed x range, or null if it is empty. */
  computeExtent() {
    let [low, high] = this.xChannel.scale?.domain ?? [Infinity, -Infinity];
    for (const { channels, columns } of this.xChannel.scale?.domain ? [] : this.panels.flatMap(({ layers }) => layers)) {
      for (const value of [channels.x, channels.x2].flatMap((channel) => columns[channel?.field] ?? [])) {
        if (value !== null) [low, high] = [Math.min(low, value), Math.max(high, value)];
      }
    }
    if (low === high && "zone" in this.xChannel) return [low - 60, high + 60];
    return low < high ? [low, high] : null;
  }

  addZoomControls() {
    const controls = [
      ["zoom-in", "+", "Zoom in", () => this.scaleDomain(0.5)],
      ["zoom-out", "−", "Zoom out", () => this.scaleDomain(2)],
      ["reset-zoom", "Reset", "Reset the zoom", () => this.setLinkedDomain(null)],
    ];
    const buttons = controls.map(([className, text, label, onclick]) =>
      Object.assign(createElement("button", className, text), { ariaLabel: label, title: label, onclick, tabIndex: -1 }),
    );
    this.resetButton = Object.assign(buttons[2], { disabled: true });
    this.panels[0].header.append(createElement("div", "zoom-controls", ...buttons));
  }

  /** Create the views if necessary, and render them at the element's width. A failure affects only this figure. */
  drawPanels(libraries) {
    this.libraries = libraries;
    this.rendering = this.rendering
      .then(async () => {
        this.width = this.element.clientWidth;
        this.labelWidth ??= Math.max(...this.panels.map((panel) => panel.measureLabelWidth()));
        const leftPadding = Math.min(this.labelWidth, Math.round(MAX_LABEL_FRACTION * this.width));
        const domain = this.domain ?? ("zone" in this.xChannel || this.panels.length > 1 ? this.extent : null);
        for (const panel of this.panels) {
          if (!panel.view) panel.createView(libraries);
          await panel.renderView(this.width, leftPadding, domain);
        }
        this.element.dataset.drawn = "";
      })
      .catch((error) => {
        this.element.replaceChildren(createElement("p", "warning failed", `This chart could not be drawn: ${error.message}`));
        console.error(error);
      });
    return this.rendering;
  }

  /** Zoom to `domain`, or reset if it is null. Linked figures follow if their range overlaps it, and else reset. */
  setLinkedDomain(domain) {
    hideTooltip();
    for (const figure of this.figures) {
      if (!figure.extent || figure.linkKey !== this.linkKey) continue;
      const isOverlapping = domain && figure.extent[0] < domain[1] && domain[0] < figure.extent[1];
      figure.setDomain(isOverlapping ? domain : null);
    }
  }

  setDomain(domain) {
    if (domain === this.domain) return;
    Object.assign(this, { domain, targetIndex: -1 });
    this.resetButton.disabled = !domain;
    if (domain) this.element.dataset.domain = domain.join();
    else delete this.element.dataset.domain;
    if (this.libraries) this.drawPanels(this.libraries);
  }

  /** Zoom to a range of length `span` from `start`, moved inside the extent. */
  setRange(start, span) {
    const [low, high] = this.extent;
    span = Math.max(span, MIN_ZOOM_FRACTION * (high - low));
    start = clampValue(start, low, high - span);
    this.setLinkedDomain(span >= (high - low) * (1 - 1e-9) ? null : [start, start + span]);
  }

  /** Multiply the visible range by `factor`, keeping the point at `fraction` of its width fixed. */
  scaleDomain(factor, fraction = 0.5) {
    const [low, high] = this.domain ?? this.extent;
    this.setRange(low + (high - low) * fraction * (1 - factor), (high - low) * factor);
  }

  panDomain(fraction) {
    const [low, high] = this.domain ?? this.extent;
    this.setRange(low + (high - low) * fraction, high - low);
  }

  isDrawn() {
    return "drawn" in this.element.dataset;
  }

  addPointerListeners(panel) {
    let dragStart = null;
    const addListener = (type, listener) =>
      panel.plot.addEventListener(type, (event) => this.isDrawn() && listener(event, ...panel.locatePointer(event)), { passive: false });
    const endDrag = () => ([dragStart, panel.brush.hidden] = [null, true]);
    addListener("pointerdown", (event, x, y) => {
      panel.showTarget(panel.inspector.findTarget(x, y), event);
      if (!this.extent || event.button !== 0) return;
      dragStart = x;
      panel.plot.setPointerCapture(event.pointerId);
    });
    addListener("pointermove", (event, x, y) => {
      panel.showTarget(panel.inspector.findTarget(x, y), event);
      if (dragStart === null || Math.abs(x - dragStart) < MIN_DRAG_PX) return;
      panel.showOverlay(panel.brush, { x1: Math.min(x, dragStart), x2: Math.max(x, dragStart), y1: 0, y2: panel.view.height() });
    });
    addListener("pointerup", (_, x) => {
      if (dragStart !== null && Math.abs(x - dragStart) >= MIN_DRAG_PX) {
        const [start, end] = [x, dragStart].map(panel.view.scale("x").invert).sort((a, b) => a - b);
        this.setRange(start, end - start);
      }
      endDrag();
    });
    addListener("pointercancel", () => (endDrag(), hideTooltip()));
    addListener("pointerleave", (event) => event.pointerType === "mouse" && hideTooltip());
    addListener("dblclick", () => this.extent && this.setLinkedDomain(null));
    addListener("wheel", (event, x) => {
      if (!this.extent || !(event.ctrlKey || event.metaKey)) return;
      event.preventDefault();
      this.scaleDomain(event.deltaY > 0 ? 1.25 : 0.8, x / panel.view.width());
    });
  }

  stepTarget(stepCount) {
    const targets = this.panels.flatMap((panel) => panel.inspector.listTargets().map((target) => ({ panel, target })));
    this.targetIndex = clampValue(this.targetIndex + stepCount, 0, targets.length - 1);
    const { panel, target } = targets[this.targetIndex] ?? {};
    panel?.showTarget(target);
  }

  handleKey(event) {
    if (!this.isDrawn() || event.ctrlKey || event.metaKey || event.altKey) return;
    const steps = { ArrowLeft: -1, ArrowRight: 1, PageUp: -PAGE_STEP_COUNT, PageDown: PAGE_STEP_COUNT, Home: -Infinity, End: Infinity };
    const factor = { "+": 0.5, "=": 0.5, "-": 2 }[event.key];
    const stepCount = steps[event.key];
    if (this.extent && event.shiftKey && Math.abs(stepCount) === 1) this.panDomain(stepCount / 4);
    else if (stepCount) this.stepTarget(stepCount);
    else if (this.extent && factor) this.scaleDomain(factor);
    else if (["0", "Escape"].includes(event.key)) this.extent ? this.setLinkedDomain(null) : hideTooltip();
    else return;
    event.preventDefault();
  }
}

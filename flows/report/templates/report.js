// Starts the page: the expiry notice, the contents, the tables, and the charts nearest to the viewport first.

const EXPIRY_CHECK_INTERVAL_MS = 10_000;
const BACKGROUND_DRAW_DELAY_MS = 50;

function updateExpiryNotice() {
  const notice = document.getElementById("expired");
  if (notice) notice.hidden = Date.now() / 1000 < Number(notice.dataset.validUntil);
}

function markCurrentSection() {
  const sections = [...document.querySelectorAll("main > section")];
  const currentIndex = Math.max(0, sections.findLastIndex((section) => section.getBoundingClientRect().top < innerHeight / 3));
  document.querySelectorAll("nav > ol > li").forEach((item, index) => item.classList.toggle("current", index === currentIndex));
}

/** Decode the element `id`, whose text is JSON in gzip and Base64. */
function readCompressedJson(id) {
  const text = atob(document.getElementById(id).textContent);
  const bytes = new Uint8Array(text.length);
  for (let index = 0; index < text.length; index++) bytes[index] = text.charCodeAt(index);
  return new Response(new Response(bytes).body.pipeThrough(new DecompressionStream("gzip"))).json();
}

/** Import Vega from the embedded modules, which are listed with dependencies first. */
async function importLibraries() {
  const urls = new Map();
  for (const [name, source] of Object.entries(await readCompressedJson("vega-modules"))) {
    const linked = source.replace(/"npm:([\w.-]+)"/g, (_, dependency) => `"${urls.get(dependency)}"`);
    urls.set(name, URL.createObjectURL(new Blob([linked], { type: "text/javascript" })));
  }
  const [vega, vegaLite, interpreter] = await Promise.all(["vega", "vega-lite", "vega-interpreter"].map((name) => import(urls.get(name))));
  return { vega, vegaLite, interpreter };
}

async function initializeFigures(elements) {
  const [data, libraries] = await Promise.all([readCompressedJson("figure-data"), importLibraries()]);
  const figures = [];
  elements.forEach((element, index) => figures.push(new Figure(element, data[index], figures)));
  const drawOnce = (figure) => figure.libraries || figure.drawPanels(libraries);
  for (const figure of figures) {
    const drawIfNear = (entries) => entries.some(({ isIntersecting }) => isIntersecting) && drawOnce(figure);
    const redrawIfResized = () => figure.isDrawn() && figure.width !== figure.element.clientWidth && figure.drawPanels(libraries);
    new IntersectionObserver(drawIfNear, { rootMargin: "300px" }).observe(figure.element);
    new ResizeObserver(() => requestAnimationFrame(redrawIfResized)).observe(figure.element);
  }
  addEventListener("beforeprint", () => figures.forEach(drawOnce));
  await Promise.all(figures.filter(({ element }) => element.getBoundingClientRect().top < innerHeight).map(drawOnce));
  // Vega renders asynchronously, which a browser need not await before it prints. So the rest is drawn in advance.
  const drawNext = async () => {
    const figure = figures.find((item) => !item.libraries);
    if (figure) await drawOnce(figure).then(() => setTimeout(drawNext, BACKGROUND_DRAW_DELAY_MS));
  };
  setTimeout(drawNext, 10 * BACKGROUND_DRAW_DELAY_MS);
}

updateExpiryNotice();
setInterval(updateExpiryNotice, EXPIRY_CHECK_INTERVAL_MS);
document.querySelectorAll("table").forEach(initializeTable);
markCurrentSection();
addEventListener("scroll", markCurrentSection, { passive: true });
addEventListener("wheel", hideTooltip, { passive: true });
addEventListener("pointerdown", hideTooltip, { capture: true });
const figureElements = document.querySelectorAll("figure.chart");
if (figureElements.length) await initializeFigures(figureElements);
document.documentElement.dataset.ready = "";

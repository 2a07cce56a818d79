// Sorts tables by the values of their formatted cells.

const UNIT_SIZES = new Map(
  Object.entries({
    ...{ mW: 1e-3, W: 1, kW: 1e3, MW: 1e6, GW: 1e9 },
    ...{ J: 1, kJ: 1e3, MJ: 1e6, Wh: 3600, kWh: 3.6e6, MWh: 3.6e9, GWh: 3.6e12 },
    ...{ ms: 1e-3, s: 1, min: 60, h: 3600, d: DAY_S },
    ...{ g: 1e-3, kg: 1, t: 1e3 },
  }),
);
const MAX_UNWRAPPED_LENGTH = 16;
const textCollator = new Intl.Collator("en", { numeric: true });

/** Return the quantity with which `text` starts, in base units, or NaN. Dates and clock times sort as text. */
function parseQuantity(text) {
  const match = /^([+-]?\d[\d,]*(?:\.\d+)?(?:e[+-]?\d+)?)\s*([A-Za-z]*)/.exec(text.replace("−", "-"));
  if (!match || /^\d{4}-\d\d|^\d+:\d\d/.test(text)) return NaN;
  return match[1].replaceAll(",", "") * (UNIT_SIZES.get(match[2]) ?? 1);
}

/** Sort by the column of `header`, or reverse its order. Quantities precede text, and missing values are last. */
function sortTable(table, header) {
  const sign = header.ariaSort === "ascending" ? -1 : 1;
  for (const cell of header.parentElement.cells) cell.removeAttribute("aria-sort");
  header.ariaSort = sign > 0 ? "ascending" : "descending";
  const entries = [...table.tBodies[0].rows].map((row) => {
    const text = row.cells[header.cellIndex]?.textContent.trim() ?? "";
    const value = parseQuantity(text);
    return { row, text, value, rank: ["", "n/a"].includes(text) ? 2 : Number(Number.isNaN(value)) };
  });
  entries.sort((a, b) => a.rank - b.rank || sign * (a.value - b.value || textCollator.compare(a.text, b.text)));
  for (const { row } of entries) table.tBodies[0].append(row);
}

function initializeTable(table) {
  for (const cell of table.querySelectorAll("td")) {
    cell.classList.add(cell.textContent.length > MAX_UNWRAPPED_LENGTH ? "long" : "short");
  }
  if (table.tBodies[0].rows.length < 2) return;
  for (const header of table.tHead.rows[0].cells) {
    const button = createElement("button", "", header.textContent);
    if (!header.textContent) button.ariaLabel = "Sort";
    button.addEventListener("click", () => sortTable(table, header));
    header.replaceChildren(button);
  }
}

// Formats numbers and clock times. page.py concatenates the scripts into one module.

const DAY_S = 86400;
const TICK_STEPS_S = [1, 2, 5, 15, 30, 60, 120, 300, 900, 1800, 3600, 7200, 10800, 21600, 43200].concat(
  [1, 2, 4, 7, 14].map((dayCount) => dayCount * DAY_S),
);
const MONTH_NAMES = "Jan Feb Mar Apr May Jun Jul Aug Sep Oct Nov Dec".split(" ");
const numberFormat = new Intl.NumberFormat("en-US", {
  maximumSignificantDigits: 5,
  maximumFractionDigits: 0,
  roundingPriority: "morePrecision",
});
const offsetFormats = new Map();

/** Create an element. Strings among `children` become text nodes, so they are never parsed as markup. */
function createElement(tag, className, ...children) {
  const element = document.createElement(tag);
  if (className) element.className = className;
  element.append(...children);
  return element;
}

function clampValue(value, low, high) {
  return Math.max(low, Math.min(high, value));
}

function formatOffset(offsetS) {
  return `UTC${offsetS < 0 ? "-" : "+"}${new Date(Math.abs(offsetS) * 1000).toISOString().slice(11, 16)}`;
}

function formatZone(zone) {
  return /^[+-]/.test(zone) ? `UTC${zone}`.replace("+00:00", "") : zone;
}

/** Return the UTC offset in seconds of `zone` (an IANA name, an offset or null) at `timeS`. */
function getOffsetS(timeS, zone) {
  let text = zone ?? "";
  if (zone && !/^[+-]/.test(zone)) {
    if (!offsetFormats.has(zone)) {
      offsetFormats.set(zone, new Intl.DateTimeFormat("en-US", { timeZone: zone, timeZoneName: "longOffset" }));
    }
    text = offsetFormats.get(zone).format(timeS * 1000);
  }
  const match = /([+-])(\d\d):(\d\d)/.exec(text);
  return match ? (match[1] === "-" ? -60 : 60) * (60 * match[2] + Number(match[3])) : 0;
}

function formatTime(timeS, zone) {
  const offsetS = getOffsetS(timeS, zone);
  const text = new Date(Math.round(timeS + offsetS) * 1000).toISOString().slice(0, 19).replace("T", " ");
  return text.replace(/:00$/, "") + (zone ? ` ${offsetS ? formatOffset(offsetS) : "UTC"}` : "");
}

/** Format the value of `channel` in `row`, or its range if `endChannel` is given, without a unit. */
function formatChannel(row, channel, endChannel) {
  const values = [channel, endChannel].filter((item) => item?.field).map(({ field }) => row[field]);
  const formatValue = (value) => {
    if (typeof value !== "number") return String(value ?? "n/a");
    return "zone" in channel ? formatTime(value, channel.zone) : numberFormat.format(value);
  };
  return values.map(formatValue).join(" to ");
}

/** Return the unit in an axis title such as "kW" or "wait (min)", or else the title. */
function getUnit(channel) {
  return "zone" in channel ? "" : (/\(([^()]+)\)$/.exec(channel.title ?? "")?.[1] ?? channel.title ?? "");
}

/** Return about `maxCount` ticks or fewer at round local times of `zone`, and their labels of one or two lines. */
function buildTimeTicks([startS, endS], zone, maxCount) {
  const minStepS = (endS - startS) / maxCount;
  const stepS = TICK_STEPS_S.find((step) => step >= minStepS);
  const monthStep = [1, 2, 3, 6].find((count) => count * 31 * DAY_S >= minStepS) ?? 12 * Math.ceil(minStepS / 366 / DAY_S);
  const ticks = new Map();
  // A range with a daylight saving transition has two offsets, and each tick is valid in only one.
  for (const offsetS of new Set([0, 0.25, 0.5, 0.75, 1].map((part) => getOffsetS(startS + part * (endS - startS), zone)))) {
    const year = new Date((startS + offsetS) * 1000).getUTCFullYear();
    for (let index = 0; ; index++) {
      const localS = stepS ? (Math.ceil((startS + offsetS) / stepS) + index) * stepS : Date.UTC(year, index * monthStep) / 1000;
      const timeS = localS - offsetS;
      if (!(timeS <= endS)) break;
      if (timeS >= startS && getOffsetS(timeS, zone) === offsetS) ticks.set(timeS, new Date(localS * 1000));
    }
  }
  const values = [...ticks.keys()].sort((a, b) => a - b);
  let previousContext;
  const labels = values.map((value) => {
    const date = ticks.get(value);
    const [month, year] = [MONTH_NAMES[date.getUTCMonth()], String(date.getUTCFullYear())];
    const day = `${date.getUTCDate()} ${month}`;
    const clock = date.toISOString().slice(11, stepS < 60 ? 19 : 16);
    const [label, context] = stepS < DAY_S ? [clock, day] : [stepS ? day : month, year];
    const lines = context === previousContext ? [label] : [label, context];
    previousContext = context;
    return lines;
  });
  return { values, labels };
}

"use strict";
// The report data, and formatting of its numbers and dates.

const report = JSON.parse(document.getElementById("contents").textContent);
const DAY_MS = 86400000;
const MONTHS = "Jan Feb Mar Apr May Jun Jul Aug Sep Oct Nov Dec".split(" ");
const PLACEHOLDER = "–";
// In the order of urgency.
const STATUSES = {
  ready: { label: "Ready to pick", color: "#33408f" },
  coming: { label: "Coming up", color: "#c0558d" },
  stale: { label: "Stale", color: "#d99a2b" },
  later: { label: "Later", color: "#7fae45" },
  picked: { label: "Picked", color: "#5f9ea0" },
  few: { label: "Too few berries", color: "#9aa0b1" },
  unseen: { label: "Not surveyed", color: "#c9ccd8" },
};

const compareNames = new Intl.Collator("en", { numeric: true }).compare;
const sumValues = (numbers) => numbers.reduce((total, number) => total + number, 0);
const formatInteger = (number) => Math.round(number).toLocaleString("en");
const formatCount = (count, singular, plural = `${singular}s`) =>
  `${formatInteger(count)} ${count === 1 ? singular : plural}`;
const capitalize = (text) => text[0].toUpperCase() + text.slice(1);
const formatPercent = (percent) => (percent == null ? PLACEHOLDER : `${Math.round(percent)}%`);
const formatRate = (rate) => (rate == null ? PLACEHOLDER : rate < 10 ? rate.toFixed(1) : formatInteger(rate));

// Days are ISO strings, parsed as UTC so that the reader's time zone cannot shift them.
const parseDay = (day) => Date.parse(day.slice(0, 10));
const getAgeDays = (day) => Math.round((parseDay(report.today) - parseDay(day)) / DAY_MS);

function formatDay(day, withYear = false) {
  const [year, month, date] = day.slice(0, 10).split("-").map(Number);
  const isThisYear = report.today.startsWith(year);
  return `${date} ${MONTHS[month - 1]}${withYear || !isThisYear ? ` ${year}` : ""}`;
}

const formatDateTime = (time) => `${formatDay(time)}, ${time.slice(11)}`;
const formatDayRange = (first, last) =>
  first === last ? formatDay(first) : `${formatDay(first)} to ${formatDay(last)}`;

function formatDuration(seconds) {
  if (seconds == null) return "no end logged";
  if (seconds < 90) return `${formatInteger(seconds)} s`;
  return seconds < 5400 ? `${formatInteger(seconds / 60)} min` : `${(seconds / 3600).toFixed(1)} h`;
}

// More digits would overstate the precision of a fit on a few plots.
const formatWeight = (weight) => weight.toLocaleString("en", { maximumSignificantDigits: weight < 100 ? 2 : 3 });
const formatKilograms = ([likely]) => `${formatWeight(likely)} kg`;
const formatInterval = ([, low, high]) => `${formatWeight(low)} to ${formatWeight(high)} kg`;

const describeReason = (code) => report.reasons[code]?.[0] ?? code.replaceAll("_", " ");
const getCurrentDay = (plot) => plot.days[plot.current];
const getBerryCount = (day) => sumValues(day.counts);

// A mean over stills is small, so it keeps its decimals, as in the exports.
const formatBerries = (day, count) => count.toLocaleString("en", { maximumFractionDigits: day.passes ? 0 : 2 });
const formatDayCount = (day, count) => `${formatBerries(day, count)}${day.passes ? "" : " a still"}`;

function formatStatus(plot) {
  if (plot.status === "coming") return plot.due ? "Any day now" : `Ready about ${formatDay(plot.expected[0])}`;
  if (plot.status === "stale") return `Stale: seen ${getAgeDays(getCurrentDay(plot).day)} days ago`;
  if (plot.status === "picked") return `Picked on ${formatDay(plot.pickedOn)}`;
  return STATUSES[plot.status].label;
}

function listDayWarnings(day) {
  return [
    ...(day.reasons ?? []).map(describeReason),
    day.short && "the walk was shorter than on other days",
    day.doubt && `not used: ${day.doubt}`,
    day.unsureDate && "the date may be wrong",
    day.picked && "picked since the survey before",
    day.newModels && `model changed to ${day.newModels.join(", ")}`,
  ].filter(Boolean);
}

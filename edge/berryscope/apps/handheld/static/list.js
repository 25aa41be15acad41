// The plot list screen. Its `purpose` is to choose a plot, to show results, or to move a pass or still.

import { selectPlot } from "./camera.js";
import { correctItem } from "./item.js";
import { createButton, createNode, formatDay, formatPercent, formatSide, getElement, joinLabels, pluralize, setName } from "./components.js";
import { requestApi } from "./api.js";
import {
  askQuestion, getRoute, goHome, navigateTo, refreshScreen, registerScreen, runAction, showError, showToast, updateRoute,
} from "./screens.js";
import { postChange, rig } from "./state.js";

const TITLES = { choose: "Choose a plot", results: "Results", move: "Move it to…" };
const STATUSES = { done: "✓ Done", unfinished: "Unfinished", todo: "" };
const FILTERS = { all: "All", todo: "To do", unfinished: "Unfinished" };
const CLOCK_TOLERANCE_MS = 2 * 3600_000;
let listing = null;
let latestRequest = null; // responses to older requests are ignored

function onEnter({ purpose, searchText = "" }) {
  listing = null;
  getElement("list-title").textContent = TITLES[purpose];
  getElement("search").value = searchText;
  getElement("list").replaceChildren();
  getElement("import").hidden = purpose !== "choose";
  for (const id of ["download", "round", "bar", "filters"]) getElement(id).hidden = purpose !== "results";
}

async function loadList({ purpose, searchText = "", show = "all", start, scrollTop }) {
  const request = (latestRequest = requestApi("plots", { query: { q: searchText, show, start } }));
  const [response, isFirst] = [await request, !listing];
  if (request !== latestRequest || getRoute().screen !== "list") return;
  listing = response;
  renderProgress(response, purpose, show);
  const list = getElement("list");
  list.replaceChildren(...renderRows(response, purpose, searchText, show).map((row) => (row.matches("li") ? row : createNode("li", row))));
  if (isFirst && scrollTop != null) list.scrollTop = scrollTop;
  else if (isFirst && purpose !== "results") list.querySelector("[aria-current=true]")?.scrollIntoView({ block: "center" });
}

function renderProgress({ progress, tally }, purpose, show) {
  const { listed, done, unfinished, since } = progress;
  const doneText = `${listed ? `${done} of ${listed}` : done} done`;
  getElement("progress").textContent = purpose === "results" ? `${doneText} since ${formatDay(since)}` : purpose === "choose" ? doneText : "";
  for (const [name, count] of Object.entries({ done, unfinished })) {
    getElement("bar").querySelector(`.${name}`).style.width = `${(100 * count) / (listed || done + unfinished || 1)}%`;
  }
  for (const filter of getElement("filters").children) {
    filter.replaceChildren(FILTERS[filter.value], createNode("br"), tally[filter.value]);
    filter.setAttribute("aria-pressed", filter.value === show);
  }
}

function renderRows({ plots, earlier, later, new_name, clock }, purpose, searchText, show) {
  const renderPageLink = (start, label) => start != null && createButton("", () => applyFilters({ start }), label);
  const canUseNewName = purpose !== "results" && new_name;
  const mark = rig.state?.progress.listed ? createNode("mark", "Not in the plot list") : "A new plot";
  const emptyText = searchText ? "No plot matches." : show === "all" ? "There are no plots yet. Import a list, or type a name." : "None.";
  return [
    purpose === "results" && renderClockWarning(clock),
    renderPageLink(earlier, "Earlier plots"),
    ...plots.map((plot) => renderPlotRow(plot, purpose)),
    renderPageLink(later, "More plots"),
    !plots.length && createNode("li.text", emptyText),
    canUseNewName &&
      createButton(".row.unused", () => onPlotChosen(new_name), createNode("strong", `Use “${new_name}”`), createNode("span", mark)),
  ].filter(Boolean);
}

// A Raspberry Pi has no RTC battery, and no NTP in the field.
function renderClockWarning(clock) {
  const rigTime = new Date(clock);
  if (Math.abs(rigTime - Date.now()) < CLOCK_TOLERANCE_MS) return null;
  const timeText = rigTime.toLocaleString("en-GB", { dateStyle: "medium", timeStyle: "short" });
  return createNode("li.caution", `The rig's clock says ${timeText}, and dates the results. Set it, or re-date them in the office.`);
}

function renderPlotRow(plot, purpose) {
  const row = createButton(
    ".row",
    () => onPlotChosen(plot.id),
    setName(createNode("strong"), plot.id, 16),
    createNode(`em.chip.${plot.status}`, STATUSES[plot.status]),
    createNode("span", plot.is_unlisted ? createNode("mark", "Not in the plot list") : plot.details),
    purpose === "results" && plot.status !== "todo" && createNode("span.figures", ...renderMetrics(plot)),
  );
  row.setAttribute("aria-current", plot.id === rig.state?.plot?.id);
  row.dataset.plot = plot.id;
  return row;
}

function renderMetrics({ sides, stills }) {
  const renderMetric = (label, value, result) => {
    const flags = result.doubts.length > 0 && createNode("mark", joinLabels(...result.doubts.map((flag) => flag.title)));
    return createNode("span", label, createNode("b", value), ` · ${formatPercent(result.ripe_share)} ripe `, flags);
  };
  return [
    ...sides.filter((side) => side.berries != null).map((side) => renderMetric(`${formatSide(side.side)} `, side.berries, side)),
    ...sides.filter((side) => side.is_missing).map((side) => createNode("mark", `${formatSide(side.side)} side missing`)),
    stills && renderMetric("", pluralize(stills.count, "still"), stills),
  ];
}

async function onPlotChosen(id) {
  const { purpose, item } = getRoute();
  if (purpose === "results") {
    updateRoute({ scrollTop: getElement("list").scrollTop });
    navigateTo("plot", { id });
  } else if (purpose === "move") {
    if (await correctItem(item, { plot: id })) history.back();
  } else if (await selectPlot(id)) {
    goHome();
  }
}

async function applyFilters(filters) {
  updateRoute({ start: null, scrollTop: null, ...filters });
  await refreshScreen();
  getElement("list").scrollTop = 0;
}

// Enter selects a plot only if the match is unambiguous, and names a new one only on a rig without a plot list.
// Otherwise it only closes the keyboard.
async function submitSearch(search) {
  const response = await runAction(() => requestApi("plots", { query: { q: search.value } }));
  const isNewPlot = getRoute().purpose === "choose" && !response?.progress.listed && !response?.plots.length;
  const exactMatch = response?.typed === search.value && (response.meant || (isNewPlot && response.new_name));
  search.blur();
  if (exactMatch) onPlotChosen(exactMatch);
}

async function importList(file) {
  const { max_bytes, too_large } = rig.state.list_limit;
  if (file.size > max_bytes) return showError(new Error(`${file.name}: ${too_large}`));
  const body = new FormData();
  body.append("list", file);
  const state = await runAction(() => postChange("plots", body, 120));
  if (!state) return;
  getElement("search").value = "";
  showToast(`Imported ${pluralize(state.progress.listed, "plot")}.`);
  applyFilters({ searchText: "" });
}

async function chooseRound() {
  const [today, ...earlier] = listing.round_starts;
  const answers = [["Start a new round today", today], ...earlier.map((day) => [`Count from ${formatDay(day)}`, day])];
  const text = `Progress counts the work since ${formatDay(listing.progress.since)}. Changing that deletes nothing.`;
  const since = await askQuestion(text, answers);
  if (since) runAction(() => postChange("round", { since }));
}

registerScreen("list", { onEnter, refresh: loadList });
getElement("search").oninput = ({ target }) => applyFilters({ searchText: target.value });
getElement("search").onkeydown = ({ key, target }) => {
  if (key === "Enter" && target.value.trim()) submitSearch(target);
};
for (const filter of getElement("filters").children) filter.onclick = () => applyFilters({ show: filter.value });
getElement("round").onclick = () => listing && chooseRound();
getElement("import").onclick = () => getElement("file").click();
getElement("file").onchange = ({ target }) => {
  const [file] = target.files;
  target.value = ""; // so that choosing the same file again fires a change event
  if (file && rig.state) importList(file);
};

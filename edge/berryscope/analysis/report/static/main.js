// Routing by URL hash, filters and printing.

// `sortPlots` gives the view's order, which a plot's Previous and Next links follow.
const TABS = {
  pick: { label: "Pick", view: renderOverview, sortPlots: sortByUrgency },
  plots: { label: "Plots", view: renderPlotsView, sortPlots: sortAsPlotTable },
  cultivars: { label: "Cultivars", view: renderCultivarsView },
  map: { label: "Map", view: renderMapView },
  days: { label: "Days", view: renderDaysView, sortPlots: sortAsDayTable },
  rigs: { label: "Rigs", view: renderRigsView },
};
const FILTERS = ["search", "cultivar", "status"];
const getElement = (id) => document.getElementById(id);
const tabs = Object.keys(TABS).filter(
  (tab) => report.plots.length || ["pick", "rigs"].includes(tab) || (tab === "map" && report.sites.length),
);
const scrollPositions = new Map();
let lastTab = "pick";

function getOpenPlot() {
  const name = new URLSearchParams(location.hash.slice(1)).get("plot");
  return report.plots.find((plot) => plot.name === name);
}

function renderView() {
  const plot = getOpenPlot();
  if (!plot) lastTab = tabs.find((tab) => getTabHash(tab) === location.hash) ?? "pick";
  for (const link of getElement("tabs").querySelectorAll("a"))
    link.setAttribute("aria-current", !plot && link.hash === getTabHash(lastTab) && "page");
  getElement("filters").hidden = Boolean(plot) || lastTab === "rigs" || !report.plots.length;
  const plots = filterPlots();
  const isEmpty = !plots.length && isFiltered() && lastTab !== "rigs";
  getElement("view").replaceChildren(
    h("div", plot ? renderPlotView(plot) : isEmpty ? renderNoMatch() : TABS[lastTab].view(plots)),
  );
  drawCharts();
}

// Call `mutate` and render again, preserving keyboard focus and scroll position.
function updateState(mutate) {
  const focused = document.activeElement;
  const selector = focused.id ? `#${focused.id}` : `#view [aria-label="${focused.getAttribute("aria-label")}"]`;
  const top = scrollY;
  mutate();
  renderView();
  if (focused.matches("button, select")) document.querySelector(selector)?.focus({ preventScroll: true });
  scrollTo(0, top);
}

function setFilters(filters) {
  for (const [name, value] of Object.entries(filters))
    if (getElement(name).value !== value) getElement(name).value = value;
  updateState(() => {
    Object.assign(state, filters);
    state.visibleCounts.clear();
  });
}

// A plot's page prints alone. Any other view prints all the views, with all filtered rows and days.
function renderPrintLayout() {
  if (getElement("paper").hasChildNodes()) return;
  const plot = getOpenPlot(),
    plots = filterPlots();
  const filters = [
    state.search.trim() && `“${state.search.trim()}”`,
    state.cultivar,
    state.status && getElement("status").selectedOptions[0].text,
  ];
  const printed = tabs.filter((tab) =>
    tab === "map" ? report.sites.length : tab !== "cultivars" || report.cultivars.length,
  );
  const withImages = plots.filter(({ pictures }) => pictures.length);
  state.isPrinting = true;
  getElement("paper").append(
    h(
      "div",
      plot
        ? renderPlotView(plot)
        : [
            isFiltered() &&
              h("section.warning", h("p", `Only the plots that match: ${filters.filter(Boolean).join(", ")}.`)),
            printed.map((tab) => TABS[tab].view(plots)),
            withImages.length > 0 &&
              renderSection(
                "newest-pictures",
                "What the cameras saw",
                h("div.pictures", withImages.map(({ name, pictures }) => renderFigure(pictures[0], name))),
              ),
          ],
    ),
  );
  state.isPrinting = false;
  drawCharts();
}

function initializePage() {
  const days = [
    ...new Set([...report.plots.flatMap((plot) => plot.days), ...report.unnamed].map(({ day }) => day)),
  ].sort();
  getElement("subtitle").textContent = [
    `As of ${formatDay(report.today, true)}`,
    days.length && `surveys since ${formatDay(days[0])}`,
  ]
    .filter(Boolean)
    .join(" · ");
  getElement("tabs").append(h("div", tabs.map((tab) => h("a", { href: getTabHash(tab) }, TABS[tab].label))));
  const cultivars = [...new Set(report.plots.map((plot) => plot.cultivar).filter(Boolean))].sort(compareNames);
  setOptions(getElement("cultivar"), [["", "All cultivars"], ...cultivars.map((name) => [name, name])]).hidden =
    !cultivars.length;
  const statuses = Object.entries(STATUSES).filter(([status]) => report.plots.some((plot) => plot.status === status));
  setOptions(getElement("status"), [
    ["", "Any status"],
    ...statuses.map(([status, { label }]) => [status, label]),
    ["marked", "With a warning"],
  ]);
  for (const name of FILTERS)
    getElement(name).addEventListener(name === "search" ? "input" : "change", () =>
      setFilters({ [name]: getElement(name).value }),
    );
  getElement("filters").onsubmit = (event) => {
    event.preventDefault();
    const plot = findExactMatch();
    if (plot) location.hash = getPlotHash(plot);
    getElement("search").blur();
  };

  // Returning from a plot's page restores the list's scroll position.
  history.scrollRestoration = "manual";
  addEventListener("click", () => scrollPositions.set(location.hash || getTabHash("pick"), scrollY), true);
  addEventListener("hashchange", ({ oldURL }) => {
    getElement("viewer").close();
    renderView();
    scrollTo(0, oldURL.includes("#plot=") && !getOpenPlot() ? (scrollPositions.get(getTabHash(lastTab)) ?? 0) : 0);
  });
  addEventListener("resize", () =>
    charts.active
      .filter((instance) => getElement("view").contains(instance.getDom()) && instance.getDom().clientWidth)
      .forEach((instance) => instance.resize()),
  );
  addEventListener("beforeprint", renderPrintLayout);
  addEventListener("afterprint", () => getElement("paper").replaceChildren());
  renderView();
}

initializePage();

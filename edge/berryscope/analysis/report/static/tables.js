// The views that are tables: plots, cultivars and days.

const MAX_CULTIVAR_LINES = 8;

const buildNumberColumn = (title, value, formatValue = formatInteger) => ({
  title,
  numeric: true,
  value,
  cell: (row) => (value(row) == null ? PLACEHOLDER : formatValue(value(row), row)),
});
const buildRipeColumn = (getDay) =>
  buildNumberColumn(
    "Ripe",
    (row) => getDay(row)?.percent,
    (percent, row) => h("span.ripe", formatPercent(percent), renderMaturityBar(getDay(row).graded)),
  );
const buildCountColumn = (title, getDay, count) =>
  buildNumberColumn(
    title,
    (row) => getDay(row) && count(getDay(row)),
    (number, row) => formatDayCount(getDay(row), number),
  );
const renderYield = (weight) => [formatKilograms(weight), weight.length > 1 && h("small", formatInterval(weight))];
const renderMeanAndSd = ({ mean, sd, n }, formatValue) => [
  formatValue(mean),
  sd != null && ` ± ${formatRate(sd)}`,
  h("small", `n = ${formatInteger(n)}`),
];

// Return the columns for daily totals, omitting those that none of `days` has.
function buildDayColumns(days, getDay) {
  const hasField = (field) => days.some((day) => day[field]);
  const buildClusterColumn = (title, trait, digits) =>
    days.some((day) => day.clusters?.[trait] != null) &&
    buildNumberColumn(title, (row) => getDay(row).clusters?.[trait], (mean) => mean.toFixed(digits));
  const describeSources = ({ passes, stills, sides, metres }) =>
    [
      sides
        ? sides.map(([side, berries]) => `${side} ${formatInteger(berries)}`).join(", ")
        : passes && formatCount(passes, "pass", "passes"),
      sides && passes > sides.length && `from ${passes} passes`,
      metres && `${formatRate(metres)} m`,
      stills && formatCount(stills, "still"),
    ]
      .filter(Boolean)
      .join(" · ");
  return [
    buildRipeColumn(getDay),
    buildCountColumn("Berries", getDay, getBerryCount),
    buildCountColumn("Ripe berries", getDay, (day) => day.counts[2]),
    hasField("perMetre") && buildNumberColumn("Per metre", (row) => getDay(row).perMetre, formatRate),
    buildClusterColumn("Berries per cluster", "count", 1),
    buildClusterColumn("Compactness", "compactness", 2),
    {
      title: "Counted from",
      wide: true,
      cell: (row) => [describeSources(getDay(row)), renderBadges(listDayWarnings(getDay(row)))],
    },
  ];
}

function buildPlotColumns(plots) {
  const order = Object.keys(STATUSES);
  return [
    { title: "Plot", cell: renderPlotLink, value: (plot) => plot.name },
    plots.some((plot) => plot.cultivar) && {
      title: "Cultivar",
      cell: (plot) => plot.cultivar ?? PLACEHOLDER,
      value: (plot) => plot.cultivar,
    },
    buildRipeColumn(getCurrentDay),
    buildCountColumn("Berries", getCurrentDay, getBerryCount),
    plots.some((plot) => getCurrentDay(plot)?.perMetre) &&
      buildNumberColumn("Per metre", (plot) => getCurrentDay(plot)?.perMetre, formatRate),
    report.weighings &&
      buildNumberColumn("Ripe weight", (plot) => plot.weight?.[0], (_, plot) => renderYield(plot.weight)),
    buildNumberColumn("Seen", (plot) => getCurrentDay(plot)?.day, (day) => formatDay(day)),
    {
      title: "Status",
      wide: true,
      cell: (plot) => [renderStatus(plot), renderBadges(plot.marks), renderYieldWarning(plot)],
      value: (plot) => order.indexOf(plot.status) * report.plots.length + plot.rank,
    },
  ];
}

const sortAsPlotTable = (plots) => sortRows("plot-table", buildPlotColumns(plots), plots);

function renderPlotsView(plots) {
  return renderSection(
    "plots",
    ["Plots", h("span.count", formatInteger(plots.length))],
    renderNote("Each as it stood when last seen."),
    renderTable("plot-table", buildPlotColumns(plots), plots),
  );
}

function renderCultivarsView(plots) {
  const cultivars = [...groupItems(plots, (plot) => plot.cultivar)]
    .filter(([name, members]) => name && members.some(({ days }) => days.length))
    .map(([name, members]) => ({ name, members, ...summarizePlots(members), weight: getCultivarYield(name, members) }))
    .sort((a, b) => (b.ripe?.mean ?? -1) - (a.ripe?.mean ?? -1));
  if (!cultivars.length)
    return renderSection(
      "cultivars",
      "No cultivars",
      renderNote("They come from a plot list with a cultivar column: pass it with --plot-list."),
    );
  const renderLink = ({ name }) => h("a", { href: getTabHash("plots"), onclick: () => setFilters({ cultivar: name }) }, name);
  const unassignedCount = plots.filter((plot) => !plot.cultivar).length;
  const farmSides = summarizePlots(report.plots).sides;
  const columns = [
    { title: "Cultivar", cell: renderLink, value: ({ name }) => name },
    buildNumberColumn("Plots", ({ members }) => members.length),
    buildNumberColumn("Ready", ({ members }) => members.filter(({ status }) => status === "ready").length),
    buildNumberColumn("Ripe", ({ ripe }) => ripe?.mean, (_, { ripe }) => renderMeanAndSd(ripe, formatPercent)),
    cultivars.some(({ perMetre }) => perMetre) &&
      buildNumberColumn(
        "Per metre",
        ({ perMetre }) => perMetre?.mean,
        (_, { perMetre, sides }) => [
          renderMeanAndSd(perMetre, formatRate),
          sides < farmSides && renderBadges(["one side"]),
        ],
      ),
    report.weighings && {
      ...buildNumberColumn(
        "Ripe weight",
        ({ weight }) => weight.kilograms?.[0],
        (_, cultivar) => [
          renderYield(cultivar.weight.kilograms),
          renderYieldBadges(cultivar.weight, cultivar.members.length),
        ],
      ),
      wide: true,
    },
  ];
  const charted = sortRows("cultivar-table", columns, cultivars)
    .slice(0, MAX_CULTIVAR_LINES)
    .map(({ name, members }) => ({ name, curve: computeMeanCurve(members) }));
  return [
    renderSection(
      "cultivars",
      ["Cultivars", h("span.count", formatInteger(cultivars.length))],
      renderNote(
        isFiltered() && "Only the plots that match. ",
        "Mean ± standard deviation of n plots. Stale plots are left out, and from berries per metre also spoiled counts.",
        unassignedCount > 0 && ` Not shown: ${formatCount(unassignedCount, "plot")} with no cultivar.`,
      ),
      renderTable("cultivar-table", columns, cultivars),
    ),
    charted.some(({ curve }) => curve.length > 1) &&
      renderSection(
        "cultivar-ripening",
        "Ripening by cultivar",
        charted.length < cultivars.length &&
          renderNote(`The first ${charted.length} of the table. Sort or search to see others.`),
        renderCultivarCurves("cultivar-curves", charted),
      ),
  ];
}

// Return the days, newest first, with the rows of each and the day that is shown.
function groupByDay(plots) {
  const byDay = groupItems(plots.flatMap((plot) => plot.days.map((day) => ({ plot, day }))), (row) => row.day.day);
  const days = [...byDay.keys()].sort().reverse();
  return { byDay, days, selectedDay: byDay.has(state.day) ? state.day : days[0] };
}

const buildDayTableColumns = (rows) => [
  {
    title: "Plot",
    printTitle: rows.length && `Plot, ${formatDay(rows[0].day.day)}`, // repeated on each page
    cell: ({ plot }) => renderPlotLink(plot),
    value: ({ plot }) => plot.name,
  },
  ...buildDayColumns(rows.map((row) => row.day), (row) => row.day),
];

function sortAsDayTable(plots) {
  const { byDay, selectedDay } = groupByDay(plots);
  const rows = byDay.get(selectedDay) ?? [];
  return sortRows("day-table", buildDayTableColumns(rows), rows).map(({ plot }) => plot);
}

// Show one day at a time, or all days in the print layout.
function renderDaysView(plots) {
  const { byDay, days, selectedDay } = groupByDay(plots);
  const formatTitle = (day) => `${formatDay(day, true)}: ${formatCount(byDay.get(day).length, "plot")}`;
  const renderDayTable = (day) => renderTable("day-table", buildDayTableColumns(byDay.get(day)), byDay.get(day));
  return [
    days.length > 0 &&
      renderSection(
        "days",
        "Day by day",
        renderNote("A plot's sides are added up, and whole repeats of a side are averaged."),
        state.isPrinting
          ? days.map((day) => [h("h3", formatTitle(day)), renderDayTable(day)])
          : [
              renderSelect(
                "Day",
                days.map((day) => [day, formatTitle(day)]),
                selectedDay,
                (day) => updateState(() => (state.day = day)),
              ),
              renderDayTable(selectedDay),
            ],
      ),
    !isFiltered() && renderUnassigned(),
  ];
}

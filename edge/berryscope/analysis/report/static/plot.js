// One plot's page.

function renderPlotView(plot) {
  const day = getCurrentDay(plot);
  const details = [
    plot.cultivar,
    ...(plot.details ?? [])
      .filter(([, cell]) => cell && cell !== plot.cultivar)
      .map(([column, cell]) => `${column} ${cell}`),
  ];
  const remedies = (day?.reasons ?? []).map((code) => report.reasons[code]?.[1]).filter(Boolean);
  const [, earliest, latest] = plot.expected ?? [];
  return [
    !state.isPrinting && renderPlotNavigation(plot),
    renderSection(
      "plot",
      plot.name,
      details.some(Boolean) && renderNote(details.filter(Boolean).join(" · ")),
      h(
        "p.status",
        renderStatus(plot),
        earliest !== latest && h("small", `most likely ${formatDayRange(earliest, latest)}`),
      ),
      renderBadges(plot.marks),
      remedies.length > 0 && renderNote(`To mend this: ${[...new Set(remedies)].join("; ")}.`),
      day && renderPlotTiles(plot, day),
      plot.days.some((survey) => survey.percent != null) && renderPlotCurve(plot),
    ),
    plot.pictures.length > 0 &&
      renderSection("plot-pictures", "What the camera saw", renderGallery(plot.pictures, plot.name)),
    day &&
      renderSection(
        "plot-days",
        "Its days",
        renderTable(
          "plot-day-table",
          [
            { title: "Day", cell: (survey) => formatDay(survey.day) },
            ...buildDayColumns(plot.days, (survey) => survey).map((column) => column && { ...column, value: null }),
          ],
          [...plot.days].reverse(),
        ),
      ),
    plot.weight && renderYieldNote(),
  ];
}

function renderPlotTiles(plot, day) {
  const distance = formatRate(day.metres);
  return h(
    "div.tiles",
    renderTile(
      formatPercent(day.percent),
      `ripe on ${formatDay(day.day)}`,
      day.percent != null && renderMaturityBar(day.graded),
    ),
    renderTile(
      formatBerries(day, getBerryCount(day)),
      day.passes ? "berries counted" : "berries a still",
      h("small", `${formatBerries(day, day.counts[2])} of them ripe`),
    ),
    day.perMetre &&
      renderTile(formatRate(day.perMetre), "berries per metre", h("small", `over about ${distance}\u00a0m`)),
    plot.weight &&
      renderTile(
        formatKilograms(plot.weight),
        "ripe",
        h("small", `likely ${formatInterval(plot.weight)}`),
        renderYieldWarning(plot),
      ),
    plot.noWeight && renderTile(PLACEHOLDER, "no weight", h("small", plot.noWeight)),
  );
}

// Link to the previous and next filtered plot in the last view's order, or among all plots if the filters match no other.
function renderPlotNavigation(plot) {
  const candidates = [filterPlots(), report.plots].map((plots) => TABS[lastTab].sortPlots?.(plots) ?? plots);
  const plots = candidates.find((sorted) => sorted.length > 1 && sorted.includes(plot)) ?? report.plots;
  const renderLink = (offset, arrow, label) => {
    const target = plots[plots.indexOf(plot) + offset];
    return (
      target &&
      h(
        "a",
        { href: getPlotHash(target), "aria-label": `${label} plot: ${target.name}`, rel: offset > 0 ? "next" : "prev" },
        arrow,
      )
    );
  };
  return h(
    "div.steps",
    h("a", { href: getTabHash(lastTab) }, `← ${TABS[lastTab].label}`),
    h("span", renderLink(-1, "‹ Previous", "Previous"), renderLink(1, "Next ›", "Next")),
  );
}

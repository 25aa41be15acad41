// The default view: plots by harvest status, yield and warnings.

const FIRST_CARD_COUNT = 12;
const LIST_NOTES = {
  ready: `At least ${report.readyAt}% ripe when last seen. The ripest come first.`,
  coming: `Expected to be ready within ${report.forecastDays} days at the present pace. Weather will move these dates.`,
  stale: `Not seen for over ${formatCount(report.staleDays, "day")}, so their figures are old. Walk them again.`,
  later: `More than ${report.forecastDays} days from ready.`,
  picked: "Weighed after their last walk, so their figures are from before the pick. Walk them again.",
  few: `A ripe share needs at least ${report.fewBerries} berries, seen in colour.`,
  unseen: "In the plot list, but with no result.",
};

// Within a status, a search keeps its order by match rank.
function sortByUrgency(plots) {
  const order = Object.keys(STATUSES);
  const compareRanks = (a, b) => (state.search.trim() ? 0 : a.rank - b.rank);
  return [...plots].sort((a, b) => order.indexOf(a.status) - order.indexOf(b.status) || compareRanks(a, b));
}

function renderOverview(plots) {
  if (!report.plots.length) return [renderWarnings(), renderWithoutPlots()];
  const group = state.cultivar ? (report.cultivars.find(({ name }) => name === state.cultivar) ?? {}) : report.farm;
  const isNarrowed = state.search.trim() || state.status;
  const lists = Object.entries(STATUSES).map(([status, { label }]) => {
    const listed = sortByUrgency(plots).filter((plot) => plot.status === status);
    if (!listed.length)
      return (
        status === "ready" &&
        !isNarrowed &&
        renderSection(status, label, renderNote(`No plot that was seen lately is ${report.readyAt}% ripe.`))
      );
    const cards = paginateItems(
      status,
      listed,
      (visible) => h("ul.cards", visible.map(renderPlotCard)),
      FIRST_CARD_COUNT,
    );
    return renderSection(
      status,
      [label, h("span.count", formatInteger(listed.length))],
      renderNote(LIST_NOTES[status]),
      status === "ready" && renderMaturityLegend(),
      cards,
    );
  });
  return [
    !isNarrowed && [renderSummaryTiles(plots, group), renderWarnings()],
    lists,
    renderRipening(plots),
    !isNarrowed && renderYieldNote(),
  ];
}

function renderSummaryTiles(plots, group) {
  const ready = plots.filter((plot) => plot.status === "ready");
  const { ripe } = summarizePlots(plots);
  return h(
    "div.tiles",
    renderTile(formatInteger(ready.length), `of ${formatCount(plots.length, "plot")} ready to pick`),
    ripe && renderTile(formatPercent(ripe.mean), ripe.n > 1 ? `mean ripeness of ${formatInteger(ripe.n)} plots` : "ripe"),
    renderYieldTile(group.readyWeight, ready.length, "in the ready plots"),
    renderYieldTile(group.weight, plots.length, "ripe in all plots"),
  );
}

// `expectedCount` is the number of plots that the yield should cover.
function renderYieldBadges({ plots, doubtful, picked }, expectedCount) {
  return renderBadges(
    [
      expectedCount > plots + picked &&
        `leaves out ${formatCount(expectedCount - plots - picked, "plot")} with no whole, recent count`,
      picked > 0 && `leaves out ${formatCount(picked, "plot")} picked since`,
      doubtful > 0 && `${formatCount(doubtful, "plot")} of another model or cultivar than those weighed`,
    ].filter(Boolean),
  );
}

function renderYieldTile(weight, expectedCount, label) {
  return (
    weight?.kilograms &&
    h(
      "div.tile.weight",
      h("b", formatKilograms(weight.kilograms)),
      h("span", label),
      h("small", `likely ${formatInterval(weight.kilograms)}`),
      renderYieldBadges(weight, expectedCount),
    )
  );
}

function renderYieldNote() {
  if (!report.weighings) return null;
  const { count, first, last, gramsPerBerry } = report.weighings;
  return h(
    "p.note.aside",
    `Kilograms are of the berries that were ripe when each plot was last seen, at ${gramsPerBerry.toFixed(1)} g ` +
      `for each one counted. That comes from ${formatCount(count, "weighing")} (${formatDayRange(first, last)}). ` +
      "The true weight lies in the likely range nine times in ten.",
  );
}

function renderWarnings() {
  const ageDays = Math.floor((Date.now() - parseDay(report.today)) / DAY_MS);
  const unset = report.unsetClocks;
  const lines = [
    report.misdated.count > 0 &&
      `${formatCount(report.misdated.count, "result")} set apart, because a clock or a date was wrong.`,
    unset.length > 0 && `Dates may be wrong: the clock of ${unset.join(", ")} had not been set.`,
    report.missing.count > 0 && "Some records haven't arrived, so passes or stills may be absent.",
    report.blind.count > 0 &&
      `${formatCount(report.blind.count, "pass or still", "passes or stills")} saw nothing usable.`,
  ].filter(Boolean);
  const isOld = ageDays > 2;
  return (
    (isOld || lines.length > 0) &&
    h(
      "section.warning",
      isOld && h("p", `This report shows ${formatDay(report.today, true)}. Plots will have ripened since.`),
      lines.length > 0 && h("p", lines.join(" "), " ", h("a", { href: getTabHash("rigs") }, "Details")),
    )
  );
}

function renderPlotCard(plot) {
  const day = getCurrentDay(plot);
  const amount =
    day &&
    (plot.weight
      ? `${formatKilograms(plot.weight)} ripe`
      : day.passes
        ? `${formatInteger(day.counts[2])} ripe`
        : formatCount(day.stills, "still"));
  return h(
    "li",
    h(
      `a.card.${plot.status}`,
      { href: getPlotHash(plot) },
      day && h("b.percent", formatPercent(day.percent)),
      h("strong", plot.name),
      plot.cultivar && h("small", plot.cultivar),
      day?.percent != null && renderMaturityBar(day.graded),
      ["coming", "stale", "picked"].includes(plot.status) && h("span.when", formatStatus(plot)),
      day && h("small", `${amount} on ${formatDay(day.day)}`),
      renderBadges(plot.marks),
      renderYieldWarning(plot),
    ),
  );
}

function renderRipening(plots) {
  const withCurves = plots.filter((plot) => plot.days.some(isOnCurve));
  if (new Set(withCurves.flatMap((plot) => plot.days.map(({ day }) => day))).size < 2) return null;
  if (withCurves.length <= LINE_COLORS.length) {
    return renderSection(
      "ripening",
      "Ripening",
      renderNote("A ring marks a flagged count, and a diamond a change of model."),
      renderPlotCurves("ripening-curves", withCurves),
    );
  }
  return renderSection(
    "ripening",
    "Ripening",
    renderNote("The mean of the plots. Eight in ten lie within the band."),
    renderGroupCurve("ripening-curves", withCurves),
  );
}

function renderWithoutPlots() {
  if (!report.unnamed.length)
    return renderSection(
      "empty",
      "Nothing counted yet",
      renderNote("The log holds no passes or stills for these days, devices and plots."),
    );
  return renderUnassigned();
}

function renderUnassigned() {
  return (
    report.unnamed.length > 0 &&
    renderSection(
      "unnamed",
      "Results without a plot",
      renderNote("Give passes and stills a plot, to follow its ripening and see when to pick it."),
      renderTable(
        "unnamed-table",
        [
          {
            title: "Day",
            cell: (day) => [formatDay(day.day), day.source && h("small", day.source)],
            value: (day) => day.day,
          },
          ...buildDayColumns(report.unnamed, (day) => day),
        ],
        [...report.unnamed].reverse(),
      ),
      renderGallery(report.unnamedPictures, "No plot"),
    )
  );
}

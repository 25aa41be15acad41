// The devices, their models, and their problems.

function renderRigsView() {
  const buildColumn = (title, cell, wide = false) => ({ title, cell, wide });
  const plot = buildColumn("Plot", (row) => row.plot ?? "No plot");
  const device = buildColumn("Device", (row) => (row.camera ? `${row.device}, camera ${row.camera}` : row.device));
  const day = buildColumn("Day", (row) => formatDay(row.day));
  const renderModels = (rig) =>
    rig.models.map(({ name, first, last }, index) =>
      h(index ? "small" : "div", `${index ? "Earlier or also: " : ""}${name} (${formatDayRange(first, last)})`),
    );

  function renderProblems(id, title, explanation, columns) {
    const { count, items } = report[id];
    return (
      count > 0 &&
      renderSection(
        id,
        [title, h("span.count", formatInteger(count))],
        renderNote(explanation, count > items.length && ` The first ${formatInteger(items.length)} are listed.`),
        renderTable(`${id}-table`, columns, items),
      )
    );
  }

  return [
    renderSection(
      "rigs",
      "Rigs",
      renderNote("Each with the model of its newest result. Two models count a little differently."),
      renderTable(
        "rig-table",
        [
          {
            title: "Rig",
            cell: (rig) => [rig.name, rig.unsetClock && renderBadges(["its clock was not set"])],
            value: (rig) => rig.name,
          },
          buildNumberColumn("Last result", (rig) => rig.last, (last) => formatDay(last)),
          buildNumberColumn("Passes", (rig) => rig.passes),
          buildNumberColumn("Stills", (rig) => rig.stills),
          {
            title: "Model",
            wide: true,
            cell: (rig) => (rig.models.length ? renderModels(rig) : PLACEHOLDER),
            value: (rig) => rig.models[0]?.name,
          },
        ],
        report.rigs,
      ),
    ),
    renderProblems(
      "misdated",
      "Set apart",
      "Their dates can't be right, so they are in no curve or total. Give each its true day with “berryscope log redate ID --date DAY”.",
      [
        plot,
        device,
        buildColumn("Dated", (row) => formatDay(row.day, true)),
        buildColumn("Berries", (row) => `${formatInteger(row.berries)}, ${formatInteger(row.ripe)} ripe`),
        buildColumn("Id", (row) => row.id, true),
      ],
    ),
    renderProblems("blind", "Saw nothing usable", "These are no count at all, rather than a count of zero.", [
      plot,
      device,
      day,
      buildColumn("Cause", (row) => capitalize(row.reasons.map(describeReason).join("; ")), true),
    ]),
    renderProblems("gaps", "Camera gaps", "Berries that were passed meanwhile were not counted.", [
      buildColumn("When", (row) => formatDateTime(row.time)),
      buildColumn("Length", (row) => formatDuration(row.seconds)),
      device,
      plot,
      buildColumn("Cause", (row) => row.reason, true),
    ]),
    renderProblems("missing", "Records that haven't arrived", "Sync these devices again.", [
      buildColumn("Records", (line) => line, true),
    ]),
  ];
}

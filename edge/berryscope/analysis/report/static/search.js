// Plot search and filters.

// "O'Neal" matches "oneal", and "0101" matches "101". Separators between digits are kept, so that 1-11 is not 11-1.
function toSearchKey(text) {
  const plain = text.normalize("NFKD").replace(/\p{M}/gu, "").toLowerCase();
  return plain
    .replace(/[^\p{L}\p{N}]+/gu, " ")
    .replace(/(?<!\d) | (?!\d)/g, "")
    .replace(/(?<!\d)0+(?=\d)/g, "");
}

const searchKeys = new Map(
  report.plots.map((plot) => [
    plot,
    {
      name: toSearchKey(plot.name),
      cultivar: toSearchKey(plot.cultivar ?? ""),
      // A plot list cell matches alone or with its header, as in "row 2".
      cells: (plot.details ?? []).flatMap(([column, cell]) => [toSearchKey(`${column} ${cell}`), toSearchKey(cell)]),
    },
  ]),
);

// Lower is better, and null is no match.
function getMatchRank(plot, text, query) {
  const { name, cultivar, cells } = searchKeys.get(plot);
  if (plot.name.toLowerCase() === text) return 0;
  if (!query) return plot.name.includes(text) ? 3 : null;
  const tests = [name === query, name.match(/\d+$/)?.[0] === query, name.startsWith(query), name.includes(query)];
  const rank = [...tests, cultivar.includes(query) || cells.includes(query)].indexOf(true);
  return rank < 0 ? null : rank + 1;
}

function hasStatus(plot) {
  return state.status === "marked" ? plot.marks.length > 0 : [plot.status, ""].includes(state.status);
}

// Return the matching plots by name or, during a search, by match rank.
function filterPlots() {
  const plots = report.plots.filter((plot) => hasStatus(plot) && [plot.cultivar, ""].includes(state.cultivar));
  const text = state.search.trim().toLowerCase();
  if (!text) return plots;
  const query = toSearchKey(text);
  const ranked = plots.map((plot) => [getMatchRank(plot, text, query), plot]).filter(([rank]) => rank !== null);
  return ranked.sort(([a], [b]) => a - b).map(([, plot]) => plot);
}

// Return the plot that Enter opens: an exact name match, or the only match.
function findExactMatch() {
  const [first, second] = filterPlots();
  const text = state.search.trim().toLowerCase();
  return first && text && (!second || getMatchRank(first, text, toSearchKey(text)) <= 1) ? first : null;
}

const isFiltered = () => Boolean(state.search.trim() || state.cultivar || state.status);

function renderNoMatch() {
  return renderSection(
    "no-match",
    "No plot matches",
    renderButton("Show all plots", () => setFilters({ search: "", cultivar: "", status: "" })),
  );
}

// The printed map: an overview, and enlarged sheets if the overview cannot name every plot.

const MAX_PRINTED_SITES = 6;
const MAX_SHEETS = 40;
const PRINT_MAP_STYLE = { lanePixels: 20, lineWidth: 15, fontSize: 10, letterPixels: 6.2, labelHeight: 13 };

function renderPrintedMaps(plots) {
  return report.sites.map((site, index) => {
    const title = `Map: ${formatSite(site)}`;
    const segments = buildSegments(site, plots);
    if (index >= MAX_PRINTED_SITES) return renderSection(`map-${index}`, title);
    const sheets = splitIntoSheets(segments);
    if (sheets.length === 1) return renderSheet(`map-${index}`, title, site, segments);
    const labeled = sheets.filter((sheet) => sheet.some(({ isLabeled }) => isLabeled));
    return [
      renderSheet(`map-${index}`, title, site, segments, `The plots are named on ${formatCount(labeled.length, "enlarged sheet")} below.`),
      labeled.map((sheet, number) => renderSheet(`map-${index}-${number}`, `Map sheet ${number + 1} of ${labeled.length}`, site, sheet)),
    ];
  });
}

// A sheet is never split across pages. One with an `overviewNote` has no labels.
function renderSheet(id, title, site, segments, overviewNote) {
  const unnamed = overviewNote ? [] : listUnnamedSegments(segments);
  const formatPosition = ({ name, center }) => `${name} (${center.map(Math.round).join(", ")})`;
  const drawn = overviewNote ? segments.map((segment) => ({ ...segment, isLabeled: false })) : segments;
  return h(
    "section.sheet",
    { id },
    h("h2", title),
    renderSiteMap(site, drawn, PRINT_MAP_STYLE),
    overviewNote && renderNote(overviewNote),
    unnamed.length > 0 && renderNote(`Too close to others for a name, at these metres: ${unnamed.map(formatPosition).join(", ")}.`),
  );
}

function listUnnamedSegments(segments) {
  const [xRange, yRange] = getMapRanges(segments);
  const width = PRINT_WIDTH - MAP_MARGIN.left - MAP_MARGIN.right;
  const height = getMapHeight(segments, PRINT_MAP_STYLE) - MAP_MARGIN.top - MAP_MARGIN.bottom;
  const normalize = (value, { min, max }) => (value - min) / (max - min);
  const toPixels = ({ ends }) => ends.map(([x, y]) => [width * normalize(x, xRange), -height * normalize(y, yRange)]);
  const named = new Set(selectLabeledSegments(segments, toPixels, PRINT_MAP_STYLE));
  return segments.filter((segment) => segment.isLabeled && !named.has(segment));
}

// Return the segments of each sheet. The grid grows greedily; a further sheet must name over 2% of the plots.
function splitIntoSheets(segments) {
  const evaluateGrid = (columnCount, rowCount) => {
    const sheets = splitAlongAxis(segments, 1, rowCount).reverse().flatMap((row) => splitAlongAxis(row, 0, columnCount));
    const unnamedCount = sumValues(sheets.map((sheet) => listUnnamedSegments(sheet).length));
    const cost = unnamedCount + Math.min(0.02 * segments.length, 5) * sheets.length;
    return { columnCount, rowCount, sheets, unnamedCount, cost };
  };
  let grid = evaluateGrid(1, 1);
  let best = grid;
  while (grid.unnamedCount && grid.columnCount * grid.rowCount < MAX_SHEETS) {
    const candidates = [evaluateGrid(grid.columnCount + 1, grid.rowCount), evaluateGrid(grid.columnCount, grid.rowCount + 1)];
    grid = candidates[1].unnamedCount < candidates[0].unnamedCount ? candidates[1] : candidates[0];
    if (grid.cost < best.cost) best = grid;
  }
  return best.sheets;
}

// Split into at most `count` parts of equal extent along `axis`, by each segment's center.
function splitAlongAxis(segments, axis, count) {
  const { min, max } = getMapRanges(segments)[axis];
  const parts = Array.from({ length: count }, () => []);
  for (const segment of segments) parts[Math.floor((count * (segment.center[axis] - min)) / (max - min))].push(segment);
  return parts.filter((part) => part.length);
}

// The map. Rows are horizontal, with exaggerated spacing so that each can be read and tapped.

const SCREEN_MAP_STYLE = { lanePixels: 30, lineWidth: 20, fontSize: 12, letterPixels: 7.5, labelHeight: 16 };
const LANE_METERS = 1.5;
const TAP_PIXELS = 28;
const MAX_ZOOM = 64;
const MAX_PLOTS_ALL_LABELED = 30;
const MAP_MARGIN = { left: 44, right: 12, top: 12, bottom: 26 };

function formatSite(site) {
  const names = Object.keys(site.stretches);
  return `${names.length > 3 ? formatCount(names.length, "plot") : names.join(", ")} at ${site.lat.toFixed(4)}, ${site.lon.toFixed(4)}`;
}

function renderMapView(plots) {
  if (!report.sites.length)
    return renderSection(
      "map",
      "No positions",
      renderNote("No pass or still has one. They come from a GPS receiver, or from a photo's or video's tags."),
    );
  if (state.isPrinting) return renderPrintedMaps(plots);
  const hasSelected = (site) => plots.some(({ name }) => Object.hasOwn(site.stretches, name));
  const siteIndex =
    isFiltered() && !hasSelected(report.sites[state.site])
      ? Math.max(report.sites.findIndex(hasSelected), 0)
      : state.site;
  const located = new Set(report.sites.flatMap((site) => Object.keys(site.stretches)));
  const unlocated = plots.filter((plot) => plot.days.length && !located.has(plot.name));
  const options = report.sites.map((site, index) => [index, formatSite(site)]);
  return renderSection(
    "map",
    "Map",
    options.length > 1 && [
      renderNote(
        "Some plots lie far from the rest, in another field or by a stray position. Each place has its own map.",
      ),
      renderSelect("Place", options, siteIndex, (index) => updateState(() => (state.site = Number(index)))),
    ],
    renderSiteMap(report.sites[siteIndex], buildSegments(report.sites[siteIndex], plots), SCREEN_MAP_STYLE),
    unlocated.length > 0 &&
      renderNote(
        `${formatCount(unlocated.length, "plot")} with no position: `,
        unlocated.slice(0, 20).flatMap((plot) => [renderPlotLink(plot), " "]),
      ),
  );
}

function buildSegments(site, selected) {
  const selectedSet = new Set(selected);
  const plotsByName = new Map(report.plots.map((plot) => [plot.name, plot]));
  return Object.entries(site.stretches).map(([name, [x0, y0, x1, y1]]) => {
    const plot = plotsByName.get(name);
    const color = !plot ? STATUSES.few.color : selectedSet.has(plot) ? STATUSES[plot.status].color : "#e4e2d8";
    return {
      name,
      plot,
      color,
      isLabeled: !plot || selectedSet.has(plot),
      ends: [
        [x0, y0],
        [x1, y1],
      ],
      center: [(x0 + x1) / 2, (y0 + y1) / 2],
    };
  });
}

const countLanes = (segments) => new Set(segments.map(({ center }) => Math.round(center[1] / LANE_METERS))).size;
const getMapHeight = (segments, style) => Math.min(Math.max(style.lanePixels * countLanes(segments) + 60, 220), 680);

// Return the x and y axis limits in meters.
function getMapRanges(segments) {
  return [0, 1].map((axis) => {
    const values = segments.flatMap(({ ends }) => ends.map((end) => end[axis])).sort((a, b) => a - b);
    const margin = Math.max((axis ? 0.05 : 0.02) * (values.at(-1) - values[0]), 2);
    return { min: values[0] - margin, max: values.at(-1) + margin };
  });
}

function renderSiteMap(site, segments, style) {
  const { isPrinting } = state; // it is reset before the chart is drawn
  const details = h(
    "div.picked",
    { id: "map-choice", "aria-live": "polite" },
    renderNote("Tap a plot to see how it stands. Zoom in or search to see more names."),
  );
  const controls = h("div.zoom");
  const north = h("span.north", h("span", { style: `rotate:${site.north_degrees}deg` }, "↑"), " North");
  const present = Object.entries(STATUSES).filter(([status]) => segments.some(({ plot }) => plot?.status === status));
  return [
    renderLegend(present.map(([, { color, label }]) => [color, label])),
    h("div.map-bar", north, controls),
    renderChart("site", "Map of the plots", getMapHeight(segments, style), (instance) => {
      const map = drawSite(instance, segments, style);
      if (isPrinting) return;
      if (!state.mapViews.has(site)) state.mapViews.set(site, { level: 1, windows: null, selection: null });
      addZoomControls(map, state.mapViews.get(site), controls);
      addTapHandler(map, state.mapViews.get(site), details);
    }),
    renderNote("Metres along and across the rows, each to its own scale."),
    !isPrinting && details,
  ];
}

// Return what zooming and tapping need.
function drawSite(instance, segments, style) {
  const ranges = getMapRanges(segments);
  const buildAxis = (limits) => ({
    type: "value",
    ...limits,
    axisLine: { show: false },
    axisTick: { show: false },
    splitLine: { show: false },
    axisLabel: {
      color: MUTED_COLOR,
      formatter: "{value} m",
      showMinLabel: false,
      showMaxLabel: false,
      hideOverlap: true,
    },
  });
  // One series per color, with a gap after each plot.
  const lines = [...new Set(segments.map(({ color }) => color))].map((color) => ({
    type: "line",
    color,
    symbol: "none",
    silent: true,
    lineStyle: { width: style.lineWidth },
    data: segments.flatMap((segment) => (segment.color === color ? [...trimSegment(segment.ends), [null, null]] : [])),
  }));
  const dots = {
    type: "scatter",
    silent: true,
    symbolSize: 14,
    data: segments
      .filter(isPoint)
      .map(({ center, color }) => ({ value: center, itemStyle: { color: color, opacity: 1 } })),
  };
  const names = {
    id: "names",
    type: "scatter",
    silent: true,
    symbolSize: 0.1,
    z: 5,
    data: [],
    label: {
      show: true,
      formatter: ({ name }) => name,
      color: TEXT_COLOR,
      backgroundColor: "#fff",
      fontSize: style.fontSize,
      padding: [(style.labelHeight - style.fontSize) / 2, 3],
      borderRadius: 4,
      opacity: 1,
    },
  };
  const zooms = [{ xAxisIndex: 0 }, { yAxisIndex: 0 }].map((axes) => ({
    type: "inside",
    filterMode: "none",
    disabled: true,
    zoomOnMouseWheel: false,
    ...axes,
  }));
  instance.setOption({
    animation: false,
    textStyle: { fontFamily: FONT },
    grid: { ...MAP_MARGIN, show: true, backgroundColor: "#f6f4ec", borderWidth: 0 },
    xAxis: buildAxis(ranges[0]),
    yAxis: buildAxis(ranges[1]),
    dataZoom: zooms,
    series: [...lines, dots, names, { id: "choice", type: "scatter", data: [] }],
  });
  const toPixels = ({ ends }) => ends.map((end) => instance.convertToPixel("grid", end));
  const buildLabel = (segment) => ({
    name: segment.name,
    value: segment.center,
    label: { position: isPoint(segment) ? "right" : "inside", distance: 8 },
  });
  const updateLabels = () =>
    instance.setOption({ series: [{ id: "names", data: selectLabeledSegments(segments, toPixels, style).map(buildLabel) }] });
  updateLabels();
  return { instance, segments, ranges, toPixels, updateLabels };
}

// `view` has the zoom level, the axes' zoom windows and the selected segment. It outlives the chart.
function addZoomControls({ instance, segments, ranges, updateLabels }, view, controls) {
  function saveWindows() {
    view.windows = instance.getOption().dataZoom.map(({ start, end, disabled }) => ({ start, end, disabled }));
    updateLabels();
  }
  if (view.windows) {
    instance.setOption({ dataZoom: view.windows });
    updateLabels();
  }
  instance.on("datazoom", saveWindows);
  // The vertical zoom stops once the rows are distinguishable.
  const minSpans = [0, Math.min((50 * instance.getHeight()) / (SCREEN_MAP_STYLE.lanePixels * countLanes(segments)), 100)];
  // Dragging is disabled at full extent, so that a touch on the map still scrolls the page.
  function zoomBy(factor) {
    view.level = Math.min(Math.max(view.level * factor, 1), MAX_ZOOM);
    instance.setOption({
      dataZoom: instance.getOption().dataZoom.map(({ start, end }, index) => {
        const { min, max } = ranges[index];
        const span = Math.max(100 / view.level, minSpans[index]);
        const center = view.selection ? (100 * (view.selection.center[index] - min)) / (max - min) : (start + end) / 2;
        const first = Math.min(Math.max(center - span / 2, 0), 100 - span);
        return { start: first, end: first + span, disabled: span === 100 };
      }),
    });
    saveWindows();
  }
  controls.append(
    renderButton("−", () => zoomBy(0.5), { "aria-label": "Zoom out" }),
    renderButton("+", () => zoomBy(2), { "aria-label": "Zoom in", id: "zoom-in" }),
  );
}

function addTapHandler({ instance, segments, toPixels }, view, details) {
  function showSelection({ center }) {
    const ring = { color: "transparent", borderColor: TEXT_COLOR, borderWidth: 2, opacity: 1 };
    instance.setOption({ series: [{ id: "choice", data: [center], symbolSize: 34, silent: true, z: 6, itemStyle: ring }] });
    // A tap cannot distinguish coincident plots, so all are listed.
    const coincident = segments.filter((segment) => String(segment.center) === String(center));
    details.replaceChildren(
      h("ul.cards", coincident.map(({ plot, name }) => (plot ? renderPlotCard(plot) : h("li.card", name)))),
    );
    details.classList.add("chosen");
  }
  if (view.selection) showSelection(view.selection);
  instance.getZr().on("click", ({ offsetX, offsetY, event }) => {
    // Otherwise the click that follows touchend would open the card that has just appeared under the finger.
    if (event.cancelable) event.preventDefault();
    const distances = segments.map((segment) => distanceToSegment([offsetX, offsetY], toPixels(segment)));
    const minDistance = Math.min(...distances);
    if (minDistance > TAP_PIXELS) return;
    view.selection = segments[distances.indexOf(minDistance)];
    showSelection(view.selection);
    // The card sticks to the bottom of the screen, so a plot beneath it is scrolled up.
    const plotBottom = instance.getDom().getBoundingClientRect().top + offsetY + minDistance + TAP_PIXELS;
    scrollBy(0, Math.max(plotBottom - details.getBoundingClientRect().top, 0));
  });
}

const isPoint = ({ ends }) => String(ends[0]) === String(ends[1]);

// Return the segments whose label fits, on the segment or beside its dot.
// With many plots, omit those that would hide a plot's color.
function selectLabeledSegments(segments, toPixels, style) {
  const labeled = segments.filter(({ isLabeled }) => isLabeled);
  const occupied = [];
  const dots = segments.filter(isPoint).map((segment) => toPixels(segment)[0]);
  const coversDot = ({ left, center, width }) =>
    dots.some(([x, y]) => x > left - 7 && x < left + width + 7 && Math.abs(y - center) < 12);
  return labeled
    .filter((segment) => {
      const [[x0, y0], [x1, y1]] = toPixels(segment);
      const width = style.letterPixels * segment.name.length + 6;
      const box = { left: isPoint(segment) ? x0 + 8 : (x0 + x1 - width) / 2, center: (y0 + y1) / 2, width };
      const hidesPlot =
        labeled.length > MAX_PLOTS_ALL_LABELED && (isPoint(segment) ? coversDot(box) : 0.9 * Math.abs(x1 - x0) < width);
      const overlapsBox = (b) =>
        Math.abs(b.center - box.center) < style.labelHeight && b.left < box.left + width && box.left < b.left + b.width;
      const fits = !hidesPlot && !occupied.some(overlapsBox);
      if (fits) occupied.push(box);
      return fits;
    });
}

// Shorten both ends, so that adjacent plots in a row don't merge.
function trimSegment([[x0, y0], [x1, y1]]) {
  return [0.04, 0.96].map((fraction) => [x0 + fraction * (x1 - x0), y0 + fraction * (y1 - y0)]);
}

function distanceToSegment([x, y], [[x0, y0], [x1, y1]]) {
  const [dx, dy] = [x1 - x0, y1 - y0];
  const along = Math.min(Math.max(((x - x0) * dx + (y - y0) * dy) / (dx ** 2 + dy ** 2) || 0, 0), 1);
  return Math.hypot(x - x0 - along * dx, y - y0 - along * dy);
}

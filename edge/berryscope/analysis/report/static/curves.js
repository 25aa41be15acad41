// Ripening curves, drawn by ECharts.

const PRINT_WIDTH = 680;
const FONT = "system-ui, sans-serif";
const TEXT_COLOR = "#1d2233",
  MUTED_COLOR = "#5b6275",
  GRID_COLOR = "#e2e4ec",
  RIPE_COLOR = STATUSES.ready.color,
  FORECAST_COLOR = STATUSES.coming.color;
// prettier-ignore
const LINE_COLORS = [
  "#33408f", "#c0558d", "#5a9a2f", "#d9822b", "#2a9db0", "#8c5a3c",
  "#7d5bd0", "#c83e3e", "#6b7280", "#b0a000", "#0b6e5a", "#e88fb4",
];
const charts = { pending: [], active: [] };

// Return a chart container. `onReady(instance)` runs once it is attached and has a width.
function renderChart(id, label, height, onReady) {
  const element = h("div.chart", { id, role: "img", "aria-label": label, style: `height:${height}px` });
  const size = state.isPrinting ? { width: PRINT_WIDTH, height } : {};
  charts.pending.push(() => {
    const instance = echarts.init(element, null, { renderer: "svg", ...size });
    charts.active.push(instance);
    onReady(instance);
  });
  return element;
}

// Initialize the pending charts, and dispose of detached ones.
function drawCharts() {
  for (const detached of charts.active.filter((instance) => !instance.getDom().isConnected)) detached.dispose();
  charts.active = charts.active.filter((instance) => !instance.isDisposed());
  for (const onReady of charts.pending.splice(0)) onReady();
}

const toIsoDay = (time) => new Date(time).toISOString();

function renderCurves(id, label, series, withLegend = false) {
  const threshold = {
    type: "line",
    data: [],
    markLine: {
      silent: true,
      symbol: "none",
      data: [{ yAxis: report.readyAt }],
      lineStyle: { color: MUTED_COLOR, type: "dashed" },
      label: { formatter: `Ready at ${report.readyAt}%`, position: "insideStartTop", color: MUTED_COLOR },
    },
  };
  const named = series.filter(({ name }) => name);
  const renderTooltip = (points) =>
    h(
      "div",
      h("b", formatDay(toIsoDay(points[0].value[0]))),
      points.filter(({ data }) => data.caption).map(({ data, color }) => h("div", renderSwatch(color), data.caption)),
    );
  const element = renderChart(id, label, 300, (instance) =>
    instance.setOption({
      animation: false,
      useUTC: true,
      textStyle: { fontFamily: FONT },
      grid: { left: 42, right: 22, top: 24, bottom: 28 },
      tooltip: { trigger: "axis", confine: true, formatter: renderTooltip, className: "tip" },
      xAxis: {
        type: "time",
        minInterval: DAY_MS,
        splitNumber: Math.floor(instance.getWidth() / 110),
        min: ({ min }) => min - DAY_MS / 2,
        max: ({ max }) => max + DAY_MS / 2,
        axisLabel: {
          formatter: (time) => (time % DAY_MS ? "" : formatDay(toIsoDay(time))),
          hideOverlap: true,
          color: MUTED_COLOR,
        },
        axisLine: { lineStyle: { color: GRID_COLOR } },
      },
      yAxis: {
        min: 0,
        max: 100,
        interval: 25,
        axisLabel: { formatter: "{value}%", color: MUTED_COLOR },
        splitLine: { lineStyle: { color: GRID_COLOR } },
      },
      series: [...series, threshold],
    }),
  );
  return h("div.curves", element, withLegend && renderLegend(named.map(({ color, name }) => [color, name])));
}

const buildLineSeries = (name, color, data, options = {}) => ({
  type: "line",
  name,
  color,
  data,
  symbol: "circle",
  symbolSize: 6,
  showAllSymbol: true,
  ...options,
});
const isOnCurve = (day) => !day.doubt && sumValues(day.graded) >= report.fewBerries;

// The symbol is a diamond for a model change, and a ring for a flagged count.
function buildDayPoint(day, prefix = "") {
  const summary = `${prefix}${formatPercent(day.percent)} of ${formatInteger(sumValues(day.graded))}`;
  const caption = [summary, ...listDayWarnings(day)].join("; ");
  const symbol = day.newModels ? "diamond" : day.reasons || day.short ? "emptyCircle" : "circle";
  return { value: [parseDay(day.day), day.percent], caption, symbol, symbolSize: day.newModels ? 13 : 7 };
}

function renderPlotCurves(id, plots) {
  const series = plots.map((plot, index) =>
    buildLineSeries(
      plot.name,
      LINE_COLORS[index],
      plot.days.filter(isOnCurve).map((day) => buildDayPoint(day, `${plot.name}: `)),
    ),
  );
  return renderCurves(id, "Ripe share of each plot by day", series, true);
}

function buildMeanPoints(curve, prefix) {
  return curve.map(({ time, mean, plotCount }) => ({
    value: [time, mean],
    caption: `${prefix}${formatPercent(mean)} over ${formatCount(plotCount, "plot")}`,
  }));
}

function renderGroupCurve(id, plots) {
  const curve = computeMeanCurve(plots);
  const invisible = { stack: "band", symbol: "none", lineStyle: { opacity: 0 }, silent: true };
  return renderCurves(id, "Mean ripe share by day", [
    buildLineSeries(null, RIPE_COLOR, curve.map(({ time, low }) => [time, low]), invisible),
    buildLineSeries(
      null,
      RIPE_COLOR,
      curve.map(({ time, low, high }) => [time, high - low]),
      { ...invisible, areaStyle: { opacity: 0.12 } },
    ),
    buildLineSeries(null, RIPE_COLOR, buildMeanPoints(curve, ""), { lineStyle: { width: 3 } }),
  ]);
}

function renderCultivarCurves(id, cultivars) {
  const series = cultivars.map(({ name, curve }, index) =>
    buildLineSeries(name, LINE_COLORS[index], buildMeanPoints(curve, `${name}: `)),
  );
  return renderCurves(id, "Mean ripe share of each cultivar by day", series, true);
}

function renderPlotCurve(plot) {
  const days = plot.days.filter(isOnCurve),
    last = days.at(-1);
  const events = days
    .filter((day) => day.newModels || day.picked)
    .map((day) => ({ xAxis: parseDay(day.day), name: day.newModels ? "New model" : "Picked" }));
  const markLine = {
    silent: true,
    symbol: "none",
    data: events,
    lineStyle: { color: MUTED_COLOR, type: "dotted" },
    label: { formatter: "{b}", color: TEXT_COLOR, position: "insideEndTop" },
  };
  const cultivarPlots = report.plots.filter(({ cultivar }) => cultivar && cultivar === plot.cultivar);
  const isInSpan = ({ value: [time] }) => time >= parseDay(plot.days[0].day);
  const unused = plot.days.filter((day) => !isOnCurve(day) && day.percent != null);
  const forecast = plot.expected && [
    { value: [parseDay(last.day), last.percent], symbol: "none" },
    { value: [parseDay(plot.expected[0]), report.readyAt], symbol: "emptyCircle", caption: "expected to be ready" },
  ];
  return renderCurves(
    "plot-curve",
    "Ripe share by day",
    [
      buildLineSeries(
        plot.name,
        RIPE_COLOR,
        days.map((day) => buildDayPoint(day)),
        { lineStyle: { width: 3 }, markLine, z: 5 },
      ),
      forecast && buildLineSeries("Forecast", FORECAST_COLOR, forecast, { lineStyle: { type: "dashed" } }),
      summarizePlots(cultivarPlots).ripe?.n > 1 &&
        buildLineSeries(
          `Mean of ${plot.cultivar}`,
          "#b4b9cc",
          buildMeanPoints(computeMeanCurve(cultivarPlots), `${plot.cultivar}: `).filter(isInSpan),
          { symbol: "none" },
        ),
      unused.length > 0 && {
        type: "scatter",
        name: "Not used",
        color: STATUSES.stale.color,
        data: unused.map((day) => buildDayPoint(day)),
      },
    ].filter(Boolean),
    true,
  );
}

// Statistics of a group of plots. They are computed here, so that they follow the search and the filters.

const NEARBY_SURVEY_MS = 7 * DAY_MS;

// Means are unweighted. Stale plots have neither `ripe` nor `density`.
function summarizePlots(plots) {
  const withDensity = plots.filter(({ density }) => density);
  const sides = getModalValue(withDensity.map(({ density }) => density.sides));
  return {
    ripe: summarizeValues(plots.map(({ ripe }) => ripe).filter((ripe) => ripe != null)),
    // One-sided and two-sided counts are not comparable.
    perMetre: summarizeValues(withDensity.filter(({ density }) => density.sides === sides).map(({ density }) => density.value)),
    sides,
  };
}

// Like Map.groupBy, which phones from before 2024 lack.
function groupItems(items, getKey) {
  const groups = new Map();
  for (const item of items) {
    if (!groups.has(getKey(item))) groups.set(getKey(item), []);
    groups.get(getKey(item)).push(item);
  }
  return groups;
}

// Ties go to the larger value.
function getModalValue(values) {
  return [...groupItems(values, (value) => value)].sort((a, b) => b[1].length - a[1].length || b[0] - a[0])[0]?.[0];
}

function summarizeValues(values) {
  const n = values.length;
  const mean = sumValues(values) / n;
  const sd = n > 1 ? Math.sqrt(sumValues(values.map((value) => (value - mean) ** 2)) / (n - 1)) : null;
  return n ? { mean, sd, n } : null;
}

// Return the mean, the 10th and 90th percentile of the ripe percentage, and the plot count, for each survey time.
// Plots are surveyed on different days, so each curve is interpolated, up to a week from one of its surveys.
function computeMeanCurve(plots) {
  const curves = plots.map((plot) =>
    plot.days.filter(isOnCurve).map(({ day, graded }) => [parseDay(day), (100 * graded[2]) / sumValues(graded)]),
  );
  const times = [...new Set(curves.flat().map(([time]) => time))].sort((a, b) => a - b);
  return times.map((time) => {
    const values = curves
      .filter((curve) => curve.some(([surveyTime]) => Math.abs(surveyTime - time) <= NEARBY_SURVEY_MS))
      .map((curve) => interpolateLinearly(curve, time))
      .sort((a, b) => a - b);
    const [low, high] = [0.1, 0.9].map((quantile) => interpolateLinearly([...values.entries()], quantile * (values.length - 1)));
    return { time, mean: sumValues(values) / values.length, low, high, plotCount: values.length };
  });
}

// `points` are [x, y] pairs sorted by x. Outside them, the nearest y applies.
function interpolateLinearly(points, x) {
  const index = points.findIndex(([pointX]) => pointX >= x);
  if (index <= 0) return points.at(index)[1];
  const [[x0, y0], [x1, y1]] = [points[index - 1], points[index]];
  return y0 + ((y1 - y0) * (x - x0)) / (x1 - x0);
}

// Return the yield of `plots` of one cultivar. Only that of a whole cultivar has an interval, from the yield model.
function getCultivarYield(name, plots) {
  const { weight } = report.cultivars.find((cultivar) => cultivar.name === name) ?? {};
  const weighed = plots.filter((plot) => plot.weight);
  if (plots.length === report.plots.filter(({ cultivar }) => cultivar === name).length) return weight;
  return {
    kilograms: weighed.length ? [sumValues(weighed.map((plot) => plot.weight[0]))] : null,
    plots: weighed.length,
    picked: plots.filter(({ status }) => status === "picked").length,
    doubtful: weighed.filter((plot) => plot.weightDoubt).length,
  };
}

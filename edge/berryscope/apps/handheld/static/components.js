// Formatters and DOM components shared by the screens. Text is never parsed as HTML.

const MATURITIES = { mature: "ripe", semi_mature: "turning", immature: "green" };
const LONG_NAME_LENGTH = 11;

export const getElement = (id) => document.getElementById(id);
export const pluralize = (count, noun, pluralNoun = `${noun}s`) => `${count} ${count === 1 ? noun : pluralNoun}`;
export const formatPercent = (fraction) => (fraction == null ? "–" : `${Math.round(100 * fraction)}%`);
export const capitalize = (text) => text[0].toUpperCase() + text.slice(1);
export const joinLabels = (...parts) => parts.filter(Boolean).join(" · ");
export const sumCounts = (counts) => Object.keys(MATURITIES).reduce((sum, maturity) => sum + counts[maturity], 0);
export const formatSide = (side) => (side ? capitalize(side) : "Walk");
export const formatAdvice = (flag) => `${flag.title}: ${flag.remedy}.`;

export function formatDay(day) {
  return new Date(`${day}T12:00`).toLocaleDateString("en-GB", { weekday: "short", day: "numeric", month: "short" });
}

// `selector` is a tag with its classes, such as "p.caution". Null and false children are skipped.
export function createNode(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const node = document.createElement(tag);
  node.className = classes.join(" ");
  node.append(...children.filter((child) => child != null && child !== false));
  return node;
}

export function createButton(selector, onclick, ...children) {
  return Object.assign(createNode(`button${selector}`, ...children), { onclick });
}

export function setText(target, text) {
  if (target.textContent !== (text ?? "")) target.textContent = text ?? "";
  target.hidden = !text;
}

// Skips unchanged content, because replacing an element during a touch cancels the tap.
export function setChildren(target, children) {
  if (createNode("div", ...children).innerHTML !== target.innerHTML) target.replaceChildren(...children);
}

export function setName(target, name, maxLength = LONG_NAME_LENGTH) {
  setText(target, name);
  target.classList.toggle("long", name.length > maxLength);
  return target;
}

export function renderCounts(counts, label, prefix = "") {
  const renderValue = (id, value) => Object.assign(createNode("b", value ?? "–"), { id: prefix + id });
  const berries = counts && sumCounts(counts);
  const ripePercent = formatPercent(berries ? counts.mature / berries : null);
  const classes = Object.entries(MATURITIES).map(([name, text]) =>
    createNode(`p.${name}`, renderValue(name, counts?.[name]), ` ${text}`),
  );
  const countLine = createNode("p", renderValue("berries", berries), ` ${label}`);
  const ripeLine = createNode("p", renderValue("ripe", ripePercent), " ripe");
  return [createNode("div.headline", countLine, ripeLine), createNode("div.classes", ...classes)];
}

export function renderClusterSummary({ clusters }) {
  if (!clusters) return [];
  const mean = clusters.reduce((sum, cluster) => sum + cluster.compactness, 0) / clusters.length;
  return [createNode("p", joinLabels(pluralize(clusters.length, "cluster"), clusters.length && `compactness ${mean.toFixed(2)}`))];
}

// Returns one cell per side of `plot`, and one for its stills.
export function renderPlotCells(plot) {
  const renderCell = (name, value, note, isFlagged) =>
    createNode(isFlagged ? "span.cell.doubted" : "span.cell", createNode("span", name), createNode("b", value), createNode("span", note));
  const formatRipe = (result) => `${formatPercent(result.ripe_share)} ripe`;
  const sides = plot.sides.map((side) => {
    if (side.berries == null) return renderCell(formatSide(side.side), "–", side.is_missing ? "missing" : "not yet", side.is_missing);
    return renderCell(formatSide(side.side), side.berries, side.doubts.length ? "partial" : formatRipe(side), side.doubts.length);
  });
  const { stills } = plot;
  if (!stills) return [...sides, renderCell("Stills", "–", "not yet")];
  return [...sides, renderCell("Stills", stills.count, stills.doubts.length ? "in doubt" : formatRipe(stills), stills.doubts.length)];
}

// DOM components. Strings are only inserted as text nodes, so no name is parsed as markup.

const FIRST_PAGE_SIZE = 50;
const NEXT_PAGE_SIZE = 200;

// The UI state, which persists across views.
const state = {
  search: "",
  cultivar: "",
  status: "",
  visibleCounts: new Map(),
  sorts: new Map(),
  day: null,
  site: 0,
  mapViews: new Map(), // by site: the selected plot and the zoom
  isPrinting: false,
};

// Create an element (hyperscript). `selector` is like "p.note". Null, undefined and false children are skipped.
function h(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = document.createElement(tag);
  if (classes.length) element.className = classes.join(" ");
  if (children[0]?.constructor === Object) {
    for (const [name, value] of Object.entries(children.shift())) {
      if (name.startsWith("on")) element[name] = value;
      else if (value != null) element.setAttribute(name, value);
    }
  }
  for (const child of children.flat(Infinity)) if (child != null && child !== false) element.append(child);
  return element;
}

const renderSection = (id, title, ...children) => h("section", { id }, h("h2", title), children);
const renderNote = (...children) => h("p.note", children);
const renderButton = (label, onclick, attributes = {}) =>
  h("button", { type: "button", onclick, ...attributes }, label);
const getTabHash = (tab) => `#view=${tab}`;
const getPlotHash = (plot) => `#plot=${encodeURIComponent(plot.name)}`;
const renderPlotLink = (plot) => h("a", { href: getPlotHash(plot) }, plot.name);
const renderSwatch = (color) => h("i.swatch", { style: `background:${color}` });
const renderBadges = (texts) => texts.map((text) => h("span.mark", capitalize(text)));
const renderYieldWarning = (plot) => (plot.weightDoubt ? renderBadges([`weight unsure: ${plot.weightDoubt}`]) : null);
const renderStatus = (plot) => h("span.verdict", renderSwatch(STATUSES[plot.status].color), formatStatus(plot));
const renderTile = (value, label, ...remarks) => h("div.tile", h("b", value), h("span", label), remarks);

function renderSelect(label, options, selected, onChange) {
  const select = h("select", { "aria-label": label, onchange: () => onChange(select.value) });
  return setOptions(select, options, selected);
}

function setOptions(select, options, selected = "") {
  select.replaceChildren(...options.map(([value, text]) => h("option", { value }, text)));
  select.value = selected;
  return select;
}

function renderMaturityBar([immature, semiMature, mature]) {
  const total = immature + semiMature + mature;
  const label = `${formatInteger(mature)} ripe, ${formatInteger(semiMature)} turning, ${formatInteger(immature)} green`;
  const style = `--ripe:${(100 * mature) / total}%;--turning:${(100 * (mature + semiMature)) / total}%`;
  return total > 0 && h("span.bar", { style, role: "img", title: label, "aria-label": label });
}

const renderLegend = (entries) =>
  h("p.key", entries.map(([color, label]) => h("span", renderSwatch(color), label)));
const renderMaturityLegend = () =>
  renderLegend([
    ["var(--ripe-color)", "Ripe"],
    ["var(--turning-color)", "Turning"],
    ["var(--green-color)", "Green"],
  ]);

// Render the first page of `items`, with a button for more. The print layout has all items.
function paginateItems(id, items, renderItems, first = FIRST_PAGE_SIZE) {
  const visible = state.isPrinting ? items.length : (state.visibleCounts.get(id) ?? first);
  const remaining = items.length - visible;
  const showMore = () => updateState(() => state.visibleCounts.set(id, visible + NEXT_PAGE_SIZE));
  const label =
    remaining > NEXT_PAGE_SIZE
      ? `Show ${NEXT_PAGE_SIZE} more of ${formatInteger(remaining)}`
      : `Show the other ${formatInteger(remaining)}`;
  return [
    renderItems(items.slice(0, visible)),
    remaining > 0 && renderButton(label, showMore, { class: "more", id: `more-${id}` }),
  ];
}

// A column has a `title` and a `cell(row)`. With `value(row)` it is sortable, descending first if `numeric`.
// On a phone each row becomes a block, in which a `wide` cell has a line to itself.
function renderTable(id, columns, rows) {
  columns = columns.filter(Boolean);
  const sort = state.sorts.get(id);
  const sortBy = (title, reversed) => updateState(() => state.sorts.set(id, { title, reversed }));
  const getClasses = (column) => `${column.numeric ? ".numeric" : ""}${column.wide ? ".wide" : ""}`;

  function renderHeader(column, index) {
    const isSorted = sort?.title === column.title;
    const order = isSorted ? (sort.reversed === !!column.numeric ? "ascending" : "descending") : null;
    const toggleSort = () => sortBy(column.title, isSorted && !sort.reversed);
    const label =
      column.value && !state.isPrinting
        ? renderButton(column.title, toggleSort, { id: `sort-${id}-${index}` })
        : (column.printTitle ?? column.title);
    return h(`th${getClasses(column)}`, { scope: "col", "aria-sort": order }, label);
  }

  const renderRow = (row) =>
    h(
      "tr",
      columns.map((column, index) =>
        h(`${index ? "td" : "th"}${getClasses(column)}`, { "data-title": column.title }, column.cell(row)),
      ),
    );
  const renderItems = (visible) =>
    h("table", h("thead", h("tr", columns.map(renderHeader))), h("tbody", visible.map(renderRow)));
  const orders = columns.filter((column) => column.value).map(({ title }) => [title, `Sort by ${title.toLowerCase()}`]);
  return h(
    "div.table",
    { id },
    orders.length > 1 &&
      rows.length > 1 &&
      h(
        "div.sorter",
        renderSelect("Order", [["", "Sort…"], ...orders], sort?.title ?? "", (title) => sortBy(title, false)),
        sort?.title && renderButton("Reverse", () => sortBy(sort.title, !sort.reversed)),
      ),
    paginateItems(id, sortRows(id, columns, rows), renderItems),
  );
}

// Return `rows` in the current order of table `id`. Rows without a value come last in both directions.
function sortRows(id, columns, rows) {
  const sort = state.sorts.get(id);
  const column = sort && columns.find((candidate) => candidate?.title === sort.title);
  if (!column) return rows;
  const direction = sort.reversed === !!column.numeric ? 1 : -1;
  const compareValues = (a, b) => {
    if (a == null || b == null) return (a == null) - (b == null);
    return direction * (typeof a === "string" ? compareNames(a, b) : a - b);
  };
  return [...rows].sort((a, b) => compareValues(column.value(a), column.value(b)));
}

const renderGallery = (pictures, subject) =>
  h("div.pictures", pictures.map((record) => renderFigure(record, subject)));

function renderFigure(record, subject) {
  const caption = `${subject} · ${formatDateTime(record.time)} · ${record.device}`;
  const renderImage = () => h("img", { src: record.address, alt: `The berries found in ${subject}` });
  const openButton = renderButton(renderImage(), () => openViewer(renderImage(), caption), {
    "aria-label": `Enlarge the picture of ${caption}`,
  });
  return h("figure", openButton, h("figcaption", caption));
}

// Show `image` full screen. A tap toggles zoom at that point.
function openViewer(image, caption) {
  const viewer = document.getElementById("viewer");
  const frame = h("div.frame", image);
  image.onclick = ({ offsetX, offsetY }) => {
    const [xFraction, yFraction] = [offsetX / image.clientWidth, offsetY / image.clientHeight];
    frame.classList.toggle("zoomed");
    frame.scrollTo(
      xFraction * image.clientWidth - frame.clientWidth / 2,
      yFraction * image.clientHeight - frame.clientHeight / 2,
    );
  };
  viewer.replaceChildren(h("p", h("span", caption), renderButton("Close", () => viewer.close())), frame);
  viewer.showModal();
}

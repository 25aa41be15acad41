// The plot screen: one plot's totals, and all its passes and stills.

import { selectPlot } from "./camera.js";
import { formatItemName } from "./item.js";
import {
  createButton, createNode, formatAdvice, formatDay, formatPercent, getElement, joinLabels, renderPlotCells, setChildren, setName,
  setText, sumCounts,
} from "./components.js";
import { requestApi } from "./api.js";
import { getRoute, goHome, navigateTo, registerScreen } from "./screens.js";
import { rig } from "./state.js";

function onEnter({ id }) {
  setName(getElement("plot-title"), id, 20);
  for (const partId of ["plot-subtitle", "plot-summary", "items"]) getElement(partId).replaceChildren();
  getElement("work-here").hidden = id === rig.state?.plot?.id;
}

async function loadPlot({ id }) {
  const { plot, items } = await requestApi("plot", { query: { id } });
  if (getRoute().id !== id) return;
  setText(getElement("plot-subtitle"), plot.is_unlisted ? "Not in the plot list" : plot.details);
  setChildren(getElement("plot-summary"), renderPlotCells(plot));
  const rows = plot.doubts.map((flag) => createNode("li.caution", formatAdvice(flag)));
  items.forEach((item, index) => {
    if (item.day !== items[index - 1]?.day) {
      rows.push(createNode("li.day", joinLabels(formatDay(item.day), !item.is_in_round && "earlier round")));
    }
    rows.push(createNode("li", renderItemRow(item)));
  });
  getElement("items").replaceChildren(...rows, ...(items.length ? [] : [createNode("li.text", "No walks or stills yet.")]));
}

function renderItemRow(item) {
  const berries = sumCounts(item.counts);
  const metrics = [createNode("b", berries), ` berries · ${formatPercent(berries ? item.counts.mature / berries : null)} ripe`];
  return createButton(
    `.row${item.is_void ? ".void" : ""}${item.unused ? ".unused" : ""}`,
    () => navigateTo("item", { id: item.id }),
    createNode("strong", formatItemName(item)),
    createNode("em.chip", item.time),
    createNode("span.figures", createNode("span", ...metrics, item.metres ? ` · ${item.metres.toFixed(1)} m` : null)),
    createNode("span", item.doubts.length > 0 && createNode("mark", joinLabels(...item.doubts.map((flag) => flag.title)))),
    createNode("span", item.unused),
  );
}

registerScreen("plot", { onEnter, refresh: loadPlot });
getElement("work-here").onclick = async () => (await selectPlot(getRoute().id)) && goHome();

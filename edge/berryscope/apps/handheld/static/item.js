// The item screen: the image, counts, clusters and corrections of one pass or still.

import {
  capitalize, createButton, createNode, formatDay, formatPercent, getElement, joinLabels, renderClusterSummary, renderCounts,
  setChildren, setName, setText, sumCounts,
} from "./components.js";
import { requestApi } from "./api.js";
import { askQuestion, getRoute, navigateTo, registerScreen, runAction, showToast } from "./screens.js";
import { postChange } from "./state.js";
import { Zoom } from "./zoom.js";

const OPPOSITE_SIDES = { left: "right", right: "left" };
const CONFLICT_OUTCOMES = { replace: "The other walk is discarded.", swap: "The walks are swapped.", keep: "The walks count as repeats." };
const zoom = new Zoom(getElement("item-picture"));
let item = null;

export const formatItemName = ({ kind, side }) => (kind === "still" ? "Still" : side ? `${capitalize(side)} walk` : "Walk");

// Applies `changes` (void, plot or side) to `original` and offers an undo. Resolves to whether it succeeded.
export async function correctItem(original, changes) {
  const postCorrection = (action) => runAction(() => postChange("correct", { id: original.id, ...changes, on_conflict: action }));
  let state = await postCorrection(null);
  const action = state?.conflicts && (await askConflictAction(state.conflicts, original, changes));
  if (state?.conflicts) state = action && (await postCorrection(action));
  if (!state) return false;
  const discardText = original.is_retake ? "Discarded. The earlier still counts again." : "Discarded.";
  const text = "void" in changes ? (changes.void ? discardText : "Restored.") : `Moved to ${changes.plot ?? `the ${changes.side} side`}.`;
  showToast(`${text} ${CONFLICT_OUTCOMES[action] ?? ""}`, { undo: () => undoCorrections(state.undo) });
  return true;
}

// `corrections` are the server's inverse corrections. Resolves to whether all succeeded.
export async function undoCorrections(corrections) {
  return runAction(async () => {
    for (const correction of corrections) await postChange("correct", { ...correction, on_conflict: "keep" });
    showToast(corrections[0].void === false ? "Restored." : "Undone.");
    return true;
  });
}

// Resolves to the action for the passes that the corrected one would be averaged with, or to null.
function askConflictAction(conflicts, original, changes) {
  const describe = (other) => `${formatItemName(other).toLowerCase()} of ${sumCounts(other.counts)} berries (${formatDay(other.day)}, ${other.time})`;
  const text = `${conflicts[0].plot} already has a ${conflicts.map(describe).join(", and a ")}. This one has ${sumCounts(original.counts)}.`;
  const answers = [
    [`Replace ${conflicts.length > 1 ? "them" : "it"} with this one`, "replace"],
    !("void" in changes) && [`Swap their ${changes.plot ? "plots" : "sides"}`, "swap"],
    ["Keep both, as repeats", "keep"],
  ];
  return askQuestion(text, answers.filter(Boolean));
}

function onEnter() {
  item = null;
  zoom.showItem(null);
  for (const id of ["item-title", "item-subtitle", "item-doubts", "item-reading"]) getElement(id).replaceChildren();
  for (const id of ["clusters", "move", "other-side", "discard", "restore"]) getElement(id).hidden = true;
}

async function loadItem({ id }) {
  const response = await requestApi("item", { query: { id } });
  if (getRoute().id !== id) return;
  item = response;
  setName(getElement("item-title"), joinLabels(item.plot, formatItemName(item)), 20);
  setText(getElement("item-subtitle"), joinLabels(formatDay(item.day), item.time, item.metres && `${item.metres.toFixed(1)} m`));
  zoom.showItem(item);
  const warnings = [item.unused, ...item.doubts.map((flag) => `${capitalize(flag.words)}: ${flag.remedy}.`)];
  setChildren(getElement("item-doubts"), warnings.filter(Boolean).map((warning) => createNode("p.caution", warning)));
  setChildren(getElement("item-reading"), [...renderCounts(item.counts, "berries", "item-"), ...renderClusterSummary(item), ...renderClusterSize(item)]);
  getElement("clusters").tBodies[0].replaceChildren(...(item.clusters ?? []).map(renderClusterRow));
  const visibility = {
    clusters: item.clusters?.length,
    move: !item.is_void,
    "other-side": !item.is_void && item.kind === "pass" && item.side in OPPOSITE_SIDES,
    discard: !item.is_void,
    restore: item.is_void,
  };
  for (const [partId, isVisible] of Object.entries(visibility)) getElement(partId).hidden = !isVisible;
}

function renderClusterSize({ clusters }) {
  if (!clusters?.length) return [];
  const mean = clusters.reduce((sum, cluster) => sum + cluster.count, 0) / clusters.length;
  return [createNode("p", `${mean.toFixed(2)} berries per cluster. The CSV's cluster_count is this mean for the plot, not the number of clusters.`)];
}

function renderClusterRow(cluster, index) {
  const values = [createButton(".repeats", null, index + 1), cluster.count, formatPercent(cluster.maturity), cluster.compactness.toFixed(2)];
  return Object.assign(createNode("tr", ...values.map((value) => createNode("td", value))), { onclick: () => zoom.zoomToCluster(index) });
}

registerScreen("item", { onEnter, refresh: loadItem });
getElement("discard").onclick = () => correctItem(item, { void: true });
getElement("restore").onclick = () => correctItem(item, { void: false });
getElement("other-side").onclick = () => correctItem(item, { side: OPPOSITE_SIDES[item.side] });
getElement("move").onclick = () => navigateTo("list", { purpose: "move", item: { id: item.id, counts: item.counts } });

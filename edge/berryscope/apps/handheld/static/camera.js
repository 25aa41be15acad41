// The main screen: aiming, capturing and walking.

import { correctItem, formatItemName, undoCorrections } from "./item.js";
import {
  formatAdvice, formatPercent, getElement, joinLabels, renderClusterSummary, renderCounts, renderPlotCells, setChildren, setName,
  setText, sumCounts,
} from "./components.js";
import { requestApi, sleep } from "./api.js";
import { askQuestion, getRoute, navigateTo, registerScreen, runAction, showError, showToast } from "./screens.js";
import { captureStill } from "./shutter.js";
import { postChange, rig } from "./state.js";
import { Zoom } from "./zoom.js";

// There are two pairs of arrow buttons: in the header, and in the footer for one-handed use.
const DIRECTION_BY_BUTTON = { previous: "previous", next: "next", "step-back": "previous", "step-on": "next" };
const zoom = new Zoom(getElement("still"));
let reviewedStill = null; // the still that was just captured
let isRetaking = false;
let busyLabel = null; // the main button's label while a request is pending
let previousFlags = []; // debounce: a live quality flag is shown only if two consecutive states have it
let liveFlag = null;
let dismissedPassId = null; // the interrupted pass for which the user chose "Not now"

// Returns the interrupted pass of this plot, while the page offers to resume it.
const getInterrupted = ({ interrupted } = rig.state) => (interrupted?.is_resuming || interrupted?.id !== dismissedPassId ? interrupted : null);
const isReviewing = () => Boolean(reviewedStill) && !isRetaking;

async function runBusyAction(label, action) {
  if (busyLabel) return;
  busyLabel = label;
  render();
  const result = await runAction(action);
  busyLabel = null;
  render();
  return result;
}

// Resolves to whether plot `id` was selected. During a pass, the server may first ask for confirmation.
export async function selectPlot(id) {
  let state = await runBusyAction("Capture", () => postChange("plot", { id }));
  if (state?.question) {
    const answers = [[`End the walk, then go to ${id}`, "end"], [state.question.carry_on, "carry_on"]];
    const walk = await askQuestion(state.question.text, answers, `Stay at ${state.plot.id}`);
    state = walk && (await runBusyAction("Saving…", () => postChange("plot", { id, walk })));
  }
  if (state) announceEndedWalk(state.ended);
  return Boolean(state);
}

async function setWalkSide(side, discard = false) {
  const state = await runBusyAction(side ? "Starting…" : "Saving…", () => postChange("walk", { side, discard }));
  if (state?.undo) showToast("Walk discarded.", { undo: () => resumeDiscardedWalk(state.undo) });
  else if (state) announceEndedWalk(state.ended);
}

async function discardWalk() {
  if (!rig.state.walk) return correctItem(getInterrupted(), { void: true });
  if (await askQuestion("Discard the walk that is under way?", [["Discard it", true]], "Walk on")) setWalkSide(null, true);
}

async function resumeDiscardedWalk(corrections) {
  if ((await undoCorrections(corrections)) && rig.state.interrupted) requestResume(true);
}

function requestResume(resume) {
  showToast(null);
  runBusyAction(resume ? "Resuming…" : "Cancel", () => postChange("resume", { resume }));
}

function announceEndedWalk(ended) {
  if (!ended) return showToast(null);
  const walkName = `${ended.plot} ${ended.side ?? ""}`.trim();
  if (ended.is_void) return showToast(`${walkName}: not counted. ${ended.doubts.slice(0, 1).map(formatAdvice)}`, { isCaution: true });
  const berries = sumCounts(ended.counts);
  const summary = `${berries} berries, ${formatPercent(berries ? ended.counts.mature / berries : null)} ripe`;
  const [flag] = ended.doubts;
  showToast(`Saved ${walkName}: ${summary}. ${flag ? formatAdvice(flag) : ""}`, {
    undo: !rig.state.walk && (() => correctItem(ended, { void: true })), // during a pass, the back arrow is the undo
    label: "Discard",
    isCaution: Boolean(flag),
  });
}

function takeStill() {
  showToast(null);
  runBusyAction("Counting…", async () => {
    const id = await captureStill(rig.state.plot.id, isRetaking ? reviewedStill.id : null);
    [reviewedStill, isRetaking] = [rig.state.still?.id === id ? rig.state.still : null, false];
    if (!reviewedStill) showToast("Saved.");
  });
}

function reviewStill(still, retaking = false) {
  [reviewedStill, isRetaking] = [still, retaking];
  showError(null);
  render();
}

function getMainAction() {
  const { state } = rig;
  if (state.walk) return { label: "End the walk", style: "stop", handler: () => setWalkSide(null) };
  if (getInterrupted()?.is_resuming) return { label: "Cancel", style: "stop", handler: () => requestResume(false) };
  if (getInterrupted()) return { label: "Resume", style: "onward", handler: () => requestResume(true) };
  if (!state.plot) return { label: "Choose a plot", handler: getElement("choose").onclick };
  if (isReviewing() && state.plot.next) return { label: "Next plot", style: "onward", handler: () => selectPlot(state.plot.next) };
  if (isReviewing()) return { label: "Done", style: "onward", handler: () => reviewStill(null) };
  if (!state.has_shutter) return { label: "Use the camera" };
  return { label: isRetaking ? "Capture again" : "Capture", handler: state.live && takeStill };
}

function getBadge() {
  const { state } = rig;
  if (isReviewing()) return [`Saved: still ${state.plot.stills?.count ?? ""}`, reviewedStill.doubts.length ? "caution" : "saved"];
  if (rig.failure || !state.live) return ["No picture", "caution"];
  const { walk } = state;
  if (walk) return [joinLabels(`Counting ${walk.side ?? ""}`, walk.metres && `${walk.metres.toFixed(1)} m`), "counting"];
  if (getInterrupted()) return ["Not counting", "caution"];
  return isRetaking ? ["Replacing the still", "caution"] : [joinLabels("Live", state.simulated && "simulated"), ""];
}

function getWarningText() {
  if (isReviewing()) return reviewedStill.doubts[0] && formatAdvice(reviewedStill.doubts[0]);
  if (rig.failure) return null;
  const interrupted = getInterrupted();
  if (interrupted?.is_resuming) return "Aim at the last bush that you counted, until counting resumes.";
  if (interrupted) return `${formatItemName(interrupted)} interrupted. Resume at the last bush, or go back to the plot's start and walk again.`;
  const walkFlag = rig.state.walk?.doubts[0];
  return liveFlag ? formatAdvice(liveFlag) : walkFlag && `This walk is partial. ${formatAdvice(walkFlag)}`;
}

function renderPlot({ plot, progress }) {
  setName(getElement("plot-name"), plot?.id ?? "Choose a plot", plot ? undefined : Infinity);
  setText(getElement("plot-details"), plot?.is_unlisted ? "Not in the plot list" : plot?.details);
  getElement("choose").classList.toggle("unlisted", Boolean(plot?.is_unlisted));
  for (const [id, direction] of Object.entries(DIRECTION_BY_BUTTON)) getElement(id).disabled = !plot?.[direction] || Boolean(rig.failure);
  setChildren(getElement("plot-totals"), plot ? renderPlotCells(plot) : ["No plot yet"]);
  getElement("plot-totals").disabled = !plot;
  setName(getElement("all-totals"), progress.listed ? `${progress.done}/${progress.listed}` : `${progress.done}`, 5);
}

function renderView(state) {
  [getElement("badge").textContent, getElement("badge").className] = getBadge();
  getElement("view").classList.toggle("stale", Boolean(rig.failure) || !state.live);
  [getElement("live").hidden, getElement("still").hidden] = [isReviewing(), !isReviewing()];
  zoom.showItem(reviewedStill);
  setText(getElement("doubt"), getWarningText());
  const reading = getElement("reading");
  if (isReviewing()) return setChildren(reading, [...renderCounts(reviewedStill.counts, "berries"), ...renderClusterSummary(reviewedStill)]);
  const walk = state.walk ?? getInterrupted();
  setChildren(reading, renderCounts(rig.failure ? null : (walk ?? state.live)?.counts, walk ? "counted" : "in view"));
}

function renderButtons(state) {
  const interrupted = getInterrupted();
  const canWalk = !reviewedStill && !state.walk && !interrupted && Boolean(state.plot) && state.has_shutter;
  const visibility = {
    retake: isReviewing(),
    another: isReviewing(),
    amend: isReviewing(),
    cancel: isRetaking,
    "walk-left": canWalk,
    "walk-right": canWalk && !state.one_side,
    "step-back": Boolean(state.walk) && state.progress.listed > 0,
    "walk-again": Boolean(interrupted),
    "not-now": interrupted && !interrupted.is_resuming,
    "drop-walk": state.walk || (interrupted && sumCounts(interrupted.counts) > 0),
    "step-on": !reviewedStill && !interrupted && state.progress.listed > 0,
  };
  setText(getElement("walk-left"), state.one_side ? "Walk the plot" : "Walk left side");
  for (const [id, isVisible] of Object.entries(visibility)) getElement(id).hidden = !isVisible;
  for (const id of ["walk-left", "walk-right", "walk-again", "drop-walk"]) getElement(id).disabled = Boolean(rig.failure);
  const { label, style, handler } = getMainAction();
  const main = getElement("main");
  setText(main, busyLabel && rig.failure ? "Waiting for the rig…" : (busyLabel ?? label));
  main.className = style ?? "";
  main.disabled = Boolean(busyLabel || rig.failure || !handler);
}

function render() {
  if (!rig.state) return;
  renderPlot(rig.state);
  renderView(rig.state);
  renderButtons(rig.state);
}

rig.onchange = () => {
  const { state } = rig;
  const flags = state?.live?.doubts ?? [];
  liveFlag = flags.find(({ code }) => previousFlags.some((previous) => previous.code === code));
  previousFlags = flags;
  if (state?.walk) dismissedPassId = null;
  // The still may have been moved or discarded, or another plot may have been selected.
  const isOutdated = reviewedStill && (state.walk || getInterrupted() || state.still?.id !== reviewedStill.id);
  if (isOutdated) [reviewedStill, isRetaking] = [null, false];
  render();
};

// One request at a time, so that a slow link lowers the frame rate instead of adding latency.
export async function pollLiveView() {
  const live = getElement("live");
  const parse = async (response) => response.status !== 204 && [response.headers.get("X-Frame"), await response.blob()];
  for (let after = -1; ; await sleep(0.06)) {
    if (document.hidden || isReviewing() || getRoute().screen !== "camera") continue;
    const frame = await requestApi("live.jpg", { query: { after }, timeoutS: 5, parse }).catch(() => sleep(1));
    if (!frame) continue;
    const previousUrl = live.src;
    [after, live.src] = [frame[0], URL.createObjectURL(frame[1])];
    URL.revokeObjectURL(previousUrl);
  }
}

registerScreen("camera", { refresh: render });
getElement("main").onclick = () => getMainAction().handler();
getElement("choose").onclick = () => navigateTo("list", { purpose: "choose" });
getElement("results").onclick = () => navigateTo("list", { purpose: "results" });
getElement("plot-totals").onclick = () => navigateTo("plot", { id: rig.state.plot.id });
for (const [id, direction] of Object.entries(DIRECTION_BY_BUTTON)) getElement(id).onclick = () => selectPlot(rig.state.plot[direction]);
getElement("retake").onclick = () => reviewStill(reviewedStill, true);
getElement("cancel").onclick = () => reviewStill(reviewedStill);
getElement("another").onclick = () => reviewStill(null);
getElement("amend").onclick = () => navigateTo("item", { id: reviewedStill.id });
getElement("walk-left").onclick = () => setWalkSide("left");
getElement("walk-right").onclick = () => setWalkSide("right");
getElement("walk-again").onclick = () => setWalkSide(getInterrupted().side ?? "left");
getElement("not-now").onclick = () => {
  dismissedPassId = getInterrupted().id;
  render();
};
getElement("drop-walk").onclick = discardWalk;

// Routing between screens, and the shared overlays: messages, dialogs and the double-tap guard.

import { createButton, getElement, setText } from "./components.js";
import { ConnectionError } from "./api.js";

const DOUBLE_TAP_MS = 600;
const TOAST_MS = 10_000;
const screens = {};
let toastTimer, shieldTimer, resolveQuestion;

// The route (screen and parameters) is stored in history.state, so that Back and reload both work.
export const getRoute = () => history.state ?? { screen: "camera", depth: 0 };
export const updateRoute = (fields) => history.replaceState({ ...getRoute(), ...fields }, "");
export const goHome = () => getRoute().depth && history.go(-getRoute().depth);

// `screen.onEnter` clears stale content, and `screen.refresh` loads and renders the current data.
export function registerScreen(name, screen) {
  screens[name] = screen;
}

export function navigateTo(screen, details = {}) {
  history.pushState({ ...details, screen, depth: getRoute().depth + 1 }, "");
  getElement("toast").hidden = true;
  showRoute();
}

export function showRoute() {
  const { screen } = getRoute();
  for (const name in screens) getElement(`${name}-screen`).hidden = name !== screen;
  getElement(`${screen}-screen`).querySelector(".overlays").append(getElement("messages"));
  resolveQuestion?.(null);
  showError(null);
  screens[screen].onEnter?.(getRoute());
  refreshScreen();
}

export async function refreshScreen() {
  try {
    await screens[getRoute().screen].refresh(getRoute());
  } catch (error) {
    showError(error);
  }
}

// An error stays until the next action. A connection error also clears when the server responds again.
export function showError(error) {
  const isConnection = error instanceof ConnectionError;
  setText(getElement("notice"), isConnection ? null : error?.message);
  if (isConnection) setText(getElement("alert"), error.message);
}

// Resolves to the result of `action`, or shows its error and resolves to undefined.
export async function runAction(action) {
  showError(null);
  try {
    const result = await action();
    navigator.vibrate?.(60);
    return result;
  } catch (error) {
    showError(error);
    navigator.vibrate?.([150, 80, 150]);
  }
}

export function showToast(text, { undo, label = "Undo", isCaution = false } = {}) {
  const toast = getElement("toast");
  getElement("toast-text").textContent = text ?? "";
  [toast.hidden, toast.className, getElement("undo").hidden] = [!text, isCaution ? "caution" : "", !undo];
  getElement("undo").textContent = label;
  getElement("undo").onclick = () => {
    toast.hidden = true;
    undo();
  };
  clearTimeout(toastTimer);
  toastTimer = setTimeout(() => (toast.hidden = true), TOAST_MS);
}

// `answers` are [label, value] pairs, the default first. Resolves to the chosen value, or to null.
export function askQuestion(text, answers, cancelLabel = "Cancel") {
  return new Promise((resolve) => {
    const screen = getElement(`${getRoute().screen}-screen`);
    resolveQuestion = (value) => {
      [getElement("question").hidden, screen.inert, resolveQuestion] = [true, false, null];
      resolve(value);
    };
    const buttons = [...answers, [cancelLabel, null]].map(([label, value], index) =>
      createButton(index ? "" : ".strong", () => resolveQuestion(value), label),
    );
    getElement("question-text").textContent = text;
    getElement("answers").replaceChildren(...buttons);
    [getElement("question").hidden, screen.inert] = [false, true];
    buttons[0].focus();
  });
}

// A tap often moves another button under the finger, so that position ignores taps for DOUBLE_TAP_MS.
function blockDoubleTap({ target, clientX, clientY, detail }) {
  if (!detail || !target.closest("button:not(.repeats)")) return;
  const shield = getElement("shield");
  [shield.style.left, shield.style.top, shield.hidden] = [`${clientX}px`, `${clientY}px`, false];
  clearTimeout(shieldTimer);
  shieldTimer = setTimeout(() => (shield.hidden = true), DOUBLE_TAP_MS);
}

addEventListener("click", blockDoubleTap, { capture: true });
addEventListener("popstate", showRoute);
getElement("notice").onclick = () => showError(null);
for (const back of document.querySelectorAll(".back")) back.onclick = () => history.back();

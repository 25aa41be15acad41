// Client copy of the rig's state. The daemon owns all persistent state; the page holds only its route.

import { getElement, setText } from "./components.js";
import { ConnectionError, requestApi, sleep } from "./api.js";
import { refreshScreen } from "./screens.js";

export const rig = {
  state: null,
  failure: null, // the error of the last request, if it failed
  request: null, // the key of a capture whose outcome is awaited
  onchange: () => {},
};
let changeSequence = 0; // incremented whenever a change starts or ends

function applyState(state) {
  const hasChanged = rig.failure || state.revision !== rig.state?.revision;
  [rig.state, rig.failure] = [state, null];
  if (hasChanged) refreshScreen();
  notifyChange();
}

function notifyChange() {
  const problem = rig.state?.problems[0];
  setText(getElement("alert"), rig.failure?.message ?? problem?.message);
  getElement("alert").className = rig.failure || problem?.serious ? "" : "caution";
  rig.onchange();
}

// POSTs an action. Resolves to the new state, with any action-specific fields.
export async function postChange(path, body, timeoutS = 20) {
  changeSequence++;
  try {
    const state = await requestApi(path, { body, timeoutS });
    applyState(state);
    return state;
  } catch (error) {
    if (error instanceof ConnectionError) rig.failure = error;
    notifyChange();
    throw error;
  } finally {
    changeSequence++;
  }
}

export async function pollState() {
  for (; ; await sleep(0.4)) {
    if (document.hidden) continue;
    const sequenceAtRequest = changeSequence;
    try {
      const state = await requestApi("state", { query: { request: rig.request }, timeoutS: 4 });
      if (sequenceAtRequest === changeSequence) applyState(state); // otherwise it may predate a POST's response
    } catch (error) {
      rig.failure = error;
      notifyChange();
    }
  }
}

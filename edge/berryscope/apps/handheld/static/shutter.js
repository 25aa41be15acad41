// Idempotent still capture over a link that may lose the request or the response.

import { ConnectionError, sleep } from "./api.js";
import { postChange, rig } from "./state.js";

const CAPTURE_TIMEOUT_S = 180;
const DELIVERY_TIMEOUT_MS = 5000; // a request that the server has not received by then is considered lost
let pendingCapture = null; // the last capture, while its outcome is unknown

// Resolves to the id of the saved still.
//
// There is no automatic retry, because the camera may have moved by then. Instead the polled state reports the
// outcome for the request key, and a manual retry reuses that key, which the server deduplicates.
export async function captureStill(plot, replaces) {
  const isRetry = pendingCapture?.plot === plot && pendingCapture.replaces === replaces;
  const body = (pendingCapture = isRetry ? pendingCapture : { plot, replaces, request: createRequestKey() });
  const sentAt = Date.now();
  let rejection = null;
  rig.request = body.request;
  postChange("capture", body, CAPTURE_TIMEOUT_S).catch((error) => (rejection = error instanceof ConnectionError ? null : error));
  try {
    for (let lastState = rig.state; !rejection; await sleep(0.05)) {
      if (rig.state === lastState) continue;
      lastState = rig.state;
      if (lastState.capture?.request !== body.request) continue;
      if (lastState.capture.still) {
        pendingCapture = null;
        return lastState.capture.still;
      }
      if (!lastState.capture.is_under_way && Date.now() - sentAt > DELIVERY_TIMEOUT_MS) {
        throw new Error("Nothing was saved, as the link to the rig broke. Capture again.");
      }
    }
    throw rejection;
  } finally {
    rig.request = null;
  }
}

// crypto.randomUUID needs HTTPS, which the rig does not serve.
const createRequestKey = () => Array.from(crypto.getRandomValues(new Uint32Array(4)), (part) => part.toString(36)).join("-");

// HTTP client for the daemon's /api.

export class ConnectionError extends Error {
  constructor() {
    super("No connection to the rig. Check its battery and the Wi-Fi.");
  }
}

// POSTs `body` if there is one, else GETs. Resolves to `parse(response)`, or rejects with a user-facing message.
export async function requestApi(path, { query = {}, body, timeoutS = 8, parse = (response) => response.json() } = {}) {
  const options = { signal: AbortSignal.timeout(timeoutS * 1000) };
  if (body !== undefined) {
    const isForm = body instanceof FormData;
    options.method = "POST";
    options.headers = { "X-Berryscope": "1", ...(isForm ? {} : { "Content-Type": "application/json" }) };
    options.body = isForm ? body : JSON.stringify(body);
  }
  const parameters = Object.entries(query).filter(([, value]) => value != null);
  let errorText;
  try {
    const response = await fetch(`/api/${path}?${new URLSearchParams(parameters)}`, options);
    if (response.ok) return await parse(response);
    errorText = await response.text();
  } catch {
    throw new ConnectionError();
  }
  throw new Error(errorText);
}

export const sleep = (seconds) => new Promise((resolve) => setTimeout(resolve, seconds * 1000));
